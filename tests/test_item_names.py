"""A row is named only where its item is proved, and what is shown of it is the user's own."""

import math
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.basics import (
    BCEWithLogitsLossFlat,
    Callback,
    CancelBatchException,
    DataLoaders,
    ItemTransform,
    Learner,
    MSELossFlat,
    SkipItemException,
    TfmdDL,
    noop,
    set_seed,
)
from fastai.callback.progress import ProgressCallback
from fastai.tabular.all import Categorify, FillMissing, Normalize, TabularDataLoaders, TabularPandas, tabular_learner
from fastai.text.all import BaseTokenizer, TextDataLoaders
from fastai.vision.all import ImageDataLoaders
from helpers import At, Board, board, tensor_learner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils import data
from zoo import DL_KW, _cnn, _image

from fastai_tbx._pictures import canvas
from fastai_tbx._reading.names import names_of
from fastai_tbx._reading.tables import own_values
from fastai_tbx.all import ItemLosses, NonFiniteWatch, audit, diagnose, read_run

X = torch.randn(192, 8, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)


def quiet(learn):
    learn.logger = noop
    return learn.remove_cb(ProgressCallback)


def learner(loader=data.DataLoader, x=X, y=Y, model=None, loss=F.cross_entropy, **kwargs):
    set_seed(0)
    rows = list(zip(x, y))
    dls = DataLoaders(loader(rows[:96], 16, shuffle=True, **kwargs), loader(rows[96:], 16, **kwargs))
    return quiet(Learner(dls, model or nn.Linear(8, 3), loss))


def ranked(learn, *cbs, epochs=2, lr=1e-2):
    learn.fit(epochs, lr, cbs=[probe := ItemLosses(strict=True), *cbs])
    return probe.to_frame()


def has_own_targets(frame):
    return frame.target.tolist() == Y[(frame["index"] + 96 * (frame.split == "valid")).tolist()].tolist()


def by_last_value(rows):
    return sorted(rows, key=lambda row: float(row[0][7]))


class SortBatch(ItemTransform):
    def encodes(self, batch):
        return tuple(part[batch[0][:, 7].argsort()] for part in batch)


SORTING = {
    "collate_fn": partial(learner, collate_fn=lambda rows: data.default_collate(by_last_value(rows))),
    "before_batch": partial(learner, TfmdDL, before_batch=by_last_value, num_workers=0),
    "after_batch": partial(learner, TfmdDL, after_batch=SortBatch(), num_workers=0),
}


@pytest.mark.parametrize("epochs", [1, 3])
@pytest.mark.parametrize("where", SORTING)
def test_a_fit_leaves_out_sorted_batches_and_the_audit_names_them(where, epochs, run):
    learn = SORTING[where]()
    learn.fit(epochs, 0.1, cbs=(tb := board(run)))
    frame = tb.item_losses.to_frame()
    assert frame.empty and len(frame.attrs["left_out"]) == 2 and "item" not in Board(run).tables("Worst losses")[0][0]
    frame = audit(learn, tb).to_frame().sort_values(["split", "index"])
    assert len(frame) == 192 and has_own_targets(frame)
    np.testing.assert_allclose(frame.loss, F.cross_entropy(learn.model(X), Y, reduction="none").detach(), atol=1e-5)


def test_a_collate_of_the_users_is_trusted_once_two_shuffles_agree():
    def collate(rows):
        return data.default_collate(rows)

    assert "collate could move" in ranked(learner(collate_fn=collate), epochs=1).attrs["left_out"][0]
    frame = ranked(learner(collate_fn=collate))
    assert len(frame) == 192 and has_own_targets(frame)


def test_a_cancelled_batch_shifts_no_name():
    class Skip(Callback):
        def before_batch(self):
            if self.iter == 1:
                raise CancelBatchException

    frame = ranked(learner(), Skip(), epochs=1)
    assert len(frame) == 160 and has_own_targets(frame)


def test_a_later_callback_may_draw_a_random_number():
    frame = ranked(learner(), At("before_train", None, lambda _: torch.rand(1)), epochs=1)
    assert len(frame) == 192 and has_own_targets(frame)


def test_a_loader_that_a_later_callback_swaps_is_left_out():
    other = data.DataLoader(list(zip(X[96:], Y[96:])), 16)
    frame = ranked(learner(), At("before_train", None, lambda learn: setattr(learn, "dl", other)), epochs=1)
    assert set(frame.split) == {"valid"}


@pytest.mark.parametrize("split, size", [(0, 100), (1, 17)])
def test_a_skipped_item_is_noticed_although_every_batch_is_full(split, size):
    def skip(row):
        if row[0].equal(X[3]):
            raise SkipItemException
        return row

    learn = learner()
    learn.dls.loaders[split] = TfmdDL(list(zip(X, Y))[:size], 16, drop_last=not split, num_workers=0)
    learn.dls.loaders[split].after_item = skip
    assert set(ranked(learn, epochs=1).split) == {("valid", "train")[split]}


def test_no_row_ranks_by_the_loss_of_an_earlier_model():
    set_seed(0)
    frame = pd.DataFrame(np.random.randn(3000, 2), columns=["a", "b"])
    frame["price"] = 9 + frame.a + 0.1 * np.random.randn(3000) + 3 * frame.index.isin(range(1000, 1010))
    dls = TabularDataLoaders.from_df(frame, cont_names=["a", "b"], y_names="price", valid_idx=range(500), bs=64)
    table = ranked(quiet(Learner(dls, Continuous(), MSELossFlat())), epochs=4, lr=0.2)
    assert table.item[:8].between(1000, 1009).all() and "the fit has moved on" in table.attrs["left_out"][0]
    stale = table[table.score.isna()]
    assert stale.loss.max() > table.loss[0] and stale.index.min() == table.score.count()


class Continuous(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

    def forward(self, _, x):
        return super().forward(x)


def spoiled(values, row):
    return values.index_fill(0, torch.tensor([row]), math.nan)


@pytest.mark.parametrize("part", ["input", "target"])
def test_a_validation_item_with_a_nan_ranks_first_and_is_named(part, run):
    x, y = (spoiled(X, 101), X.sum(1)) if part == "input" else (X, spoiled(X.sum(1), 101))
    learner(x=x, y=y, model=nn.Linear(8, 1), loss=MSELossFlat()).fit(2, cbs=(tb := board(run)))
    first = tb.item_losses.to_frame().iloc[0]
    assert (first.split, first["item"], first.score) == ("valid", 5, math.inf)
    assert Board(run).tables("Worst losses")[-1][0]["item"] == "5"
    assert diagnose(run)[0].message.endswith("It comes from validation item 5.") and tb.doctor.findings == diagnose(run)


@pytest.mark.parametrize("stop", [False, True])
def test_a_training_item_with_a_nan_is_all_that_is_left_of_the_ranking(stop, run):
    learn = learner(x=spoiled(X, 40), model=nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 3)))
    with pytest.warns(UserWarning, match="NaN or Inf"):
        learn.fit(2, cbs=[tb := board(run), NonFiniteWatch(stop=stop)])
    frame = read_run(run).items
    assert frame.item.tolist() == [40] and frame.attrs["left_out"] == ["The ranking is void, because the fit diverged."]
    assert "It is in training item 40." in tb.doctor.findings[0].message


def test_an_exploded_fit_has_no_ranking_and_the_next_fit_starts_anew():
    learn, probe = learner(y=X[:, 0], model=nn.Linear(8, 1), loss=MSELossFlat()), ItemLosses(strict=True)
    learn.fit(2, 300.0, cbs=probe)
    assert probe.to_frame().empty and "void" in probe.to_frame().attrs["left_out"][0]
    learn.model.reset_parameters()
    learn.fit(1, 1e-3, cbs=probe, reset_opt=True)
    assert len(probe.to_frame()) == 192


@pytest.mark.parametrize("scores", [X[:, 0].sigmoid(), X[:, 0].sigmoid() / 20, (2 * X[:, 0].sigmoid()).round() / 2])
def test_scores_under_binary_cross_entropy_stay_scores(scores):
    learn = learner(y=scores, model=nn.Linear(8, 1), loss=BCEWithLogitsLossFlat())
    valid = ranked(learn).query("split == 'valid'").sort_values("index")
    np.testing.assert_allclose(valid.target, scores[96:])
    np.testing.assert_allclose(valid.prediction, learn.model(X[96:]).sigmoid().detach()[:, 0], rtol=1e-4)


HEADS = {
    "two softmaxes": lambda out, kind, group: F.cross_entropy(out[:, :10], kind) + F.cross_entropy(out[:, 10:], group),
    "classes and values": lambda out, kind, group: (
        F.cross_entropy(out[:, :10], kind) + F.l1_loss(out[:, 12], group) / 9
    ),
    "spare scores": lambda out, kind, group: F.cross_entropy(out[:, :10], kind),
}


@pytest.mark.parametrize("kind", HEADS)
def test_two_heads_in_one_tensor_are_not_read_as_one(kind):
    set_seed(0)
    rows = [(x, x[:10].argmax(), x[10:].argmax()) for x in torch.randn(200, 13)]
    dls = DataLoaders.from_dsets(rows[:150], rows[150:], bs=32, num_workers=0)
    dls.n_inp = 1
    assert ranked(quiet(Learner(dls, nn.Linear(13, 13), HEADS[kind]))).empty


@given(st.lists(st.integers(-9999, 9999), min_size=2, max_size=30), st.integers(0, 3))
def test_a_normalised_column_is_shown_as_it_was_typed(numbers, decimals):
    frame = pd.DataFrame({"amount": [number / 10**decimals for number in (0, *numbers)] + [math.nan]})
    table = TabularPandas(frame, [Categorify, FillMissing, Normalize], cont_names=["amount"])
    pd.testing.assert_frame_equal(own_values(table), frame, check_exact=True)


def test_the_pictures_of_a_dataframe_are_named_by_their_whole_paths(tmp_path, run, monkeypatch):
    (folder := tmp_path / ("a long folder " * 8)).mkdir()
    names = [f"the picture of a pet that has the number {index}" for index in range(24)]
    for index, name in enumerate(names):
        Image.fromarray(_image(index)).save(folder / f"{name}.png")
    frame = pd.DataFrame({"name": names, "label": ["a", "b"] * 12})
    learn = _cnn(ImageDataLoaders.from_df(frame, folder, suff=".png", seed=0, **DL_KW))
    written, write = [], canvas.write
    monkeypatch.setattr(canvas, "write", lambda *args: (written.append(args[3]), write(*args)))
    quiet(learn).fit(1, cbs=(tb := board(run)))
    items = tb.item_losses.to_frame()
    assert set(items.item) <= {f"{folder}/{name}.png" for name in names} and len(items) == 20
    assert all(item.rpartition("/")[2] in "".join(written) for item in items[items.split == "valid"].item)


def test_a_path_is_whole_and_a_long_text_is_not():
    path, text = "my pictures/" * 20 + "a cat.jpg", "a long text " * 20
    assert names_of([path, text], [0, 1]) == [path, text[:79] + "…"]


class Bag(nn.EmbeddingBag):
    def forward(self, tokens):
        return super().forward(tokens.as_subclass(torch.Tensor))


def test_a_text_is_shown_as_it_was_typed(tmp_path, run):
    frame = pd.DataFrame({"review": [f"GREAT Film no{index}!!!!" for index in range(40)], "label": ["a", "b"] * 20})
    dls = TextDataLoaders.from_df(frame, tmp_path, text_col=0, label_col=1, tok_tfm=BaseTokenizer(), **DL_KW)
    quiet(Learner(dls, Bag(len(dls.vocab[0]), 2))).fit(1, cbs=(tb := board(run)))
    for row in *Board(run).tables("Worst losses")[0], *tb.item_losses.show(3).to_dict("records"):
        assert row["input"] == frame.review[int(row["item"])]
    assert {row["input"] for row in Board(run).tables("Sample results")[0]} <= set(frame.review)


def test_a_loader_that_reads_whole_batches_from_its_dataset_gets_items():
    class ByBatch(TfmdDL):
        def do_item(self, index):
            return index or 0

        def create_batch(self, indices):
            return data.default_collate([self.dataset[index] for index in indices])

    frame = ranked(learner(ByBatch, num_workers=0))
    assert len(frame) == 192 and has_own_targets(frame)


def test_the_verdict_points_to_the_audit_only_if_labels_are_wrong(tmp_path):
    set_seed(0)
    y = torch.arange(900) % 3
    x = torch.randn(900, 8) + 4 * torch.eye(3, 8)[y]
    for name, labels in {"right": y, "wrong": (y + (torch.arange(900) % 20 == 0)) % 3}.items():
        tensor_learner(x, labels, nn.Linear(8, 3), 200, 32).fit(3, 3e-2, cbs=board(tmp_path / name))
    [note] = diagnose(tmp_path / "wrong").notes
    assert (
        note.kind == "wrong_labels" and 36 <= int(note.message.split()[1]) <= 50 and "audit(learn, tb)" in note.advice
    )
    assert diagnose(tmp_path / "right").notes == [] and "wrong_labels" in diagnose(tmp_path / "right").checked


def test_a_callback_that_reorders_a_batch_in_place_leaves_it_out():
    class Flip(Callback):
        def before_batch(self):
            for part in self.xb[0], self.yb[0]:
                part[:] = part.flip(0)

    assert ranked(learner(), Flip(), epochs=1).empty


def test_a_table_shows_zeros_gaps_and_long_numbers_as_they_were_typed(run):
    frame = pd.DataFrame(
        {"pets": np.arange(40) % 3, "account": 51336362 + 90001 * np.arange(40), "label": ["a", "b"] * 20}
    )
    frame["height"] = np.where(frame.pets == 1, math.nan, 1.75 + frame.pets)
    procs, names = [Categorify, FillMissing, Normalize], ["pets", "account", "height"]
    dls = TabularDataLoaders.from_df(frame, ".", procs, [], names, "label", bs=8)
    quiet(tabular_learner(dls, layers=[4])).fit(1, cbs=board(run))
    for row in Board(run).tables("Worst losses")[0]:
        own = frame.astype(str).fillna("(missing)").replace("nan", "(missing)").loc[int(row["item"])]
        assert [row[name] for name in names] == own[names].tolist()
