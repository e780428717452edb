"Mistakes that `unnormalized_input` should name, each with its mended twin."

import torch
from fastai.vision.all import SGD, BCEWithLogitsLossFlat
from sklearn import datasets
from torch import nn

from cases.kit import (
    Recurrent,
    binary_masks,
    bundled,
    classifier,
    clusters,
    cycle,
    dense,
    forecasts,
    learner,
    logit_accuracy,
    mistake,
    segmenter,
    series,
    steady,
    torch_learner,
)


@mistake("unnormalized_input")
def raw_measurements_into_tanh(path, wrong):
    "Columns that run into the thousands go unscaled into a tanh network."
    data = bundled(datasets.load_breast_cancer)
    model = dense(30, 32, 16, 2, act=nn.Tanh)
    return classifier(path, data if wrong else data.scaled(), model, bs=16, opt_func=SGD), steady(8, 0.05)


@mistake("unnormalized_input")
def pressure_in_pascals_into_lstm(path, wrong):
    "Readings near 101,000 go into an LSTM as they are."
    data = forecasts(series())
    data = data.inputs(lambda x: 101_000 + 800 * x) if wrong else data
    return torch_learner(path, data, Recurrent(1, cell=nn.LSTM), nn.MSELoss()), cycle(5, 1e-2)


@mistake("unnormalized_input")
def timestamp_column_unscaled(path, wrong):
    "One column holds Unix times, and drowns the standardised ones."
    data = clusters()
    data = data.inputs(lambda x: torch.cat([x, 1.7e9 + 3e7 * torch.rand(len(x), 1)], 1))
    return classifier(path, data if wrong else data.scaled(), dense(21, 48, 4)), cycle(6, 5e-3)


@mistake("unnormalized_input")
def sixteen_bit_scans_left_raw(path, wrong):
    "Sixteen-bit scans go unscaled into a segmenter without normalisation layers."
    data = binary_masks(700)
    data = data.inputs(lambda x: 20_000 + 9000 * x) if wrong else data
    return learner(path, data, segmenter(norm=None), BCEWithLogitsLossFlat(), logit_accuracy, bs=32), cycle(3, 1e-2)
