"""Train on every rank, log one run, and report on some test items. docs/distributed.md has the command lines."""

import sys

import torch
from fastai.basics import (
    Callback,
    CrossEntropyLossFlat,
    DataLoaders,
    FetchPredsCallback,
    Learner,
    accuracy,
    rank_distrib,
)
from sklearn.datasets import load_digits
from torch import nn

from fastai_tbx.all import TensorBoardCallback

x, y = load_digits(return_X_y=True)
rows = list(zip(torch.tensor(x).float() / 16, torch.tensor(y)))
train, valid, test = rows[:1400], rows[1400:1700], rows[1700:]


class Report(Callback):
    "Predict the test items after each epoch, on rank 0 alone."

    order = 20

    def before_fit(self) -> None:
        if rank_distrib() == 0:
            self.learn.add_cb(FetchPredsCallback(dl=self.dls.test_dl(test, with_labels=True)))

    def after_fit(self) -> None:
        if rank_distrib() == 0:
            preds, targets = self.fetch_preds.preds
            print(f"{len(preds)} test items, accuracy {accuracy(preds, targets).item():.2f}")
            self.learn.remove_cb(FetchPredsCallback)


on_gpu = torch.cuda.is_available()
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
learn = Learner(
    DataLoaders.from_dsets(train, valid, bs=32, num_workers=0), model, CrossEntropyLossFlat(), metrics=accuracy
)
with learn.distrib_ctx(sync_bn=on_gpu, cpu=not on_gpu):
    learn.fit_one_cycle(3, 1e-2, cbs=[TensorBoardCallback(sys.argv[1]), Report()])
