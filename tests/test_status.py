"""How a fit ended, `Doctor(stop=True)`, the one verdict of `fine_tune`, and `doctor` on a folder."""

import json
import math
from functools import partial
from pathlib import Path

import pytest
import torch
from fastai.basics import CancelFitException
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback
from helpers import At, Board, CpuAmp, board, digits, fingerprint, mlp, throw
from torch import nn

from fastai_tbx.all import Doctor, Report, diagnose, read_run
from fastai_tbx.cli import main


def crash(learn, run, event, step, error=None, **kwargs):
    error = error or OSError("image <file> is truncated")
    with pytest.raises(type(error)):
        learn.fit(3, cbs=[cb := board(run), At(event, step, throw(error))], **kwargs)
    return cb


def kinds(findings):
    return [finding.kind for finding in findings]


def squashing():
    return mlp().append(nn.Softmax(1))


@pytest.mark.parametrize(
    "event, step, place",
    [
        ("before_train", 0, "at step 0, in the training of epoch 0"),
        ("before_batch", 1, "at step 1, in the training of epoch 0"),
        ("after_backward", 6, "at step 6, in the training of epoch 1"),
        ("before_validate", 8, "at step 8, in the validation of epoch 1"),
        ("after_epoch", 4, "at step 4, in epoch 0"),
        ("after_fit", 12, "at step 12, in epoch 2"),
    ],
)
def test_a_crash_is_a_finding_with_its_text_and_place(event, step, place, run, capsys):
    cb = crash(digits(), run, event, step)
    [finding] = diagnose(run)
    assert (finding.kind, finding.where, finding.level) == ("crashed", "OSError", "error")
    assert (
        place in finding.message and "image <file> is truncated" in finding.message and "helpers.py" in finding.message
    )
    assert cb.doctor.findings == [finding] and read_run(run).status == "crashed" and not capsys.readouterr().out
    assert main(["doctor", str(run)]) == 1 and "image <file> is truncated" in capsys.readouterr().out
    page = Report(run)._repr_html_()
    assert "image &lt;file&gt; is truncated" in page and "No findings" not in page


def test_each_fit_has_its_own_ending_and_the_latest_is_the_runs(run):
    learn, seen = digits(), []
    learn.fit(1, cbs=board(run))
    crash(learn, run, "before_batch", 2)
    crash(learn, run, "after_batch", 3, KeyboardInterrupt())
    assert diagnose(run) == [] and "No findings so far" in Report(run)._repr_html_()
    learn.fit(9, 0.0, cbs=[board(run), At("after_batch", 5, throw(CancelFitException))])
    learn.fit(1, cbs=[board(run), At("after_batch", 2, lambda _: seen.append(read_run(run).status))])
    fits = read_run(run).fits
    assert fits.status.tolist() == ["finished", "crashed", "interrupted", "stopped", "finished"] and seen == ["running"]
    assert fits.last_step.tolist() == [4, 6, 9, 14, 18] and fits.first_step.tolist() == [1, 5, 7, 10, 15]


def test_a_crash_before_a_later_fits_first_batch_is_its_own_and_gives_way_to_the_next(run):
    (learn := digits()).fit(1, cbs=board(run))
    crash(learn, run, "before_train", 0)
    assert read_run(run).fits.status.tolist() == ["finished", "crashed"] and kinds(diagnose(run)) == ["crashed"]
    learn.fit(1, cbs=[board(run), At("after_batch", 1, lambda _: assert_running(run))])
    assert read_run(run).fits.status.tolist() == ["finished"] * 2 and Board(run).steps("raw_loss") == [*range(1, 9)]


def assert_running(run):
    assert read_run(run).status == "running" and diagnose(run) == []
    assert "No findings so far" in (page := Report(run)._repr_html_()) and "still running" in page


@pytest.mark.parametrize("event, step", [("after_batch", 6), ("after_epoch", 4)])
def test_a_fit_that_is_resumed_has_not_crashed(event, step, run):
    crash(learn := digits(), run, event, step)
    learn.fit(3, cbs=[board(run), At("after_batch", 1, lambda _: assert_running(run))], start_epoch=1)
    assert read_run(run).fits.status.tolist() == ["finished"] and diagnose(run) == []
    assert read_run(run).fits.first_step.tolist() == [1]


def test_early_stopping_is_not_still_running(run, capsys):
    digits().fit(9, 0.0, cbs=[board(run), EarlyStoppingCallback(min_delta=1)])
    page, said = Report(run)._repr_html_(), "EarlyStoppingCallback stopped the fit at step 8, in epoch 1."
    assert said in page and "still running" not in page and 'class="verdict sound"' in page
    assert main(["doctor", str(run)]) == main(["runs", str(run)]) == 0
    assert said in (out := capsys.readouterr().out) and " stopped " in out.partition(said)[2]


@pytest.mark.parametrize("release", [1, 2])
def test_an_older_run_does_not_claim_an_ending(release):
    folder = Path(__file__).parent / f"released/format{release}/sound"
    assert read_run(folder).status == "unknown" and "crashed" in diagnose(folder).lacking


def test_stop_ends_the_fit_at_an_error_and_leaves_torch_and_the_checkpoints_alone(run, tmp_path, capsys):
    learn = digits(squashing, path=tmp_path, cbs=[CpuAmp(), saver := SaveModelCallback()])
    learn.fit(3, cbs=[cb := board(run), Doctor(stop=True)])
    assert (
        cb.step == 1
        and not torch.is_autocast_enabled("cpu")
        and saver.run
        and kinds(diagnose(run)) == ["output_mismatch"]
    )
    assert read_run(run).fits.ending[0] == "Doctor stopped the fit at step 1, in the training of epoch 0."
    assert "this ends the fit, as Doctor(stop=True) asks" in capsys.readouterr().out


def test_stop_acts_on_an_error_that_validation_shows_before_the_next_batch(run):
    learn = digits(n=112)
    learn.dls.loaders[1] = learn.dls.train.new(shuffle=False)
    learn.fit(3, cbs=[cb := board(run), Doctor(stop=True)])
    assert cb.step == 12 and kinds(diagnose(run)) == ["leakage"] and read_run(run).status == "stopped"


@pytest.mark.parametrize("probes", [None, []])
@pytest.mark.filterwarnings("ignore:NaN or Inf")
def test_stop_acts_on_a_nan_with_or_without_the_watch(probes, run):
    spoil = At("before_batch", 6, lambda learn: learn.x[0].fill_(math.nan))
    digits().fit(3, cbs=[cb := board(run, probes=probes), Doctor(stop=True), spoil])
    assert cb.step == 6 and kinds(diagnose(run)) == ["nonfinite"]


def test_stop_changes_nothing_for_a_warning_or_an_ignored_error(run):
    def fit(*cbs):
        (learn := digits(squashing, scale=16)).fit(2, cbs=cbs)
        return fingerprint(learn)

    assert fit(board(run), Doctor(stop=True, ignore=["output_mismatch"])) == fit()
    assert kinds(diagnose(run)) == ["unnormalized_input"] and read_run(run).status == "finished"


def test_a_second_doctor_can_stop_the_fit(run):
    digits(squashing, cbs=Doctor()).fit(3, cbs=[cb := board(run), Doctor(stop=True)])
    assert cb.step == 1 and kinds(cb.doctor.findings) == ["output_mismatch"]
    digits(squashing, cbs=Doctor(ignore=["output_mismatch"])).fit(
        1, cbs=[cb := board(run / "meant"), Doctor(stop=True)]
    )
    assert cb.step == 4 and diagnose(run / "meant") == []


@pytest.mark.filterwarnings("ignore:NaN or Inf")
def test_a_model_that_was_stopped_at_a_nan_is_not_taken_for_a_new_one(run, capsys):
    spoil = At("before_batch", 3, lambda learn: learn.x[0].fill_(math.nan))
    digits().fine_tune(1, cbs=[cb := board(run), Doctor(stop=True), spoil])
    assert (
        diagnose(run) == cb.doctor.findings
        and diagnose(run)[0].step == 3
        and "new model" not in capsys.readouterr().out
    )


def test_an_error_of_torchs_is_placed_in_the_users_code_and_never_in_ours(tmp_path):
    class Wrong(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    for name, model, place in (
        ("own", Wrong, "Wrong.forward, test_status.py"),
        ("torch", nn.Linear, "in Linear.forward"),
    ):
        with pytest.raises(RuntimeError):
            digits(partial(model, 3, 10)).fit(1, cbs=board(tmp_path / name))
        assert place in diagnose(tmp_path / name)[0].message


def test_fine_tune_gives_its_verdict_although_its_second_fit_never_begins(tmp_path, capsys):
    digits(scale=16).fine_tune(0, cbs=board(tmp_path / "none"))
    assert "1 finding (unnormalized_input)" in capsys.readouterr().out
    with pytest.raises(OSError):
        digits(scale=16).fine_tune(1, cbs=[board(tmp_path / "crash"), At("before_fit", 4, throw(OSError("full")))])
    assert read_run(tmp_path / "crash").status == "crashed" and "unnormalized_input (" in capsys.readouterr().out


def two_groups(model):
    return [list(model[0].parameters()), list(model[-1].parameters())]


def test_fine_tune_has_one_verdict_in_which_its_second_fit_mends_the_first(run, capsys):
    digits(splitter=two_groups).fine_tune(1, cbs=(cb := board(run)))
    [line] = capsys.readouterr().out.splitlines()
    assert line.startswith("fastai_tbx: no findings") and cb.doctor.findings == diagnose(run) == []


def test_another_learners_fit_inside_fine_tune_has_its_own_verdict(tmp_path, capsys):
    inner = At("after_batch", 1, lambda _: digits().fit(1, cbs=board(tmp_path / "inner")))
    digits().fine_tune(1, cbs=inner)
    assert capsys.readouterr().out.count("fastai_tbx: no findings") == 1


def test_the_same_two_fits_by_hand_end_in_the_same_verdict(run):
    (learn := digits(splitter=two_groups)).freeze()
    learn.fit_one_cycle(1, cbs=board(run))
    assert kinds(diagnose(run)) == ["frozen_untrained"]
    learn.unfreeze()
    learn.fit_one_cycle(1, cbs=board(run))
    assert diagnose(run) == []


def test_harm_in_the_first_fit_of_fine_tune_stands_in_its_verdict(run, capsys):
    def blow_up(learn):
        learn.loss = learn.loss * (1000 if 20 < blowing.begun < 30 else 1)

    blowing = At("after_loss", None, blow_up, order=0)
    digits(n=336).fine_tune(1, cbs=[cb := board(run), blowing])
    out = capsys.readouterr().out
    assert kinds(cb.doctor.findings) == ["diverging"] and cb.doctor.findings == diagnose(run)
    assert out.count("fastai_tbx: ") == out.count("diverging (") == 1 and "1 finding (diverging)" in out


def test_doctor_takes_a_folder_of_runs(tmp_path, capsys):
    digits().fit(1, cbs=board(tmp_path / "sweep/good", quiet=True))
    assert main(["doctor", str(tmp_path)]) == 0
    with board(tmp_path / "empty").writer as writer:
        writer.add_scalar("reward", 1, 1)
    assert main(["doctor", str(tmp_path)]) == 2
    crash(digits(), tmp_path / "sweep/bad", "after_batch", 2)
    capsys.readouterr()
    assert main(["doctor", str(tmp_path)]) == 1
    out = capsys.readouterr().out
    assert "sweep/bad (crashed)\n  crashed (OSError" in out and "sweep/good (finished)\n  No findings." in out
    assert "empty (not checked)" in out and out.endswith("Runs: 3. With findings: 1. Not checked: 1.\n")
    assert main(["doctor", str(tmp_path), "--json"]) == 1
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert runs["sweep/bad"]["findings"][0]["level"] == "error" and "no loss" in runs["empty"]["error"]
    assert main(["doctor", str(tmp_path / "sweep/good"), "--json", "--details"]) == 0
    assert json.loads(capsys.readouterr().out) == runs["sweep/good"] and runs["sweep/good"]["status"] == "finished"
