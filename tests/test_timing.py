"""Where a fit's time goes. A slow part moves the clock on, so no test depends on how quick the machine is."""

import pickle
import time
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from fastai.basics import (
    AccumMetric,
    Adam,
    Callback,
    CancelBatchException,
    CancelStepException,
    CrossEntropyLossFlat,
    DataLoaders,
    Datasets,
    Learner,
    Pipeline,
    Recorder,
    Transform,
    accuracy,
)
from fastai.callback.hook import HookCallback
from fastai.vision.augment import aug_transforms
from helpers import At, bare, board, digits, fingerprint, judged, kinds, throw
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils import data
from torchvision import transforms

from fastai_tbx._events.times import FitTimes, Loader, Row
from fastai_tbx._observe.clock import Clock, rows_of
from fastai_tbx._observe.loaders import name_of_step
from fastai_tbx._verdict.record import Record
from fastai_tbx.all import Probe, Report, Timing, checkup, read_run
from fastai_tbx.checks.loader_bound import LoaderBound
from fastai_tbx.checks.slow_part import SlowPart
from fastai_tbx.probes import throughput
from fastai_tbx.probes.timing import slow_rank

SKEW, LONG = [0.0], 1000


@pytest.fixture(autouse=True)
def movable_clock(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lambda real=time.perf_counter: real() + SKEW[0])


def slow(value=None):
    SKEW[0] += LONG
    return value


class Plots(Callback):
    def after_batch(self):
        slow()


class Uploads(Callback):
    def after_epoch(self):
        slow()


class Evaluates(Callback):
    order = 100

    def after_epoch(self):
        with self.learn.added_cbs(Plots()):
            self.learn.get_preds(inner=True)


class Peeks(Probe):
    def after_batch(self):
        slow()


class Watches(Probe):
    @contextmanager
    def watch(self):
        yield slow()
        slow()


class Fetches(Probe):
    def after_batch(self):
        self.fetch([self.learn.loss], slow)


class Adds(Probe):
    def recorder_columns(self, learn):
        return ["fid"]

    def recorder_values(self):
        return slow([0.0])


class Blur(Transform):
    def encodes(self, x: torch.Tensor):
        return slow(x) if x.ndim == 2 else x


class Heavy(torch.Tensor):
    def to(self, *args, **kwargs):
        return slow(self.as_subclass(torch.Tensor))


def bleu(pred, y):
    return slow(accuracy(pred, y))


def pooled(pred, y):
    return slow(0.5)


def ranking_loss(pred, y):
    return slow(nn.functional.cross_entropy(pred, y))


def shampoo(params, **kwargs):
    opt = Adam(params, **kwargs)
    opt.step = lambda step=opt.step: slow(step())
    return opt


def with_loaders(**attributes):
    learn = digits()
    assert learn.dls.n_inp == 1  # which fastai learns by reading a batch
    for dl in learn.dls.loaders:
        vars(dl).update(attributes)
    return learn


def on_torch_loaders(**kwargs):
    learn = digits()
    learn.dls = DataLoaders(*(data.DataLoader(dl.dataset, 8, **kwargs) for dl in learn.dls.loaders), device="cpu")
    return learn


def heavy(rows):
    x, y = data.default_collate(rows)
    return x.as_subclass(Heavy), y


class Hooks(HookCallback):
    def hook(self, module, args, output):
        slow()


def with_hooks():
    learn = digits()
    return learn.add_cb(Hooks(modules=[learn.model[0]]))


class Averaging(Learner):
    def one_batch(self, *args):
        slow(super().one_batch(*args))

    def _do_epoch_train(self):
        slow(super()._do_epoch_train())


def of_class(kind):
    learn = digits()
    learn.__class__ = kind
    return learn


def hooked(register):
    learn = digits()
    register(learn.model[0])
    return learn


# A learner; the row; its calls in training, in validation and in all, in two epochs; and what is said.
PLANTED = {
    "callback": (lambda: digits(cbs=Plots()), "callback", "Plots", (8, 4, 12), "slow_part"),
    "epoch callback": (lambda: digits(cbs=Uploads()), "callback", "Uploads", (0, 0, 2), "slow_part"),
    "inference in a callback": (lambda: digits(cbs=Evaluates()), "callback", "Evaluates", (0, 0, 4), "slow_part"),
    "probe": (lambda: digits(cbs=Peeks()), "callback", "Peeks", (8, 4, 12), "slow_part"),
    "watch": (lambda: digits(cbs=Watches()), "callback", "Watches", (16, 8, 24), "slow_part"),
    "fetch": (lambda: digits(cbs=Fetches()), "callback", "Fetches", (8, 4, 12), "slow_part"),
    "column": (lambda: digits(cbs=Adds()), "callback", "Adds", (0, 2, 2), "slow_part"),
    "function callback": (lambda: digits(cbs=Callback(after_batch=slow)), "callback", "slow", (8, 4, 12), "slow_part"),
    "hook": (with_hooks, "callback", "Hooks", (8, 4, 12), "slow_part"),
    "subclass": (lambda: of_class(Averaging), "loop", "fastai", (8, 4, 14), None),
    "metric": (lambda: digits(metrics=[accuracy, bleu]), "metric", "bleu", (0, 4, 4), "slow_part"),
    "pooled": (lambda: digits(metrics=AccumMetric(pooled, flatten=False)), "metric", "pooled", (0, 2, 2), "slow_part"),
    "transform": (lambda: with_loaders(after_batch=Pipeline([Blur()])), "transform", "Blur", (8, 4, 12), "slow_part"),
    "function": (lambda: with_loaders(after_batch=partial(slow)), "transform", "slow", (8, 4, 12), "slow_part"),
    "items": (lambda: with_loaders(before_batch=slow), "items", "TfmdDL", (6, 2, 8), "loader_bound"),
    "start": (lambda: with_loaders(before_iter=slow), "start", "TfmdDL", (2, 2, 4), "loader_bound"),
    "move": (lambda: with_loaders(do_batch=heavy), "move", "to the device", (16, 8, 24), "loader_bound"),
    "torch's move": (lambda: on_torch_loaders(collate_fn=heavy), "move", "to the device", (8, 4, 12), "loader_bound"),
    "loss": (lambda: digits(loss_func=ranking_loss), "loss", "ranking_loss", (8, 4, 12), "note"),
    "optimizer": (lambda: digits(opt_func=shampoo), "optimizer", "shampoo", (8, 0, 8), "note"),
    "forward": (
        lambda: hooked(lambda layer: layer.register_forward_hook(lambda *_: slow())),
        *("forward", "Sequential", (8, 4, 12), None),
    ),
    "backward": (
        lambda: hooked(lambda layer: layer.weight.register_hook(slow)),
        *("backward", "Sequential", (8, 0, 8), None),
    ),
}


@pytest.mark.parametrize("case", PLANTED)
def test_a_slow_part_gets_its_own_time_and_is_named(case, run):
    make, part, name, calls, said = PLANTED[case]
    learn, timing = make(), Timing(strict=True)
    learn.fit(2, cbs=[timing, bare(run / "alone")])
    top = timing.to_frame().iloc[0]
    assert (top.part, top["name"]) == (part, name)
    assert [top.training, top.validation, top.seconds] == pytest.approx([LONG * n for n in calls], abs=LONG / 10)

    found = judged(make(), run / "judged", 2)
    on_speed = [f for f in (*found, *found.notes) if f.kind in ("slow_part", "loader_bound")]
    assert [f.kind if f.level == "warning" else f.level for f in on_speed] == ([said] if said else [])
    assert all(name in f.message for f in on_speed if f.kind == "slow_part")


@pytest.mark.parametrize("error", [None, CancelBatchException, CancelStepException, KeyboardInterrupt, OSError])
def test_the_rows_add_up_to_the_wall_time_and_the_learner_is_left_as_it_was(error, run):
    learn, cb = with_loaders(before_batch=slow, after_batch=Pipeline([Blur()])), board(run)
    learn.fit(1)
    owners = learn, learn.recorder, *learn.dls.loaders
    before, pipeline = [set(vars(owner)) for owner in owners], learn.dls.train.after_batch
    start = time.perf_counter()
    try:
        learn.fit(2, cbs=[cb, Plots(), At("before_step", 6, throw(error()) if error else id)])
    except (KeyboardInterrupt, OSError):
        assert error in (KeyboardInterrupt, OSError)
    wall, frame = time.perf_counter() - start, cb.timing.to_frame()
    assert frame.seconds.sum() == pytest.approx(wall, rel=1e-3) and frame.share.sum() == pytest.approx(1)
    assert not frame.duplicated(["part", "name"]).any()
    assert read_run(run).timing.seconds.sum() == pytest.approx(wall, rel=1e-3)
    assert [set(vars(owner)) - old - {"it"} for owner, old in zip(owners, before)] == [set()] * 4  # "it" is fastai's
    assert learn.dls.train.pin_memory is False and learn.dls.train.after_batch is pipeline


def test_a_loader_that_raises_is_left_as_it_was():
    learn = with_loaders(before_batch=throw(OSError("gone")))
    with pytest.raises(OSError, match="gone"):
        learn.fit(1, cbs=Timing())
    assert learn.dls.train.pin_memory is False and not {"one_batch", "_call_one"} & set(vars(learn))


def test_no_callback_sees_a_stand_in():
    learn, seen = with_loaders(after_batch=(pipeline := Pipeline([Blur()]))), set()
    metrics = learn.metrics

    class Looks(Callback):
        def __call__(self, event):
            dl = learn.dls.train
            seen.add((dl.after_batch is pipeline, dl.pin_memory is False, learn.recorder.metrics is metrics))
            assert not {"one_batch", "_call_one"} & set(vars(learn))

    learn.fit(1, cbs=[Timing(), Looks()])
    assert seen == {(True, True, True)}


def test_a_metric_finds_the_other_metrics_as_they_are():
    def sibling(pred, y):
        return float(learn.recorder.metrics[0] is learn.metrics[0])

    learn = digits(metrics=[accuracy, sibling, AccumMetric(sibling, flatten=False)])
    learn.fit(1, cbs=Timing(strict=True))
    assert learn.recorder.values[0][-2:] == [1, 1]


def test_the_learner_can_be_pickled_while_it_waits_for_a_batch_or_runs_the_model(monkeypatch):
    learn, copies = digits(), []
    save = lambda *_: copies.append(pickle.dumps(learn))  # noqa: E731
    with monkeypatch.context() as patch:
        patch.setattr(type(learn.dls.train), "randomize", save)
        patch.setattr(nn.ReLU, "forward", lambda self, x: save() or x.relu())
        learn.fit(1, cbs=Timing(strict=True))
    for copy in map(pickle.loads, copies[:2]):
        assert copy.dls.train.pin_memory is False and copy.get_preds()[0].shape == (16, 10)


def test_a_loader_that_is_made_from_another_during_a_wait_is_an_ordinary_one():
    learn, made = digits(), []
    train, pipeline = learn.dls.train, learn.dls.train.after_batch
    assert train.n_inp == 1
    train.before_iter = lambda: made.append(train.new(before_iter=int))
    learn.fit(1, cbs=Timing(strict=True))
    assert len(list(made[0])) == 4 and not made[0].pin_memory and train.after_batch is pipeline


def test_transforms_that_fastai_has_merged_are_not_named_as_the_first_alone():
    names = list(map(name_of_step, aug_transforms()))
    assert names == ["Flip and 3 more merged into it", "Brightness and 1 more merged into it"]


def test_callbacks_get_the_same_events_in_the_same_order():
    def events(*cbs):
        class Notes(Callback):
            def __call__(self, event):
                seen.append((self.label, event))

        seen, notes = [], [Notes() for _ in range(3)]
        for label, (cb, order) in enumerate(zip(notes, (60, -1, 60))):
            cb.label, cb.order = label, order
        (learn := digits()).fit(2, cbs=[*notes, At("after_batch", 2, lambda _: setattr(notes[1], "order", 99)), *cbs])
        return seen, fingerprint(learn)

    assert events() == events(Timing(strict=True))


@pytest.mark.parametrize("way", ["instance", "class", "delegate"])
def test_a_callback_that_gains_a_method_in_a_pass_is_called_at_once(way):
    class Late(Callback):
        _default, inner = "inner" if way == "delegate" else "learn", None

    def teach(learn):
        if way == "delegate":
            late.inner = SimpleNamespace(before_step=note)
        else:
            (late if way == "instance" else Late).before_step = note

    def note(*_):
        steps.append(learn.train_iter)

    learn, late, steps = digits(), Late(), []
    learn.fit(1, cbs=[late, At("after_batch", 2, teach), Timing(strict=True)])
    assert steps == [2, 3]


def test_a_learner_that_hands_out_events_in_its_own_way_keeps_doing_so():
    learn, heard = digits(cbs=Plots()), []
    learn._call_one = own = lambda event: (heard.append(event), Learner._call_one(learn, event))
    learn.fit(1, cbs=(timing := Timing(strict=True)))
    assert heard.count("after_batch") == 6 and learn._call_one is own
    assert timing.to_frame().iloc[0]["name"] == "all callbacks"


def test_a_recorder_of_the_users_is_given_the_real_metrics():
    class Own(Recorder):
        name = "recorder"

        def after_batch(self):
            assert self.metrics is self.learn.metrics
            super().after_batch()

    learn = digits(metrics=bleu).remove_cb(Recorder).add_cb(Own())
    learn.fit(1, cbs=(timing := Timing(strict=True)))
    assert timing.to_frame().iloc[0]["name"] == "Own"


def test_the_table_holds_both_fits_of_fine_tune_and_then_starts_anew(run):
    learn, cb = digits(cbs=Uploads()), board(run)
    learn.fine_tune(2, cbs=cb)
    assert cb.timing.to_frame().seconds[0] // LONG == read_run(run).timing.seconds[0] // LONG == 3
    learn.fit(1, cbs=cb)
    assert cb.timing.to_frame().seconds[0] // LONG == 1


@pytest.mark.parametrize("torchs", [False, True])
def test_the_start_of_the_workers_has_its_own_row(torchs):
    def nap(*_):
        time.sleep(0.2)

    learn = on_torch_loaders(num_workers=1, worker_init_fn=nap) if torchs else with_loaders(wif=nap)
    for dl in () if torchs else learn.dls.loaders:
        dl.fake_l.num_workers = 1
    learn.fit(1, cbs=(timing := Timing(strict=True)))
    row = timing.to_frame().set_index(["part", "name"]).loc["start", "1 worker"]
    assert row.training >= 0.2 and row.validation >= 0.2


def test_the_page_has_a_bar_to_which_the_finding_points(run):
    learn = digits(cbs=type("<b>Plots", (Plots,), {"name": "plots"})())
    learn.fit(1, cbs=board(run))
    page = Report(run)._repr_html_()
    assert "callback &lt;b&gt;Plots <b>100%</b>" in page and '-time">See the chart' in page and "<b>Plots" not in page


def advice_for(part, device="cpu", **loader):
    rows = [Row(part, name, 15) for name in "abc"] + [Row("forward", "net", 10)]
    facts = [(1, FitTimes.tag(), {"rows": rows, "device": device}), (1, Loader.tag(), loader)]
    return LoaderBound().judge(Record({}, facts)).advice


@pytest.mark.parametrize(
    "part, loader, wanted, unwanted",
    [
        ("items", {"workers": 2, "cores": 8}, "from 2 towards 8", "bs"),
        ("items", {"workers": 8, "cores": 8}, "no core to spare", "Raise"),
        ("items", {"workers": 0, "cores": 1}, "no core to spare", "Raise"),
        ("items", {"cores": 8}, "wraps one", "checkup"),
        ("items", {"workers": 0, "cores": 8, "is_on_mac": True}, "macOS", "num_workers"),
        ("items", {"workers": 0, "cores": 8, "is_stream": True}, "stream", "checkup"),
        ("transform", {"workers": 0, "cores": 8, "is_table": True}, "raise bs", "workers"),
        ("transform", {"workers": 0, "cores": 8, "device": "cuda"}, "will not help", "GPU"),
        ("start", {"workers": 4, "cores": 8, "could_persist": True}, "persistent_workers", "Raise"),
        ("start", {"workers": 4, "cores": 8}, "num_workers=0", "persistent"),
        ("move", {"could_pin": True, "device": "cuda"}, "pin_memory", "workers"),
        ("move", {"device": "cuda"}, "uint8", "pin_memory"),
    ],
)
def test_the_advice_fits_the_loader(part, loader, wanted, unwanted):
    advice = advice_for(part, **loader)
    assert wanted in advice and unwanted not in advice


def test_no_callback_is_blamed_on_a_device_whose_work_cannot_be_timed():
    fact = {"rows": [Row("callback", "ReadsTheLoss", 60)], "device": "mps"}
    with pytest.raises(Exception, match="cannot be timed"):
        list(SlowPart().judge(Record({}, [(1, FitTimes.tag(), fact)])))


def table(**seconds):
    return [Row(part, "x", value) for part, value in seconds.items()]


@pytest.mark.parametrize(
    "quick, late, cause",
    [
        (table(items=1, forward=2, backward=7), table(items=6, forward=2, backward=2), "items (x)"),
        (table(items=1, forward=7, backward=2), table(items=6, forward=2, backward=2), "items (x)"),  # BatchNorm
        (table(items=1, forward=2, backward=7), table(items=1, forward=6, backward=3), "forward (x)"),
        (table(start=7, callback=1, forward=2), table(start=1, callback=7, forward=2), "callback (x)"),
        (table(items=1, forward=2, backward=7), table(items=1.2, forward=2.2, backward=6.6), None),
        (table(items=1, forward=2, backward=7), table(items=1, forward=2, backward=2, fastai_tbx=5), None),
    ],
)
def test_the_slow_rank_is_the_one_that_does_more_of_its_own_work(quick, late, cause):
    found = slow_rank({0: quick, 1: quick, 2: late})
    assert (found.get("slow_rank"), found.get("cause")) == (cause and 2, cause)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(["", "training"]), st.integers(0, 5)), max_size=20))
def test_each_moment_belongs_to_one_row(spans):
    clock, expected = Clock(("a", "")), dict.fromkeys("abc", 0)
    for part, clock.phase, count in spans:
        clock.switch((part, ""))
        SKEW[0] += count * LONG
        expected[part] += count
    found = {row.part: row.seconds // LONG for row in rows_of(clock.read())}
    assert dict.fromkeys("abc", 0) | found == expected


class Pictures(data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.transform(torch.full((64,), index / 40)), index % 10


def slowly_typed():
    sets = Datasets(range(48), [[lambda i: torch.full((64,), i / 48), slow], [lambda i: i % 10]])
    return DataLoaders.from_dsets(sets, sets, bs=8, num_workers=0, device="cpu")


def composed(workers):
    dataset = data.Subset(Pictures(transforms.Compose([torch.abs, slow])), range(32))
    return DataLoaders(data.DataLoader(dataset, 8, num_workers=workers), data.DataLoader(dataset, 8), device="cpu")


@pytest.mark.parametrize(
    "make, items",
    [
        (slowly_typed, 48),
        (lambda: with_loaders(after_item=slow).dls, 32),
        *((partial(composed, n), 32) for n in (0, 1)),
    ],
)
def test_checkup_times_each_item_transform(make, items):
    found = checkup(Learner(make(), digits().model, CrossEntropyLossFlat()), strict=True)
    top = found.timing.iloc[0]
    assert (top.part, top["name"]) == ("item transform", "slow") and top.seconds == pytest.approx(items * LONG, 1e-3)
    [note] = [note for note in found.notes if note.kind == "slow_part"]
    assert note.where == "slow" and "slow_part" in found.lacking


@pytest.mark.parametrize("gains, grows", [([50] * 5, True), ([300, 0, 0, 200, 0], False), ([2] * 5, False)])
def test_memory_that_grows_with_each_epoch_gets_a_note(gains, grows, run, monkeypatch):
    sizes = iter([2**20 * sum(gains[:epoch]) for epoch in range(6)])
    process = SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=next(sizes)))
    monkeypatch.setattr(throughput.psutil, "Process", lambda: process)
    found = judged(digits(), run, 6)
    assert ("growing_memory" in kinds(found.notes)) == grows and "growing_memory" in found.checked


def test_a_callback_that_keeps_tensors_is_noticed(run):
    kept = []
    found = judged(digits(cbs=At("after_epoch", None, lambda _: kept.append(torch.ones(10**7)), 0)), run, 4)
    assert "growing_memory" in kinds(found.notes)


def test_unfreezing_is_no_leak(run):
    kept, learn = [], digits()
    learn.model.requires_grad_(False)[-1].bias.requires_grad_(True)
    learn.splitter, frozen = lambda model: list(model.parameters()), list(learn.model.parameters())[:-1]

    def unfreeze(_):
        kept.append(torch.ones(10**7))
        (frozen.pop() if frozen else torch.ones(1)).requires_grad_(True)

    found = judged(learn, run, 4, cbs=[At("after_epoch", None, unfreeze, 0)])
    assert "growing_memory" not in kinds(found.notes) and "unfrozen" in found.reasons["growing_memory"]
