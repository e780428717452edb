"""One place prints and warns. It cannot raise, and it spells out control characters."""

import ast
import io
import math
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.basics import Categorize, CrossEntropyLossFlat, Datasets, Learner
from helpers import At, Board, digits, tensor_learner
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fastai_tbx import _console
from fastai_tbx.all import Probe, StepInspector, TensorBoardCallback

pytestmark = pytest.mark.quick
PACKAGE = Path(_console.__file__).parent


def calls(path):
    return [ast.unparse(node) for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)]


def test_no_other_module_prints_or_warns():
    for path in set(PACKAGE.rglob("*.py")) - {Path(_console.__file__)}:
        assert not [call for call in calls(path) if call.startswith(("print(", "warnings.warn("))], path


def test_no_check_suppresses_every_exception():
    for path in [*PACKAGE.glob("probes/_measure/*.py"), *PACKAGE.glob("checks/*.py"), *PACKAGE.glob("_twin/*.py")]:
        assert "suppress(Exception)" not in calls(path), path


@given(st.text())
def test_any_text_is_one_printable_line(text):
    assert _console.printable(text).isprintable() and (not text.isprintable() or _console.printable(text) == text)


def closed():
    (stream := io.StringIO()).close()
    return stream


@pytest.mark.parametrize("stream", [lambda: io.TextIOWrapper(io.BytesIO(), "ascii"), closed, lambda: None])
def test_a_stream_that_cannot_take_a_line_ends_no_fit_and_turns_no_probe_off(stream, tmp_path, monkeypatch):
    folder = tmp_path / "données"
    monkeypatch.setattr(sys, "stdout", out := stream())
    for ending in nn.Softmax(1), nn.Linear(10, 10):
        learn = digits(lambda ending=ending: nn.Sequential(nn.Linear(64, 10), ending))
        learn.fit(1, cbs=[TensorBoardCallback(folder, strict=True), StepInspector()])
    assert Board(folder).steps("raw_loss") == list(range(1, 9))
    assert not isinstance(out, io.TextIOWrapper) or rb"donn\xe9es from step 4" in out.buffer.getvalue()


def test_warnings_as_errors_end_no_fit(run, forbidden_warnings, capsys):
    class Broken(Probe):
        def after_batch(self):
            raise KeyError("broken")

    spoil = At("before_batch", 2, lambda learn: learn.x.fill_(math.nan))
    with warnings.catch_warnings(action="error", category=UserWarning):
        digits().fit(1, cbs=[TensorBoardCallback(run), Broken(), spoil])
    said = capsys.readouterr().err
    assert "warning: Broken failed at step 1" in said and "warning: NaN or Inf" in said and len(forbidden_warnings) == 2
    assert Board(run).steps("valid_loss") == [4]
    forbidden_warnings.clear()


@pytest.mark.parametrize("extreme", [-math.inf, 3e38, 1e-44])
def test_extreme_inputs_give_no_warning_of_numpys(extreme, run, either_way):
    x = torch.randn(192, 8)
    x[::7, 0] = extreme
    learn = tensor_learner(x, torch.arange(192) % 3, nn.Sequential(nn.Hardtanh(-5, 5), nn.Linear(8, 3)), n_valid=64)
    with warnings.catch_warnings(action="error", category=RuntimeWarning), np.errstate(all="raise"):
        learn.fit(1, cbs=(tb := TensorBoardCallback(run, strict=True)))
    assert {"leakage", "split_mismatch"} <= set(tb.doctor.findings.checked)


def test_a_label_cannot_steer_the_terminal_or_forge_a_line(run, capsys):
    names, labels = ["a", "b", "c\x1b[2J\nforged"], [0, 1] * 48 + [0, 1, 2] * 16
    parts = [[lambda i: torch.rand(4)], [lambda i: names[labels[i]], Categorize(names)]]
    dls = Datasets(range(144), parts, splits=[range(96), range(96, 144)]).dataloaders(16, num_workers=0)
    learn = Learner(dls, nn.Linear(4, 3), CrossEntropyLossFlat())
    with learn.no_bar():
        learn.fit(1, cbs=(tb := TensorBoardCallback(run)))
    for text in capsys.readouterr().out, str(tb.doctor.findings[0]):
        assert r"c\x1b[2J\nforged" in text and "\x1b" not in text
