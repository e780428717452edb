"""A quick part of the study, and the promises that the checks and `checkup` must keep."""

from pathlib import Path

import cases.mistakes
import pytest
import torch
from cases.kit import CASES
from fastai.basics import Callback, DataLoaders, Learner
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import SaveModelCallback
from helpers import At, Board, assert_untouched_process, board, digits, fingerprint, mlp
from hypothesis import given
from hypothesis import strategies as st
from numpy.random import default_rng
from study import findings_of, is_right, load
from torch import nn
from zoo import ZOO

from fastai_tbx.all import Doctor, TensorBoardCallback, checkup, diagnose
from fastai_tbx.checks._catalogue import with_built_in
from fastai_tbx.probes._measure import skill, splits, training
from fastai_tbx.probes._measure.rows import Sketches
from fastai_tbx.probes._measure.weights import is_initial

load("mistakes", "sound")
# Cases that need no data beyond scikit-learn's.
QUICK = """
    logits_into_nll own_rmse_broadcasts softmax_for_several_labels ten_point_ratings_five_point_range
    signed_labels_into_bce own_accuracy_broadcasts embeddings_in_plain_dict word_vectors_frozen_not_loaded
    tabular_batches_of_three torch_adam_with_fastai_decay hidden_state_viewed_as_batch
    embedding_dropout_ignores_mode bidirectional_language_model trains_on_the_whole_set sales_tax_among_inputs
    one_scaler_per_split negatives_then_positives nan_mean_filled_with_zeros target_column_sorted_alone
    raw_measurements_into_tanh log_softmax_before_cross_entropy ordinal_grades_regressed fixed_fourier_features
    frozen_trained_word_vectors time_major_lstm masked_letter_model a_few_honest_duplicates yesterday_predicts_today
    weak_but_real_churn_signal bayesian_last_layer upload_on_every_step
""".split()


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_a_mistake_is_named_first_and_a_sound_fit_hears_nothing(name, tmp_path):
    findings, printed = findings_of(name, 2, tmp_path)
    assert is_right(CASES[name], findings, printed), findings


def test_the_quick_cases_cover_every_kind_that_needs_a_check():
    covered = {kind for name in QUICK for kind in CASES[name].causes}
    assert {check.kind for check in with_built_in() if check.before_training} | {"not_learning"} <= covered


def test_every_kind_has_cases_in_a_file_of_its_name_and_each_has_a_twin():
    filed = {path.stem for path in Path(cases.mistakes.__file__).parent.glob("[a-z]*.py")}
    assert filed == {check.kind for check in with_built_in()} - {"crashed"}  # a case's fit must end
    assert all(not CASES[f"{name}.mended"].causes for name, case in CASES.items() if case.causes)


def twice_squashed():
    return nn.Sequential(*mlp(), nn.Softmax(1))


def test_a_mistake_is_printed_once_with_the_first_batch_and_all_three_agree(run, capsys):
    learn, printed, cb = digits(twice_squashed), [], board(run)
    early = checkup(learn, strict=True)
    learn.fine_tune(1, cbs=[cb, At("after_batch", 1, lambda _: printed.append(capsys.readouterr().out))])
    assert printed[0].count("output_mismatch (Softmax (4), since step 1): The model ends in Softmax (4)") == 1
    assert "output_mismatch (" not in capsys.readouterr().out and Board(run).steps("diagnosis")[0] == 1
    assert diagnose(run) == cb.doctor.findings and [f.message for f in early] == [f.message for f in diagnose(run)]


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: torch.compile(model, backend="aot_eager")])
def test_a_functional_sigmoid_inside_a_users_loss_and_under_compile(wrap):
    class Squashing(nn.Linear):
        def forward(self, x):
            return super().forward(x).sigmoid()

    learn = digits(lambda: wrap(Squashing(64, 10)), loss_func=lambda p, y: -p.log_softmax(1)[range(len(y)), y].mean())
    learn.fit(1, cbs=(cb := board("memory://squashing")))
    assert "ends in a call of sigmoid, which confines its outputs to 0 to 1" in cb.doctor.findings[0].message


def test_ignore_silences_a_kind_everywhere_and_the_message_tells_how(run, capsys):
    assert 'Doctor(ignore=["output_mismatch"])' in checkup(digits(twice_squashed))[0].advice
    learn = digits(twice_squashed, cbs=[board(run), Doctor(ignore=["output_mismatch"])])
    learn.fit(1)
    assert diagnose(run) == checkup(learn, strict=True) == [] and "fastai_tbx found" not in capsys.readouterr().out
    assert "Ignored, as asked: output_mismatch." in diagnose(run).coverage()
    with pytest.raises(ValueError, match="nearest are 'leakage'"):
        Doctor(ignore=["leak"])


@pytest.mark.parametrize("name", ZOO)
def test_a_fit_after_checkup_is_the_same_and_a_sound_learner_passes(name, tmp_path):
    def fit(check):
        learn = ZOO[name](tmp_path)
        attributes, findings = set(vars(learn)), checkup(learn, strict=True) if check else []
        assert set(vars(learn)) == attributes and learn.opt is None
        learn.fit(1)
        return fingerprint(learn), findings

    assert fit(check=True) == fit(check=False)
    assert_untouched_process()


def test_checkup_lets_no_callback_count_report_or_save(tmp_path):
    class Counting(Callback):
        batches = 0

        def before_batch(self):
            self.batches += 1

        def after_fit(self):
            (tmp_path / "reported").touch()

    learn = digits(path=tmp_path, cbs=[Counting(), CSVLogger(), SaveModelCallback(), board(tmp_path / "run")])
    learn.create_opt()
    findings = checkup(learn, strict=True)
    assert {"output_mismatch", "batch_mixing", "leakage"} <= set(findings.checked) and "overfitting" in findings.lacking
    assert learn.counting.batches == 0 and not list(tmp_path.iterdir())
    assert all(p.grad is None for p in learn.model.parameters()) and learn.opt.hypers[0]["lr"] == 1e-3


def test_checkup_refuses_a_stream():
    with pytest.raises(ValueError, match="stream"):
        checkup(Learner(DataLoaders(iter([]), []), mlp(), nn.MSELoss()))


def test_a_model_that_needs_whole_batches_is_checked_and_not_blamed(run):
    learn = digits(lambda: nn.Sequential(nn.Flatten(0), nn.Unflatten(0, (8, 64)), mlp()))
    learn.fit(1, cbs=TensorBoardCallback(run, strict=True))
    assert diagnose(run) == [] and "batch_mixing" in diagnose(run).checked


def test_the_sketches_are_bounded():
    sketches = Sketches(limit=100, pad=0)
    for _ in range(50):
        sketches.add_batch((torch.rand(10, 3, 32, 32),))
    assert sketches.arrays()["0"].shape == (100, 128)


@given(st.integers(0, 999), st.sampled_from([nn.init.kaiming_normal_, nn.init.xavier_uniform_, lambda weight: weight]))
def test_a_new_weight_is_told_from_one_with_a_pattern(seed, initialise):
    torch.manual_seed(seed)
    weight = initialise(nn.Linear(64, 48).weight)
    pattern = weight.std() * torch.randn(48, 1) * torch.randn(64) / 2
    assert is_initial(weight) and not is_initial(weight + pattern)


@given(st.integers(0, 999))
def test_independent_noise_shows_no_leak_order_or_skill(seed):
    rng = default_rng(seed)
    x, y, guess = rng.normal(size=(600, 10)), rng.integers(3, size=600).astype(float), rng.integers(3, size=(600, 1))
    found = splits.overlap(x[:500], x[500:], coverage=1)
    assert found.share == 0 and found.near < 0.1 and abs(training.runs(y)) < 0.2 and training.disorder(x, y) == 0
    assert training.giveaway(x, list("abcdefghij"), y, is_class=True).unexplained > 0.9
    assert abs(skill.of_classes(guess, y[:, None], x[:, :1], list("abc")).association) < 4.5


def test_a_nan_in_the_first_batch_is_not_taken_for_a_mistake_in_the_wiring(run):
    with pytest.warns(UserWarning, match="NaN or Inf"):
        digits().fit(1, cbs=[At("before_batch", 1, lambda learn: learn.x[0].fill_(torch.nan)), board(run)])
    assert [finding.kind for finding in diagnose(run)] == ["nonfinite"]
