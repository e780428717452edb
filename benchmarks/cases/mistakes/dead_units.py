"Mistakes that `dead_units` should name, each with its mended twin."

from fastai.basics import MSELossFlat
from torch import nn

from cases.kit import classifier, cycle, dense, digits, friedman, learner, mistake, steady


@mistake("dead_units")
def biases_start_far_below_zero(path, wrong):
    "All but two units of a layer start with a bias that no input can overcome."
    model = dense(64, 64, 64, 10)
    nn.init.constant_(model[3].bias[2:], -9.0 if wrong else 0.0)
    return classifier(path, digits(), model, bs=32), cycle(4, 3e-3)


@mistake("dead_units")
def regressor_with_a_silent_layer(path, wrong):
    "A regressor's only hidden layer starts with large negative biases."
    model = dense(10, 64, 1)
    nn.init.constant_(model[1].bias, -9.0 if wrong else 0.0)
    return learner(path, friedman(), model, MSELossFlat()), cycle(4, 3e-3)


@mistake("dead_units diverging")
def high_rate_kills_units(path, wrong):
    "A deep ReLU network with no normalization is trained at a rate that silences most of it."
    return classifier(path, digits(), dense(64, 64, 64, 64, 10), bs=32), steady(4, 0.4 if wrong else 3e-3)
