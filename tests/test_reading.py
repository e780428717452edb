"""One decision on what the tensors mean, and pictures that follow it."""

import numpy as np
import pytest
import torch
from fastai.basics import (
    Callback,
    CategoryBlock,
    DataBlock,
    DataLoader,
    DataLoaders,
    IndexSplitter,
    Learner,
    TensorBase,
    TitledStr,
    Transform,
    TransformBlock,
)
from fastai.losses import FocalLossFlat, LabelSmoothingCrossEntropy
from fastai.vision.core import imagenet_stats
from helpers import Board, bare, board, tensor_learner
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from zoo import DL_KW

from fastai_tbx._pictures import arrays, canvas, vision
from fastai_tbx._reading.heads import CLASSES, Gathered, Head
from fastai_tbx.all import ClassificationCharts, Probe

pytestmark = pytest.mark.quick


class Heads(Probe):
    needs_reading = True

    def after_fit(self):
        self.found = [(head.task, head.measure, head.shift, head.ignored) for head in self.this_fit.reading.heads]


CLASS, FLAGS, VALUE = torch.arange(32) % 3, (torch.arange(96).view(32, 3) % 4 == 0).float(), torch.rand(32, 3) + 5
ENTROPY = "cross-entropy", 0, -100
READINGS = {
    "focal": (CLASS, FocalLossFlat(), [("classes", *ENTROPY)]),
    "smoothed": (CLASS, LabelSmoothingCrossEntropy(), [("classes", *ENTROPY)]),
    "with a penalty": (CLASS, lambda p, y: F.cross_entropy(p, y) + p.square().mean() / 100, [("classes", *ENTROPY)]),
    "masked by hand": (CLASS, lambda p, y: F.cross_entropy(p[y != 2], y[y != 2]), [("classes", "cross-entropy", 0, 2)]),
    "other classes": (CLASS, lambda p, y: F.cross_entropy(p, (y + 1) % 3), []),
    "a hidden mask": (CLASS, lambda p, y: F.cross_entropy(p[:3], y[:3]), []),
    "dice": (FLAGS, lambda p, y: -(p.sigmoid() * y).sum() / (p.sigmoid() + y).sum(), [("labels", *ENTROPY)]),
    "far out of range": (FLAGS * -255, nn.BCEWithLogitsLoss(), [("labels", *ENTROPY)]),
    "absolute": (VALUE, nn.L1Loss(), [("values", "absolute error", 0, -100)]),
    "weighted squares": (VALUE, lambda p, y: 7 * F.mse_loss(p, y), [("values", "squared error", 0, -100)]),
    "the logarithm": (VALUE, lambda p, y: F.mse_loss(p, y.log()), []),
}


@pytest.mark.parametrize("name", READINGS)
def test_a_head_needs_evidence(name):
    torch.manual_seed(0)
    y, loss, expected = READINGS[name]
    tensor_learner(torch.randn(32, 4), y, nn.Linear(4, 3), 0, 32, loss).fit(1, cbs=(probe := Heads(strict=True)))
    assert probe.found == expected


def test_a_loss_that_shifts_its_targets_and_ignores_padding(run):
    tokens = (torch.arange(8) + torch.arange(48)[:, None]) % 5 + 1
    tokens[::2, 5:] = 0

    def loss(pred, y):
        return F.cross_entropy(pred[:, :-1].flatten(0, 1), y[:, 1:].flatten(), ignore_index=0)

    learn = tensor_learner(tokens, tokens, nn.Embedding(6, 6), loss_func=loss)
    learn.fit(6, 0.5, cbs=bare(run, charts := ClassificationCharts(), log_preds=True))
    assert charts.confusion.trace() == charts.confusion.sum() == 8 * 4 + 8 * 7
    worst = Board(run).tables("Worst losses")[-1][0]
    row = tokens[int(worst["item"])][None]
    assert worst["cross-entropy"] == f"{loss(learn.model(row), row).item():.3g}" and worst["right"] == "100%"


def test_each_head_is_decoded_against_its_own_target(run):
    class Two(nn.Linear):
        def forward(self, x):
            return super().forward(x).split([2, 3], 1)  # in the other order

    animals, ages = ["cat", "dog", "eel"], ["old", "young"]
    getters = {"get_x": lambda i: torch.eye(6)[i % 6], "get_y": [lambda i: animals[i % 3], lambda i: ages[i % 2]]}
    block = DataBlock((None, CategoryBlock, CategoryBlock), n_inp=1, splitter=IndexSplitter(range(6)), **getters)
    loss = lambda p, animal, age: F.cross_entropy(p[1], animal) + F.cross_entropy(p[0], age)  # noqa: E731
    Learner(block.dataloaders(range(38), **DL_KW), Two(6, 5), loss).fit(6, 0.3, cbs=board(run))
    rows = Board(run).tables("Sample results")[-1]
    assert [(row["prediction 0"], row["prediction 1"]) for row in rows] == [
        (animals[i % 3], ages[i % 2]) for i in range(6)
    ]


def test_replaced_targets_get_neutral_headings_and_no_items(run):
    def noisify(cb):
        noise = torch.randn_like(cb.x)
        cb.learn.xb, cb.learn.yb = (cb.x + noise,), (noise,)

    learn = tensor_learner(torch.rand(32, 2), torch.rand(32, 2), nn.Linear(2, 2), loss_func=nn.MSELoss())
    learn.fit(1, cbs=[Callback(before_batch=noisify), cb := board(run)])
    assert list(Board(run).tables("Sample results")[0][0]) == ["model input", "loss target", "output"]
    assert cb.item_losses.to_frame().empty


def test_a_dict_is_decoded_by_its_dataset(run):
    class Tokens(Transform):
        def encodes(self, text: str):
            return {"ids": torch.tensor([ord(letter) for letter in text])}

        def decodes(self, tokens: dict):
            return TitledStr("".join(map(chr, tokens["ids"].tolist())))

    class Reader(nn.EmbeddingBag):
        def forward(self, tokens):
            return super().forward(tokens["ids"])

    block = DataBlock((TransformBlock(Tokens()), CategoryBlock), get_y=str.upper, splitter=IndexSplitter([0, 1]))
    Learner(block.dataloaders(["good", "poor"] * 9, **DL_KW), Reader(128, 2)).fit(1, cbs=board(run))
    assert [(row["input"], row["target"]) for row in Board(run).tables("Sample results")[0]] == [
        ("good", "GOOD"),
        ("poor", "POOR"),
    ]


@pytest.fixture
def drawn(monkeypatch):
    "The samples of each picture, as they go to be drawn."
    seen, picture = [], vision.picture
    monkeypatch.setattr(vision, "picture", lambda samples: seen.append(samples) or picture(samples))
    return seen


@pytest.mark.parametrize("dtype, channels", [(torch.int64, 2), (torch.uint8, 2), (torch.float32, 1), (torch.bool, 1)])
def test_a_mask_of_any_dtype_is_drawn_and_judged_whole(dtype, channels, run, drawn):
    masks, model = torch.zeros(24, 16, 16), nn.Conv2d(3, channels, 1)
    masks[:, 4:] = 1
    model.weight.data.zero_(), model.bias.data.copy_(torch.tensor([3, -3])[-channels:])  # always the background

    def loss(pred, y):
        return (
            F.cross_entropy(pred, y.long())
            if channels == 2
            else F.binary_cross_entropy_with_logits(pred[:, 0], y.float())
        )

    tensor_learner(torch.rand(24, 3, 16, 16), masks.to(dtype), model, loss_func=loss).fit(1, 0.0, cbs=board(run))
    sample = drawn[0][0]
    assert sample.targets["target"].sum() == 12 * 16 and not sample.predictions["prediction"].any()
    assert [heading for heading, _ in vision.panels_of(sample)] == ["target", "prediction"]
    assert ("right: 25%", canvas.INK) in vision._captions(sample)


def test_a_list_of_images_is_split_by_item(run, drawn):
    class Each(nn.Linear):
        def forward(self, images):
            return super().forward(torch.stack([image.mean((1, 2)) for image in images]))

    def collate(rows):
        return [image for image, _ in rows], torch.tensor([label for _, label in rows])

    dl = DataLoader([(torch.rand(3, 16, 8 + i), i % 2) for i in range(8)], bs=4, create_batch=collate)
    Learner(DataLoaders(dl, dl.new()), Each(3, 2), nn.CrossEntropyLoss()).fit(1, cbs=board(run))
    assert [tuple(sample.inputs["input"].shape) for sample in drawn[0]] == [(3, 16, 8 + i) for i in range(8)]


@pytest.mark.parametrize(
    "shape, form",
    [
        ((1, 8, 16, 16), "slices"),
        ((13, 16, 16), "bands"),
        ((2, 16, 16), "bands"),
        ((3, 100), "lines"),
        ((4000,), "lines"),
    ],
)
def test_volumes_bands_and_series_are_pictures(shape, form, run):
    x, model = torch.rand(24, *shape), nn.Sequential(nn.Flatten(), nn.LazyLinear(2))
    tensor_learner(x, torch.arange(24) % 2, model).fit(1, cbs=bare(run, log_preds=True))
    assert arrays.form_of(x[0]) == form and Board(run).images("Sample results")[0].width < 800


def test_a_type_with_its_own_show_draws_itself(run):
    class Pulse(TensorBase):
        def show(self, ctx=None, **kwargs):
            ctx.bar(range(3), self.tolist(), color="#ff00ff")

    block = DataBlock((None, CategoryBlock), get_x=lambda i: Pulse([1.0, 2, i]), get_y=lambda i: i % 2)
    Learner(block.dataloaders(range(20), **DL_KW), nn.Linear(3, 2)).fit(1, cbs=bare(run, log_preds=True))
    assert (np.array(Board(run).images("Sample results")[0]) == (255, 0, 255)).all(-1).sum() > 1000


@given(st.sampled_from([([0], [1]), ([0], [1 / 255]), ([0.5], [0.5]), imagenet_stats]), st.integers(0, 999))
def test_an_image_keeps_its_colours_under_the_usual_normalizations(stats, seed):
    pixels = np.random.default_rng(seed).integers(256, size=(3, 10, 10))
    mean, std = np.reshape(stats, (2, -1, 1, 1))
    shown = np.array(arrays.panel(torch.tensor((pixels / 255 - mean) / std).float()))[::14, ::14]
    assert np.array_equal(shown.transpose(2, 0, 1), pixels)


@given(st.lists(st.sampled_from([(1, 3), (64, 3), (64, 50), (200, 50), (2, 4, 3)]), max_size=8))
def test_gathered_scores_arrive_whole_and_in_order_whatever_happens_to_their_batches(shapes):
    arrived, given = [], []
    gathered = Gathered(lambda scores: arrived.append(scores.losses().flatten()))
    for seed, shape in enumerate(shapes):
        output = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        scores = Head("", "0", CLASSES).pair(output, output.argmin(-1))
        given.append(scores.losses().flatten())
        gathered.add(scores)
        output.zero_()
    gathered.flush()
    assert torch.cat([torch.empty(0), *arrived]).allclose(torch.cat([torch.empty(0), *given]))
