"Mistakes that `unshuffled` should name, each with its mended twin."

import pandas as pd
import torch
from fastai.vision.all import MSELossFlat, accuracy
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from cases.kit import (
    Bag,
    classifier,
    column,
    convnet,
    customers,
    cycle,
    dense,
    documents,
    friedman,
    from_torch,
    garment_bytes,
    image_dls,
    learner,
    logit_accuracy,
    mistake,
    steady,
    table_dls,
    torch_learner,
    waves,
)
from cases.parts import small_tabular


@mistake("unshuffled")
def negatives_then_positives(path, wrong):
    "All negative reviews come before all positive ones, and torch's `DataLoader` does not shuffle by default."
    data = documents(classes=2)
    data = data.train_rows(data.yt.argsort()).targets(column)
    model = nn.Sequential(Bag(32), nn.ReLU(), nn.Linear(32, 1))
    learn = torch_learner(path, data, model, nn.BCEWithLogitsLoss(), logit_accuracy, bs=32, shuffle=not wrong)
    return learn, steady(3, 1e-2)


@mistake("unshuffled")
def regression_sorted_by_target(path, wrong):
    "The rows were exported in order of their target, and are trained on in that order."
    data = friedman()
    data = data.train_rows(data.yt[:, 0].argsort())
    model = dense(10, 64, 1, norm=nn.BatchNorm1d)
    return learner(path, data, model, MSELossFlat(), shuffle=not wrong), cycle(5, 1e-2)


@mistake("unshuffled")
def folders_read_in_order(path, wrong):
    "A `DataBlock` with `shuffle=False` reads its images one class folder after the other."
    x, y = garment_bytes(900, (0, 1, 4, 7, 8))
    order = torch.cat([y[:720].argsort(), torch.arange(720, 900)])
    dls = image_dls(path, x[order], y[order].tolist(), shuffle=not wrong)
    return classifier(path, dls, convnet(5)), cycle(3, 1e-2)


@mistake("unshuffled")
def stratified_rows_as_sampler(path, wrong):
    "A stratified split gathers its rows class by class, and the loader keeps that order."
    data = waves()
    rows = [i for label in range(4) for i in (data.yt == label).nonzero()[:, 0].tolist()]
    train = DataLoader(TensorDataset(data.xt, data.yt), 32, sampler=rows if wrong else SubsetRandomSampler(rows))
    model = nn.Sequential(nn.Flatten(), nn.Unflatten(1, (1, 20)), nn.Conv1d(1, 16, 7), nn.ReLU(), dense(224, 4))
    return classifier(path, from_torch(train, DataLoader(TensorDataset(*data.valid), 64)), model), steady(4, 1e-2)


@mistake("unshuffled")
def torch_loader_left_at_its_default(path, wrong):
    "Documents stored topic by topic go into a torch `DataLoader`, which does not shuffle by default."
    data = documents(2500, classes=6)
    model = nn.Sequential(Bag(32), nn.ReLU(), nn.Linear(32, 6))
    data = data.train_rows(data.yt.argsort())
    return torch_learner(path, data, model, nn.CrossEntropyLoss(), accuracy, bs=32, shuffle=not wrong), steady(3, 1e-2)


@mistake("unshuffled")
def table_grouped_by_outcome_not_shuffled(path, wrong):
    "The training rows of a table are grouped by outcome, and shuffling was switched off while debugging."
    df = customers()
    df = pd.concat([df[:1600].sort_values("left"), df[1600:]], ignore_index=True)
    dls = table_dls(path, df, "left")
    dls.train.shuffle = not wrong
    return small_tabular(dls, metrics=accuracy), cycle(4, 1e-2)
