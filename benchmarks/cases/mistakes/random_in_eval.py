"Mistakes that `random_in_eval` should name, each with its mended twin."

from functools import partial

import torch
import torch.nn.functional as F
from fastai.vision.all import (
    CrossEntropyLossFlat,
    MSELossFlat,
    accuracy,
    rmse,
)
from torch import nn

from cases.kit import (
    Apply,
    Bag,
    classifier,
    conv,
    cycle,
    dense,
    digits,
    documents,
    friedman,
    garments,
    learner,
    mistake,
    pixel_accuracy,
    pooled_convnet,
    silhouettes,
    torch_learner,
)
from cases.parts import Recommender, rating_pairs


class FreshDropout(nn.Module):
    def forward(self, x):
        return nn.Dropout(0.6)(x)


@mistake("random_in_eval")
def dropout_built_in_forward(path, wrong):
    """A new `nn.Dropout` is made in every forward pass, so `eval()` never reaches it.
    https://github.com/yangze0930/NTS-Net/issues/14"""
    body, head = pooled_convnet()
    model = nn.Sequential(body, FreshDropout() if wrong else nn.Dropout(0.6), head)
    return classifier(path, garments(), model), cycle(4, 2e-2)


class FusedAttention(Bag):
    def __init__(self, always):
        super().__init__()
        self.query, self.always = nn.Parameter(torch.zeros(1, 1, 16)), always

    def forward(self, ids):
        words, p = self.embed(ids), 0.4 if self.training or self.always else 0.0
        pooled = F.scaled_dot_product_attention(self.query.expand(len(ids), 1, -1), words, words, dropout_p=p)
        return self.head(pooled[:, 0])


@mistake("random_in_eval")
def fused_attention_always_drops(path, wrong):
    """`scaled_dot_product_attention` gets its `dropout_p` in eval mode too.
    https://github.com/wenet-e2e/wenet/issues/2699"""
    return classifier(path, documents(), FusedAttention(wrong)), cycle(5, 3e-2)


class WordDropout(Bag):
    def __init__(self, checks_mode):
        super().__init__()
        self.checks_mode = checks_mode

    def forward(self, ids):
        words = self.embed(ids)
        if self.training or not self.checks_mode:
            words = words * words.new_empty(*ids.shape, 1).bernoulli_(0.6) / 0.6
        return self.head(words.mean(1))


@mistake("random_in_eval")
def embedding_dropout_ignores_mode(path, wrong):
    """A home-made dropout of whole embeddings never asks whether the model is training.
    https://github.com/jrzaurin/pytorch-widedeep/issues/61"""
    return classifier(path, documents(), WordDropout(not wrong)), cycle(6, 3e-2)


@mistake("random_in_eval")
def channel_dropout_in_segmenter(path, wrong):
    "`F.dropout2d` keeps its default of `training=True` in a segmenter."
    drop = Apply(partial(F.dropout2d, p=0.5)) if wrong else nn.Dropout2d(0.5)
    model = nn.Sequential(conv(1, 8), conv(8, 8), drop, nn.Conv2d(8, 3, 1))
    data = silhouettes(levels=(40, 160), noise=0.3)
    return learner(path, data, model, CrossEntropyLossFlat(axis=1), pixel_accuracy, bs=32), cycle(5, 2e-2)


@mistake("random_in_eval")
def train_override_forgets_mode(path, wrong):
    "An override of `train` calls `super().train()` without the mode, so `eval()` leaves dropout on."

    class Regressor(nn.Sequential):
        def train(self, mode=True):
            return super().train() if wrong else super().train(mode)

    model = Regressor(dense(10, 48, 32, 1, drop=0.4))
    return learner(path, friedman(), model, MSELossFlat(), rmse), cycle(6, 1e-2)


class GaussianNoise(nn.Module):
    def __init__(self, always):
        super().__init__()
        self.always = always

    def forward(self, x):
        return x + 0.8 * torch.randn_like(x) if self.training or self.always else x


@mistake("random_in_eval")
def input_noise_never_off(path, wrong):
    "A layer of regularising noise is ported from Keras, and stays on in validation."
    model = nn.Sequential(GaussianNoise(wrong), dense(64, 64, 10))
    return torch_learner(path, digits(), model, nn.CrossEntropyLoss(), accuracy, bs=32), cycle(8, 1e-2)


@mistake("random_in_eval")
def recommender_drops_factors_for_ever(path, wrong):
    """A recommender calls `F.dropout` on its factors without `training=self.training`.

    https://github.com/rixwew/pytorch-fm/issues/21
    """

    class Dropping(Recommender):
        def vectors(self, user, item):
            return [F.dropout(x, 0.3, training=wrong or self.training) for x in super().vectors(user, item)]

    return learner(path, rating_pairs(), Dropping(), MSELossFlat(), rmse, bs=256), cycle(5, 6e-2)


@mistake("random_in_eval")
def multi_sample_dropouts_in_a_list(path, wrong):
    "The dropout layers of a multi-sample head sit in a Python list, where `eval()` does not reach them."

    class MultiSample(Bag):
        def __init__(self):
            super().__init__()
            self.drops = (list if wrong else nn.ModuleList)([nn.Dropout(0.6), nn.Dropout(0.7)])

        def forward(self, ids):
            x = self.embed(ids).mean(1)
            return sum(self.head(drop(x)) for drop in self.drops) / len(self.drops)

    return classifier(path, documents(), MultiSample()), cycle(5, 3e-2)
