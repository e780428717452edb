"""`apply_fixes` gives new loaders, from a table or from what a spreadsheet has made of it."""

import csv
import pickle

import pandas as pd
import pytest
import torch
from fastai.basics import CategoryBlock, DataBlock, DataLoaders, IndexSplitter, Learner, TfmdDL, noop
from fastai.callback.data import WeightedDL
from fastai.tabular.all import TabularDataLoaders
from helpers import AWKWARD, board
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils import data
from zoo import ZOO

from fastai_tbx._audit.fixes import COLUMNS, Fixes, Lookup, read_fixes
from fastai_tbx.all import TrainSetMetrics, apply_fixes, audit


def table(*rows):
    return Fixes(rows, columns=COLUMNS, dtype=object)


def targets(learn, split="train"):
    frame = audit(learn).to_frame().query("split == @split").sort_values("index")
    return dict(zip(frame.item, frame.target))


@pytest.mark.parametrize(
    "name", ["vision_cls", "text_cls", "tabular", "collab", "image_regression", "plain_torch", "dict_io"]
)
def test_items_are_dropped_and_relabelled_and_the_learner_trains_on(name, tmp_path, run):
    learn = ZOO[name](tmp_path)
    old, before, valid = learn.dls, targets(learn), targets(learn, "valid")
    first, second, *_ = before
    label = next(label for label in before.values() if label != before[second])
    fixes = table(("train", first, "drop", ""), ("train", second, "relabel", label), ("valid", [*valid][0], "drop", ""))
    fixes.to_csv(tmp_path / "fixes.csv")
    learn.dls = apply_fixes(old, tmp_path / "fixes.csv")
    expected = {item: target for item, target in (before | {second: label}).items() if item != first}
    assert targets(learn) == expected and targets(learn, "valid") == valid and type(learn.dls) is type(old)
    learn.fit(2, cbs=[tb := board(run), TrainSetMetrics(strict=True)])
    seen = tb.item_losses.to_frame("train")
    assert len(seen) > 20 and seen.target.tolist() == [expected[item] for item in seen.item]
    learn.dls = apply_fixes(old, fixes, valid=True)
    assert list(targets(learn, "valid")) == list(valid)[1:]
    learn.dls = old
    assert targets(learn) == before


def test_an_index_tells_items_of_one_name_apart(tmp_path):
    frame = pd.DataFrame({"x": [0.0, 1, 2, 3, 4, 5], "y": list("ababab")}, index=[7, 8, 7, 7, 1, 2])
    dls = TabularDataLoaders.from_df(frame, cont_names=["x"], y_names="y", valid_idx=[4, 5], bs=2)
    (file := tmp_path / "fixes.csv").write_text("split,item,action,label,index\ntrain,7,drop,,2\ntrain,8,drop,,99\n")
    assert apply_fixes(dls, file).train_ds.items.x.tolist() == [0, 3]
    file.write_text("split,item,action,label,index\ntrain,7,drop,,1\n")
    with pytest.raises(ValueError, match="Row 2 .* several items are called '7'"):
        apply_fixes(dls, file)


def test_a_second_round_keeps_the_first_and_an_export_needs_no_fastai_tbx(learn):
    for fix in ("train", 5, "relabel", "one"), ("train", 0, "drop", ""), ("train", 6, "relabel", "two"):
        learn.dls = apply_fixes(learn.dls, table(fix))
    assert [*targets(learn).items()][4:6] == [(5, "one"), (6, "two")]
    assert b"fastai_tbx" not in pickle.dumps(learn.dls.new_empty())
    with pytest.raises(ValueError, match="no item '0'"):
        apply_fixes(learn.dls, table(("train", 0, "drop", "")))


ROWS = list(zip(torch.randn(12, 8, generator=torch.Generator().manual_seed(0)), torch.arange(12) % 3))
WEIGHTS = [0, 0, 1] + [0] * 9


@pytest.mark.parametrize(
    "make",
    [
        lambda: WeightedDL(ROWS, 4, wgts=WEIGHTS, shuffle=True, num_workers=0),
        lambda: data.DataLoader(ROWS, 4, sampler=data.WeightedRandomSampler(WEIGHTS, 12)),
        lambda: data.DataLoader(ROWS, 4, sampler=data.SubsetRandomSampler([0, 2])),
    ],
)
def test_weights_and_subsets_stay_with_their_items(make):
    dls = apply_fixes(DataLoaders(make()), table(("train", 0, "drop", ""), ("train", 2, "relabel", 1)))
    x, y = next(iter(dls.train))
    assert (x == ROWS[2][0]).all() and (y == 1).all()


def test_a_name_that_comes_twice_stands_for_one_item_each_time():
    block = DataBlock(
        (None, CategoryBlock), get_x=lambda name: ROWS[ord(name) % 12][0], get_y=noop, splitter=IndexSplitter([])
    )
    learn = Learner(block.dataloaders(list("abcab"), bs=2, num_workers=0), nn.Linear(8, 3))
    fixes = audit(learn).fixes()
    assert fixes.item.tolist() == ["a (2)", "b (2)"] and list(apply_fixes(learn.dls, fixes).train_ds.items) == list(
        "abc"
    )


NAMES = [*AWKWARD, "007", "7", "1e3", "=1+1", "-x", "'q", "NA", " padded ", "a;b,c"]


def named_dls():
    block = DataBlock((None, CategoryBlock), get_x=lambda _: torch.ones(1), get_y=noop, splitter=IndexSplitter([]))
    return block.dataloaders(NAMES, bs=2, num_workers=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"index": False, "sep": ";", "lineterminator": "\r\n", "encoding": "utf-8-sig"},
        {"index": False, "sep": "\t", "quoting": csv.QUOTE_ALL, "columns": COLUMNS[::-1]},
    ],
)
def test_every_name_and_label_survives_a_csv(options, tmp_path):
    table(*(("train", item, "relabel", label) for item, label in zip(NAMES, NAMES[::-1]))).to_csv(
        tmp_path / "f", **options
    )
    dls = apply_fixes(named_dls(), tmp_path / "f")
    assert [dls.vocab[y] for _, y in dls.train_ds] == NAMES[::-1]


@given(st.lists(st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1), unique=True))
def test_any_name_is_found_again_and_no_cell_is_a_formula(names):
    fixes = table(*(("train", name, "drop", "") for name in names))
    assert [Lookup(names)(fix.item) for fix in read_fixes(fixes)] == list(range(len(names)))
    cells = [cell for row in csv.reader(fixes[fixes.action == "drop"].to_csv().split("\n")) for cell in row]
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)


@pytest.mark.parametrize(
    "line, message",
    [
        ("train,cat,drop,", "Row 4 of .*f.csv: the train split has no item 'cat'"),
        ("train,07,drop,", "Row 4 .* no item '07'"),
        ("train,NA,relabel,cat", "Row 4 .* no label 'cat'. The labels are"),
        ("train,NA,relabel,", "Row 4 .* needs a label"),
        ("train,NA,remove,", "Row 4 .* not 'remove'"),
        ("test,NA,drop,", "Row 4 .* not 'test'"),
        ("train,7,keep,", "Row 4 .* contradicts row 2"),
        ("train,NA,drop,,,", "cannot be read .*line 4"),
    ],
)
def test_a_bad_row_is_named(line, message, tmp_path):
    (tmp_path / "f.csv").write_text(f"Split,Item,Action,Label\nTrain,7,DROP ,\n\n{line}\n")
    with pytest.raises(ValueError, match=message):
        apply_fixes(named_dls(), tmp_path / "f.csv")


def test_what_cannot_be_mended_is_explained(tmp_path):
    with pytest.raises(ValueError, match="no label '3'"):
        apply_fixes(DataLoaders(TfmdDL(ROWS, 4)), table(("train", 0, "relabel", 3)))
    with pytest.raises(ValueError, match="cannot be relabelled"):
        apply_fixes(ZOO["multi_label"](tmp_path).dls, table(("train", 0, "relabel", "one")))
    with pytest.raises(ValueError, match="a way of its own"):
        apply_fixes(DataLoaders(data.DataLoader(ROWS, batch_sampler=[[0, 1]])), table(("train", 0, "drop", "")))
    with pytest.raises(ValueError, match="the column action"):
        apply_fixes(named_dls(), pd.DataFrame(columns=["split", "item"]))


def test_a_label_is_changed_where_it_is_or_not_at_all():
    def relabelled(rows, n_inp=1, **kwargs):
        dls = DataLoaders(data.DataLoader(rows, 12, **kwargs))
        dls.n_inp = n_inp
        return [part[0].tolist() for part in next(iter(apply_fixes(dls, table(("train", 0, "relabel", 1))).train))[1:]]

    assert relabelled([(x, y, 0.5) for x, y in ROWS]) == [1, 0.5]
    assert relabelled([(x, torch.eye(3)[y]) for x, y in ROWS]) == [[0, 1, 0]]
    with pytest.raises(ValueError, match="Row 0 of the fixes: these items cannot be relabelled"):
        relabelled(ROWS, collate_fn=lambda rows: data.default_collate([(x, 2 - y) for x, y in rows]))


def test_a_table_with_a_column_for_each_class():
    frame = pd.DataFrame({"x": range(8), "u": [1.0, 0] * 4, "v": [0, 1.0] * 4})
    dls = TabularDataLoaders.from_df(frame, cont_names=["x"], y_names=["u", "v"], valid_idx=[7], bs=2)
    mended = apply_fixes(dls, table(("train", 0, "relabel", 1), ("train", 1, "relabel", 0)))
    assert mended.train_ds.targ[:3].to_numpy().tolist() == [[0, 1], [1, 0], [1, 0]]


def test_a_mistyped_validation_label_can_be_mended_in_a_list_of_records():
    records = [{"x": x, "label": "ab"[y % 2]} for x, y in ROWS]
    records[3]["label"] = "B "
    getters = {"get_x": lambda record: record["x"], "get_y": lambda record: record["label"]}
    block = DataBlock((None, CategoryBlock), splitter=IndexSplitter([7, 3]), **getters)
    learn = Learner(block.dataloaders(records, bs=2, num_workers=0), nn.Linear(8, 2))
    assert audit(learn).fixes().to_numpy().tolist() == [["valid", 3, "drop", ""]]
    learn.dls = apply_fixes(learn.dls, table(("valid", 3, "relabel", "b"), ("train", 4, "drop", "")), valid=True)
    assert targets(learn, "valid") == {7: "b", 3: "b"} and list(targets(learn)) == [0, 1, 2, 5, 6, 8, 9, 10, 11]


def test_the_csv_may_be_read_with_pandas_first(tmp_path):
    table(("train", "007", "relabel", "=1+1")).to_csv(tmp_path / "f")
    dls = apply_fixes(named_dls(), pd.read_csv(tmp_path / "f"))
    assert dls.vocab[dls.train_ds[NAMES.index("007")][1]] == "=1+1"


def test_a_vocabulary_of_tokens_is_not_taken_for_the_labels():
    class Texts(list):
        vocab = ["<pad>", "the", "film", "2", "1"]

    dls = apply_fixes(DataLoaders(data.DataLoader(Texts(ROWS), 4)), table(("train", 0, "relabel", 1)))
    assert dls.train_ds[0][1] == 1
    assert set(audit(Learner(dls, nn.Linear(1, 1), nn.MSELoss())).to_frame().target) == {0, 1, 2}
