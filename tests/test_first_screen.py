"""What a user sees without scrolling or filtering: on the saved page, and in the real TensorBoard."""

import json
import os
import re
import subprocess
import sys

import psutil
import pytest
from helpers import At, bare, board, digits, eventually, get, mlp, python
from playwright.sync_api import expect

from fastai_tbx import Report, SyncWriter, _viewer, diagnose, read_run


def half_dead():
    model = mlp()
    model[0].bias.data[2:] = -20
    return model


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    digits(n=256).fit(3, 0.01, cbs=board(root / "sound"))
    digits(half_dead, n=256).fit(3, 0.02, cbs=board(root / "sick"))
    return root


@pytest.fixture(scope="module")
def server(root):
    "The process that `tb.show()` starts, and its address."
    bare(root / "sound").show()
    process, address = _viewer._started[str(root)]
    yield process, address.partition("#")[0]
    process.terminate()
    process.wait()


def in_sight(*locators):
    for locator in locators:
        expect(locator).to_be_in_viewport(ratio=0.99)


def assert_first_screen(view, log_dir):
    findings = diagnose(log_dir)
    assert bool(findings) == (log_dir.name == "sick")
    expect(view.locator(".name")).to_have_text(log_dir.name)
    for text in [part for f in findings for part in (f.message, f.advice)] or ["No findings", "kinds checked"]:
        in_sight(view.locator(".verdict").get_by_text(text).first)
    for tag in "valid_loss", "accuracy":
        final = read_run(log_dir).scalars.query("tag == @tag").value.iloc[-1]
        chart = view.locator(".curves .card", has=view.locator("b", has_text=tag))
        in_sight(chart.locator("svg"), chart.locator(".figure", has_text=f"{final:.4g}"))


@pytest.mark.parametrize("name, scheme, width", [("sound", "light", 1280), ("sick", "dark", 760)])
def test_the_saved_page_opens_on_the_verdict_and_the_curves(name, scheme, width, root, page, tmp_path):
    asked, url = [], Report(root / name).save(tmp_path / "page.html").as_uri()
    page.on("request", lambda request: asked.append(request.url))
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 720})
    page.goto(url)
    assert_first_screen(page, root / name)
    assert [address for address in asked if not address.startswith("data:")] == [url]
    assert page.evaluate("document.documentElement.scrollWidth") == width
    red = int(re.search(r"\d+", page.evaluate("getComputedStyle(document.querySelector('.figure')).color"))[0])
    assert (red > 128) == (scheme == "dark")


def test_links_lead_into_a_run_and_to_a_findings_chart_and_neighbours_keep_their_style(root, page):
    neighbour = '<div class="card name"><table><tr><td><a href="#">x</a><b>y</b><svg></svg></td></tr></table></div>'
    styles = """[...document.querySelectorAll('body > .card, body > .card *')].map(getComputedStyle)
        .map(style => [style.font, style.color, style.padding, style.border, style.width].join())"""
    page.set_content(f"<body style='overflow: scroll'>{neighbour}")
    before = page.evaluate(styles)
    page.set_content(f"<body style='overflow: scroll'>{neighbour}{Report(root)._repr_html_()}")
    assert page.evaluate(styles) == before
    page.get_by_role("link", name="sick").click()
    page.locator(".finding", has_text="dead_units").get_by_role("link").click()
    in_sight(page.locator("details[open] .card", has_text="Dead units"))


def test_the_tab_compares_runs_shows_the_chosen_one_and_follows_a_fit(root, server, page):
    page.goto(f"{server[1]}#fastai")
    tab = page.frame_locator("iframe")
    in_sight(*(tab.locator(".runs").get_by_text(text) for text in ("no findings", "dead_units", "0.02")))
    for name in "sound", "sick":
        tab.get_by_label("All runs").check()
        tab.get_by_label("All runs").uncheck()
        tab.get_by_label(name, exact=True).check()
        assert_first_screen(tab, root / name)

    def look(_):
        tab.get_by_label("sick", exact=True).uncheck()
        tab.get_by_label("unfinished", exact=True).check()
        in_sight(tab.get_by_text("3 of 4 batches"))

    digits().fit(1, cbs=[bare(root / "unfinished"), At("after_batch", 3, look)])
    in_sight(tab.locator(".curves b", has_text="accuracy"))


def test_the_plain_tabs_open_on_the_losses_and_metrics(server, page):
    page.goto(f"{server[1]}#timeseries")
    expect(page.locator("scalar-card").first).to_contain_text("valid_loss")
    in_sight(page.locator("scalar-card").first.get_by_text("valid_loss").first)
    page.get_by_role("tab", name="hparams").click()
    headings = page.locator("tf-hparams-table-view").get_by_text(re.compile("Overview/|act_"))
    expect(headings.first).to_contain_text("valid_loss")
    expect(headings.nth(1)).to_contain_text("accuracy")


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_the_frame_of_show_works_in_a_notebook_at_either_name_of_this_machine(host, server, page):
    notebook = f"{server[1].replace('127.0.0.1', host)}data/runs"  # any page from that host
    page.goto(notebook)
    page.set_content(_viewer.frame(f"{server[1]}#fastai", 600))
    in_sight(page.frame_locator("iframe").frame_locator("iframe").locator(".runs").get_by_text("dead_units"))


def test_view_listens_on_loopback_and_keeps_every_point(root, tmp_path, server):
    process, url = server
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
    hosts = {c.laddr.ip for member in family for c in member.net_connections() if c.status == psutil.CONN_LISTEN}
    assert hosts and hosts <= {"127.0.0.1", "::1"}
    with SyncWriter(root / "very_long") as writer:
        for step in range(1500):
            writer.add_scalar("x", step, step)
    assert eventually(lambda: len(json.loads(get(f"{url}data/plugin/scalars/scalars?run=very_long&tag=x"))) == 1500)
    assert _viewer.start(str(root)).startswith(url)


KERNEL = """
import os, signal, sys
from fastai_tbx import _viewer
address = _viewer.start(sys.argv[1])
signal.signal(signal.SIGINT, lambda *_: None)
os.killpg(os.getpid(), signal.SIGINT)
print(address.partition("#")[0], _viewer._started[sys.argv[1]][0].pid, flush=True)
input()
"""


@pytest.mark.slow
def test_the_server_waits_for_its_folder_outlives_an_interrupt_and_ends_with_its_kernel(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", KERNEL, tmp_path / "later"], **pipes) as kernel:
        url, pid = kernel.stdout.readline().split()
        assert json.loads(get(f"{url}data/plugin/fastai/runs")) == [] and not (tmp_path / "later").exists()
        digits().fit(1, cbs=bare(tmp_path / "later/first"))
        assert eventually(lambda: json.loads(get(f"{url}data/runs"))) == ["first"]
        server = psutil.Process(int(pid))
        kernel.kill()
    assert eventually(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)


def test_on_kaggle_show_displays_the_page_and_starts_no_server(root, monkeypatch):
    shown, before = [], dict(_viewer._started)
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    monkeypatch.setattr(_viewer, "in_notebook", lambda: True)
    monkeypatch.setattr("IPython.display.display", shown.append)
    bare(root / "sick").show()
    assert "dead_units" in shown[0]._repr_html_() and _viewer._started == before


def test_a_tensorboard_that_lacks_pkg_resources_names_the_remedy(tmp_path):
    # The first lines of TensorBoard 2.20's default.py, under a setuptools that has no pkg_resources.
    (tmp_path / "tensorboard").mkdir()
    (tmp_path / "tensorboard/__init__.py").touch()
    (tmp_path / "tensorboard/default.py").write_text("import pkg_resources")
    (tmp_path / "pkg_resources.py").write_text("raise ModuleNotFoundError(name='pkg_resources')")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = python("from fastai_tbx._viewer import show; show('.', 800)", cwd=tmp_path, env=env)
    assert 'pip install "setuptools<82"' in done.stderr.splitlines()[-1] and "tensorboard>=2.21" in done.stderr
