"""The two promises to users. `released/` holds runs, signatures and a program from ec8e48b (1) and c399279 (2)."""

import hashlib
import inspect
import json
import shutil
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest
from helpers import Board, board, digits

import fastai_tbx
from fastai_tbx import diagnose, read_run

RELEASED = Path(__file__).parent / "released"
RELEASES = 1, 2


def by_release(pattern):
    tables = {n: json.loads((RELEASED / pattern.format(n)).read_text()) for n in RELEASES}
    return {(n, name): value for n, table in tables.items() for name, value in table.items()}


EXPECTED = by_release("format{}/expected.json")  # as that release read and diagnosed them
SIGNATURES = by_release("signatures{}.json")  # those that it added or changed


def digest(frame):
    rows = [[v.tolist() if hasattr(v, "tolist") else v for v in row] for row in frame.itertuples(index=False)]
    return hashlib.sha256(repr(rows).encode()).hexdigest()


@pytest.mark.parametrize("release, name", EXPECTED)
def test_a_released_run_opens_whole_and_gives_the_same_findings(release, name):
    folder, expected = RELEASED / f"format{release}" / name, EXPECTED[release, name]
    run = read_run(folder)
    assert {kind: digest(getattr(run, kind)) for kind in expected["digests"]} == expected["digests"]
    assert run.hparams == expected["hparams"]
    assert [(f.kind, f.where, f.step) for f in diagnose(folder)] == [
        (f["kind"], f["where"], f["step"]) for f in expected["findings"]
    ]


def test_the_origin_of_a_nan_survives_from_format_1():
    [expected] = [finding for finding in EXPECTED[1, "sick"]["findings"] if finding["kind"] == "nonfinite"]
    assert fastai_tbx.Finding(**expected) in diagnose(RELEASED / "format1/sick")


@pytest.mark.parametrize(
    "release, start_epoch, last_step, epochs", [(1, 0, 48, 4), (1, 1, 36, 3), (2, 0, 48, 4), (2, 1, 24, 2)]
)
def test_a_released_run_can_be_continued_and_resumed(release, start_epoch, last_step, epochs, run):
    shutil.copytree(RELEASED / f"format{release}/sound", run)
    (learn := digits(n=112)).fit(2, 1e-2)  # the model that the run ended with
    learn.fit(2, cbs=board(run), start_epoch=start_epoch)
    assert Board(run).steps("raw_loss") == list(range(1, last_step + 1))
    assert [read_run(run).hparams[name] for name in ("epochs", "lr")] == [epochs, 0.01]
    assert diagnose(run) == []


@pytest.mark.parametrize("release, name", SIGNATURES)
def test_released_arguments_keep_their_names_places_and_defaults(release, name):
    target = attrgetter(name)(fastai_tbx)
    now = inspect.signature(target.__init__ if isinstance(target, type) else target).parameters
    for place, (argument, kind, default) in enumerate(SIGNATURES[release, name]):
        parameter = now[argument]
        assert parameter.kind.name == kind and (kind != "POSITIONAL_OR_KEYWORD" or list(now)[place] == argument)
        assert default is None or repr(parameter.default) == default
    added = set(now) - {argument for argument, *_ in SIGNATURES[release, name]}
    assert all(now[argument].default is not inspect.Parameter.empty for argument in added)


@pytest.mark.parametrize("release", RELEASES)
def test_a_program_written_for_a_release_still_runs(release, tmp_path):
    done = subprocess.run([sys.executable, RELEASED / f"program{release}.py", tmp_path], capture_output=True, text=True)
    assert done.stdout.endswith("The program ran.\n"), done.stderr
