"Mistakes that `tiny_batch` should name, each with its mended twin."

import numpy as np
from fastai.tabular.all import tabular_learner
from fastai.vision.all import (
    GradientAccumulation,
    accuracy,
    rmse,
)
from torch import nn

from cases.kit import (
    classifier,
    conv_body,
    cycle,
    dense,
    digits,
    friedman,
    garments,
    houses,
    mistake,
    standardised,
    table_dls,
    torch_learner,
)


@mistake("tiny_batch")
def accumulation_does_not_help_batchnorm(path, wrong):
    "Gradients are accumulated to 32 rows, but BatchNorm still sees two at a time."
    cbs = [GradientAccumulation(32)] if wrong else []
    model = dense(64, 48, 48, 10, norm=nn.BatchNorm1d)
    data = digits().train_rows(slice(500))
    return classifier(path, data, model, bs=2 if wrong else 32, cbs=cbs), cycle(3, 1e-2)


@mistake("tiny_batch")
def pooled_branch_with_batchnorm(path, wrong):
    "After global pooling, a `BatchNorm2d` has two values per channel in a batch of two."
    pooled = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32), nn.ReLU())
    model = nn.Sequential(conv_body(), pooled, nn.Flatten(), nn.Linear(32, 4))
    data = garments(1000, (0, 1, 7, 8)).train_rows(slice(320))
    return torch_learner(path, data, model, nn.CrossEntropyLoss(), accuracy, bs=2 if wrong else 16), cycle(3, 1e-2)


@mistake("tiny_batch")
def tabular_batches_of_three(path, wrong):
    "A tabular regression, with its three BatchNorm layers, is trained on three rows at a time."
    df = houses(450)
    df["price"] = standardised(np.log(df.price))
    dls = table_dls(path, df, "price", bs=3 if wrong else 32, val_bs=128)
    return tabular_learner(dls, [32, 16], metrics=rmse), cycle(3, 2e-2)


@mistake("tiny_batch")
def regression_two_rows_at_a_time(path, wrong):
    "A regressor with `BatchNorm1d` trains on batches of two rows."
    model = dense(10, 32, 1, norm=nn.BatchNorm1d)
    return torch_learner(path, friedman(500), model, nn.MSELoss(), rmse, bs=2 if wrong else 16), cycle(2, 2e-2)
