"""What `audit` says of each item, and where the model fails."""

import io
import math

import numpy as np
import pandas as pd
import pytest
import torch
from bs4 import BeautifulSoup
from fastai.basics import Callback, DataLoaders, Learner, noop, set_seed
from fastai.callback.progress import ProgressCallback
from fastai.tabular.all import Categorify, FillMissing, Normalize, TabularDataLoaders, tabular_learner
from fastai.text.all import BaseTokenizer, TextDataLoaders
from fastai.vision.all import ImageDataLoaders, Resize, aug_transforms
from helpers import AWKWARD, Board, board, tensor_learner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from torch import nn
from torch.utils import data
from torchvision import datasets, transforms
from zoo import DL_KW, ZOO, _cnn

from fastai_tbx._audit.slices import weak_slices
from fastai_tbx._stats.label_noise import wrong_labels
from fastai_tbx.all import Report, audit, checkup, read_run


def quiet(learn):
    learn.logger = noop
    return learn.remove_cb(ProgressCallback)


def issues(found, shorten=lambda item: item):
    rows = found.to_frame().query("issue != ''")
    return {shorten(row.item): (row.issue, row.same_as and shorten(row.same_as)) for row in rows.itertuples()}


def stem(path):
    return path.rpartition("/")[2].partition(".")[0]


@pytest.fixture
def folder(tmp_path):
    "Sixty pictures, with one fault of each kind."
    random, pictures = np.random.default_rng(0), {}
    for index in range(60):
        small = Image.fromarray(random.integers(256, size=(6, 6, 3), dtype=np.uint8))
        pictures[f"{'train' if index < 44 else 'valid'}/{'ab'[index % 2]}/{index}.png"] = small.resize((64, 64))
    pictures["valid/a/leak.jpg"] = pictures["train/a/2.png"].resize((40, 40))
    pictures["train/b/twice.png"] = pictures["train/b/1.png"]
    pictures["train/a/blank.png"] = Image.new("RGB", (64, 64), "navy")
    pictures["train/b/torn.png"] = pictures["train/b/3.png"]
    for name, picture in pictures.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(tmp_path / "data" / name)
    return tmp_path / "data"


def tear(folder):
    (folder / "train/b/torn.png").write_bytes((folder / "train/b/torn.png").read_bytes()[:120])


def assert_all_planted(found):
    named = issues(found, stem)
    assert named.pop("twice", None) == ("duplicate", "1") or named.pop("1") == ("duplicate", "twice")
    assert named == {
        "torn": ("unreadable", None),
        "blank": ("blank", None),
        "leak": ("leaked", "2"),
        "2": ("leaked", "leak"),
    }


@pytest.mark.parametrize("workers", [0, 2])
def test_an_untrained_learner_is_audited_through_its_augmentation(folder, workers):
    options = DL_KW | {"num_workers": workers, "item_tfms": Resize(32), "batch_tfms": aug_transforms()}
    learn = _cnn(ImageDataLoaders.from_folder(folder, **options))
    tear(folder)
    assert_all_planted(found := audit(learn))
    frame = found.to_frame()
    assert list(frame) == "split index item target prediction loss score issue suggested same_as".split()
    readable = frame[frame.issue != "unreadable"]
    assert readable.target.tolist() == [item.split("/")[-2] for item in readable.item] and len(frame) == 64
    assert frame.score.isna().all() and found.slices().empty and "no better than a constant" in str(found)
    actions = {stem(row.item): row.action for row in found.fixes().itertuples()}
    assert (actions.pop("leak"), set(actions.values()), len(actions)) == ("keep", {"drop"}, 4)


def test_a_torch_dataset_borrows_the_transform_of_validation(folder):
    plain = [transforms.Resize(32), transforms.ToTensor()]
    steps = {"train": [transforms.RandomRotation(90), *plain], "valid": plain}
    sets = [datasets.ImageFolder(folder / name, transforms.Compose(steps[name])) for name in steps]
    learn = Learner(DataLoaders(*(data.DataLoader(each, 8) for each in sets)), nn.Linear(1, 1), nn.CrossEntropyLoss())
    tear(folder)
    assert_all_planted(found := audit(learn))
    assert "The model was not run, because it raised RuntimeError" in str(found)
    assert len(sets[0].transform.transforms) == 3


def test_checkup_names_the_file_that_it_cannot_read(folder):
    learn = _cnn(ImageDataLoaders.from_folder(folder, item_tfms=Resize(32), **DL_KW))
    tear(folder)
    with pytest.raises(OSError, match="training item .*torn.png cannot be read"):
        checkup(learn)


def test_the_audit_is_saved_in_the_run_and_shown_on_its_page(folder, run):
    learn, tb = quiet(_cnn(ImageDataLoaders.from_folder(folder, item_tfms=Resize(32), **DL_KW))), board(run)
    for _ in range(2):  # before a fit, and after one
        found = audit(learn, tb)
        columns = ["split", "index", "item", "issue"]
        assert read_run(run).audit[columns].values.tolist() == found.to_frame()[columns][:5].values.tolist()
        for html in found._repr_html_(), Report(run)._repr_html_():
            page = BeautifulSoup(html, "html.parser")
            assert len(page.select(".items tr[data-action] img")) == 9 and str(folder / "valid/a/leak.jpg") in page.text
        learn.fit(1, cbs=tb)
    assert read_run(run).fits.status.tolist() == ["finished"] * 2 and "2 leaked" in Board(run).texts("audit")[-1]


class Bag(nn.EmbeddingBag):
    def forward(self, tokens):
        return super().forward(tokens.as_subclass(torch.Tensor))


def test_texts_are_compared_without_their_padding_and_stay_text(tmp_path):
    texts = [f"rare{index} " + "word " * (index % 9 + 1) for index in range(40)] + [*AWKWARD, "", *AWKWARD]
    frame = pd.DataFrame({"text": texts, "label": np.arange(len(texts)) % 2, "is_valid": np.arange(len(texts)) > 47})
    dls = TextDataLoaders.from_df(frame, tmp_path, valid_col="is_valid", tok_tfm=BaseTokenizer(), **DL_KW)
    found = audit(Learner(dls, Bag(len(dls.vocab[0]), 2)))
    leaks = {index: ("leaked", index + 8 if index < 47 else index - 8) for index in {*range(40, 55)} - {47}}
    assert issues(found) == leaks | {47: ("blank", None)}
    page = BeautifulSoup(found._repr_html_(), "html.parser")
    assert {typed.text for typed in page.select("[data-issue=leaked] div.typed")} == set(AWKWARD)
    assert len(page.select("script")) == 1


def customers(n=3000):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": random.normal(size=n), "b": random.normal(size=n)}, [f"C{i}" for i in range(n)])
    frame["region"] = random.choice(["coast", "hills", "island", "plain"], n)
    return frame.assign(left=np.where((frame.a > 0) ^ (random.random(n) < 0.05), "yes", "no"))


def table_learner(frame, cat_names=()):
    set_seed(0)
    procs, options = [Categorify, FillMissing, Normalize], {"valid_idx": range(2000, len(frame)), "bs": 128}
    dls = TabularDataLoaders.from_df(frame, ".", procs, list(cat_names), ["a", "b"], "left", **options)
    return quiet(tabular_learner(dls, layers=[16]))


def test_the_rows_of_a_table():
    frame = customers()
    frame.loc["C2500"], frame.loc["C9"] = frame.loc["C7"], frame.loc["C8"]
    frame.loc["C3", ["a", "b", "region"]] = math.nan
    expected = {"C2500": ("leaked", "C7"), "C7": ("leaked", "C2500"), "C9": ("duplicate", "C8"), "C3": ("blank", None)}
    assert issues(audit(table_learner(frame, ["region"]))) == expected


def test_rows_that_are_equal_by_chance_are_not_copies():
    found = audit(table_learner(customers().round(1)))
    assert issues(found) == {} and "equal by chance" in str(found)


def test_a_weak_slice_of_a_table_comes_with_its_count_and_interval():
    frame = customers()
    frame.loc[frame.region == "island", "left"] = np.resize(["yes", "no"], (frame.region == "island").sum())
    (learn := table_learner(frame)).fit_one_cycle(3, 3e-2)
    found, valid = audit(learn), frame[2000:]
    outputs, targets = learn.get_preds()
    hits = (outputs.argmax(1) == targets[:, 0]).numpy()[valid.region == "island"]
    interval = stats.binomtest(hits.sum(), len(hits)).proportion_ci(method="wilson")
    expected = ["region = island", len(hits), *map(pytest.approx, (hits.mean(), *interval))]
    by_name = frame[["region"]].sample(frac=1)
    for by in None, "region", by_name, by_name.reset_index(), by_name.region, ["region"]:
        assert found.slices(by).iloc[0].tolist() == expected
    assert found.slices(valid.region.tolist())["slice"][0] == "by = island"
    for by in "town", by_name[:100], by_name.set_axis(frame.index), valid[["region"]].reset_index(drop=True):
        with pytest.raises(ValueError, match="no column 'town'|one row for each of the 1,000"):
            found.slices(by)


def test_slices_of_losses_find_a_range_and_chance_finds_hardly_any():
    random, reported = np.random.default_rng(0), 0
    for _ in range(40):
        table = pd.DataFrame({"age": random.uniform(0, 100, 500), "town": random.choice(list("abcdef"), 500)})
        losses = random.normal(size=500) ** 2
        reported += len(weak_slices(table, losses, False)) + len(weak_slices(table, (losses > 2) * 1.0, True))
    assert reported <= 6
    worst = weak_slices(table, losses * np.where(table.age > 80, 20, 1), False).iloc[0]
    assert worst["slice"].startswith("age >= ") and 75 < float(worst["slice"][7:]) < 85 and worst.low < worst.score


@given(st.lists(st.tuples(st.floats(width=32) | st.none(), st.booleans()), max_size=40))
def test_any_column_can_be_sliced(rows):
    table, misses = pd.DataFrame({"x": [x for x, _ in rows]}, dtype=float), np.array([y for _, y in rows], float)
    for row in weak_slices(table, misses, True).itertuples():
        assert 0 <= row.low <= row.score <= row.high <= 1 and row.score < 1 - misses.mean()


@given(st.lists(st.tuples(st.floats(width=16), st.floats(width=16), st.integers(-1, 3)), min_size=1), st.integers(1, 9))
def test_only_a_judged_item_that_the_model_contradicts_is_flagged(rows, copies):
    margins, decoys, labels = np.tile(np.array(rows), (copies, 1)).T
    flags, judged = wrong_labels(margins, decoys, labels, np.arange(len(labels)), 3)
    assert (judged & (margins > 0))[flags].all() and not judged[(labels < 0) | (labels > 2)].any()


def clusters(noise, n=1500):
    "Three classes and a rare one, which lies close to the first."
    set_seed(0)
    truth = torch.tensor(np.random.choice(4, n, p=[0.32, 0.32, 0.32, 0.04]))
    centres = 1.5 * torch.eye(3).repeat(1, 10)
    x = torch.randn(n, 30) + torch.cat([centres, centres[:1] + 0.2 * torch.randn(30)])[truth]
    return x, torch.where(torch.rand(n) < noise, (truth + torch.randint(1, 3, (n,))) % 3, truth), truth


def memoriser(x, y):
    return tensor_learner(x, y, nn.Sequential(nn.Linear(30, 300), nn.ReLU(), nn.Linear(300, 4)), 300, 64)


def by_row(found):
    frame = found.to_frame()
    return frame.set_index(frame["index"] + 300 * (frame.split == "train")).sort_index()


def test_wrong_labels_are_found_although_the_model_has_learned_them_by_heart(run):
    x, y, truth = clusters(0.05)
    (learn := memoriser(x, y)).fit(30, 1e-2, cbs=(tb := board(run, log_preds=False)))
    frame, wrong = by_row(audit(learn, tb)), (y != truth).numpy()
    flags, is_common = (frame.issue == "wrong_label").to_numpy(), (truth < 3).numpy()
    assert (frame.target == frame.prediction)[300:][wrong[300:]].mean() > 0.8
    assert 2 * (flags & wrong).sum() / (flags.sum() + wrong.sum()) > 0.85
    assert (frame.suggested == truth.numpy())[flags & wrong & is_common].mean() > 0.8
    assert "learned by heart" in str(audit(learn))


def test_a_rare_class_is_not_flagged_and_validation_does_not_crowd_the_top(run):
    x, y, _ = clusters(0)
    (learn := memoriser(x, y)).fit(15, 1e-2, cbs=(tb := board(run, log_preds=False)))
    frame = audit(learn, tb).to_frame()
    assert (frame.issue != "").sum() <= 3 and (frame.split[:100] == "valid").sum() <= 25


def test_the_fits_answers_stand_in_where_a_callback_makes_the_inputs(run):
    class Unscramble(Callback):
        def before_batch(self):
            self.learn.xb = (self.x.flip(1),)

    x, y, truth = clusters(0.05)
    learn = memoriser(x, y).add_cb(Unscramble())
    assert audit(learn).to_frame().prediction.isna().all()
    learn.fit(3, 3e-3, cbs=(tb := board(run, log_preds=False)))
    flags = (by_row(found := audit(learn, tb)).issue == "wrong_label").to_numpy()
    assert flags[y != truth].mean() > 0.8 and "those of the fit" in str(found)


def test_a_nan_is_an_issue_unless_the_model_expects_it():
    class Fill(nn.Module):
        def forward(self, x):
            return x.nan_to_num()

    x, y, _ = clusters(0, 100)
    x[20, 3] = math.nan
    assert issues(audit(tensor_learner(x, y, nn.Linear(30, 4)))) == {4: ("nonfinite", None)}
    assert issues(audit(tensor_learner(x, y, nn.Sequential(Fill(), nn.Linear(30, 4))))) == {}


def test_two_samplers_on_one_dataset_are_not_a_leak():
    both = data.TensorDataset(*clusters(0, 100)[:2])
    dls = DataLoaders(
        *(data.DataLoader(both, 8, sampler=data.SubsetRandomSampler(r)) for r in (range(70), range(69, 100)))
    )
    frame = audit(Learner(dls, nn.Linear(30, 4), nn.CrossEntropyLoss())).to_frame()
    assert len(frame) == 101 and frame[frame.issue == "leaked"].item.tolist() == [69, 69]


@pytest.mark.parametrize("name", [name for name in ZOO if name != "language_model"])
def test_every_learner_can_be_audited(name, tmp_path, run):
    learn = ZOO[name](tmp_path)
    learn.fit(1, cbs=(tb := board(run, trace_model=False, log_preds=False)))
    found = audit(learn, tb)
    assert len(found.to_frame()) == 48 and not {"unreadable", "nonfinite", "blank"} & set(found.to_frame().issue)
    assert "raised" not in str(found) and pd.read_csv(io.StringIO(found.fixes().to_csv())).shape[1] == 5


def test_what_cannot_be_audited_is_explained(tmp_path, learn):
    with pytest.raises(ValueError, match="language model"):
        audit(ZOO["language_model"](tmp_path))
    with pytest.raises(TypeError, match="must be a Learner, not DataLoaders"):
        audit(learn.dls)
    with pytest.raises(TypeError, match="TensorBoardCallback, not str"):
        audit(learn, "runs/pets")


def test_an_outlier_in_validation_does_not_make_sound_labels_look_wrong(run):
    x, y, _ = clusters(0)
    x[5, 3] = 1e5
    (learn := memoriser(x, y)).fit(8, 1e-2, cbs=(tb := board(run, log_preds=False)))
    assert len(issues(audit(learn, tb))) <= 3 and "wrong_labels" not in str(tb.doctor.findings.notes)


def test_a_missing_label_and_a_spoiled_column_are_named():
    frame = customers()
    frame.loc["C5", "left"] = None
    assert issues(audit(table_learner(frame))) == {"C5": ("nonfinite", None)}
    frame.loc["C6", "b"] = math.inf
    dls = TabularDataLoaders.from_df(frame, ".", [Normalize], [], ["a", "b"], "left", valid_idx=range(2000, 3000))
    assert "No item is finite in b." in str(audit(tabular_learner(dls, layers=[4])))


def test_a_class_that_comes_partly_by_luck_is_not_flagged(run):
    set_seed(0)
    x = torch.randn(3000, 30)
    y = (x[:, 0] > 0).long().where(x[:, 1] + torch.randn(3000) < 2, 2)
    (learn := tensor_learner(x, y, nn.Linear(30, 3), 1000, 32)).fit(6, 3e-2, cbs=(tb := board(run, log_preds=False)))
    frame = audit(learn, tb).to_frame()
    assert (frame.prediction == 2).sum() > 30 and (frame.issue != "").sum() <= 5
