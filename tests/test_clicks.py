"""The page under a real mouse, finger and keyboard: as a saved file, and in TensorBoard's tab."""

import csv
import re

import numpy as np
import pandas as pd
import pytest
from fastai.tabular.all import Normalize, ProgressCallback, TabularDataLoaders, tabular_learner
from helpers import AWKWARD, bare, board, digits, eventually, tensorboard
from playwright.sync_api import expect
from test_first_screen import half_dead, in_sight
from test_report import write

from fastai_tbx import Report, SyncWriter, _viewer, apply_fixes, audit, read_run

pytestmark = pytest.mark.slow
LONG = "=a label of, two hundred characters; " + "x" * 163
NAME = "sweep/2027_pets_with_a_long_prefix_{kind}_and_then_many_more_words_that_all_of_them_have_lr{number:02d}"
SWEEP = [NAME.format(kind=["vit", "resnet"][number % 2], number=number) for number in range(40)]


def customers():
    random = np.random.default_rng(0)
    names = [f"{AWKWARD[row % len(AWKWARD)]} {row // 300}" for row in range(600)]  # each comes many times
    frame = pd.DataFrame(random.normal(size=(600, 28)), names).add_prefix("x").assign(row=np.arange(600.0))
    frame["y"] = np.where((frame.x0 > 0) ^ (random.random(600) < 0.06), LONG, "007")
    columns = {"cont_names": list(frame.columns[:28]), "y_names": "y", "valid_idx": range(500, 600)}
    return TabularDataLoaders.from_df(frame, procs=[Normalize], bs=50, **columns)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    digits(half_dead, n=256).fit(3, 0.02, cbs=board(root / "sick"))
    digits(n=256).fit(1, 0.02, cbs=board(root / "sound"))
    learn = tabular_learner(customers(), layers=[16]).remove_cb(ProgressCallback)
    learn.fit(4, 0.01, cbs=(tb := board(root / "table")))
    audit(learn, tb)
    losses = np.linspace(2, 1, 30_000)
    losses[12_344] = 5000
    write(root / "long", loss=losses)
    for number, name in enumerate(SWEEP):
        write(root / name, {"lr": number / 100}, valid_loss=np.linspace(3, 1 + abs(number - 29) / 30, 5))
    return root


@pytest.fixture(scope="module")
def address(root):
    address = _viewer.start(str(root))
    yield address
    _viewer._started[str(root)][0].terminate()


def choose(page, address, *names):
    page.goto(address)
    tab = page.frame_locator("iframe")
    tab.get_by_label("sick", exact=True).wait_for()
    tab.get_by_label("All runs").uncheck()
    for name in names:
        tab.get_by_label(name, exact=True).check()
    expect(tab.locator("#status")).to_be_hidden()
    return tab


@pytest.fixture(params=["saved", "tab"])
def opened(request, root, page, tmp_path):
    "Opens the page of a run, or of the sweep. No script of ours may raise."
    errors = []
    page.on("pageerror", lambda error: errors.append(error))

    def open_page(name):
        if request.param == "tab":
            return choose(page, request.getfixturevalue("address"), *(SWEEP if name == "sweep" else [name]))
        page.goto(Report(root / name).save(tmp_path / "page.html").as_uri())
        return page

    yield open_page
    assert not errors


def at(locator, across, down=0.5):
    "The place in the window that lies at these shares of an element."
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def drag(page, locator, start, end):
    page.mouse.move(*at(locator, start))
    page.mouse.down()
    page.mouse.move(*at(locator, end), steps=3)
    page.mouse.up()


def reading(view):
    "The step and the values that the note beside the pointer gives."
    step, *values = view.locator(".tip b").all_inner_texts()
    names = view.locator(".tip .what").all_inner_texts()
    return int(re.sub(r"\D", "", step)), dict(zip(names, map(np.float32, values), strict=True))


def test_the_pointer_gives_the_exact_value_of_every_series(opened, page, root):
    view, scalars = opened("sick"), read_run(root / "sick").scalars
    page.mouse.move(*at(view.locator(".plot").first, 60 / 90))
    stored = scalars[(scalars.step == 60) & scalars.tag.isin(["raw_loss", "train_loss", "valid_loss"])]
    assert reading(view) == (60, dict(zip(stored.tag, stored.value)))
    view.locator(".plot").first.press("ArrowLeft")
    assert reading(view)[0] == 59 and "at 60" in view.locator(".tip").inner_text()


def test_zooming_reaches_the_one_step_of_a_spike(opened, page):
    view = opened("long")
    plot, spike = view.locator(".plot").first, 12_345 / 30_000
    expect(view.get_by_text("5,000 is off the chart")).to_be_visible()
    drag(page, plot, spike - 0.01, spike + 0.01)
    drag(page, plot, 0.4, 0.6)
    seen = {}
    for across in np.linspace(0.45, 0.55, 30):
        page.mouse.move(*at(plot, across))
        seen.update([reading(view)])
    assert seen[12_345] == {"loss": 5000} and seen[12_344] == {"loss": np.float32(2 - 12_343 / 29_999)}
    heights = lambda: [float(text) for text in plot.locator(".y-ticks > span").all_text_contents()]  # noqa: E731
    assert 1.58 < min(heights()) < max(heights()) < 1.6
    view.get_by_label("Show all values").click()
    assert max(heights()) >= 1000
    view.get_by_label("Reset the zoom").click()
    expect(plot.locator(".x-ticks")).to_contain_text("30,000")


def test_a_finger_reads_and_zooms_at_390_pixels(root, browser, tmp_path):
    page = browser.new_page(viewport={"width": 390, "height": 800}, has_touch=True, is_mobile=True)
    page.goto(Report(root / "sick").save(tmp_path / "page.html").as_uri())
    plot = page.locator(".plot").first
    page.touchscreen.tap(*at(plot, 30 / 90))
    assert reading(page)[0] == 30
    in_sight(page.locator(".tip"))
    page.get_by_label("Zoom in").first.tap()
    page.touchscreen.tap(*at(plot, 0.99))
    assert reading(page)[0] == 54
    for name in "sick", "table", "sweep":
        page.goto(Report(root / name).save(tmp_path / "page.html").as_uri())
        page.evaluate("document.querySelectorAll('.rest details').forEach(fold => fold.open = true)")
        assert page.evaluate("[document.documentElement.scrollWidth, innerWidth]") == [390, 390]
    in_sight(page.locator(".score").first)
    page.close()


def test_a_link_leads_to_the_dead_layer_which_the_pointer_names(opened, page, root):
    view = opened("sick")
    view.get_by_role("heading", name="Layers").click()
    view.locator(".finding", has_text="dead_units").get_by_role("link").click()
    shown = view.locator(".map", has_text="Dead units")
    in_sight(shown.locator(".alarm"))
    page.mouse.move(at(shown.locator("img"), 0.999)[0], at(shown.locator(".alarm"), 0.5)[1])
    share = read_run(root / "sick").scalars.query("tag == 'act_dead/1'").value.iloc[-1]
    assert view.locator(".tip").inner_text().split() == f"1 {100 * share:.4g}% at step 90".split()
    view.locator(".matrix tr").nth(3).locator("td").nth(5).hover()
    expect(view.locator(".tip")).to_contain_text("2 → 5")


def test_marks_become_the_file_that_apply_fixes_reads(opened, page, root, tmp_path):
    view, dls = opened("table"), customers()
    expect(view.locator(".items tr:visible")).to_have_count(10)
    view.get_by_role("button", name="Show more").click()
    rows = view.locator(".items tr[data-split=train]:visible")
    dropped, relabelled, kept, undone = chosen = [rows.nth(place) for place in (0, 3, 12, 14)]
    for row, action in zip([*chosen, undone], ["drop", "relabel", "keep", "drop", "drop"]):
        row.get_by_role("button", name=action).click()
    gone, changed = (int(row.get_attribute("data-index")) for row in (dropped, relabelled))
    code = 1 - dls.train_ds.items.y.iloc[changed]
    relabelled.get_by_label("New label").select_option("")
    view.get_by_role("button", name="Save 3 marks").click()
    expect(view.get_by_text("Choose a label for")).to_be_visible()
    relabelled.get_by_label("New label").select_option(dls.vocab[code])
    with page.expect_download() as download:
        view.get_by_role("button", name="Save 3 marks").click()
    download.value.save_as(file := tmp_path / "fixes.csv")
    expected = dls.train_ds.items.set_index("row").y.drop(gone).to_dict() | {changed: code}
    assert apply_fixes(dls, file).train_ds.items.set_index("row").y.to_dict() == expected
    with file.open(encoding="utf-8-sig", newline="") as text:
        assert not any(cell.startswith(("=", "0")) for row in csv.reader(text) for cell in row[:4])

    view = opened("table")  # the marks are still there
    flagged = read_run(root / "table").audit
    view.get_by_role("button", name="as proposed").click()
    view.get_by_label("Items to show").select_option("marked")
    marked = {*zip(flagged.split, flagged["index"])} | {("train", gone), ("train", changed)}
    count = int(re.search(r"\d+", view.get_by_role("button", name="Save").inner_text())[0])
    assert len(flagged) > 5 and count in (len(marked), len(marked) + 1)


def test_marks_are_shared_by_two_windows_and_by_a_page_of_several_runs(root, address, browser):
    context = browser.new_context()
    alone, among = choose(context.new_page(), address, "table"), choose(context.new_page(), address, "sound", "table")
    among.get_by_role("link", name="table").click()
    for view, place in (alone, 0), (among, 1), (alone, 2):
        view.locator(".items tr:visible").nth(place).get_by_role("button", name="drop").click()
    expect(alone.get_by_role("button", name="Save")).to_have_text("Save 3 marks")
    context.close()


def test_a_page_that_is_shown_twice_works_in_both_places(root, page):
    page.set_content(Report(root / "table")._repr_html_() * 2)
    assert [copy.locator(".tools").count() for copy in page.locator(".tbx").all()] == [1, 1]


def names(view):
    return [int(text[-2:]) for text in view.locator(".runs tbody tr:visible a").all_text_contents()]


def test_the_table_sorts_filters_narrows_and_lights_a_curve(opened, page):
    view = opened("sweep")
    view.locator(".name").scroll_into_view_if_needed()
    in_sight(view.locator(".score").first, view.get_by_text("Best valid_loss"), view.locator(".curves b").first)
    assert view.locator(".runs a").first.text_content().startswith("resnet_and")
    view.get_by_role("button", name="valid_loss").click()
    assert names(view)[0] == 29
    view.get_by_role("button", name="valid_loss").click()
    assert names(view)[0] == 0

    view.locator(".leader").hover()  # the last row
    in_sight(view.locator("thead th").first)
    lit = view.locator(".series.lit")
    assert lit.get_attribute("data-name").endswith("29") and view.locator(".series.dim").count() == 39
    assert (ink := lit.get_attribute("style")) == view.locator("tr.lit .key").get_attribute("style")

    view.get_by_label("Filter the runs").press_sequentially("resnet lr > 0.25, lr<=0.33 lr!=0.33 verdict=no findings")
    assert sorted(names(view)) == [27, 29, 31]
    view.locator("tr", has_text="lr31").get_by_role("checkbox").uncheck()
    page.mouse.move(*at(view.locator(".plot").first, 0.99, 0.99))
    assert sorted(name[-2:] for name in reading(view)[1]) == ["27", "29"]
    assert view.locator(".curves").first.locator("[data-name$=lr29]").get_attribute("style") == ink
    view.get_by_text("Columns").click()
    view.locator(".columns").get_by_label("lr").uncheck()
    expect(view.get_by_role("button", name="lr", exact=True)).to_be_hidden()


def test_without_scripts_it_can_all_be_read(root, browser, tmp_path):
    page = browser.new_page(java_script_enabled=False)
    page.goto(Report(root / "table").save(tmp_path / "page.html").as_uri())
    for part in ".verdict", ".plot .line", ".items tr >> nth=50", ".matrix", ".prose":
        expect(page.locator(part).first).to_be_visible()
    assert not page.locator("button, .untrusted:visible").count()
    assert page.locator(".verdict.sound summary").bounding_box()["height"] < 30
    page.close()


def test_an_untrusted_notebook_shows_the_verdict_and_a_hint(root, page):
    dropped = r'<(style|script)>.*?</\1>|(?<="rest") hidden'  # as JupyterLab does
    page.set_content(re.sub(dropped, "", Report(root / "sick")._repr_html_(), flags=re.S))
    *verdict, hint = page.locator("body").inner_text().strip().splitlines()
    assert "dead_units" in verdict and "not trusted" in hint and len(verdict) < 20


def test_a_refresh_keeps_all_that_the_reader_has_set(root, address, page):
    def go_on(*losses):
        with SyncWriter(root / SWEEP[3]) as writer:
            for step, loss in enumerate(losses, 6):
                writer.add_scalar("valid_loss", loss, step)

    tab = choose(page, address, *SWEEP[:20], "sound")
    ink = tab.locator("tr", has_text="lr03").locator(".key").get_attribute("style")
    tab.get_by_role("button", name="lr", exact=True).dblclick()
    tab.get_by_label("Zoom in").first.click()
    tab.locator(".run summary", has_text="sound").click()
    tab.locator(".run[open]").get_by_text("kinds checked").click()
    tab.get_by_label("Filter the runs").fill("findings")
    tab.locator(".tall").hover()
    page.mouse.wheel(0, 60)
    page.mouse.move(*at(tab.locator(".name"), 0.5))
    page.mouse.wheel(0, 30)
    look = """body => [scrollY, body.querySelector('.tall').scrollTop, document.activeElement.id,
        document.activeElement.selectionStart, body.querySelector('.plot').getBoundingClientRect().top,
        [...body.querySelectorAll('details[open]')].map(fold => fold.id), body.querySelector('.x-ticks').innerText]"""
    eventually(lambda: tab.locator("body").evaluate(look)[:2] == [30, 60])
    before, order = tab.locator("body").evaluate(look), tab.locator(".runs a").all_text_contents()
    go_on(0.125)
    expect(tab.locator(".runs")).to_contain_text("0.125")
    assert tab.locator("body").evaluate(look) == before and tab.locator(".runs a").all_text_contents() == order

    tab.get_by_label(SWEEP[1], exact=True).uncheck()
    expect(tab.locator(".runs tbody tr")).to_have_count(20)
    assert tab.locator("tr", has_text="lr03").locator(".key").get_attribute("style") == ink


def test_ticking_eight_runs_builds_one_page(address, page):
    tab, built = choose(page, address, "sound"), []
    page.on("request", lambda request: "/page?" in request.url and built.append(request.url))
    page.clock.install()
    page.reload()
    tab.get_by_label("sick", exact=True).wait_for()
    expect(tab.locator("#status")).to_be_hidden()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 5)  # so that a slow machine does not pause between ticks
    built.clear()
    tab.get_by_label("All runs").uncheck()
    for name in SWEEP[:8]:
        tab.get_by_label(name, exact=True).check()
        page.clock.run_for(700)
        expect(tab.locator("#status")).to_have_text("Building the page…")
    page.clock.resume()
    expect(tab.locator(".runs tbody tr")).to_have_count(8)
    assert len(built) == 1


def test_the_projector_opens_on_the_last_epoch_of_a_run_that_it_has_seen_before(root, address, page):
    learn, tb = digits(), bare(root / "a_growing", projector=True)
    for last in "00008", "00016":
        learn.fit(2, cbs=tb)
        eventually(lambda: "a_growing" in page.request.get(address.replace("#fastai", "data/runs")).text())
        page.goto("about:blank")
        page.goto(address.replace("#fastai", "#projector"))
        projector = page.frame_locator("iframe").frame_locator("iframe")
        chosen = projector.locator("paper-dropdown-menu", has_text="tensors found")
        expect(chosen).to_have_js_property("value", f"default (latest):{last}")


def test_a_wide_tables_samples_can_be_read_in_the_text_tab(root, page):
    with tensorboard(root / "table") as url:
        page.goto(f"{url}/#text")
        headings = page.locator("tf-text-loader", has_text="Sample results").locator("thead").first.locator("th")
        expect(headings).to_have_text(["y", "y prediction", "confidence", "inputs"])
        assert max(heading.bounding_box()["height"] for heading in headings.all()) < 40  # no word is broken
