"Recipes for time series, from tsai's tutorials and from timeseries_fastai. Series have the shape (variables, steps)."

from functools import partial

import torch
import torch.nn.functional as F
from cases.kit import Data, classifier, cycle, learner, series, sound, split, waves
from fastai.vision.all import (
    CrossEntropyLossFlat,
    LabelSmoothingCrossEntropyFlat,
    MixUp,
    MSELossFlat,
    RocAucBinary,
    accuracy,
    mae,
    mse,
    ranger,
    rmse,
)
from torch import nn


def gestures(n, classes, steps=24, noise=1.0):
    "Four sensors that each follow a curve of the class, at a random strength and under noise."
    curves = F.interpolate(torch.randn(classes, 4, 5), steps, mode="linear")
    y = torch.randint(classes, (n,))
    return split(curves[y] * (0.5 + torch.rand(n, 1, 1)) + noise * torch.randn(n, 4, steps), y)


def standardised(x, dims):
    return (x - x.mean(dims, keepdim=True)) / x.std(dims, keepdim=True)


class StackedLstm(nn.Module):
    def __init__(self, n_in, n_out, width=32):
        super().__init__()
        self.lstm, self.head = nn.LSTM(n_in, width, 2, bidirectional=True), nn.Linear(2 * width, n_out)

    def forward(self, x):
        return self.head(self.lstm(x.permute(2, 0, 1))[0][-1])


@sound
def series_bidirectional_lstm(path):
    """A two-layer bidirectional LSTM that is read at its last step, for many epochs of few batches.
    Source: timeseriesAI/tsai, tutorial_nbs/05_TS_archs_comparison.ipynb"""
    return classifier(path, gestures(760, 6, noise=1.5), StackedLstm(4, 6)), cycle(20, 2e-3)


class Inception(nn.Module):
    "Convolutions of three lengths on a bottleneck, beside a pooled branch."

    def __init__(self, n_in, width=8):
        super().__init__()
        self.squeeze = nn.Conv1d(n_in, width, 1, bias=False)
        self.convs = nn.ModuleList(nn.Conv1d(width, width, size, padding="same", bias=False) for size in (19, 9, 5))
        self.pooled = nn.Sequential(nn.MaxPool1d(3, 1, 1), nn.Conv1d(n_in, width, 1, bias=False))
        self.norm = nn.BatchNorm1d(4 * width)

    def forward(self, x):
        narrow = self.squeeze(x)
        return self.norm(torch.cat([*(conv(narrow) for conv in self.convs), self.pooled(x)], 1)).relu()


class InceptionTime(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.deep = nn.Sequential(Inception(n_in), Inception(32), Inception(32))
        self.shortcut = nn.Sequential(nn.Conv1d(n_in, 32, 1, bias=False), nn.BatchNorm1d(32))
        self.head = nn.Linear(32, n_out)

    def forward(self, x):
        return self.head((self.deep(x) + self.shortcut(x)).relu().mean(-1))


@sound
def series_inception_regression(path):
    """InceptionTime predicts an unscaled quantity of about 14 from series that are each standardised by themselves.
    Source: timeseriesAI/tsai, tutorial_nbs/04_Intro_to_Time_Series_Regression.ipynb"""
    pace = 0.2 + 0.6 * torch.rand(1000, 3, 1)
    x = (pace * torch.arange(32) + 6.3 * torch.rand(1000, 3, 1)).sin() + 0.5 * torch.randn(1000, 3, 32)
    y = 2 + 16 * pace[:, 0, 0] + 8 * pace[:, 1, 0] + torch.randn(1000)
    data = split(standardised(x, -1), y)
    return learner(path, data, InceptionTime(3, 1), MSELossFlat(), [mae, rmse], bs=64), cycle(15, 1e-2)


class EncoderLayer(nn.Module):
    "A transformer layer with batch norm in place of layer norm."

    def __init__(self, width, heads, inner, drop):
        super().__init__()
        self.attend, self.drop = nn.MultiheadAttention(width, heads, batch_first=True), nn.Dropout(drop)
        self.feed = nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Dropout(drop), nn.Linear(inner, width))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(2))

    def forward(self, x):
        x = self.norms[0]((x + self.drop(self.attend(x, x, x, need_weights=False)[0])).mT).mT
        return self.norms[1]((x + self.drop(self.feed(x))).mT).mT


class Encoder(nn.Module):
    "Embeds `length` vectors, adds learned positions, and returns the flattened output of two transformer layers."

    def __init__(self, n_in, length, width, inner, drop=0.3):
        super().__init__()
        self.embed, self.position = nn.Linear(n_in, width), nn.Parameter(0.02 * torch.randn(length, width))
        self.layers = nn.Sequential(nn.Dropout(drop), *(EncoderLayer(width, 4, inner, drop) for _ in range(2)))

    def forward(self, x):
        return self.layers(self.embed(x.mT) + self.position).flatten(1)


@sound
def series_transformer(path):
    """TST on two noisy classes, with label smoothing and nine tenths of the head's inputs dropped.
    Source: timeseriesAI/tsai, tutorial_nbs/07_Time_Series_Classification_with_Transformers.ipynb"""
    data = gestures(1200, 2, steps=16, noise=4.0)
    mean, std = data.xt.mean((0, 2), keepdim=True), data.xt.std((0, 2), keepdim=True)
    data = data.inputs(lambda x: (x - mean) / std)
    model = nn.Sequential(Encoder(4, 16, 32, 64), nn.GELU(), nn.Dropout(0.9), nn.Linear(16 * 32, 2))
    return learner(path, data, model, LabelSmoothingCrossEntropyFlat(), [RocAucBinary(), accuracy]), cycle(12, 1e-3)


def rocket_features(data, kernels=84):
    "For fixed kernels at several dilations, how often the response passes quantiles taken from the training set."
    weights = torch.where(torch.rand(kernels, 1, 9).argsort(-1) < 3, 2.0, -1.0)
    weights = weights * (torch.rand(kernels, data.xt.shape[1], 1) < 0.6)

    def responses(x):
        return torch.cat([F.conv1d(x, weights, padding="same", dilation=gap) for gap in (1, 2, 3)], 1)

    cuts = responses(data.xt[:16]).transpose(0, 1).flatten(1).quantile(torch.tensor([0.25, 0.5, 0.75]), 1)
    return data.inputs(lambda x: (responses(x)[:, None] > cuts[..., None]).float().mean(-1).flatten(1))


@sound
def series_minirocket(path):
    """A zeroed linear head behind batch norm, on MiniRocket features that are computed once.
    Source: timeseriesAI/tsai, tutorial_nbs/10_Time_Series_Classification_and_Regression_with_MiniRocket.ipynb"""
    data = rocket_features(gestures(1500, 6, noise=1.5)).inputs(partial(standardised, dims=1))
    head = nn.Linear(data.xt.shape[1], 6)
    for values in head.parameters():
        nn.init.zeros_(values)
    return classifier(path, data, nn.Sequential(nn.BatchNorm1d(head.in_features), head)), cycle(10, 3e-4)


class PatchForecaster(nn.Module):
    "PatchTST: each variable is standardised, cut into overlapping patches, forecast by itself and scaled back."

    def __init__(self, history, horizon, patch=12, stride=4):
        super().__init__()
        self.patch, self.stride, patches = patch, stride, (history - patch) // stride + 2
        self.encode, self.head = Encoder(patch, patches, 16, 128), nn.Linear(16 * patches, horizon)

    def forward(self, x):
        mean, std = x.mean(-1, keepdim=True), x.std(-1, keepdim=True)
        padded = F.pad((x - mean) / std, (0, self.stride), mode="replicate")
        patches = padded.flatten(0, 1).unfold(-1, self.patch, self.stride)
        return self.head(self.encode(patches.mT)).unflatten(0, x.shape[:2]) * std + mean


@sound
def series_patch_forecast(path):
    """PatchTST forecasts twelve steps of three variables from sliding windows. Validation targets lie after all
    training targets.
    Source: timeseriesAI/tsai, tutorial_nbs/15_PatchTST_a_new_transformer_for_LTSF.ipynb"""
    windows = torch.stack([series(900) for _ in range(3)]).unfold(1, 60, 1).transpose(0, 1)
    train, valid = windows[:640], windows[640 + 11 :]
    data = Data(*train.split(48, -1), *valid.split(48, -1))
    return learner(path, data, PatchForecaster(48, 12), MSELossFlat(), [mse, mae], bs=16), cycle(6, 2.5e-3)


@sound
def series_fcn_mixup(path):
    """A fully convolutional network with mixup, Ranger and a flat rate that ends in a cosine.
    Source: tcapelle/timeseries_fastai, ucr.py"""
    data = waves(800, 4, 32).scaled().inputs(lambda x: x.mT)
    blocks = [
        nn.Sequential(nn.Conv1d(n_in, n_out, 9, padding=4, bias=False), nn.BatchNorm1d(n_out), nn.ReLU())
        for n_in, n_out in ((1, 16), (16, 32), (32, 16))
    ]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 4))
    opt = partial(ranger, mom=0.9, sqr_mom=0.99, eps=1e-6)

    def fit(learn, cbs):
        learn.fit_flat_cos(15, 3e-3, wd=1e-2, cbs=[MixUp(0.2), *cbs])

    return learner(path, data, model, CrossEntropyLossFlat(), accuracy, bs=32, opt_func=opt), fit
