import os
import shutil
import sys

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the test processes share the cores
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or its pool's threads come and go during later tests

import matplotlib.pyplot as plt
import pytest
import torch
from hypothesis import settings

from fastai_tbx import _console

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("helpers", "rank_scenarios")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device; see make test-cuda")
    if item.get_closest_marker("real_gpu") and "pretend_device" in sys.modules:
        pytest.skip("needs a real GPU")


@pytest.fixture(autouse=True)
def forbidden_warnings(monkeypatch):
    "Our warnings cannot raise, so one that a test has made an error fails it from here, unless it takes them away."
    said, show = [], _console._instead_of_raising
    monkeypatch.setattr(_console, "_instead_of_raising", lambda *lines: (said.append(lines), show(*lines)))
    yield said
    assert not said


@pytest.fixture
def run(tmp_path):
    "The folder of a run."
    return tmp_path / "run"


@pytest.fixture
def learn(tmp_path):
    "A small classifier with BatchNorm and dropout: four training batches an epoch, and two parameter groups."
    from zoo import ZOO

    return ZOO["vision_cls"](tmp_path)


@pytest.fixture
def as_on_a_device(monkeypatch):
    "CPU tensors take the code path of a device."
    monkeypatch.setattr("fastai_tbx._stats.reductions.HOST", None)


@pytest.fixture(params=["as on the host", "as on a device"])
def either_way(request):
    if request.param == "as on a device":
        request.getfixturevalue("as_on_a_device")


@pytest.fixture
def no_mkldnn(monkeypatch):
    "oneDNN has no half-precision LSTM."
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


@pytest.fixture(autouse=True)
def no_earlier_figures():
    "`show_results` leaves its figure open, which a later test would take for our leak."
    plt.close("all")


FLAGS = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
FLAGS += " --use-angle=swiftshader --enable-unsafe-swiftshader"  # the projector needs WebGL


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no Chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS.split())


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1280, "height": 720})
    yield page
    page.close()
