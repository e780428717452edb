import html
import itertools
from contextlib import contextmanager

import numpy as np
import pytest
from fastai.basics import CancelFitException
from helpers import At, Board, assert_untouched_process, bare, board, digits, fingerprint, throw
from PIL import Image
from torch import nn

from fastai_tbx._loop.progress import Progress
from fastai_tbx._stats.pool import Pool
from fastai_tbx.all import (
    ActivationStats,
    Doctor,
    GraphExport,
    HParams,
    Probe,
    SamplePredictions,
    TensorBoardCallback,
    Throughput,
    read_run,
)

pytestmark = pytest.mark.quick


class Largest(Probe):
    def after_batch(self):
        if self.sampled:
            self.writer.add_scalar("largest", self.pred.max(), self.step)


class Failing(Probe):
    def __init__(self, error):
        super().__init__()
        self.error, self.calls = error, 0

    def after_pred(self):
        self.calls += 1
        raise self.error


@pytest.mark.parametrize("hosted", [True, False])
def test_a_users_probe_samples_the_first_the_last_and_every_nth(hosted, run):
    digits().fit(3, cbs=bare(run, Largest(), every=5) if hosted else [Largest(), bare(run, every=5)])
    assert Board(run).steps("largest") == [1, 6, 11, 12]


def test_the_default_cadence_bounds_the_samples():
    for length in (20, 1000, 10**5):
        progress = Progress(None, None, n_epoch=1, epoch_length=length, training=True, batch=(1,))
        assert 2 <= sum(progress.is_sampled(None) for progress.index in range(length)) <= 110


def test_a_failing_probe_warns_once_and_changes_nothing(learn, tmp_path, run):
    (plain := digits()).fit(2)
    expected, failing = fingerprint(plain), Failing(ValueError())
    with pytest.warns(UserWarning, match="Failing failed at step 1.*ValueError") as caught:
        (watched := digits()).fit(2, cbs=[cb := TensorBoardCallback(run), failing])
        assert (failing.calls, fingerprint(watched)) == (1, expected)
        watched.fit(1, cbs=[cb, failing])
    assert len(caught) == 1 and Board(run).steps("raw_loss") == list(range(1, 13))


def test_an_error_in_a_hook_does_not_reach_the_model(run, monkeypatch):
    monkeypatch.setattr(Pool, "_reduce", throw(MemoryError("no room")))
    with pytest.warns(UserWarning, match="no room") as caught:
        digits(scale=1 / 16).fit(1, cbs=TensorBoardCallback(run))
    assert sorted(str(w.message).split()[0] for w in caught) == ["ActivationStats", "SetupMeasures"]
    assert Board(run).steps("raw_loss") == [1, 2, 3, 4]
    assert_untouched_process()


def test_strict_raises(run):
    with pytest.raises(ZeroDivisionError):
        digits().fit(1, cbs=bare(run, Failing(ZeroDivisionError())))


def test_cancels_and_ctrl_c_pass_through(run):
    learn = digits()
    learn.fit(1, cbs=Failing(CancelFitException()))
    assert learn.train_iter == 0
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=Failing(KeyboardInterrupt()))


@pytest.mark.parametrize("probe", [GraphExport, SamplePredictions, Throughput, HParams, Doctor])
def test_a_probe_that_needs_a_run_raises_at_once(probe):
    with pytest.raises(ValueError, match=f"{probe.__name__}.*TensorBoardCallback"):
        digits().fit(1, cbs=probe())


def test_run_false_skips_one_fit(run):
    learn = digits(cbs=bare(run))
    learn.tensor_board.run = False
    learn.fit(1)
    assert not run.exists()
    learn.fit(1)
    assert Board(run).steps("raw_loss") == [1, 2, 3, 4]


def test_a_callback_added_in_mid_fit_says_that_it_waits(run):
    with pytest.warns(UserWarning, match="after this fit began"):
        digits().fit(1, cbs=At("before_fit", None, lambda learn: learn.add_cb(bare(run))))


def test_few_frames_of_ours_lie_between_fit_and_forward(run):
    learn = digits()
    learn.model.register_forward_hook(throw(ZeroDivisionError()))
    with pytest.raises(ZeroDivisionError) as caught:
        learn.fit(1, cbs=[board(run), Largest(), ActivationStats()])
    assert sum("fastai_tbx" in entry.path.parts for entry in caught.traceback) == 10


def test_log_takes_any_kind_of_value_and_joins_the_steps_write(run):
    class Various(Probe):
        run_valid = False

        def after_batch(self):
            picture = Image.new("L", (3, 2))
            self.log({"n": self.loss, "i": 2, "h": self.pred, "t": "<b>*x*", "p": picture, "f": {"rows": np.arange(2)}})

        def after_log(self, values):
            heard.append(set(values))

    heard = []
    digits().fit(1, cbs=bare(run, Various()))
    seen = Board(run)
    assert (seen.values("n"), seen.values("i")) == (seen.values("raw_loss"), [2] * 4)
    assert seen.arrays("h")[0][:, 2].sum() == 80 and seen.images("p")[0].size == (3, 2)
    assert html.unescape(seen.texts("t")[0]) == "<b>*x*" and "<b>" not in seen.texts("t")[0]
    assert (1, "f", {"rows": [0, 1]}) in read_run(run)._facts and {"raw_loss", "n", "f"} <= heard[0]


@pytest.mark.parametrize("place", ["call", "enter", "exit"])
def test_a_watch_that_raises_is_one_warning(place, run):
    class Watching(Probe):
        def watch(self):
            return 1 / 0 if place == "call" else self.watching()

        @contextmanager
        def watching(self):
            yield 1 / (place != "enter")
            raise ZeroDivisionError

    (plain := digits()).fit(2)
    expected = fingerprint(plain)
    with pytest.warns(UserWarning, match="Watching failed at step 1") as caught:
        (learn := digits()).fit(2, cbs=[TensorBoardCallback(run), Watching()])
    assert len(caught) == 1 and fingerprint(learn) == expected and Board(run).steps("act_mean/0")[-1] == 8


def test_a_check_raises_before_the_first_fit_and_warns_before_a_later_one(run):
    class Picky(Probe):
        def check(self):
            assert self.n_epoch == 1, "one epoch only"

    learn = digits(cbs=[TensorBoardCallback(run), Picky()])
    with pytest.raises(AssertionError, match="one epoch only"):
        learn.fit(2)
    learn.fit(1)
    with pytest.warns(UserWarning, match="one epoch only"):
        learn.fit(2)
    assert learn.tensor_board.step == 12


def test_a_loader_without_a_length(run):
    learn = digits()
    batches = list(learn.dls.train)
    learn.dls.loaders[0] = itertools.cycle(batches)
    learn.fit(2, cbs=[At("before_train", None, lambda learn: setattr(learn, "dl", batches[:3])), board(run)])
    assert (Board(run).steps("raw_loss"), Board(run).steps("act_mean/0")[-1]) == ([1, 2, 3, 4, 5, 6], 6)


def test_values_are_those_of_the_model_as_it_is_at_that_step(run):
    def grow(learn):
        learn.model[3] = nn.Sequential(nn.Linear(16, 5), nn.Linear(5, 10))
        learn.create_opt()

    learn = digits()
    learn.fit(1, cbs=[At("before_batch", 3, grow), board(run, every=1)])
    seen = Board(run)
    assert (seen.steps("act_mean/3"), seen.steps("act_mean/3.1")) == ([1, 2], [3, 4])
    assert seen.values("weight_norm/3.1.weight")[-1] == pytest.approx(learn.model[3][1].weight.norm().item())
    assert seen.steps("grad_norm/3.weight") == [1, 2] and not seen.under("no_grad/")
    assert any("2×Linear[3]" in name for name in seen.graph())
