"Mistakes that `vanishing_gradients` should name, each with its mended twin."

from functools import partial

from fastai.vision.all import SGD
from torch import nn

from cases.kit import (
    classifier,
    clusters,
    cycle,
    dense,
    digits,
    mistake,
    steady,
)


@mistake("vanishing_gradients")
def ten_sigmoid_layers_under_sgd(path, wrong):
    "Ten sigmoid layers are stacked without normalisation, and SGD's gradient dies on its way down."
    model = dense(20, *[32] * (10 if wrong else 1), 4, act=nn.Sigmoid)
    return classifier(path, clusters(), model, opt_func=partial(SGD, mom=0.9)), steady(5, 0.1)


@mistake("vanishing_gradients")
def deep_plain_network_by_sgd(path, wrong):
    "Sixteen plain layers, with torch's default initialisation and no normalization."
    model = dense(*[64] * 17, 10, norm=None if wrong else nn.BatchNorm1d)
    return classifier(path, digits(), model, bs=32, opt_func=partial(SGD, mom=0.9)), cycle(4, 3e-2)
