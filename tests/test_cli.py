import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import Board, bare, digits

from fastai_tbx import SyncWriter
from fastai_tbx.cli import main


def test_doctor_exits_1_with_findings_and_says_what_lacked_data(run, capsys):
    with SyncWriter(run) as writer:
        for step in range(1, 41):
            writer.add_scalar("loss", 1.5**step, step)
    assert main(["doctor", str(run)]) == 1
    assert capsys.readouterr().out.startswith("diverging (loss, since step")
    assert main(["doctor", str(run), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert list(report["findings"][0]) == ["kind", "where", "step", "message", "advice", "level"]
    assert "dead_units" in report["lacked_data"] and "diverging" not in report["lacked_data"]


def logged(run, **series):
    with SyncWriter(run) as writer:
        for tag, values in series.items():
            for step, value in enumerate(values):
                writer.add_scalar(tag, value, step)
    return str(run)


def test_doctor_exits_0_with_none_and_says_what_it_checked(run, capsys):
    assert main(["doctor", logged(run, loss=[3, 2, 1])]) == 0
    out = capsys.readouterr().out
    assert out.startswith("No findings.\n\nChecked: nonfinite.\nCould not be checked: crashed (the run does not record")


@pytest.mark.parametrize("tag", ["epoch_loss", "train_loss_step", "train_loss_epoch", "train/loss", "train/box_loss"])
def test_doctor_knows_other_loggers_losses(tag, run, capsys):
    assert main(["doctor", logged(run, **{tag: [3, 2, float("nan")]})]) == 1
    assert f"nonfinite ({tag}, since step 2)" in capsys.readouterr().out


def test_doctor_exits_2_without_a_loss_that_it_knows(run, capsys):
    assert main(["doctor", logged(run, reward=[1, 2, 3])]) == 2
    out, err = capsys.readouterr()
    assert not out and "no loss that we know" in err and "reward" in err


@pytest.mark.parametrize("args", [["doctor", "absent"], ["runs", "."], ["doctor", "nosuch://x"], ["doctor"], []])
def test_a_mistake_exits_2_without_a_traceback(args, tmp_path):
    done = subprocess.run(
        [Path(sys.executable).with_name("fastai-tbx"), *args], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2 and "error: " in done.stderr and "Traceback" not in done.stderr


def test_runs_tabulates_final_and_best_and_is_safe_in_a_spreadsheet(tmp_path, capsys):
    learn = digits()
    learn.fit(4, 0.3, cbs=bare(tmp_path / "=a", hparams={"@note": "=1+1", "shift": -2.5}))
    digits().fit(1, cbs=bare(tmp_path / "b/c", hparams={"other": "x,\ny\x1b"}))
    capsys.readouterr()
    assert main(["runs", str(tmp_path), "--csv"]) == 0
    first, second = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (first["run"], first["steps"], first["'@note"], first["shift"], first["other"]) == (
        "'=a",
        "16",
        "'=1+1",
        "-2.5",
        "",
    )
    losses, accuracies = ([row[column] for row in learn.recorder.values] for column in (1, 2))
    shown = [float(first[name]) for name in ("valid_loss (final)", "valid_loss (best)", "accuracy (best)")]
    assert shown == pytest.approx([losses[-1], min(losses), max(accuracies)])
    assert second["other"] == "x,\ny\x1b" and "lr_0 (final)" not in first
    main(["runs", str(tmp_path)])
    table = capsys.readouterr().out
    assert "valid_loss (best)" in table and "\x1b" not in table


def test_the_sick_demo_shows_its_diagnosis(run, capsys):
    assert main(["demo", "--sick", "--log-dir", str(run)]) == 0
    out = capsys.readouterr().out
    assert out.count("  output_mismatch (Softmax (1.5), since step 1)") == 1


def test_the_text_demo_learns(run):
    assert main(["demo", "--text", "--log-dir", str(run)]) == 0
    seen = Board(run)
    assert seen.values("valid_loss")[-1] < seen.values("raw_loss")[0] - 1 and "0.rnns.0.module/c" in seen.under(
        "activations/"
    )


@pytest.mark.parametrize("kept, status, word", [(0, 2, "error"), (5, 0, "warning")])
def test_doctor_does_not_pass_a_run_that_it_cannot_read(kept, status, word, run, capsys):
    with SyncWriter(run) as writer:
        for step in range(kept):
            writer.add_scalar("loss", 1, step)
    with next(run.iterdir()).open("ab") as file:
        file.write(b"not a record at all")
    assert main(["doctor", str(run)]) == status
    assert capsys.readouterr().err.startswith(f"fastai-tbx: {word}: ")


def test_runs_has_no_best_for_a_metric_of_unknown_direction(run, capsys):
    with SyncWriter(run) as writer:
        for step in (1, 2):
            writer.add_scalars("", {"ce": 1 / step, "dice": 1 / step}, step)
    main(["runs", str(run), "--csv"])
    assert capsys.readouterr().out.splitlines() == [
        "run,steps,ce (final),dice (final),dice (best),status",
        ".,2,0.5,0.5,1,unknown",
    ]
