"""`checkup` works on any learner that fits, and leaves the process as it was."""

import gc
import random
import sys
from functools import partial

import numpy as np
import pytest
import torch
from fastai.basics import (
    Callback,
    CrossEntropyLossFlat,
    DataLoaders,
    Datasets,
    ItemTransform,
    Learner,
    TfmdDL,
    set_seed,
)
from fastai.callback.mixup import MixUp
from fastai.callback.schedule import ParamScheduler
from fastai.callback.training import BnFreeze, GradientAccumulation
from helpers import CpuAmp, board, digits, fingerprint, mlp
from torch import nn
from torch.utils import data
from zoo import ZOO

from fastai_tbx.all import TrainSetMetrics, checkup, export_graph

X = torch.randn(192, 8, generator=torch.Generator().manual_seed(0))
Y = (X[:, :3] + X.roll(1, 0)[:, :3]).argmax(1)
ROWS = list(zip(X, Y))
GLOBAL = np.random.default_rng(0)


def learner(train, valid=None, model=None, **kwargs):
    dls = train if isinstance(train, DataLoaders) else DataLoaders(train, valid or data.DataLoader(ROWS[96:], 16))
    model = model or nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    return Learner(dls, model, CrossEntropyLossFlat(), **kwargs)


@pytest.mark.parametrize("fails", [False, True])
def test_autocast_is_left_as_it_was_and_later_fits_learn(fails):
    def fit(check):
        learn = digits(n=200, cbs=CpuAmp("bf16"))
        if check and fails:
            with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
                checkup(Learner(learn.dls, nn.Sequential(nn.Flatten(0), *mlp()), learn.loss_func, cbs=CpuAmp("bf16")))
        elif check:
            checkup(learn, strict=True)
        assert not torch.is_autocast_enabled("cpu")
        set_seed(1)
        learn.fit(2, 1e-2)
        return fingerprint(learn)

    assert fit(check=False) == fit(check=True)


class Noisy:
    def __init__(self, part, draw):
        self.part, self.draw, self.reads = part, draw, 0

    def __len__(self):
        return 96

    def __getitem__(self, index):
        self.reads += 1
        return X[self.part + index] + self.draw() / 10 + self.reads / 1e4, Y[self.part + index]


def noisy(make_draw):
    draw = make_draw()
    return DataLoaders.from_dsets(Noisy(0, draw), Noisy(96, draw), bs=16, num_workers=0)


def jittered():
    generator = np.random.default_rng(0)

    class Jitter(ItemTransform):
        calls = 0

        def encodes(self, item):
            self.calls += 1
            return item[0] + generator.random() / 10 + self.calls / 1e4, item[1]

        def decodes(self, item):
            self.calls += 1
            return item

    sets = Datasets(range(192), [[X.__getitem__], [Y.__getitem__]], splits=[list(range(96)), list(range(96, 192))])
    return sets.dataloaders(16, num_workers=0, after_item=[Jitter()])


STATEFUL = {
    "the random module": partial(noisy, lambda: random.random),
    "its own generator": partial(noisy, lambda: np.random.default_rng(0).random),
    "a global generator": partial(noisy, lambda: lambda: GLOBAL.random()),
    "a transform's closure": jittered,
}


@pytest.mark.parametrize("name", STATEFUL)
def test_reading_and_decoding_items_change_no_later_batch(name, run):
    def fit(ours):
        set_seed(0)
        GLOBAL.bit_generator.state = np.random.default_rng(0).bit_generator.state
        learn, tb = learner(STATEFUL[name]()), board(run)
        if ours:
            checkup(learn, strict=True), export_graph(learn, run / "graph")
        learn.fit(2, cbs=[tb, TrainSetMetrics(strict=True)] * ours)
        if ours:
            tb.item_losses.show(2)
        learn.fit(1)
        return fingerprint(learn)

    assert fit(ours=True) == fit(ours=False)


class Batches:
    "A loader of the user's own."

    def __len__(self):
        return 6

    def __iter__(self):
        return iter(data.DataLoader(ROWS[:96], 16))


class Reversed(TfmdDL):
    def __init__(self, rows):
        super().__init__(rows, bs=16, num_workers=0)

    def get_idxs(self):
        return list(range(self.n))[::-1]


def halves(start):
    return data.DataLoader(ROWS, 16, sampler=data.SubsetRandomSampler(range(start, start + 96)))


def scripted():
    return learner(data.DataLoader(ROWS[:96], 16), model=torch.jit.script(learner([]).model))


SOUND = {
    "scripted": scripted,
    "a dropped batch of one": lambda: learner(data.DataLoader(ROWS[:65], 64, shuffle=True, drop_last=True)),
    "fastai's dropped batch of one": lambda: learner(DataLoaders.from_dsets(ROWS[:65], ROWS[96:], num_workers=0)),
    "split by samplers": lambda: learner(halves(0), halves(96)),
    "a batch sampler": lambda: learner(data.DataLoader(ROWS, batch_sampler=np.arange(96).reshape(6, 16).tolist())),
    "ready batches": lambda: learner(data.DataLoader([(X[:48], Y[:48]), (X[48:96], Y[48:96])], None)),
    "a list": lambda: learner(list(Batches()), cbs=Callback(before_batch=lambda cb: cb.x.mul_(2))),
    "a class of the user's": lambda: learner(Batches()),
    "a subclass of fastai's": lambda: learner(Reversed(ROWS[:96]), Reversed(ROWS[96:])),
    "lazy": lambda: learner(Batches(), model=nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 3))),
    "persistent workers": lambda: learner(
        data.DataLoader(ROWS, 16, sampler=range(96), num_workers=1, persistent_workers=True)
    ),
    "fastai's callbacks": lambda: learner(Batches(), cbs=[MixUp(), GradientAccumulation(32), BnFreeze()]),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", SOUND)
def test_a_learner_that_fits_is_checked_and_then_fits_the_same(name):
    def fit(check):
        set_seed(0)
        learn = SOUND[name]()
        if check:
            found = checkup(learn, strict=True)
            assert found == [] and {"output_mismatch", "not_optimized", "leakage"} <= set(found.checked)
        learn.fit(1)
        return fingerprint(learn)

    assert fit(check=True) == fit(check=False)


def test_nothing_is_raised_when_a_unets_twin_is_collected(tmp_path, monkeypatch):
    raised, learn = [], ZOO["segmentation"](tmp_path)
    monkeypatch.setattr(sys, "unraisablehook", raised.append)
    checkup(learn, strict=True)
    gc.collect()
    assert raised == [] and all(hook.hook.id in hook.hook.hooks_dict_ref() for hook in learn.model.sfs)


HISTORY = []


class Logger(Callback):
    def before_fit(self):
        (self.path / "losses.csv").write_text("loss\n")

    def after_loss(self):
        with (self.path / "losses.csv").open("a") as file:
            print(self.loss.item(), file=file)


class ScalingLogger(Logger):
    def before_batch(self):
        self.learn.xb = (self.x / 1600,)


class Collector(Callback):
    outputs = []

    def after_pred(self):
        self.outputs.append(self.pred)


def schedule(position):
    HISTORY.append(position)
    return 1e-3


def test_callbacks_that_log_or_schedule_are_left_out_and_one_that_shapes_takes_part(tmp_path):
    noting = Callback(after_loss=lambda cb: HISTORY.append(cb.loss))
    cbs = [Logger(), ScalingLogger(), Collector(), noting, ParamScheduler({"lr": schedule})]
    learn = digits(scale=100, path=tmp_path, cbs=cbs)
    assert checkup(learn, strict=True) == [] and (list(tmp_path.iterdir()), HISTORY, Collector.outputs) == ([], [], [])
    assert [finding.kind for finding in checkup(learn.remove_cb(ScalingLogger))] == ["unnormalized_input"]


def test_a_callback_that_shapes_and_logs_at_once_is_not_run_and_nothing_is_claimed():
    class Penalty(Callback):
        def after_loss(self):
            HISTORY.append(penalty := self.pred.square().mean())
            self.learn.loss_grad += penalty

    with pytest.warns(UserWarning, match="Penalty shapes the batches, but .* checked nothing"):
        found = checkup(digits(cbs=Penalty()))
    assert (found, found.checked, HISTORY) == ([], [], []) and "output_mismatch" in found.lacking


def test_a_learner_that_needs_what_was_left_out_gets_a_warning_and_no_error(tmp_path):
    class Prepared(Callback):
        def before_fit(self):
            self.divisor = (self.path / "started").write_text("16 or so") * 2

        def before_batch(self):
            self.learn.xb = (self.x / self.divisor,)

    learn = digits(path=tmp_path, cbs=Prepared())
    with pytest.warns(UserWarning, match="Without the parts of Prepared .* checked nothing"):
        assert checkup(learn).checked == [] and not list(tmp_path.iterdir())
    learn.fit(1)
