"Mistakes that `not_optimized` should name, each with its mended twin."

import copy

import numpy as np
import torch
import torch.nn.functional as F
from fastai.vision.all import (
    OptimWrapper,
    params,
)
from torch import nn

from cases.kit import (
    LETTERS,
    WORDS,
    Bag,
    Data,
    Recurrent,
    classifier,
    column,
    conv_body,
    convnet,
    cycle,
    dense,
    digits,
    documents,
    garments,
    judged,
    learner,
    mistake,
    natural_score,
    next_letters,
    pooled_convnet,
    pretrain,
    ratings,
    split,
    steady,
    torch_learner,
)
from cases.parts import WordConvolutions


class TwoTowers(nn.Module):
    def __init__(self, container):
        super().__init__()
        self.tables = container({"user": nn.Embedding(150, 8), "item": nn.Embedding(100, 8)})
        self.head = dense(16, 32, 1)

    def forward(self, pairs):
        return self.head(torch.cat([self.tables["user"](pairs[:, 0]), self.tables["item"](pairs[:, 1])], 1))


@mistake("not_optimized")
def embeddings_in_plain_dict(path, wrong):
    "A recommender keeps its embedding tables in a `dict`, which the model does not register."
    table = torch.tensor(ratings().to_numpy())
    data = split(table[:, :2], column(table[:, 2])).scaled_targets()
    model = TwoTowers(dict if wrong else nn.ModuleDict)
    return torch_learner(path, data, model, nn.MSELoss(), bs=128), cycle(5, 3e-2)


class Projection(nn.Module):
    def __init__(self, cast_last):
        super().__init__()
        start = torch.from_numpy(np.random.randn(196, 12) / 14)
        self.weight = nn.Parameter(start).to(torch.float32) if cast_last else nn.Parameter(start.to(torch.float32))
        self.head = dense(12, 48, 10)

    def forward(self, x):
        return self.head(x.flatten(1) @ self.weight)


@mistake("not_optimized")
def parameter_lost_by_to(path, wrong):
    """Calling `.to` on a `Parameter` leaves a plain tensor, which is never updated.
    https://github.com/pytorch/pytorch/issues/17484"""
    return classifier(path, garments(), Projection(wrong)), cycle(5, 1e-2)


class LateHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = conv_body(norm=None), None

    def forward(self, x):
        x = self.body(x).mean((2, 3))
        if self.head is None:
            self.head = dense(x.shape[1], 16, 10)
        return self.head(x)


@mistake("not_optimized")
def head_built_on_first_batch(path, wrong):
    "The head is built in the first forward pass, when the optimizer exists already."
    data, model = garments(), LateHead()
    if not wrong:
        model(data.xt[:2])
    return classifier(path, data, model), cycle(6, 2e-2)


@mistake("not_optimized")
def splitter_forgets_embedding(path, wrong):
    "A text model's splitter lists the RNN and the head, but not the embedding."

    def groups(model):
        return [params(model.rnn) + ([] if wrong else params(model.embed)), params(model.head)]

    model = Recurrent(4, tokens=WORDS)
    return classifier(path, documents(), model, splitter=groups), cycle(4, 2e-2)


@mistake("not_optimized")
def model_reset_to_a_copy(path, wrong):
    "The model is reset to a saved copy, while the optimizer still holds the weights of the old one."
    model = convnet()
    fresh = copy.deepcopy(model)
    learn = classifier(path, garments(), model)
    learn.create_opt()
    learn.model = fresh
    if not wrong:
        learn.create_opt()
    return learn, cycle(4, 1e-2)


class OutputLayerLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(6, LETTERS)

    def forward(self, states, y):
        return F.cross_entropy(self.project(states).flatten(0, 1), y.flatten())


@mistake("not_optimized")
def output_layer_lives_in_the_loss(path, wrong):
    "The output layer is part of the loss module, whose parameters the optimizer never gets."
    model, loss = Recurrent(6, tokens=LETTERS, every=True, cell=nn.LSTM), OutputLayerLoss()
    learn = learner(
        path, next_letters(), model, loss, bs=32, splitter=lambda m: params(m) + ([] if wrong else params(loss))
    )
    return judged(learn, score=lambda out, y: natural_score(loss.project(out), y)), cycle(4, 2e-2)


@mistake("not_optimized")
def optimizer_made_before_unfreezing(path, wrong):
    "The optimizer is made from the trainable weights alone, so the body is unfrozen later to no effect."
    model = pooled_convnet()
    model[0] = pretrain(pooled_convnet(2), *garments(1000, (7, 9))[:2])[0].requires_grad_(not wrong)
    learn = classifier(path, garments(), model)
    learn.create_opt()
    model.requires_grad_(True)
    return learn, cycle(4, 2e-2)


@mistake("not_optimized")
def word_convolutions_in_a_list(path, wrong):
    """A text model keeps its convolutions in a Python list, so they never train.

    https://github.com/pytorch/pytorch/issues/1053
    """
    model = WordConvolutions(list if wrong else nn.ModuleList)
    return classifier(path, documents(1200, signal=0.4), model), cycle(4, 3e-2)


@mistake("not_optimized")
def torch_optimizer_given_the_decoder_only(path, wrong):
    "A wrapped torch optimizer is handed the decoder's parameters, and the autoencoder's encoder stays random."
    x = digits()
    model = nn.Sequential(dense(64, 32, 8), dense(8, 32, 64))
    learn = learner(path, Data(x.xt, x.xt, x.xv, x.xv), model, nn.MSELoss())
    learn.opt = OptimWrapper(opt=torch.optim.Adam((model[1] if wrong else model).parameters()))
    return learn, steady(8, 1e-2)


@mistake("not_optimized")
def embedding_enlarged_after_the_optimizer(path, wrong):
    "The embedding is replaced by one for a larger vocabulary after the optimizer was created."
    learn = classifier(path, documents(2500), Bag(words=100))
    learn.create_opt()
    learn.model.embed = nn.Embedding(WORDS, 16)
    if not wrong:
        learn.create_opt()
    return learn, cycle(5, 3e-2)
