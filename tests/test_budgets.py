"""What we keep has a limit in bytes, and holds no graph. `benchmarks/footprint.py` has the peaks of whole fits."""

import gc
import math
import weakref

import pytest
import torch
from fastai.basics import CrossEntropyLossFlat, DataBlock, IndexSplitter, Learner, accuracy
from fastai.vision.all import ImageBlock, PointBlock
from helpers import At, Board, bare, board, digits, tensor_learner
from hypothesis import given
from hypothesis import strategies as st
from test_device_path import Counting
from test_reading import drawn  # noqa: F401
from torch import nn
from zoo import DL_KW

from fastai_tbx._observe import budget
from fastai_tbx._pictures import arrays, vision
from fastai_tbx._reading.heads import CLASSES, Head
from fastai_tbx._reading.window import Window
from fastai_tbx._stats.shrinking import shrunk
from fastai_tbx._twin.twin import twin_of
from fastai_tbx.all import ClassificationCharts

SHAPES = st.lists(st.sampled_from([1, 2, 3, 13, 64, 300, 1024, 100_000]), min_size=1, max_size=5)


@given(
    SHAPES.filter(lambda shape: math.prod(shape) < 2**36), st.sampled_from([torch.float16, torch.float32, torch.long])
)
def test_any_item_is_shrunk_to_its_budget(shape, dtype):
    small = shrunk(x := torch.empty(shape, dtype=dtype, device="meta"))
    assert 0 < small.untyped_storage().nbytes() <= budget.ITEM and (small.ndim, small.dtype) == (x.ndim, dtype)
    assert x.nbytes > budget.ITEM or small.shape == x.shape


@pytest.mark.parametrize("shape", [(3, 600, 400), (600, 400, 3), (13, 256, 256), (1, 64, 128, 128), (2, 200_000)])
def test_a_shrunk_item_is_drawn_as_the_whole_one_would_be(shape):
    grids = torch.meshgrid(*(torch.linspace(0, 3, size) for size in shape), indexing="ij")
    x = sum(grids).sin() / 2 + 0.5
    whole, small = (torch.tensor(list(arrays.panel(t).resize((32, 32)).tobytes())) for t in (x, shrunk(x)))
    assert arrays.form_of(shrunk(x)) == arrays.form_of(x) and (whole - small).abs().float().mean() < 3


def test_a_long_series_keeps_its_spike():
    x = torch.zeros(1, 1_000_000)
    x[0, 123_457] = 9
    assert shrunk(x).max() == 9


@given(
    st.sampled_from([(4, 300, 5000), (2, 5000, 300), (2, 3, 99, 99, 99), (3, 40, 200, 200), (600, 5000)]), st.booleans()
)
def test_a_window_fits_its_budget_and_its_targets_stay_with_their_outputs(shape, has_axis):
    axis = 2 if shape[1:] == (300, 5000) else 1
    places = torch.arange(math.prod(shape) // shape[axis], dtype=torch.int32).view(*shape[:axis], 1, *shape[axis + 1 :])
    output, target = places.expand(shape), places if has_axis else places.squeeze(axis)
    values, part = (window := Window.on(output, [target])).of(output), window.of_target(target)
    assert values.nbytes <= budget.EVIDENCE and values.shape[axis] == shape[axis] and len(values) >= 2
    assert part.ndim == target.ndim and values.select(axis, 0).flatten().equal(part.flatten())


@pytest.mark.parametrize("shape, axis", [((3, 5, 40), 2), ((3, 7, 6, 5), 1), ((9, 4), 1)])
def test_losses_in_pieces_are_the_losses(shape, axis, monkeypatch):
    output = torch.randn(shape)
    target = torch.randint(-1, shape[axis], output.select(axis, 0).shape)
    expected = nn.functional.cross_entropy(output.movedim(axis, 1), target, ignore_index=-1, reduction="none")
    scores = Head("", "0", CLASSES, axis=axis, ignored=-1).pair(output, target)
    monkeypatch.setattr(type(scores).pieces, "__defaults__", (10,))
    assert scores.losses().allclose(expected, atol=1e-6) and scores.predictions().equal(output.argmax(axis))


def live_tensors():
    gc.collect()
    return {id(o): o for o in gc.get_objects() if issubclass(type(o), torch.Tensor)}


def bytes_since(before):
    "Older tensors are not touched: those that a compiled model left behind have no data."
    storages = (o.untyped_storage() for key, o in live_tensors().items() if key not in before)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("validated", [True, False])
def test_volumes_are_kept_as_slices_and_captioned_with_their_depth(validated, run, drawn):  # noqa: F811
    x, alive = torch.randn(14, 1, 96, 96, 96), []
    learn = tensor_learner(x, (x[:, 0] > 0).long(), nn.Conv3d(1, 2, 1), 12 * validated, 2, nn.CrossEntropyLoss())
    before, note = live_tensors(), At("after_validate", None, lambda _: alive.append(bytes_since(before)))
    learn.fit(2, cbs=[board(run), note])
    batch = 2 * 96**3 * (4 + 8 + 8)  # which the learner still holds, with its output
    assert 0 < max(alive) - batch < (36 * 5 * budget.ITEM if validated else budget.BATCHES) < x[:12].nbytes * 3
    assert Board(run).steps("Sample results") and "slices: of 96" in [text for text, _ in vision._captions(drawn[0][0])]


def test_a_point_on_a_large_picture_is_drawn_where_it_is(run, drawn):  # noqa: F811
    picture, point = torch.zeros(600, 400, 3).byte().numpy(), torch.tensor([300.0, 150])
    block = DataBlock(
        (ImageBlock, PointBlock), get_x=lambda _: picture, get_y=lambda _: point, splitter=IndexSplitter([0])
    )
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    Learner(block.dataloaders(range(9), **DL_KW), model).fit(1, cbs=board(run))
    image, target = drawn[0][0].inputs["input"], drawn[0][0].targets["target"]
    assert image.shape[1] < 200 and (target[0] / torch.tensor(image.shape[:0:-1])).tolist() == pytest.approx(
        [0.75, 0.25]
    )


def test_a_batch_that_is_too_large_to_keep_still_gives_samples_and_features(run, monkeypatch):
    monkeypatch.setattr(budget, "BATCHES", 100)
    digits(n_valid=0).fit(2, cbs=board(run, projector=True))
    assert [len(rows) for rows in Board(run).tables("Sample results")] == [8, 8] and (run / "00012/default").exists()


def test_a_frozen_body_saves_nothing_more_for_a_backward_pass(run):
    def saved(*cbs):
        body = nn.Sequential(*(nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU()) for _ in range(4))).requires_grad_(False)
        model, sizes = nn.Sequential(body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t.detach(), lambda t: t):
            tensor_learner(torch.randn(24, 4, 16, 16), torch.arange(24) % 2, model).fit(1, cbs=cbs)
        return sizes

    assert saved(board(run)) == saved()


def test_a_twins_activations_are_freed_without_the_collector():
    class Remembering(nn.Linear):
        def forward(self, x):
            self.itself, self.last, self.states = [self], x * 2, [(x * 3, x * 4)]
            return super().forward(x)

    learn = digits(lambda: Remembering(64, 10))
    gc.disable()
    try:
        with twin_of(learn) as twin:
            twin.predict((torch.ones(1, 64),))
            held = weakref.ref(twin.model.last), weakref.ref(twin.model.states[0][1])
        assert [reference() for reference in held] == [None, None]
    finally:
        gc.enable()


def test_a_fit_leaves_no_batch_or_matrix_to_the_collector(run):
    "A batch that waits for it raises the peak of memory, and a forked worker may be the one to collect it."

    def tensors():
        "Items do not count: every fastai loader is a cycle, and so is our copy of one."
        return sum(type(value) is torch.Tensor and value.ndim > 1 for value in gc.get_objects())

    def collect(learn):
        before = tensors()
        gc.collect()
        freed.append(before - tensors())

    digits().fit(1, cbs=board(run / "warm-up"))
    learn, freed = digits(), []
    gc.collect()
    gc.disable()
    try:
        learn.fit(2, cbs=[board(run / "fit"), At("after_epoch", None, collect)])
    finally:
        gc.enable()
    assert freed == [0, 0]


def test_the_first_step_makes_few_passes_over_large_logits(run, as_on_a_device):
    def moved(*cbs):
        tokens = torch.randint(50_000, (4, 97))
        model = nn.Sequential(nn.Embedding(50_000, 2), nn.Linear(2, 50_000))
        learn = tensor_learner(tokens[:, :-1], tokens[:, 1:], model, 0, 4, CrossEntropyLossFlat(), metrics=accuracy)
        with Counting() as counted:
            learn.fit(1, cbs=cbs)
        return counted.moved / (4 * 96 * 50_000 * 4)

    bare_passes, tb = moved(), board(run, log_preds=False)
    assert moved(tb) < 4 * bare_passes and {"sees_future", "metric_mismatch"} <= set(tb.doctor.findings.checked)


def test_the_matrix_of_large_masks_is_exact_and_their_curves_are_sampled(run):
    x = torch.randn(6, 2, 200, 200)
    learn = tensor_learner(x, (x[:, 0] > 0).long(), nn.Conv2d(2, 2, 1), 4, 2, CrossEntropyLossFlat(axis=1))
    learn.fit(1, cbs=bare(run, charts := ClassificationCharts()))
    cells = (x[:4, 0] > 0) * 2 + learn.model(x[:4]).argmax(1)
    assert charts.confusion.flatten().tolist() == cells.flatten().bincount().tolist()
    assert Board(run).arrays("pr/1")[0][:2, 0].sum() == 4 * 2**14
