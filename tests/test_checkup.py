"""`checkup` works on any learner that fits, and leaves the process as it was."""

import gc
import io
import logging
import random
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import fastai
import fastcore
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
    before_batch_cb,
    set_seed,
)
from fastai.callback.mixup import MixUp
from fastai.callback.schedule import ParamScheduler
from fastai.callback.training import BnFreeze, GradientAccumulation
from helpers import CpuAmp, board, digits, fingerprint, mlp, python
from torch import nn
from torch.utils import data
from zoo import ZOO

from fastai_tbx._observe.kinds import is_users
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


class InPlace(data.Dataset):
    "It changes the items that it holds, which are too many to copy."

    def __init__(self, hold):
        self.x, self.y = hold(np.random.randn(12_000, 64).astype("f4")), np.random.randint(3, size=12_000)

    def __len__(self):
        return 96

    def __getitem__(self, index):
        x = (self.x["train"] if isinstance(self.x, dict) else self.x)[index]
        x *= 0.9
        return torch.as_tensor(x)[:8].add_(0.1), self.y[index]


def in_place(hold):
    return lambda: learner(data.DataLoader(InPlace(hold), 16))


class Distilling(Callback):
    "With a teacher on the learner, unlabelled items of its own, and a look at the dataset."

    def __init__(self):
        self.unlabelled = TfmdDL(ROWS, bs=16, shuffle=True, num_workers=0)

    def after_create(self):
        self.learn.teacher, self.learn.gaps = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 3)), []

    def before_fit(self):
        self.weight, self.batches = self.dls.train.dataset.tensors[0].std(), iter(self.unlabelled)

    def after_loss(self):
        x, _ = next(self.batches)
        self.teacher[1].weight.data.mul_(0.9)
        self.gaps.append(gap := (self.teacher(x).detach() - self.model(x)).square().mean())
        self.learn.loss_grad = self.loss_grad + self.weight * gap / len(self.gaps)


@before_batch_cb
def widen(cb, xb, yb):
    return (xb[0].repeat(1, 2),), yb


SOUND = {
    "an array changed in place": in_place(lambda x: x),
    "a dict of arrays": in_place(lambda x: {"train": x}),
    "a list of arrays": in_place(list),
    "a list of tensors": in_place(lambda x: list(torch.from_numpy(x))),
    "a teacher": lambda: learner(data.DataLoader(data.TensorDataset(X[:96], Y[:96]), 16), cbs=Distilling()),
    "a decorated function": lambda: learner(Batches(), model=nn.Linear(16, 3), cbs=widen),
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


@pytest.mark.filterwarnings("error:.*could not take part")
def test_a_callback_that_sets_a_layers_mode_takes_part_or_is_named_beside_the_findings():
    def pairs(before_batch):
        return learner(data.DataLoader(ROWS[:96], 2, shuffle=True), cbs=Callback(before_batch=before_batch))

    assert checkup(pairs(lambda cb: cb.model[1].eval())) == []
    with pytest.warns(UserWarning, match="Callback could not take part as in a fit, where the findings may differ"):
        found = checkup(pairs(lambda cb: HISTORY.append(cb.model[1].eval())))
    assert [finding.kind for finding in found] == ["tiny_batch"] and not HISTORY


class Tracker:
    def log(self, value):
        HISTORY.append(value)


class Meter:
    def note(self, value):
        self.last = value


METER, TEACHER, LOG = Meter(), nn.BatchNorm1d(10), logging.getLogger(__name__)
TRACES = {
    "a global list": lambda cb: HISTORY.append(cb.loss),
    "a global object": lambda cb: METER.note(cb.loss),
    "a global model's statistics": lambda cb: TEACHER(cb.pred),
    "an object that logs": lambda cb: cb.tracker.log(cb.loss),
    "a logger": lambda cb: LOG.warning(cb.loss),
    "a stream": lambda cb: print(cb.loss, file=cb.stream),
    "an iterator": lambda cb: next(cb.unlabelled),
    "an iterator on the learner": lambda cb: next(cb.learn.extra),
    "a library": lambda cb: shutil.rmtree(cb.path / "old"),
}


@pytest.mark.parametrize("trace", TRACES)
def test_a_callback_that_shapes_and_leaves_a_trace_is_not_run_and_nothing_is_claimed(trace, tmp_path):
    class Penalty(Callback):
        other = TRACES[trace]

        def after_loss(self):
            self.learn.loss_grad += self.other() is None

    learn = digits(cbs=(cb := Penalty()), path=tmp_path)
    cb.tracker, cb.stream, cb.unlabelled, learn.extra = Tracker(), io.StringIO(), iter(X), iter(X)
    with pytest.warns(UserWarning, match="Penalty shapes the batches, but .* checked nothing"):
        found = checkup(learn)
    assert (found, found.checked, HISTORY) == ([], [], []) and "output_mismatch" in found.lacking


def test_what_a_rehearsal_lacks_is_not_raised_as_the_users_error():
    class Annealed(Callback):
        def after_loss(self):
            self.learn.loss_grad *= 1 + len(self.recorder.losses)

    seen = {}
    hooked = digits(loss_func=lambda pred, y: nn.functional.cross_entropy(seen.pop("logits"), y))
    hooked.model.register_forward_hook(lambda module, args, output: seen.update(logits=output) or print(end=""))
    for learn, cause in (digits(cbs=Annealed()), "Annealed"), (hooked, "the model's hooks"):
        with pytest.warns(UserWarning, match=f"perhaps because {cause} could not .* checked nothing"):
            assert checkup(learn).checked == []
        learn.fit(1)


def test_a_learner_that_needs_what_was_left_out_gets_a_warning_and_no_error(tmp_path):
    class Prepared(Callback):
        def before_fit(self):
            self.divisor = (self.path / "started").write_text("16 or so") * 2

        def before_batch(self):
            self.learn.xb = (self.x / self.divisor,)

    learn = digits(path=tmp_path, cbs=Prepared())
    with pytest.warns(UserWarning, match="perhaps because Prepared .* checked nothing"):
        assert checkup(learn).checked == [] and not list(tmp_path.iterdir())
    learn.fit(1)


def test_fastai_may_lie_outside_site_packages(tmp_path):
    for library in (fastai, fastcore):
        (tmp_path / library.__name__).symlink_to(library.__path__[0])
    code = """
import sys
sys.path[:0] = sys.argv[1:]
import fastai, helpers, torch
from fastai_tbx.all import checkup
learn = helpers.digits(n=400)
learn.model.append(torch.nn.Softmax(1))
print(fastai.__file__.startswith(sys.argv[1]), *[finding.kind for finding in checkup(learn)])
"""
    done = python(code, tmp_path, Path(__file__).parent)
    assert done.stdout.split() == ["True", "output_mismatch"], done.stderr


def test_a_library_in_any_folder_is_told_from_the_users_code_beside_it(tmp_path, monkeypatch):
    files = {"targeted": "targeted/__init__.py", "lone": "lone.py", "beside": "beside.py", "geted": "geted/__init__.py"}
    (tmp_path / "targeted-1.dist-info").mkdir()
    (tmp_path / "targeted-1.dist-info/RECORD").write_text("targeted/__init__.py,,\nlone.py,,\n")
    for name, file in files.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__file__=str(tmp_path / file)))
    assert [name for name in files if is_users(f"{name}.part")] == ["beside", "geted"]
