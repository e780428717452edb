"""An extra forward runs on a twin, and the fit's data and schedules are never used again."""

import gc
import itertools
import os
import random
import threading
import tracemalloc
from argparse import Namespace
from collections import deque

import numpy as np
import pytest
import torch
from fastai.basics import Callback, DataLoaders, Learner, set_seed
from fastai.callback.hook import hook_outputs
from fastai.callback.schedule import ParamScheduler
from helpers import Board, board, digits, fingerprint, mlp, tensor_learner
from torch import nn
from torch.utils import data
from torch.utils._python_dispatch import TorchDispatchMode

from fastai_tbx._twin.copying import Copier
from fastai_tbx._twin.twin import twin_of
from fastai_tbx.all import TensorBoardCallback, TrainSetMetrics, read_run

pytestmark = pytest.mark.quick


class Holds(nn.Linear):
    def __init__(self, held, during=lambda model: None):
        super().__init__(64, 10)
        self.held, self.during = held, during

    def forward(self, x):
        self.during(self)
        return super().forward(x)


REPLAY = deque()


def in_another_thread(_):
    thread = threading.Thread(target=lambda: REPLAY.append(len(REPLAY)))
    thread.start()
    thread.join()


def test_what_another_thread_adds_during_an_extra_forward_stays(run):
    REPLAY.clear()
    digits(lambda: Holds(REPLAY, in_another_thread), n=32, n_valid=0).fit(2, cbs=board(run))
    assert list(REPLAY) == list(range(2 * 4 + 2 * 2 + 2))  # the real batches, the samples, and the checks


def test_held_data_is_neither_copied_nor_written(tmp_path, run):
    path = tmp_path / "table"
    with path.open("wb") as file:
        file.truncate(2**28)
    held = np.memmap(path, "f4"), {i: i for i in range(10**6)}
    digits(n_valid=0).fit(1, cbs=board(tmp_path / "warm"))
    tracemalloc.start()
    digits(lambda: Holds(held), n_valid=0).fit(1, cbs=board(run))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23 and os.stat(path).st_blocks == 0 and Board(run).steps("Sample results") == [6]


def test_a_copy_does_not_grow_with_nested_containers():
    copier = Copier()
    copier.whole(Holds({i: [[] for _ in range(1000)] for i in range(1000)}))
    assert len(copier.copies) < 110_000


@pytest.mark.parametrize(
    "write",
    [
        lambda model: model.held.add_(1),
        lambda model: model.held[5:].fill_(1),
        lambda model: torch.add(model.held, 1, out=model.held),
        lambda model: torch._foreach_add_([model.held.data], 1),
    ],
)
def test_a_write_to_a_large_tensor_reaches_the_twin_alone(write):
    learn = digits(lambda: Holds(torch.zeros(2**22), write))
    with twin_of(learn) as twin:
        assert twin.model.held.data_ptr() == learn.model.held.data_ptr()
        twin.predict((torch.ones(1, 64),))
        assert twin.model.held[-1] == 1
    assert not learn.model.held.any() and learn.model.held._version == 0


def test_an_input_is_not_overwritten():
    x = -torch.ones(1, 64)
    with twin_of(digits(lambda: nn.Sequential(nn.ReLU(inplace=True), mlp()))) as twin:
        twin.predict((x,))
    assert (x == -1).all()


def test_locks_files_and_closures_over_the_model(tmp_path):
    def build():
        model = Holds((threading.Lock(), (tmp_path / "log").open("w")))
        model.calls, model.during = 0, lambda _: setattr(model, "calls", model.calls + 1)
        return model

    learn = digits(build)
    with twin_of(learn) as twin:
        twin.predict((torch.ones(1, 64),))
    assert (twin.model.calls, learn.model.calls, learn.model.held[1].closed) == (1, 0, False)
    learn.model.held[1].close()


def test_a_model_that_cannot_be_copied_gets_a_warning_for_each_thing_that_is_lost(run):
    chain = []
    for _ in range(5000):
        chain = [chain]
    with pytest.warns(UserWarning, match="failed at step .*RecursionError") as caught:
        digits(lambda: Holds(chain), n_valid=0).fit(2, cbs=TensorBoardCallback(run))
    assert [str(warning.message).split()[1] for warning in caught] == ["check", "check", "failed"]  # the last: samples
    assert len(Board(run).steps("raw_loss")) == 12


def test_the_models_own_hooks_fire_on_the_twin_and_no_others(capsys):
    learn, seen, x = digits(), [], torch.rand(2, 64)
    nn.utils.spectral_norm(learn.model[0])
    learn.model[0].register_forward_hook(lambda module, args, output: output * 2)
    expected = learn.model.eval()(x)
    learn.model[1].register_forward_hook(lambda *_: seen.append(1))
    learn.model[1].register_forward_hook(lambda *_: print("called"))
    with hook_outputs([learn.model[3]]) as hooks, twin_of(learn) as twin:
        assert twin.predict((x,)).equal(expected)
        assert (seen, hooks.stored[0], capsys.readouterr().out) == ([], None, "")


def test_a_librarys_hooks_on_its_own_model_fire_on_the_twin():
    "As when transformers gathers hidden states. Here the library is `json`."
    hidden = type("Hidden", (nn.Linear,), {"__module__": "json"})

    def gather(module, args, output):
        REPLAY.append(module)

    gather.__module__ = "json.hooks"
    for kind, fired in (hidden, 1), (nn.Linear, 0):
        REPLAY.clear()
        (model := kind(2, 2)).register_forward_hook(gather)
        Copier().whole(model)(torch.ones(2))
        assert len(REPLAY) == fired


def test_a_hook_that_removes_itself_when_it_is_collected():
    class Saved:
        def __init__(self, module):
            self.handle = module.register_forward_hook(self.save)

        def save(self, module, args, output):
            self.output = output

        def __del__(self):
            self.handle.remove()

    model = nn.Linear(2, 2)
    model.saved = Saved(model)
    copied = Copier().whole(model)
    assert copied(torch.ones(2)) is copied.saved.output and not hasattr(model.saved, "output")
    del copied
    gc.collect()
    assert model(torch.ones(2)) is model.saved.output


@pytest.mark.skipif(not hasattr(TorchDispatchMode, "supports_higher_order_operators"), reason="this torch hides it")
def test_a_branch_that_torch_takes():
    class Branching(nn.Linear):
        def forward(self, x):
            return torch.cond(x.sum() > 0, torch.ones_like, torch.zeros_like, (super().forward(x),))

    with twin_of(digits(lambda: Branching(64, 10))) as twin:
        assert twin.predict((torch.ones(1, 64),)).all()


def test_a_counter_in_the_models_arguments_is_the_twins_own():
    learn = digits(lambda: Holds(Namespace(step=0), lambda model: setattr(model.held, "step", 1)))
    with twin_of(learn) as twin:
        twin.predict((torch.ones(1, 64),))
    assert (twin.model.held.step, learn.model.held.step) == (1, 0)


class Augmented(data.Dataset):
    def __init__(self):
        self.x, self.rng = torch.randn(32, 64), np.random.default_rng(0)

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return self.x[index] + self.rng.normal(), index % 10


class Stream(data.IterableDataset):
    def __init__(self):
        self.source = zip(torch.randn(200, 64), itertools.cycle(range(10)))

    def __len__(self):
        return 32

    def __iter__(self):
        return itertools.islice(self.source, 32)


def after_a_fit_on(dataset, *cbs):
    set_seed(0)
    learn = Learner(DataLoaders(data.DataLoader(dataset(), 8), []), mlp(), nn.CrossEntropyLoss())
    with learn.no_bar(), learn.no_logging():
        learn.fit(2, cbs=cbs)
    return fingerprint(learn)["weights and buffers"]


@pytest.mark.parametrize("dataset", [Augmented, Stream])
def test_a_dataset_with_state_trains_the_same(dataset, run):
    asked = [TrainSetMetrics()] * (dataset is Augmented)
    assert after_a_fit_on(dataset, board(run, projector=True), *asked) == after_a_fit_on(dataset)
    assert Board(run).steps("Sample results") == [4, 8] and (run / "00008/default/tensors.tsv").exists()


def test_train_set_metrics_refuses_a_stream():
    with pytest.raises(ValueError, match="stream"):
        after_a_fit_on(Stream, TrainSetMetrics())


def test_a_users_schedule_is_not_called_and_its_peak_is_found(run):
    def fit(*cbs):
        (learn := digits()).fit(2, cbs=[ParamScheduler({"lr": lambda _: random.uniform(0.01, 0.02)}), *cbs])
        return fingerprint(learn), max(learn.recorder.hps["lr"])

    (expected, peak), (actual, _) = fit(), fit(board(run))
    assert actual == expected and read_run(run).hparams["lr"] == pytest.approx(peak, rel=1e-5)


def test_samples_use_the_batch_as_the_model_received_it(run):
    class TwoViews(nn.Linear):
        def forward(self, a, b):
            return super().forward(a - b)

    views, calls = Callback(before_batch=lambda cb: setattr(cb.learn, "xb", (cb.x, cb.x.flip(1)))), []
    x = torch.arange(6.0).repeat(16, 1)
    learn = tensor_learner(x, torch.zeros(16), TwoViews(6, 1), 0, loss_func=nn.L1Loss(), cbs=views)
    learn.model.register_forward_hook(lambda *_: calls.append(1))
    learn.fit(1, cbs=board(run))
    assert len(calls) == 2
    assert Board(run).tables("Sample results")[0][0]["prediction"] == f"{learn.model(x[0], x[0].flip(0)).item():.4g}"
