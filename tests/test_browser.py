"""The demo's run in the real TensorBoard, in a real browser."""

import re

import pytest
from helpers import tensorboard
from playwright.sync_api import expect

from fastai_tbx import read_run
from fastai_tbx.cli import main


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    log_dir = tmp_path_factory.mktemp("runs") / "demo"
    assert main(["demo", "--log-dir", str(log_dir)]) == 0
    return read_run(log_dir)


@pytest.fixture(scope="module")
def tab(demo, browser):
    with tensorboard(demo.log_dir.parent) as url:
        page = browser.new_page()
        page.set_default_timeout(60_000)

        def show(name, query=""):
            page.goto("about:blank")
            page.goto(f"{url}/{query}#{name}")
            return page

        yield show


def last(demo, tag):
    return demo.scalars.query("tag == @tag").value.iloc[-1]


def test_scalars(tab, demo):
    card = tab("timeseries", "?tagFilter=valid_loss").locator("scalar-card").first
    expect(card).to_contain_text(f"{last(demo, 'valid_loss'):.4f}".rstrip("0"))
    assert last(demo, "accuracy") > 0.95


def test_graph(tab):
    page = tab("graphs")
    for block in "ConvLayer[0.0]", "ConvLayer[0.2]", "Linear[1.4]":
        expect(page.locator(f'g.node[data-name="{block}"]')).to_be_in_viewport()
    expect(page.locator('g.edge[data-edge*="ConvLayer[0.0]--ConvLayer[0.1]"]')).to_contain_text("32×32×16×16")


def test_histograms(tab, demo):
    card = tab("histograms").locator("tf-histogram-loader", has_text="activations/0.0.0").first
    expect(card.locator("g.histogram")).to_have_count(demo.histograms.tag.tolist().count("activations/0.0.0"))


def test_images(tab):
    image = tab("images").locator("tf-image-loader", has_text="Sample results").locator("img").first
    expect(image).to_have_js_property("naturalWidth", 754)


def test_text(tab):
    expect(tab("text").get_by_text("1 of 2 parameter groups frozen").first).to_be_visible()


def test_pr_curves(tab, demo):
    card = tab("pr_curves").locator("tf-pr-curve-card", has_text="pr/0").first
    expect(card).to_contain_text(re.compile(rf"step\s+{demo.scalars.step.max()}"))


def test_hparams(tab, demo):
    row = tab("hparams").locator("tf-hparams-table-view")
    for text in ("demo", "Sequential", f"{last(demo, 'accuracy'):.5f}"):
        expect(row.get_by_text(text, exact=True).first).to_be_visible()


def test_projector(tab):
    projector = tab("projector").frame_locator("iframe").frame_locator("iframe")
    expect(projector.locator(".numDataPoints")).to_have_text("360")
