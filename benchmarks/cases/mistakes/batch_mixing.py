"Mistakes that `batch_mixing` should name, each with its mended twin."

from functools import partial

import torch
import torch.nn.functional as F
from fastai.vision.all import (
    MSELossFlat,
    rmse,
)
from torch import nn

from cases.kit import (
    WORDS,
    Apply,
    Bag,
    Recurrent,
    classifier,
    clusters,
    cycle,
    dense,
    documents,
    forecasts,
    friedman,
    garments,
    judged,
    learner,
    mistake,
    series,
    standardised,
    torch_learner,
    waves,
)


class BothDirections(nn.Module):
    def __init__(self, by_view):
        super().__init__()
        self.rnn, self.head = nn.GRU(1, 16, batch_first=True, bidirectional=True), nn.Linear(32, 4)
        self.by_view = by_view

    def forward(self, x):
        _, last = self.rnn(x)
        return self.head(last.view(len(x), -1) if self.by_view else torch.cat(tuple(last), 1))


@mistake("batch_mixing")
def hidden_state_viewed_as_batch(path, wrong):
    """The last states of a bidirectional GRU are joined by `view`, which deals them out to other items.
    https://github.com/timbmg/Sentence-VAE/issues/15"""
    return classifier(path, waves(), BothDirections(wrong)), cycle(4, 2e-2)


class AttentionPool(Bag):
    def __init__(self, axis):
        super().__init__()
        self.weigh, self.axis = nn.Linear(16, 1, bias=False), axis

    def forward(self, ids):
        words = self.embed(ids)
        return self.head((self.weigh(words).softmax(self.axis) * words).sum(1))


@mistake("batch_mixing")
def attention_weights_over_batch(path, wrong):
    "Attention pooling takes its softmax over the batch, so a document on its own gets no attention at all."
    data = documents()
    return judged(classifier(path, data, AttentionPool(0 if wrong else 1)), data.valid, bs=1), cycle(5, 3e-2)


class SelfAttention(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, 4)
        self.attend = nn.MultiheadAttention(16, 2, batch_first=batch_first)

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(self.attend(x, x, x, need_weights=False)[0][:, 0])


@mistake("batch_mixing")
def attention_across_documents(path, wrong):
    "`MultiheadAttention` is left time-major, so a word attends to the other documents of its batch."
    return classifier(path, documents(), SelfAttention(not wrong)), cycle(5, 2e-2)


@mistake("batch_mixing")
def standardised_by_each_batch(path, wrong):
    "The model standardises by the statistics of each batch, and the validation rows come class by class."
    data = clusters()
    order = data.yv.argsort()
    data = data._replace(xv=data.xv[order], yv=data.yv[order])
    scale = Apply(lambda x: (x - x.mean(0)) / (x.std(0) + 1e-5)) if wrong else nn.BatchNorm1d(20)
    return classifier(path, data, nn.Sequential(scale, dense(20, 48, 4))), cycle(6, 1e-2)


class Tiles(nn.Module):
    def __init__(self, restores_order):
        super().__init__()
        self.encode, self.head, self.restores_order = dense(49, 32, 16), dense(64, 10), restores_order

    def forward(self, x):
        tiles = torch.cat([tile for half in x.chunk(2, 2) for tile in half.chunk(2, 3)])
        codes = self.encode(tiles)
        return self.head(codes.view(4, len(x), 16).transpose(0, 1) if self.restores_order else codes.view(len(x), 64))


@mistake("batch_mixing")
def tiles_regrouped_wrongly(path, wrong):
    "Tiles are stacked along the batch for a shared encoder, and regrouped in another order."
    return classifier(path, garments(), Tiles(not wrong)), cycle(5, 1e-2)


@mistake("batch_mixing")
def batchnorm_without_running_statistics(path, wrong):
    "With `track_running_stats=False`, forecasts are normalised by their neighbours in time."
    signal = standardised(series() + 3 * (torch.arange(2500) / 70).sin())
    norm = partial(nn.BatchNorm1d, track_running_stats=not wrong)
    return torch_learner(path, forecasts(signal), dense(16, 32, 1, norm=norm), nn.MSELoss()), cycle(6, 1e-2)


@mistake("batch_mixing")
def forecaster_recurs_over_the_batch(path, wrong):
    """A GRU lacks `batch_first=True`, so it steps through the batch and sees one value of each window.

    https://github.com/AndersonJo/dqn-pytorch/issues/1
    """
    model = Recurrent(1)
    model.rnn = nn.GRU(1, 32, batch_first=not wrong)
    data = forecasts(series(1200, noise=0.5))
    return judged(learner(path, data, model, MSELossFlat(), rmse), data.valid, bs=1), cycle(4, 2e-2)


@mistake("batch_mixing")
def embeddings_normalised_down_the_batch(path, wrong):
    "A regressor calls `F.normalize` with `dim=0`, which scales each feature by the rest of the batch."
    unit = Apply(lambda x: 8 * F.normalize(x, dim=0 if wrong else 1))
    model = nn.Sequential(dense(10, 48, 16), unit, nn.Linear(16, 1))
    data = friedman()
    return judged(learner(path, data, model, MSELossFlat(), rmse), data.valid, bs=1), cycle(5, 1e-2)
