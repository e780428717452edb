"""What a step costs, in counts. Times belong to the benchmarks."""

import itertools
import math
import re
import time
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from fastai.basics import CancelBatchException, DataLoaders, Learner, accuracy
from fastai.callback.training import GradientAccumulation
from helpers import At, Board, CpuAmp, bare, board, digits, net, vectors
from torch import nn
from torch.utils.data import DataLoader
from zoo import ZOO

from fastai_tbx._events.event_file import EventFile
from fastai_tbx._events.outcomes import Baseline
from fastai_tbx.all import (
    ActivationStats,
    NonFiniteWatch,
    ParameterStats,
    Probe,
    TensorBoardCallback,
    Throughput,
    read_run,
)
from fastai_tbx.probes import throughput

READOUTS = [
    "item",
    "tolist",
    "numpy",
    "cpu",
    "__float__",
    "__int__",
    "__bool__",
    "__index__",
    "__array__",
    "__dlpack__",
    "nonzero",
]


def transfers(learn, monkeypatch, *cbs):
    "The times in each step that a tensor's values are read, which on a GPU would each wait for the device."
    counts, step = Counter(), [0]

    def counting(original):
        def method(tensor, *args, **kwargs):
            on_host = tensor is vars(learn).get("smooth_loss")
            counts[step[0]] += learn.training and not on_host and type(tensor) is torch.Tensor
            return original(tensor, *args, **kwargs)

        return method

    with monkeypatch.context() as patch:
        patch.setattr("fastai_tbx._stats.reductions.HOST", None)  # so that the host takes no short cut
        for name in READOUTS:
            patch.setattr(torch.Tensor, name, counting(getattr(torch.Tensor, name)))
        learn.fit(
            2, cbs=[*cbs, At("before_batch", None, lambda learn: step.__setitem__(0, learn.train_iter + 1), order=-99)]
        )
    return counts


@pytest.mark.parametrize("name, half", [("plain_torch", False), ("plain_torch", True), ("text_cls", False)])
def test_without_cuda_a_step_reads_its_loss_and_a_sampled_one_also_all_the_rest_at_once(
    name, half, tmp_path, run, monkeypatch
):
    def count(*cbs):
        learn = ZOO[name](tmp_path)
        loss_func = learn.loss_func
        learn.loss_func = lambda *args: loss_func(*args).as_subclass(torch.Tensor)
        return transfers(learn, monkeypatch, *cbs, *[CpuAmp(init_scale=4.0)] * half)

    without, ours = count(), count(board(run, every=5))
    assert [ours[step] - without[step] for step in (2, 3, 5, 6, 7)] == [1, 1, 1, 2, 1]


def test_all_probes_fetch_in_one_transfer(run, monkeypatch):
    class Fetching(Probe):
        run_valid = False

        def after_batch(self):
            self.fetch([self.pred.detach().half(), self.y], lambda pred, y: self.log({f"y{id(self)}": y.sum()}))

    def count(*probes):
        return transfers(digits(), monkeypatch, bare(run / str(len(probes)), *probes, every=1))[3]

    probes, sums = [Fetching(), ParameterStats(), ActivationStats(is_forward=False), Fetching()], []
    assert count(*probes) == count() + 1
    digits().fit(2, cbs=At("after_batch", None, lambda learn: sums.append(learn.y.sum().item())))
    assert Board(run / "4").values(f"y{id(probes[0])}") == sums


def test_an_error_after_a_fetch_is_one_warning_and_spares_the_other_probes(run):
    class Broken(Probe):
        def after_batch(self):
            self.fetch([self.loss], lambda loss: 1 / 0)

    with pytest.warns(UserWarning, match="Broken failed at step 1") as caught:
        digits().fit(1, cbs=TensorBoardCallback(run, probes=[Broken(), ParameterStats()]))
    assert len(caught) == 1 and Board(run).steps("grad_norm/total") == [1, 4]


class Anything(nn.Linear):
    def forward(self, x):
        return self.weight.sum()


def time_first(rows):
    return torch.zeros(7, len(rows)), torch.zeros(7, len(rows))


def listed(rows):
    return [torch.zeros(3, 2, 2) for _ in rows], torch.zeros(len(rows))


@pytest.mark.parametrize(
    "dl, counts",
    [
        (DataLoader(range(10), 4, collate_fn=time_first), [4, 4, 2]),
        (DataLoader(range(10), 4, collate_fn=listed, drop_last=True), [4, 4]),
        ([listed(range(5)), listed(range(2))], [5, 2]),
        ([(torch.zeros(7, 4), torch.zeros(4))], None),
    ],
)
def test_samples_per_s_counts_items_or_is_left_out(dl, counts, run, monkeypatch):
    monkeypatch.setattr(throughput, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    learn = Learner(DataLoaders(dl, []), Anything(1, 1), lambda pred, y: pred)
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, cbs=bare(run, Throughput(), every=1))
    seen = Board(run)
    assert (seen.values("speed/samples_per_s") if "speed/samples_per_s" in seen.tags else None) == counts
    assert len(seen.steps("speed/data_wait")) == len(dl)


def test_a_step_is_one_write(run, monkeypatch):
    writes, append = [], EventFile._append
    monkeypatch.setattr(EventFile, "_append", lambda *args: (writes.append(cb.step), append(*args)))
    digits().fit(1, cbs=[CpuAmp(init_scale=4.0), cb := board(run, every=2)])
    assert (writes.count(2), writes.count(3)) == (1, 1)


def test_hooks_are_on_only_for_sampled_steps(run):
    learn, hooked = digits(), []
    learn.model.register_forward_hook(lambda *_: hooked.append(bool(nn.modules.module._global_forward_hooks)))
    learn.fit(1, cbs=bare(run, ActivationStats(), ParameterStats()))
    assert hooked == [True, False, False, True, False, False]


def test_throughput_accounts_for_the_time_between_its_points(run):
    learn, marks, slept = digits(n=16 + 80), [], []

    def slow(batch):
        start = time.perf_counter()
        time.sleep(0.02)
        slept.append(time.perf_counter() - start)
        return batch

    learn.dls.train.before_batch = slow
    clocks = [At("after_batch", None, lambda _: marks.append(time.perf_counter()), order) for order in (50.5, 52)]
    learn.fit(1, cbs=[bare(run, Throughput(), every=9), *clocks])
    seen = Board(run)
    seconds = 9 * 8 / seen.values("speed/samples_per_s")[1]
    assert marks[-2] - marks[1] <= seconds <= marks[-1] - marks[0]
    assert sum(slept[-9:]) <= seen.values("speed/data_wait")[1] * seconds < seconds
    assert seen.values("speed/peak_memory_mb")[0] > 100


def logged(run):
    "All that the run holds, apart from times and the set-up."
    held = read_run(run)
    scalars = held.scalars[~held.scalars.tag.str.startswith("speed/")]
    facts = [repr(fact) for fact in held._facts if not re.search("Times|Loader|Recipe", fact[1])]
    return scalars.iloc[:, :3].to_csv(index=False), facts, list(held.text.text), held._pictures


def long_fit():
    return vectors(net(nn.BatchNorm1d(32), nn.ReLU()), n=2600, bs=24, metrics=accuracy)


@pytest.mark.parametrize("cbs", [list, lambda: [GradientAccumulation(100), CpuAmp(init_scale=2.0**20)]])
def test_the_batches_on_which_probes_rest_lose_nothing(cbs, run, monkeypatch):
    rested = []
    watcher = At(
        "before_batch", None, lambda learn: rested.append((fit := learn.tensor_board._fit).table != fit.handlers)
    )
    long_fit().fit(3, cbs=[board(run / "resting"), watcher, *cbs()])
    monkeypatch.setattr("fastai_tbx._loop.fit._OPENING", math.inf)
    long_fit().fit(3, cbs=[board(run / "awake"), *cbs()])
    assert logged(run / "resting") == logged(run / "awake") and sum(rested) > 100


def changing(name, values):
    "Sets an attribute of the `TensorBoardCallback` before some of the batches."
    return [
        At("before_batch", step, lambda learn, value=value: setattr(learn.tensor_board, name, value), order=0)
        for step, value in values.items()
    ]


@pytest.mark.parametrize("name, values", [("every", {142: 1, 150: None}), ("run", {20: False, 24: True})])
def test_resting_probes_follow_a_change_of_settings_at_once(name, values, run, monkeypatch):
    long_fit().fit(2, cbs=[board(run / "resting"), *changing(name, values)])
    monkeypatch.setattr("fastai_tbx._loop.fit._OPENING", math.inf)
    long_fit().fit(2, cbs=[board(run / "awake"), *changing(name, values)])
    assert logged(run / "resting") == logged(run / "awake")


def test_a_subclass_chooses_its_own_batches_and_events(run):
    class Tenths(ParameterStats):
        sampled = property(lambda self: self.this_fit.training and self.step % 10 == 0)

    class Greets(NonFiniteWatch):
        def before_train(self):
            self.log({"greeting": 1})

    long_fit().fit(1, cbs=bare(run, tenths := Tenths(), Greets()))
    assert sorted(set(tenths.to_frame().step)) == list(range(10, 101, 10))


def test_no_probe_needs_the_first_batch_of_a_pass(run):
    def skip(learn):
        if not learn.iter:
            raise CancelBatchException

    long_fit().fit(2, cbs=[board(run), At("before_batch", None, skip, order=0)])
    assert any(tag == Baseline.tag() for _, tag, _ in read_run(run)._facts)
