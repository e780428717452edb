"""A step's promise against its gain, the simple model that a fit is held to, and the notes on a weak one."""

from dataclasses import asdict

import numpy as np
import pytest
import torch
from cases.kit import CASES, honest_score
from fastai.basics import SGD, Callback, Learner, MSELossFlat, accuracy, set_seed
from fastai.callback.training import GradientClip
from helpers import CpuAmp, board, fingerprint, judged, kinds, net, tensor_learner, vectors
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsRegressor
from study import load
from torch import nn

from fastai_tbx._events import tags
from fastai_tbx._events.evidence import Skill
from fastai_tbx._events.facts import FitStart
from fastai_tbx._events.outcomes import STEP_GAINED, STEP_PROMISED, Baseline
from fastai_tbx._reading.heads import CLASSES, VALUES, Head
from fastai_tbx._stats.together import Snapshot
from fastai_tbx._verdict.record import Curve, Record
from fastai_tbx.all import diagnose, read_run
from fastai_tbx.checks.rate_too_high import RateTooHigh
from fastai_tbx.diagnosis import _records
from fastai_tbx.probes._measure import simple, splits, wiring
from fastai_tbx.probes._measure.rows import Rows

load("mistakes")


def steps_of(run):
    fit = _records(read_run(run))[-1]
    return [fit.curve(tag).values if fit.has(tag) else np.zeros(0) for tag in (STEP_PROMISED, STEP_GAINED)]


# ---- steps


@pytest.mark.parametrize("lr", [0.01, 0.4, 0.8])
def test_on_a_parabola_a_step_keeps_one_less_the_rate_of_its_promise(lr, run):
    "The loss is (w - y) squared, and a step is -2 lr (w - y)."
    set_seed(0)
    learn = tensor_learner(torch.ones(56, 1), torch.randn(56, 1), nn.Linear(1, 1, False), 16, 1, MSELossFlat())
    learn.opt_func, learn.dls.train.shuffle = SGD, False
    learn.dls.train.dataset[0][1].copy_(learn.model.weight.detach()[0] + 0.01)  # so that the loss never halves
    learn.fit(1, lr, wd=0, cbs=board(run))
    promised, gained = steps_of(run)
    assert len(promised) == 4 and gained / promised == pytest.approx(1 - lr, abs=1e-3)


@pytest.mark.parametrize("cb", [None, lambda: GradientClip(0.01), lambda: CpuAmp(init_scale=1024.0)])
def test_a_small_step_keeps_its_promise_under_dropout_clipping_and_loss_scaling(cb, run):
    learn = vectors(net(nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.5)), cbs=cb and cb())
    learn.fit(1, 1e-3, cbs=board(run))
    promised, gained = steps_of(run)
    assert len(promised) == 4 and gained.sum() / promised.sum() == pytest.approx(1, abs=0.05)


def test_no_step_is_measured_if_a_replay_gives_another_loss(run):
    class Noisy(nn.Module):
        def forward(self, x):
            return x + float(np.random.randn()) * x.roll(1, 1)

    vectors(net(Noisy())).fit(1, 1e-4, cbs=board(run))
    assert not len(steps_of(run)[0])


def test_a_fit_that_goes_well_pays_for_no_trial(run):
    vectors(net()).fit(4, 3e-2, cbs=board(run))
    assert not len(steps_of(run)[0])


def test_the_trials_change_nothing(run):
    def fit(*cbs):
        learn = vectors(net(nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.5)))
        learn.fit(2, 1e-4, cbs=list(cbs))
        return fingerprint(learn)

    assert fit(board(run)) == fit() and len(steps_of(run)[0]) == 4


@pytest.mark.parametrize("lr, expected", [(1e-4, ["stalled"]), (1e-2, []), (1.0, ["rate_too_high"])])
def test_a_rate_is_told_to_go_the_right_way(lr, expected, run):
    assert kinds(judged(vectors(net()), run, 3, lr)) == expected


def test_a_weak_model_on_noisy_data_is_not_blamed_on_the_rate(run):
    found = judged(vectors(net(), noise=2.0), run, 4, 1e-2)
    assert found == [] and kinds(found.notes) == ["underfitting"]
    assert "A simple model does no better" in found.notes[0].message


@given(st.integers(0, 999), st.lists(st.integers(1, 40), min_size=1, max_size=4))
def test_the_promise_of_small_tensors_is_their_dot_product(seed, sizes):
    torch.manual_seed(seed)
    weights, slopes, steps = ({str(n): torch.randn(size, 3) for n, size in enumerate(sizes)} for _ in range(3))
    before = Snapshot(weights)
    for name in weights:
        weights[name] += steps[name]
    exact = sum(float((slopes[name] * steps[name]).sum()) for name in weights)
    assert float(before.along(Snapshot(slopes))) == pytest.approx(exact, abs=1e-3)


def test_the_promise_of_a_large_tensor_is_estimated_within_a_few_percent():
    torch.manual_seed(0)
    weight, slope = torch.randn(2000, 1000), torch.randn(2000, 1000)
    before = Snapshot({"w": weight})
    weight -= slope.sign()
    assert float(before.along(Snapshot({"w": slope}))) == pytest.approx(-float(slope.abs().sum()), rel=0.03)


# ---- the simple model


def test_all_the_rows_that_are_just_as_near_have_a_vote():
    rng = np.random.default_rng(0)
    kinds, y = rng.integers(0, 3, 300), rng.normal(size=(300, 1))
    means = [y[kinds == kind].mean() for kind in range(3)]
    assert simple._neighbours(np.eye(3)[kinds] * 1.7, y, np.eye(3) * 1.7)[:, 0] == pytest.approx(means)


def test_a_batch_that_lacks_a_column_is_left_out():
    rows, column = Rows(), torch.zeros(4, 1)
    rows.add_if_alike(4, {"x": column, "copied": column})
    rows.add_if_alike(4, {"x": column})  # as a language model's last batch, if it has one token to a row
    assert rows.count == 4 and set(rows.arrays()) == {"x", "copied"}


def test_outputs_that_are_all_equal_have_no_spread():
    values = torch.randn(1, 5, generator=torch.Generator().manual_seed(0)).repeat(37, 1)
    assert wiring._spread(values) == 0
    assert wiring._spread(values := values * torch.arange(37)[:, None]) == pytest.approx(float(values.std(0).mean()))


def test_the_vote_is_that_of_the_five_nearest_other_items():
    rng = np.random.default_rng(0)
    x, y, other = rng.normal(size=(300, 4)), rng.normal(size=(300, 2)), rng.normal(size=(150, 4))
    peer = KNeighborsRegressor(5).fit(x, y)
    assert simple._neighbours(x, y, other) == pytest.approx(peer.predict(other))
    assert simple._neighbours(x, y, None) == pytest.approx(y[peer.kneighbors()[1]].mean(1))


@given(st.integers(0, 999))
def test_the_linear_models_held_out_guess_is_that_of_a_fit_without_the_row(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(200, 3))
    y = x @ (3 + rng.normal(size=(3, 1))) + 0.1 * rng.normal(size=(200, 1))
    assert simple._linear(x, y, None)[0] == pytest.approx(simple._linear(x[1:], y[1:], x[:1])[0], abs=0.01)


@given(st.integers(0, 999), st.sampled_from([CLASSES, VALUES]))
def test_the_simple_model_learns_nothing_from_noise_and_much_from_a_rule(seed, task):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(600, 6))

    def scores(y):
        y = (y > 0).astype(float) if task == CLASSES else y
        fact = simple.baseline({"x": x[:300], "y": y[:300]}, {"x": x[300:], "y": y[300:]}, Head("", "0", task))
        return fact.score, fact.in_training, fact.in_validation

    assert max(scores(rng.normal(size=(600, 1)))) < 0.3 and min(scores(x[:, :1] + x[:, 1:2])) > 0.7


@given(st.integers(0, 999), st.integers(4, 30))
def test_groups_are_found_in_any_number_of_dimensions_and_only_if_they_are_there(seed, dimensions):
    rng = np.random.default_rng(seed)
    mixing = rng.normal(size=(dimensions, 40))
    plain = rng.normal(size=(900, dimensions)) @ mixing
    grouped = rng.permutation(plain[:150].repeat(6, 0) + 0.02 * rng.normal(size=(900, dimensions)) @ mixing)
    without, within = (splits.overlap(rows[:700], rows[700:], 1).grouped for rows in (plain, grouped))
    assert without < 0.2 and within > 0.33


@given(st.integers(0, 999), st.integers(1, 3), st.booleans())
def test_windows_overlap_after_a_random_split_and_not_after_one_by_time(seed, channels, time_first):
    rng = np.random.default_rng(seed)
    windows = np.lib.stride_tricks.sliding_window_view(rng.normal(size=(620, channels)), 20, 0)
    windows = windows.transpose(0, 2, 1) if time_first else windows
    rows, shape = windows.reshape(len(windows), -1), windows.shape[1:]
    mixed = rng.permutation(rows)
    assert (
        splits.shifted(rows[:400], rows[400:], shape) < 0.05 and splits.shifted(mixed[:400], mixed[400:], shape) > 0.95
    )


# ---- notes


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["one_short_epoch", "no_activation_between_layers", "rare_class_is_given_up", "twelve_items_held_out"]
)
def test_following_a_note_raises_the_honest_score(name, tmp_path):
    def outcome(name):
        learn, fit = CASES[name].build(tmp_path, 0)
        fit(learn, [board(tmp_path / name, trace_model=False, log_preds=False)])
        return diagnose(tmp_path / name), honest_score(learn)

    (found, before), (_, after) = outcome(name), outcome(f"{name}.mended")
    assert found == [] and {found.notes[0].kind} == CASES[name].causes and after > before + 0.03


@pytest.mark.parametrize("seed", range(2))
def test_the_training_items_that_a_note_asks_for_raise_the_score(seed, tmp_path):
    def outcome(count):
        set_seed(seed)
        x = torch.randn(2400, 64)[: 400 + count]
        model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
        learn = tensor_learner(x, x[:, :3].argmax(1), model, 400, 16, metrics=accuracy)
        return judged(learn, tmp_path / str(count), 4, 5e-3), learn.recorder.values[-1][-1]

    (few, before), (many, after) = outcome(128), outcome(1280)
    assert few == [] and few.notes[0].advice.startswith("Add training items")
    assert many == [] and many.notes == [] and after > before + 0.1


def test_a_good_fit_gets_no_note_and_a_cause_takes_the_place_of_one(tmp_path):
    assert judged(vectors(net()), tmp_path / "good", 3).notes == []
    stalled = judged(vectors(net()), tmp_path / "stalled", 3, 1e-4)
    assert kinds(stalled) == ["stalled"] and stalled.notes == []


def test_a_fit_of_a_few_steps_is_not_passed_in_silence(run, capsys):
    found = judged(vectors(net(), bs=200), run, 1, 1e-3)
    assert found == [] and "only 4 steps" in found.notes[0].message and "still_improving" in capsys.readouterr().out


def test_embeddings_that_collapse_are_named_without_knowing_what_they_mean(run):
    data = vectors(net()).dls
    learn = Learner(data, net()(), lambda out, y: torch.pdist(out).mean())
    with learn.no_bar(), learn.no_logging():
        [finding] = judged(learn, run, 2)
    assert finding.kind == "not_learning" and "hardly differ between items" in finding.message


# ---- what a trial must leave alone

COLLECTED = []


class Collecting(nn.ReLU):
    def forward(self, x):
        if self.training:
            COLLECTED.append(1)
        return x.relu()


def test_a_model_that_writes_to_a_global_in_training_gets_no_trial(run):
    COLLECTED.clear()
    vectors(net(Collecting())).fit(1, 1e-4, cbs=board(run))
    assert len(COLLECTED) == 50


def test_a_hook_that_fills_a_list_of_the_learners_does_not_fire_on_the_twin(run):
    learn = vectors(net())
    learn.seen = []
    learn.model[0].register_forward_hook(lambda *_: learn.seen.append(1))
    learn.fit(1, 1e-4, cbs=board(run))
    assert len(learn.seen) == 50 + len(learn.dls.valid)


def test_a_callback_that_reshapes_the_output_gets_no_trial_and_no_warning(run):
    def pool(learn):
        learn.pred = learn.pred.view(len(learn.pred), 3, 2).mean(2)

    learn = vectors(lambda: nn.Linear(8, 6))
    learn.add_cb(type("Pool", (Callback,), {"after_pred": lambda self: pool(self.learn)})())
    learn.fit(1, 1e-4, cbs=board(run))
    assert not len(steps_of(run)[0])


def test_wild_steps_that_leave_one_answer_are_blamed_although_accuracy_is_high():
    skill = Skill(400, "cross-entropy", 0.076, 0.078, 9, 0.98, "0", 1.0, 44, 44, count=2560, loss_error=0.007)
    facts = [(1, FitStart(0, 4, 20, 0, 1, "fp32", True)), (1, Baseline("a linear model", 0, 0, 0))]
    logged = [(step, fact.tag(), asdict(fact)) for step, fact in facts] + [(80, Skill.tag("valid"), asdict(skill))]
    steps = np.arange(1, 81)
    for size, is_blamed in (0.4, False), (20, True):
        ratio = Curve(steps, np.full(80, size))
        fit = Record({"raw_loss": Curve(steps, np.full(80, 0.08)), f"{tags.UPDATE_RATIO}0.weight": ratio}, logged)
        assert bool(RateTooHigh().judge(fit)) == is_blamed
