import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fastai.distributed import DistributedDL
from fastai.learner import Learner
from helpers import Board, free_port, python

import fastai_tbx.distributed

ROOT = Path(__file__).parent.parent
ON_ANY = [
    "reporting_callback",
    "local_loaders",
    "sharded_predictions",
    "predictions_never_hang",
    "after_the_context",
    "unsafe_calls",
    "padding_in_metrics",
    "one_run_and_the_same_weights",
    "a_probe_fails_on_rank_0",
    "a_monitor_on_the_train_set",
    "a_nan_on_another_rank",
    "items_and_checks",
    "each_sighting_of_an_item_counts_once",
    "the_doctor_stops_every_rank",
    "the_slow_rank_is_named",
]
ON_TWO = ["data_that_differs_in_one_place", "accelerates_wrappers", "callbacks_on_one_rank", "sharded_weights"]
LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks ranks on Linux's loopback interface")


@pytest.fixture(scope="module", params=[2, pytest.param(3, marks=pytest.mark.slow)])
def outcomes(request, tmp_path_factory):
    "Runs every scenario, since forking the ranks after one import is ten times faster than launching them."
    folder = tmp_path_factory.mktemp("ranks")
    names = ON_ANY + ON_TWO * (request.param == 2)
    subprocess.run(
        [sys.executable, ROOT / "tests/rank_scenarios.py", str(request.param), folder, *names],
        env=LOOPBACK,
        check=True,
    )
    paths = {name: [folder / name / f"rank{rank}.txt" for rank in range(request.param)] for name in names}
    return {name: [path.read_text() if path.exists() else "hung" for path in paths[name]] for name in names}


@pytest.mark.timeout(1200)  # each scenario has a deadline of its own
@pytest.mark.parametrize("scenario", ON_ANY + ON_TWO)
def test_on_real_ranks(scenario, outcomes):
    if scenario not in outcomes:
        pytest.skip("two ranks show it")
    if scenario == "sharded_weights" and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run FSDP2 on a CPU")
    assert set(outcomes[scenario]) == {"ok"}, "\n".join(outcomes[scenario])


UNPATCHED = """
from fastai.basics import *
from fastai.distributed import DistributedDL
dls = Datasets(list(range(8)), [[tensor]], splits=[range(4), range(4, 8)]).dataloaders(bs=2, num_workers=0)
dls.loaders = [DistributedDL(dl, rank=0, world_size=2) for dl in dls.loaders]
dls.test_dl([1, 2])
"""


def test_unpatched_fastai_still_has_the_fault():
    "When this fails, see which patches can go."
    assert re.search(r"AttributeError: (timeout|pin_memory)", python(UNPATCHED).stderr)


def test_the_docs_list_each_patch_and_a_second_import_adds_no_layer(monkeypatch):
    monkeypatch.setattr(fastai_tbx.distributed, "DistributedTestDL", fastai_tbx.distributed.DistributedTestDL)
    importlib.reload(fastai_tbx.distributed)
    patched = {
        f"{cls.__name__}.{name}": method
        for cls in (Learner, DistributedDL)
        for name, method in vars(cls).items()
        if hasattr(method, "_unpatched")
    }
    assert not any(hasattr(method._unpatched, "_unpatched") for method in patched.values())
    table = (ROOT / "docs/distributed.md").read_text().partition("## Patched names")[2]
    assert set(re.findall(r"`((?:Learner|DistributedDL)\.\w+)`", table)) == set(patched)


WITHOUT_ACCELERATE = """
import sys
sys.modules["accelerate"] = None
from fastai.test_utils import synth_learner
from fastai_tbx.all import *
synth_learner().fit(1, cbs=[TensorBoardCallback(sys.argv[1], strict=True), DistributedTestDL()])
"""


def test_the_rest_works_without_accelerate(run):
    done = python(WITHOUT_ACCELERATE, run)
    assert done.returncode == 0, done.stderr
    assert len(Board(run).steps("raw_loss")) == 10


@pytest.mark.slow
def test_the_example_under_torchrun(run):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launch, f"--master-port={free_port()}", ROOT / "examples/distributed.py", run]
    done = subprocess.run(command, env=LOOPBACK, capture_output=True, text=True, timeout=200)
    assert float(re.search(r"97 test items, accuracy (\S+)", done.stdout + done.stderr)[1]) > 0.7
    assert Board(run).steps("valid_loss") == [21, 42, 63]


NOTEBOOK = """
import sys
from accelerate import notebook_launcher
from helpers import board, digits, free_port

def train():
    learn = digits(n=80)
    with learn.distrib_ctx(sync_bn=False, in_notebook=False, cpu=True):
        learn.fit(1, cbs=board(sys.argv[1]))

notebook_launcher(train, num_processes=2, use_port=str(free_port()))
"""


@pytest.mark.slow
def test_notebook_launcher(run):
    done = python(NOTEBOOK, run, cwd=ROOT / "tests", env=LOOPBACK)
    assert done.returncode == 0, done.stderr
    assert Board(run).steps("raw_loss") == [1, 2, 3, 4]
