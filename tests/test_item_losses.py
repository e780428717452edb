import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.basics import CategoryBlock, DataBlock, DataLoaders, Learner, RandomSplitter, SkipItemException, TfmdDL
from fastai.callback.mixup import CutMix, MixUp
from fastai.vision.all import ImageBlock, parent_label
from helpers import AWKWARD, Board, bare, board, digits, tensor_learner
from PIL import Image
from torch import nn
from torch.utils import data
from zoo import DL_KW, ZOO, _cnn, _image

from fastai_tbx.all import ItemLosses, read_run
from fastai_tbx.probes._item_table import LossTable, MarginTable

N = 50
X, Y = torch.randn(N, 4, generator=torch.Generator().manual_seed(0)), torch.arange(N) % 3
ROWS = list(zip(X, Y))


def table_of(learn, *cbs, epochs=2, lr=0.0):
    with learn.no_bar(), learn.no_logging():
        learn.fit(epochs, lr, cbs=[probe := ItemLosses(strict=True), *cbs])
    return probe.to_frame()


def on(train):
    return Learner(DataLoaders(train, TfmdDL(ROWS[:13], 5)), nn.Linear(4, 3), nn.CrossEntropyLoss())


LOADERS = {
    "shuffled": lambda: TfmdDL(ROWS, 8, shuffle=True),
    "dropping the last": lambda: TfmdDL(ROWS, 8, shuffle=True, drop_last=True),
    "workers": lambda: TfmdDL(ROWS, 8, shuffle=True, num_workers=2),
    "torch": lambda: data.DataLoader(ROWS, 8),
    "torch, shuffled": lambda: data.DataLoader(ROWS, 8, shuffle=True, drop_last=True),
    "torch, workers": lambda: data.DataLoader(ROWS, 8, shuffle=True, num_workers=2),
    "torch, own generator": lambda: data.DataLoader(ROWS, 8, shuffle=True, generator=torch.Generator()),
    "torch, with replacement": lambda: data.DataLoader(ROWS, 8, sampler=data.WeightedRandomSampler([1] * N, 70)),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_each_row_is_the_item_that_it_names(kind):
    learn = on(LOADERS[kind]())
    table = table_of(learn)
    rows, logits = table["index"].to_numpy().copy(), learn.model(X).detach()
    assert (table.split == "train").sum() >= 40 and (table.split == "valid").sum() == 13
    assert (table.target.tolist(), table.prediction.tolist()) == (Y[rows].tolist(), logits.argmax(1)[rows].tolist())
    np.testing.assert_allclose(table.loss, nn.functional.cross_entropy(logits, Y, reduction="none")[rows], rtol=1e-5)
    assert table.score.is_monotonic_decreasing and table.attrs["left_out"] == []


class Skipping(list):
    def __getitem__(self, index):
        if index == 7:
            raise SkipItemException
        return super().__getitem__(index)


@pytest.mark.parametrize(
    "make",
    [
        lambda: TfmdDL(Skipping(ROWS), 8),
        lambda: TfmdDL(Skipping(ROWS), 8, shuffle=True, drop_last=True),
        lambda: data.DataLoader(ROWS, batch_sampler=[[3, 1], [0, 2]]),
        lambda: [(X, Y)],
    ],
)
def test_rows_whose_item_cannot_be_known_are_left_out(make):
    table = table_of(on(make()))
    assert set(table.split) == {"valid"} and "train split is left out" in table.attrs["left_out"][0]


@pytest.mark.parametrize("mixer", [MixUp, CutMix])
def test_mixed_labels_are_left_out(mixer, learn):
    table = table_of(learn, mixer())
    assert table.split.tolist() == ["valid"] * 16 and "mixes" in table.attrs["left_out"][0]


def test_a_language_model_has_no_items(tmp_path):
    table = table_of(ZOO["language_model"](tmp_path))
    assert table.empty and len(table.attrs["left_out"]) == 2


@pytest.mark.parametrize("name", ["text_cls", "tabular", "multi_label", "segmentation", "collab"])
def test_validation_rows_agree_with_get_preds(name, tmp_path):
    learn = ZOO[name](tmp_path)
    table = table_of(learn)
    valid, losses = table[table.split == "valid"].sort_values("index"), learn.get_preds(with_loss=True)[2]
    np.testing.assert_allclose(valid.loss, losses.reshape(16, -1).mean(1), rtol=1e-4)
    assert (table.split == "train").sum() >= 20


def test_sorted_texts_and_table_rows_have_their_own_labels(tmp_path):
    learn = ZOO["text_cls"](tmp_path)
    for row in table_of(learn).itertuples():
        assert row.target == ("pos" if row.item % 2 else "neg")
    learn = ZOO["tabular"](tmp_path)
    for split in learn.dls.train_ds, learn.dls.valid_ds:
        split.items.index = [f"wine {i}" for i in split.items.index]
    labels = pd.concat([learn.dls.train_ds.items, learn.dls.valid_ds.items]).target
    table = table_of(learn)
    assert table.target.tolist() == labels[table.item].tolist()


def test_wrong_labels_lead_the_table_although_the_model_learns_them_by_heart():
    torch.manual_seed(0)
    y = torch.arange(300) % 3
    x, wrong = torch.randn(300, 30) + 2 * torch.eye(3).repeat(1, 10)[y], [5, 50, 100, 200, 290]
    y[wrong] = (y[wrong] + 1) % 3
    model = nn.Sequential(nn.Linear(30, 200), nn.ReLU(), nn.Linear(200, 3))
    table = table_of(tensor_learner(x, y, model, n_valid=60, bs=16), epochs=15, lr=3e-3).head(8)
    assert set(table["index"] + 60 * (table.split == "train")) >= set(wrong)
    assert (table[table.split == "train"].eval("target == prediction")).any()


def test_files_are_named_drawn_and_saved_across_fine_tune(tmp_path, run):
    paths = [tmp_path / "ab"[i % 2] / f"{i}.png" for i in range(40)]
    for index, path in enumerate(paths):
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(_image(index)).save(path)
    block = DataBlock((ImageBlock, CategoryBlock), get_y=parent_label, splitter=RandomSplitter(seed=0))
    learn, cb = _cnn(block.dataloaders(paths, **DL_KW)), board(run, log_preds=False)
    learn.fine_tune(2, cbs=cb)
    table = cb.item_losses.to_frame()
    assert sorted(table.item) == sorted(map(str, paths))
    assert [path.split("/")[-2] for path in table.item] == [*table.target]
    pd.testing.assert_frame_equal(read_run(run).items, table)
    assert len(cb.item_losses.to_frame("valid")) == 8 and Board(run).images("Suspect items")
    before = torch.get_rng_state()
    cb.item_losses.show(4)
    assert len(plt.gcf().axes[0].images) == 1 and torch.get_rng_state().equal(before)


def test_names_stay_text_in_the_worst_losses_and_in_show(run):
    block = DataBlock(
        (None, CategoryBlock), get_x=lambda t: torch.ones(2) * len(t), get_y=len, splitter=lambda _: [range(7)] * 2
    )
    learn = Learner(block.dataloaders(AWKWARD, bs=7, num_workers=0), nn.Linear(2, len({*map(len, AWKWARD)})))
    learn.fit(1, cbs=(cb := board(run)))
    assert sorted(row["item"] for row in Board(run).tables("Worst losses")[0]) == sorted(AWKWARD)
    assert cb.item_losses.show(3).item.tolist() == cb.item_losses.to_frame().item[:3].tolist()


def test_the_run_keeps_the_first_thousand_rows(run):
    digits(n=1200, bs=200).fit(2, cbs=bare(run, probe := ItemLosses()))
    assert len(probe.to_frame()) > 1000
    pd.testing.assert_frame_equal(read_run(run).items, probe.to_frame().head(1000))


@pytest.mark.parametrize("kind", [LossTable, MarginTable])
def test_a_million_items_take_under_32_bytes_each(kind):
    arrays = [value for value in vars(kind(range(10**6), [])).values() if isinstance(value, np.ndarray)]
    assert sum(array.nbytes for array in arrays) <= 32 * 10**6


def test_bad_requests_are_explained():
    with pytest.raises(ValueError, match="Fit a learner first"):
        ItemLosses().show()
    with pytest.raises(ValueError, match="'test'"):
        ItemLosses().to_frame("test")


def test_a_tensor_can_be_the_dataset():
    x = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    loaders = [
        torch.utils.data.DataLoader(part, 8, collate_fn=lambda rows: (torch.stack(rows),) * 2) for part in x.split(48)
    ]
    learn = Learner(DataLoaders(*loaders, device="cpu"), nn.Linear(4, 4), nn.MSELoss())
    learn.fit(2, cbs=(losses := ItemLosses(strict=True)))
    assert sum(len(table.met) for table in losses._ranking.tables.values()) == 64
