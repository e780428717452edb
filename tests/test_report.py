"""What the page says, and the line that ends a fit. `test_clicks.py` uses the page in a browser."""

import base64
import cProfile
import io
import json
import pstats
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from bs4 import BeautifulSoup
from fastai.tabular.all import Learner, Normalize, ProgressCallback, TabularDataLoaders, tabular_learner
from fastai.vision.data import ImageDataLoaders
from helpers import AWKWARD, At, Board, bare, board, digits, python, tensor_learner, throw
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from zoo import ZOO

from fastai_tbx import Check, Doctor, Probe, Report, SyncWriter, diagnose
from fastai_tbx._events import summaries, tags
from fastai_tbx._events.facts import FitStart, Suspects
from fastai_tbx._events.markdown import table
from fastai_tbx._page.curves import Chart, Line, packed
from fastai_tbx._page.render import MOST_WHOLE
from fastai_tbx.cli import main
from fastai_tbx.probes._closing import _way_to_look

FORMAT_1 = Path(__file__).parent / "released/format1"


def page(log_dir, **kwargs):
    return BeautifulSoup(Report(log_dir, **kwargs)._repr_html_(), "html.parser")


def texts(soup, selector):
    return [" ".join(found.get_text(" ").split()) for found in soup.select(selector)]


def card(soup, title):
    return next(found for found in soup.select(".card") if texts(found, ".caption b") == [title])


def picture(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def write(log_dir, hparams=None, **series):
    with SyncWriter(log_dir) as writer:
        if hparams:
            writer.add_hparams(hparams)
        for tag, values in series.items():
            for step, value in enumerate(values, 1):
                writer.add_scalar(tag, value, step)


class Suspecting(Probe):
    "Logs what `ItemLosses` did in format 2, with `shown` as its picture or table."

    def __init__(self, names, *shown):
        super().__init__()
        self.names, self.shown = names, shown

    def after_fit(self):
        columns = {"split": "train", "index": 1234, "target": "cat", "prediction": "dog", "loss": 2.5, "score": 0.5}
        columns = {name: [value] * len(self.names) for name, value in columns.items()} | {"item": self.names}
        self.log({Suspects.tag(): Suspects(columns, "cross-entropy", "margin", ["Some were left out."])}, self.shown)


def test_the_parts_of_a_run_come_in_order_with_its_fits_and_best_epoch(learn, run):
    learn.fit(1, cbs=(tb := board(run)))
    values = [*learn.recorder.values]
    learn.fit(2, cbs=[tb, Suspecting(["a.jpg"])])
    losses = [row[1] for row in (*values, *learn.recorder.values)]
    soup = BeautifulSoup(tb.report()._repr_html_(), "html.parser")
    assert texts(soup, "[role=heading]") == ["run", "Items", "Predictions", "Layers", "Speed and set-up"]
    when = ["epoch 0 of fit 1", "epoch 0 of fit 2", "epoch 1 of fit 2"][np.argmin(losses)]
    assert f"best {min(losses):.4g} at {when}" in card(soup, "valid_loss").text
    assert texts(card(soup, "valid_loss"), ".at-fit") == ["fit 2"] and not soup.select(".notice")
    assert texts(soup, ".items tr") == ["a.jpg train target cat prediction dog loss 2.5, score 0.5"]
    assert "Some were left out." in soup.text
    assert card(soup, "Confusion matrix").table and "at step 12" in card(soup, "Samples").text


def test_users_text_stays_text(tmp_path):
    shown = summaries.text(tags.SUSPECTS, table(["text"], [[text] for text in AWKWARD]))
    digits().fit(1, cbs=bare(tmp_path / "<i>a", Suspecting(AWKWARD, shown), hparams={"<u>": '"><u>'}))
    write(tmp_path / "b", {"<u>": 1}, **{"<s>acc": [1]})
    soup = page(tmp_path)
    assert [cell.text for cell in card(soup, "Some of them").select("td")] == AWKWARD
    assert [cell.text for cell in soup.select(".item")] == AWKWARD
    assert not soup.select("u, s, i:not([class])") and len(soup.select("script")) == 1
    assert [link.text for link in soup.select(".runs a")] == ["<i>a", "b"]


@pytest.mark.parametrize("name", ["text_cls", "tabular", "gan", "no_valid"])
def test_other_kinds_of_learner_show_their_samples_and_layers(name, tmp_path, run):
    ZOO[name](tmp_path).fit(1, cbs=board(run))
    soup = page(run)
    assert card(soup, "Samples").select("img, td") and card(soup, "Gradients").img
    assert not any(re.search("nan|inf", path["d"]) for path in soup.select("path"))


def test_each_finding_of_a_format_1_run_is_there():
    soup, findings = page(FORMAT_1 / "sick"), diagnose(FORMAT_1 / "sick")
    assert texts(soup, ".kind") == [finding.kind for finding in findings]
    for finding, shown in zip(findings, soup.select(".finding")):
        assert finding.message in shown.text and finding.advice in shown.text
    assert "NaN or Inf at step" in soup.select_one(".curves").text


def test_a_format_2_run_shows_its_pictures():
    soup = page(FORMAT_1.with_name("format2") / "pictures")
    assert all(card(soup, title).select(".sheet") for title in ("Samples", "Confusion matrix"))


def linked(soup):
    "What each finding's link leads to."
    links = {shown.select_one(".kind").text: shown.a for shown in soup.select(".finding")}
    return {kind: link and soup.select_one(link["href"]) for kind, link in links.items()}


def test_a_finding_links_to_its_own_evidence_or_to_nothing(run):
    def sick():
        model = nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10), nn.Softmax(1))
        model[0].bias.data[2:] = -20
        return model

    digits(sick, n=256).fit(2, cbs=board(run))
    targets = linked(soup := page(run))
    assert targets["output_mismatch"] is None and soup.select("[id$=layers][open]")
    assert texts(targets["dead_units"], ".caption b, .layers .alarm") == ["Dead units", "1"]


def test_a_curve_that_is_evidence_gets_a_chart_and_a_sound_runs_layers_are_folded(run):
    class Steep(Check):
        def judge(self, fit):
            return self.found("grad_norm/total", "It is steep.", "Look.", level="note")

    digits().fit(1, cbs=[board(run), Doctor(checks=[Steep()])])
    soup = page(run)
    assert list(points(linked(soup)["steep"])) == ["grad_norm/total"]
    assert soup.select("[id$=layers]:not([open])") and not soup.select(".verdict.sound .finding")


def test_a_live_run_says_how_far_it_has_come(run):
    seen = []
    digits().fit(2, cbs=[board(run), At("after_batch", 3, lambda _: seen.append(page(run)))])
    assert "3 of 8 batches" in texts(seen[0], ".notice")[0] and card(seen[0], "train_loss")


def test_a_run_with_no_loss_is_not_called_sound(tmp_path):
    with SummaryWriter(tmp_path / "theirs") as writer:
        writer.add_scalar("episode/Return", 3, 0)
    SyncWriter(tmp_path / "empty")
    for name in "theirs", "empty":
        assert texts(page(tmp_path / name), ".headline") == ["Not checked"]
    assert texts(page(tmp_path), ".runs .badge") == ["not checked"] * 2


def points(chart):
    "The steps and values that a chart holds for its script, by series."
    return {line["data-name"]: unpacked(line["data-points"]) for line in chart.select(".series")}


def unpacked(text):
    gaps, numbers = text.split(" ")
    gaps, times = np.array([[*gap.split("*"), 1][:2] for gap in gaps.split(",")], np.int64).T
    return np.repeat(gaps, times).cumsum(), np.frombuffer(base64.b64decode(numbers), "<f4")


@given(st.dictionaries(st.integers(0, 40) | st.integers(0, 2**50), st.floats(width=32), min_size=1))
def test_any_series_reaches_the_script_whole_and_can_be_drawn(series):
    steps, values = map(np.array, zip(*sorted(series.items())))
    np.testing.assert_equal(unpacked(packed(steps, values)), (steps, values))
    with np.errstate(all="ignore"):
        chart = Chart("", "", [line := Line("", steps, values, "")], (0, steps[-1] + 1))
        assert chart.y.low < chart.y.high and bool(chart.path(line)) == np.isfinite(values).any()
        assert not re.search("nan|inf", chart.path(line) + str(chart.y.ticks()))


def test_a_spike_and_a_nan_survive_in_a_long_run_and_flatten_nothing(run):
    losses = np.linspace(2, 1, 5000)
    losses[[1234, 4000]] = 7000, np.nan
    write(run, loss=losses)
    chart = card(page(run), "loss")
    path = chart.select_one(".line")["d"]
    x, y = np.array(re.findall(r"([\d.]+) (-?[\d.]+)", path), float).T
    assert len(x) < 1000 and path.count("M") == 2 and "7,000 is off the chart" in chart.text
    assert x[y.argmin()] / 1000 == pytest.approx(1234 / 5000, abs=0.002) and y[-1] - y[0] > 800
    np.testing.assert_equal(points(chart)["loss"][1], losses.astype(np.float32))


@pytest.mark.parametrize("sound", [1, 5])
def test_one_diverged_run_does_not_flatten_the_others(sound, tmp_path):
    for index in range(sound):
        write(tmp_path / f"sound{index}", loss=np.linspace(2, 0.5 + index / 10, 40))
    write(tmp_path / "wild", loss=2 * 1.5 ** np.arange(40))
    low, high = json.loads(card(page(tmp_path), "loss")["data-range"])
    assert low < 0.5 and 2 < high < 2.5


def test_a_slow_run_and_a_metric_that_leaps_stay_on_their_charts(tmp_path):
    for name, scale in {"a": 0.04, "b": 0.05, "c": 0.06, "slow": 0.6}.items():
        write(tmp_path / name, valid_loss=[scale, scale / 2], accuracy=[0.01] * 7 + [0.9])
    assert "off the chart" not in " ".join(texts(page(tmp_path), ".chart"))


def painted(soup, title):
    "Each layer's row of opacities."
    shown = card(soup, title)
    return dict(zip(texts(shown, ".layers > div"), np.array(picture(shown.img["src"]))[..., 3], strict=True))


def test_a_heat_map_keeps_one_bad_sample_in_its_layers_row(run):
    dead = np.zeros(1000)
    dead[750] = 1
    write(run, **{f"act_dead/{layer}": dead * (layer == 41) for layer in range(62)})
    rows = painted(page(run), "Dead units")
    assert len(rows) == 62 and [name for name, row in rows.items() if row.max() == 255] == ["41"]
    assert rows["41"].argmax() / len(rows["41"]) == pytest.approx(0.75, abs=0.01)


def test_a_heat_map_is_blank_while_a_layer_is_frozen_and_after_a_nan(run):
    learn, tb = digits(n=336), board(run)  # 40 steps an epoch
    learn.model[0].requires_grad_(False)
    learn.fit(1, cbs=tb)
    learn.model[0].requires_grad_(True)
    learn.fit(2, cbs=[tb, At("before_batch", 41, lambda learn: learn.model[0].weight.data.fill_(np.nan))])
    soup = page(run)
    gradients, dead = painted(soup, "Gradients"), painted(soup, "Dead units")
    assert gradients["3.weight"][2:80].all() and not gradients["0.weight"][:80].any()
    assert gradients["0.weight"][82:150].all() and np.count_nonzero(gradients["0.weight"][160:]) == 4
    assert dead["1"][82:150].all() and not dead["1"][160:].any()


def test_a_folder_has_best_metrics_and_only_the_hparams_that_differ(tmp_path):
    write(tmp_path / "a", {"lr": 0.1, "wd": 1, "only_a": 1}, valid_loss=[3, 1, 2], mine=[1, 5, 2])
    write(tmp_path / "b", {"lr": 0.5, "wd": 1}, valid_loss=[3, 0.5], mine=[4, 3])
    soup = page(tmp_path)
    assert texts(soup, ".runs tr") == [
        "run valid_loss best mine final verdict lr steps",
        "a 1 2 no findings 0.1 3",
        "b 0.5 3 no findings 0.5 2",
    ]
    assert list(points(card(soup, "valid_loss"))) == ["a", "b"]
    assert texts(page(tmp_path, best={"mine": "max"}), ".leader") == ["5", "0.5"]
    with pytest.raises(ValueError, match='"min" or "max"'):
        Report(tmp_path, best={"mine": "high"})


def churn(n=1500, columns=28):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(n, columns)).round(2), [f"C{i}" for i in range(n)]).add_prefix("x")
    frame["left"] = np.where(frame.x0 + random.normal(size=n) > 0, "yes", "no")
    names = {"cont_names": list(frame.columns[:-1]), "y_names": "left", "valid_idx": range(0, n, 5)}
    dls = TabularDataLoaders.from_df(frame, procs=[Normalize], bs=128, **names)
    return tabular_learner(dls, layers=[8]).remove_cb(ProgressCallback), frame


def test_items_keep_their_ranks_and_have_their_content_after_one_epoch(run):
    (learn, frame), tb = churn(2500), board(run)
    learn.fit(1, cbs=tb)
    soup, ranked = page(run), tb.item_losses.to_frame()
    assert texts(soup, ".item") == ranked.item[:1000].tolist() and f"1,000 of {len(ranked):,} rows" in soup.text
    for row, name in zip(soup.select(".items tr")[:36], ranked.item):
        assert texts(row, ".field-of")[0] == f"target {frame.left[name]}"
        assert texts(row, ".field-of")[-1] == f"x27 {frame.x27[name]:g}"
    assert texts(card(soup, "Samples"), "th")[:4] == ["left", "left prediction", "confidence", "x0"]
    assert list(Board(run).tables("Sample results")[0][0]) == ["left", "left prediction", "confidence", "inputs"]
    assert [row["rank"] for row in Board(run).tables("Suspect items")[0]] == list("123456789")


def test_each_suspect_has_its_own_files_picture_and_its_whole_name(tmp_path, run):
    shades = {tmp_path / "猫кот"[shade % 2] / f"{'long' * 40}{shade}.png": 10 * shade for shade in range(20)}
    for file, shade in shades.items():
        file.parent.mkdir(exist_ok=True)
        Image.new("RGB", (16, 16), (shade, 0, 0)).save(file)
    dls = ImageDataLoaders.from_folder(tmp_path, valid_pct=0.2, bs=4, num_workers=0, device="cpu")
    Learner(dls, nn.Sequential(nn.Flatten(), nn.Linear(768, 2))).remove_cb(ProgressCallback).fit(1, cbs=board(run))
    rows = page(run).select(".items tr")
    shown = {Path(row.select_one(".item").text): picture(row.img["src"]).getpixel((9, 9))[0] for row in rows}
    assert shown == pytest.approx(shades, abs=3)


@pytest.mark.parametrize("classes", [37, 1000])
def test_the_confusion_of_many_classes(classes, run):
    y = torch.arange(3000) % classes
    guesses = torch.where(y == 30, 2, torch.where(torch.arange(3000) == 5, 6, y))
    model = nn.Embedding.from_pretrained(9 * torch.eye(classes), freeze=False)
    tensor_learner(guesses.repeat(2)[:3100], y.repeat(2)[:3100], model, 3000, 100).fit(1, cbs=board(run))
    shown, count = card(page(run), "Confusion matrix"), int((y == 30).sum())
    assert [row.split()[:3] for row in texts(shown, ".confusions tr")[1:]] == [["30", "2", str(count)], ["5", "6", "1"]]
    rows = shown.select(".matrix tr")
    assert not rows if classes == 1000 else (len(rows), rows[31].select("td")[2].text) == (38, str(count))


def test_the_work_on_a_page_grows_no_faster_than_its_fits(tmp_path):
    def calls(fits):
        with SyncWriter(tmp_path / str(fits)) as writer:
            for step in range(1, fits + 1):
                writer.add_scalars("", dict.fromkeys(["raw_loss", "valid_loss", "accuracy"], 1 / step), step)
                start = summaries.fact(FitStart.tag(), vars(FitStart(0, 1, 1)))
                writer.file_writer.add_summary({"value": [start]}, step)
        with cProfile.Profile() as profile:
            Report(tmp_path / str(fits))
        return pstats.Stats(profile).total_calls

    _, few, more, most = map(calls, (2, 60, 160, 260))
    assert most - more < 1.05 * (more - few)


def test_many_runs_each_keep_their_verdict_and_a_bad_one_is_named(tmp_path):
    for index in range(MOST_WHOLE + 1):
        write(tmp_path / f"run{index}", loss=1.5 ** np.arange(40), **{"act_std/0": [1]})
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/events.out.tfevents.1").symlink_to(tmp_path / "gone")
    with pytest.warns(UserWarning, match="'broken' is left out"):
        soup = page(tmp_path)
    assert texts(soup, ".run .kind") == ["diverging"] * (MOST_WHOLE + 1) and not soup.img
    assert all(soup.select_one(link["href"]) for link in soup.select("a"))
    assert "broken" in texts(soup, ".notice")[0] and str(tmp_path) not in str(soup)


def test_a_resume_hides_the_pictures_of_the_epochs_that_it_drops(learn, run):
    learn.fit(2, cbs=board(run))
    learn.fit(2, cbs=bare(run), start_epoch=1)
    assert "at step 8" not in " ".join(texts(page(run), ".exhibit"))


def test_the_command_saves_the_page_without_torch(tmp_path):
    code = "import sys, fastai_tbx.cli as c; print(c.main(sys.argv[1:]), {'torch', 'fastai'} & set(sys.modules))"
    done = python(code, "report", FORMAT_1, "-o", tmp_path / "new/page.html")
    assert done.stdout.endswith("0 set()\n"), done.stderr
    saved = BeautifulSoup((tmp_path / "new/page.html").read_text(), "html.parser")
    assert texts(saved, ".runs a") == ["resumed", "sick", "sound"]
    assert main(["report", str(tmp_path / "absent")]) == main(["view", str(tmp_path / "new/page.html")]) == 2


def test_a_fit_ends_with_its_verdict_and_how_to_look(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    learn = digits(cbs=board("runs/my pets"))
    learn.fit(1)
    learn.validate()
    count = len(learn.tensor_board.doctor.findings.checked)
    line = f"fastai_tbx: no findings in {count} checks. See the run with fastai-tbx view 'runs/my pets'\n"
    assert capsys.readouterr().out == line
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=At("after_batch", 2, throw(KeyboardInterrupt)))
    assert not capsys.readouterr().out
    digits().fit(1, cbs=bare("unchecked"))
    assert capsys.readouterr().out.startswith("fastai_tbx: logged, but not checked.")


@pytest.mark.parametrize("path, typed", [(r"runs\a-1", r"runs\a-1"), (r"runs\R&D x", r'"runs\R&D x"')])
def test_the_printed_command_suits_cmd_exe(path, typed, monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    assert _way_to_look(path) == f"fastai-tbx view {typed}"


@pytest.mark.parametrize("quiet", [False, True])
def test_the_closing_line_follows_the_findings_of_a_doctor_that_comes_later(quiet, run, capsys):
    spoil = At("before_batch", 4, lambda learn: learn.model[0].weight.data.fill_(np.nan))
    digits().fit(1, cbs=[board(run, quiet=quiet), Doctor(), spoil])
    out = capsys.readouterr().out
    assert out.startswith("fastai_tbx found:\n  nonfinite")
    assert out.splitlines()[-1].startswith("fastai_tbx: 1 finding (nonfinite).") != quiet
