import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from fastai.basics import (
    Callback,
    Category,
    CategoryBlock,
    DataBlock,
    DataLoaders,
    IndexSplitter,
    Learner,
    TensorBase,
    TensorImage,
    TfmdLists,
    Transform,
    TransformBlock,
    dispatch,
    fastuple,
)
from fastai.vision.all import ImageBlock, IntToFloatTensor, PILImage, ToTensor, show_image
from helpers import AWKWARD, Board, bare, board, digits, rendered_table, tensor_learner
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from zoo import DL_KW, ZOO, _cnn, _image

from fastai_tbx._events.markdown import table
from fastai_tbx._pictures import canvas, vision
from fastai_tbx.all import SyncWriter, TrainSetMetrics, tensorboard_log


def tables_of(learn, run, epochs=1, tag="Sample results", **kwargs):
    learn.fit(epochs, 0.01, cbs=bare(run, log_preds=True, **kwargs))
    return Board(run).tables(tag)


def test_the_same_items_each_epoch_with_the_models_real_answers(run):
    learn = digits()
    first, last = tables_of(learn, run, 2, n_preds=4)
    preds, targets, losses = learn.get_preds(with_loss=True)
    assert [row["input"] for row in first] == [row["input"] for row in last]
    assert [(row["target"], row["prediction"], row["confidence"]) for row in last] == [
        (str(targets[i].item()), str(preds[i].argmax().item()), f"{preds[i].max().item():.0%}") for i in (0, 5, 10, 15)
    ]
    worst = Board(run).tables("Worst losses")[-1]
    assert [row["loss"] for row in worst] == [f"{loss:.3g}" for loss in losses.topk(4).values.tolist()]


def test_a_shuffled_validation_set_still_shows_the_same_items(run):
    learn = digits()
    learn.dls.valid.shuffle = True
    first, last = tables_of(learn, run, 2)
    assert len(first) == 9 and [row["input"] for row in first] == [row["input"] for row in last]


def test_text_is_decoded_without_padding(tmp_path, run):
    learn = ZOO["text_cls"](tmp_path)
    [rows] = tables_of(learn, run)
    truth = dict(map(learn.dls.valid_ds.decode, learn.dls.valid_ds))
    assert len(rows) == 9 and all(truth[row["input"]] == row["target"] for row in rows)


def test_a_language_model_shows_the_next_words(tmp_path, run):
    [rows] = tables_of(ZOO["language_model"](tmp_path), run)
    assert all(row["input"].split()[1:] == row["target"].split()[:-1] for row in rows)
    assert all(len(row["prediction"].split()) == len(row["target"].split()) for row in rows)


@pytest.mark.parametrize(
    "name, columns", [("tabular", "strength ash hue proline target"), ("collab", "user item rating")]
)
def test_tables_have_decoded_columns(name, columns, tmp_path, run):
    learn = ZOO[name](tmp_path)
    [rows] = tables_of(learn, run)
    truth, columns = learn.dls.valid_ds.new(learn.dls.valid_ds.items).decode().items.iloc[0], columns.split()
    assert list(rows[0])[: len(columns) + 1] == [*columns, f"{columns[-1]} prediction"]
    for column in columns:
        assert rows[0][column] == truth[column] or float(rows[0][column]) == pytest.approx(truth[column], rel=1e-3)


def test_any_other_type_gets_shapes_and_values_and_worst_losses(tmp_path, run):
    [rows] = tables_of(ZOO["dict_io"](tmp_path), run, tag="Worst losses")
    assert rows[0]["input"].startswith("top: float32 [32]: 0, ") and "\nbottom: " in rows[0]["input"]
    assert float(rows[0]["cross-entropy"]) > float(rows[-1]["cross-entropy"])


@pytest.mark.parametrize(
    "name, panels, captions",
    [
        ("vision_cls", ["input"], ["target", "prediction", "confidence"]),
        ("multi_label", ["input"], ["target", "prediction", "confidence"]),
        ("image_regression", ["input"], ["target", "prediction"]),
        ("segmentation", ["target", "prediction"], ["confidence"]),
        ("keypoints", ["target", "prediction"], []),
        ("bbox", ["target", "prediction"], []),
        ("gan", ["real", "generated"], []),
    ],
)
def test_what_each_picture_shows(name, panels, captions, tmp_path, run):
    from fastai_tbx._pictures.samples import from_decoded

    learn = ZOO[name](tmp_path)
    learn.fit(1, cbs=bare(run, log_preds=True, n_preds=4))
    assert not plt.get_fignums() and np.array(Board(run).images("Sample results")[0]).std() > 20
    dl = learn.dls.train if name == "gan" else learn.dls.valid
    batch = dl.one_batch()
    [sample] = from_decoded(*dl.show_results(batch, batch[1:], max_n=1, show=False))
    drawn = vision.panels_of(sample)
    assert [heading for heading, _ in drawn] == panels
    assert [text.split(":")[0] for text, _ in vision._captions(sample)] == [c for c in captions if c != "confidence"]
    if name in ("segmentation", "keypoints", "bbox"):
        assert drawn[0][1].tobytes() != vision._panel(sample.inputs["input"], None).tobytes()


def test_image_to_image_has_three_panels(tmp_path, run):
    dls = DataBlock((ImageBlock, ImageBlock), get_x=_image, get_y=_image).dataloaders(range(48), **DL_KW)
    Learner(dls, nn.Conv2d(3, 3, 1), nn.MSELoss()).fit(1, cbs=bare(run, log_preds=True, n_preds=1))
    [image] = Board(run).images("Sample results")
    assert round(image.width / vision.SIDE) == 3


def labelled(x_block, get_x):
    blocks = (x_block, CategoryBlock)
    return DataBlock(blocks, get_x=get_x, get_y=lambda i: AWKWARD[i % 7], splitter=IndexSplitter(range(7))).dataloaders(
        range(39), **DL_KW
    )


def test_awkward_labels_show_as_typed(tmp_path):
    dls = labelled(TransformBlock, lambda i: torch.ones(2) * i)
    [rows] = tables_of(Learner(dls, nn.Linear(2, 7)), tmp_path / "table")
    assert [row["target"] for row in rows] == AWKWARD
    _cnn(labelled(ImageBlock, _image)).fit(1, cbs=bare(tmp_path / "picture", log_preds=True))
    assert Board(tmp_path / "picture").images("Sample results")
    assert len({canvas.lettering(letter).tobytes() for letter in "猫犬кт\t\n"}) == 6  # no two are the same empty box


@given(
    st.text(
        st.characters(exclude_categories=["Cc", "Cs", "Z"]) | st.sampled_from(list("\\`*_[]()<>&|#$!~\t\n ")),
        max_size=12,
    )
)
def test_any_text_survives_tensorboards_markdown(text):
    assert rendered_table(table(["h"], [[f"x{text}x"]])) == [{"h": f"x{text}x"}]


class Sound(TensorBase):
    def show(self, ctx=None, **kwargs):
        return ctx


def test_users_add_a_type_with_stocks_signature(run):
    def log(x: Sound, y, samples, outs, writer, step):
        assert isinstance(samples[0][1], Category) and isinstance(outs[0][0], Category)
        writer.add_scalar("sounds", len(samples), step)

    log.__name__ = log.__qualname__ = "tensorboard_log"
    assert dispatch(log) is tensorboard_log
    Learner(labelled(TransformBlock, lambda i: Sound(torch.ones(2) * i)), nn.Linear(2, 7)).fit(
        1, cbs=bare(run, log_preds=True, n_preds=5)
    )
    assert Board(run).values("sounds") == [5] and "Sample results" not in Board(run).tags


def test_tensorboard_log_can_be_called_directly(tmp_path, run):
    dl = ZOO["text_cls"](tmp_path).dls.valid
    batch = dl.one_batch()
    tensorboard_log(*dl.show_results(batch, batch[1], max_n=2, show=False), SyncWriter(run), 3)
    assert [row["target"] == row["prediction"] for row in Board(run).tables("Sample results")[0]] == [True, True]


def test_a_model_that_computes_its_own_loss_from_a_dict(run):
    "As with Hugging Face models: the batch has no separate target, and a callback takes the loss from the output."

    class OwnLoss(nn.Linear):
        def forward(self, batch):
            logits = super().forward(batch["x"])
            return {"loss": nn.functional.cross_entropy(logits, batch["labels"]), "logits": logits}

    def unpack(cb):
        cb.learn.yb, cb.learn.pred = (cb.x["labels"],), cb.pred["logits"]

    loader = torch.utils.data.DataLoader([({"x": torch.ones(2) * i, "labels": i % 2},) for i in range(8)], 4)
    learn = Learner(DataLoaders(loader, loader), OwnLoss(2, 2), nn.CrossEntropyLoss(), cbs=Callback(after_pred=unpack))
    learn.fit(1, cbs=board(run, projector=True))
    [rows] = Board(run).tables("Sample results")
    assert rows[3]["input"] == "x: float32 [2]: 3, 3\nlabels: 1" and Board(run).under("pr/") == ["0", "1"]


@pytest.mark.parametrize("validated", [True, False])
def test_lists_of_batches_that_hold_strings(validated, run):
    class Named(nn.Linear):
        def forward(self, x, names):
            return super().forward(x)

    batches = [(torch.rand(2, 3), (f"a{i}", f"b{i}"), torch.arange(2)) for i in range(2)]
    learn = Learner(DataLoaders(batches, batches * validated), Named(3, 2), nn.CrossEntropyLoss())
    learn.fit(1, cbs=[board(run, projector=True), TrainSetMetrics()])
    assert [row["input 1"] for row in Board(run).tables("Sample results")[0]] == ["a0", "b0", "a1", "b1"]


def test_a_siamese_pair_has_a_panel_for_each_image(run):
    class Pair(fastuple):
        def show(self, ctx=None, **kwargs):
            return ctx

    class Siamese(nn.Linear):
        def forward(self, pair):
            return super().forward(torch.cat(list(pair), 1).flatten(1))

    dls = labelled(TransformBlock, lambda i: Pair(TensorImage(torch.rand(3, 8, 8)), TensorImage(torch.rand(3, 8, 8))))
    Learner(dls, Siamese(384, 7)).fit(1, cbs=bare(run, log_preds=True, n_preds=1))
    assert round(Board(run).images("Sample results")[0].width / vision.SIDE) == 2


def test_a_users_regression_loss_is_ranked_by_the_measure_that_reproduces_it(run):
    x, y = torch.rand(32, 2), torch.arange(32.0)
    learn = tensor_learner(x, y, nn.Linear(2, 1), loss_func=lambda pred, target: (pred[:, 0] - target).abs().mean())
    [rows] = tables_of(learn, run, tag="Worst losses", n_preds=1)
    assert rows[0]["absolute error"] == f"{abs(learn.model(x[15]).item() - 15):.3g}"


def test_a_model_that_ends_in_softmax_is_not_squashed_twice(run):
    def loss(pred, target):
        return nn.functional.nll_loss(pred.log(), target)

    learn = digits(lambda: nn.Sequential(nn.Linear(64, 10), nn.Softmax(1)), loss_func=loss)
    [rows] = tables_of(learn, run, n_preds=1)
    assert rows[0]["confidence"] == f"{learn.get_preds()[0][0].max().item():.0%}"


def test_an_empty_list_of_validation_items(run):
    learn = tensor_learner(torch.rand(16, 2), torch.arange(16) % 2, nn.Linear(2, 2), n_valid=0)
    assert len(tables_of(learn, run)[0]) == 9


def test_a_nan_ranks_first_and_an_item_of_which_nothing_counts_is_left_out(run):
    x, y = torch.rand(32, 2), torch.arange(32) % 2
    x[11], y[3] = torch.nan, -100
    [rows] = tables_of(tensor_learner(x, y, nn.Linear(2, 2)), run, tag="Worst losses", n_preds=16)
    items = [int(row["item"]) for row in rows]
    assert (items[0], list(rows[0].values())[-1]) == (11, "nan") and sorted(items) == [i for i in range(16) if i != 3]


def test_the_siamese_recipe_on_tfmd_lists_gets_its_samples_and_checks(run):
    class Pair(fastuple):
        def show(self, ctx=None, **kwargs):
            return show_image(torch.cat(self[:2], 2), title=self[2], ctx=ctx)

    class MakePair(Transform):
        def encodes(self, i):
            return Pair(PILImage.create(_image(i)), PILImage.create(_image(i if i % 2 else 47 - i)), i % 2)

    class Siamese(nn.Linear):
        def forward(self, a, b):
            return super().forward((a - b).abs().flatten(1))

    lists = TfmdLists(range(48), MakePair(), splits=[list(range(32)), list(range(32, 48))])
    dls = lists.dataloaders(after_item=[ToTensor], after_batch=[IntToFloatTensor], **DL_KW)
    Learner(dls, Siamese(3 * 32 * 32, 2), nn.CrossEntropyLoss()).fit(2, cbs=(tb := board(run, n_preds=1)))
    assert [round(image.width / vision.SIDE) for image in Board(run).images("Sample results")] == [2, 2]
    assert "leakage" in tb.doctor.findings.checked and Board(run).images("Suspect items")
