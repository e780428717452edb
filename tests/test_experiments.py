"""An experiment is a forward that the fit could have run, and calls nothing that could report."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from fastai.basics import CrossEntropyLossFlat, DataLoaders, Learner, Metric, RocAuc, accuracy, set_seed
from fastai.callback.rnn import ModelResetter
from fastai.layers import SigmoidRange
from fastai.metrics import AccumMetric
from fastai.test_utils import synth_learner
from helpers import Board, board, digits, fingerprint, mlp, tensor_learner
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ConfusionMatrixDisplay
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.data import DataLoader

from fastai_tbx._observe import budget
from fastai_tbx._twin.effects import Effects
from fastai_tbx._twin.endings import EndingWatch
from fastai_tbx._twin.experiments import fewer_rows, other_future
from fastai_tbx.all import Doctor, TensorBoardCallback, checkup, diagnose

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
CALLS = []  # a global, which the twin does not copy


@pytest.fixture(autouse=True)
def fresh():
    CALLS.clear()
    set_seed(0)


def findings_of(learn, run, epochs=1):
    with learn.no_bar(), learn.no_logging():
        learn.fit(epochs, cbs=(tb := board(run)))
    return tb.doctor.findings


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.head = nn.EmbeddingBag(50, 8), nn.Linear(8, 2)

    def forward(self, tokens, offsets):
        CALLS.append((tokens.tolist(), offsets.tolist()))
        return self.head(self.bag(tokens, offsets))


class Graph(nn.Linear):
    def forward(self, nodes, edges):
        CALLS.append((nodes.tolist(), edges.tolist()))
        return super().forward(nodes.index_add(0, edges[1], nodes[edges[0]]))


def bags(rows):
    offsets = torch.tensor([0] + [len(tokens) for tokens, _ in rows[:-1]]).cumsum(0)
    return torch.cat([tokens for tokens, _ in rows]), offsets, torch.tensor([y for _, y in rows])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("validated", [True, False])
@pytest.mark.parametrize("kind", ["offsets", "edges"])
def test_inputs_that_refer_to_each_other_are_only_run_as_they_came(kind, validated, device, run):
    texts = DataLoader([(torch.randint(50, (5 + i % 7,)), i % 2) for i in range(32)], 16, collate_fn=bags)
    graphs = DataLoader([(torch.randn(30, 4), torch.randint(30, (2, 60)), torch.arange(30) % 2)] * 2, None)
    dl, model = (texts, Bag()) if kind == "offsets" else (graphs, Graph(4, 2))
    dls = DataLoaders(dl, dl if validated else [])
    vars(dls)["_device"] = torch.device(device)  # the setter needs fastai's own loaders
    learn = Learner(dls, model, CrossEntropyLossFlat())
    checkup(learn, strict=True)
    found, real = findings_of(learn, run), [(a.tolist(), b.tolist()) for a, b, _ in dl]
    assert len(CALLS) > 2 + 2 * validated + 2 and all(call in real for call in CALLS)
    assert "batch_mixing" in found.lacking and "random_in_eval" in found.checked and Board(run).steps("Sample results")


def test_every_extra_forward_has_the_batchs_shape_and_rows_and_no_gradient(run):
    class Noting(nn.Linear):
        def forward(self, x):
            CALLS.append((torch.is_grad_enabled(), self.training, x.clone()))
            return super().forward(x)

    findings_of(digits(lambda: Noting(64, 10), bs=16), run)
    (*_, real), baseline, changed = CALLS[:3]
    assert baseline[:2] == changed[:2] == (False, False) and CALLS[3][:2] == (True, True)
    assert baseline[2].equal(real) and changed[2].shape == real.shape and not changed[2].equal(real)
    assert all(row in real.tolist() for row in changed[2].tolist())


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 32), nn.Linear(32, 2)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 1)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x), src_key_padding_mask=x == 0).mean(1))


class Packing(nn.Module):
    "It fails unless some row fills the batch's width."

    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(50, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, x):
        packed = pack_padded_sequence(self.embed(x), (x != 0).sum(1), batch_first=True, enforce_sorted=False)
        return self.head((pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0] * (x != 0)[..., None]).sum(1))


@pytest.mark.parametrize("model", [Encoder, Packing])
def test_padded_items_that_are_independent_are_checked_and_not_blamed(model, run):
    x = torch.randint(1, 50, (16, 16)) * (torch.arange(16) < torch.tensor([5, 9, 7, 16, 4, 12, 6, 8] * 2)[:, None])
    dl = DataLoader(list(zip(x, torch.arange(16) % 2)), 8)
    found = findings_of(Learner(DataLoaders(dl, dl), model(), CrossEntropyLossFlat()), run)
    assert "batch_mixing" in found.checked and "batch_mixing" not in [finding.kind for finding in found]


@pytest.mark.parametrize("two_way", [True, False])
def test_an_rnn_with_a_state_of_the_batchs_size_is_checked(two_way, run):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.out = nn.Embedding(20, 16), nn.Linear(16 + 16 * two_way, 20)
            self.rnn = nn.GRU(16, 16, batch_first=True, bidirectional=two_way)
            self.state = torch.zeros(1 + two_way, 16, 16)

        def reset(self):
            self.state = self.state * 0

        def forward(self, x):
            hidden, state = self.rnn(self.embed(x), self.state)
            self.state = state.detach()
            return self.out(hidden)

    tokens = torch.randint(20, (48, 13))
    found = findings_of(tensor_learner(tokens[:, :-1], tokens[:, 1:], Stateful(), bs=16, cbs=ModelResetter), run)
    assert {"sees_future", "batch_mixing"} <= set(found.checked) and [f.kind for f in found] == [
        "sees_future"
    ] * two_way


def test_as_many_classes_as_rows_and_a_score_for_each_pair_are_told_from_mixing(tmp_path):
    class Pairs(nn.Linear):
        def forward(self, x):
            return super().forward(x) @ super().forward(x.flip(1)).T

    pairwise = digits(lambda: Pairs(64, 4), loss_func=lambda p, _: -p.log_softmax(1).diag().mean(), metrics=None)
    mixing = digits(lambda: nn.Sequential(nn.Linear(64, 10), nn.BatchNorm1d(10, track_running_stats=False)), bs=10)
    assert "batch_mixing" in (found := findings_of(pairwise, tmp_path / "pairs")).checked and found == []
    assert [finding.kind for finding in findings_of(mixing, tmp_path / "mixing")] == ["batch_mixing"]


def test_noise_that_depends_on_the_other_rows_draws_is_not_mixing(run):
    class Sampling(nn.Linear):
        def forward(self, x):
            return torch.distributions.Gamma((5 * super().forward(x).tanh()).exp(), 1).rsample().log()

    assert "batch_mixing" in findings_of(digits(lambda: Sampling(64, 10), bs=32), run).lacking


def test_time_first_batches_as_long_as_they_are_wide_are_not_taken_for_items(run):
    class Reader(nn.GRU):
        def forward(self, x):
            return super().forward(x)[1][0]

    def collate(items):
        return torch.stack([x for x, _ in items], 1), torch.tensor([y for _, y in items])

    items = [(torch.randn(8, 2), index % 3) for index in range(48)]
    dls = DataLoaders(*(DataLoader(part, 8, collate_fn=collate) for part in (items[:32], items[32:])))
    assert "batch_mixing" in findings_of(Learner(dls, Reader(2, 3), CrossEntropyLossFlat()), run).lacking


def test_a_model_that_writes_to_large_weights_gets_no_experiment(run):
    class Decaying(nn.Linear):
        def forward(self, x):
            self.table.mul_(0.5)
            return super().forward(x)

    learn = digits(lambda: Decaying(64, 10))
    learn.model.table = torch.ones(budget.floats(budget.STATE) + 1)
    assert "batch_mixing" in findings_of(learn, run).lacking


@pytest.mark.parametrize("room, is_checked", [(2**20, True), (0, False)])
def test_a_model_that_overwrites_its_input_gets_a_copy_or_no_experiment(room, is_checked, run, monkeypatch):
    class Shifting(nn.EmbeddingBag):
        def forward(self, tokens):
            return super().forward(tokens.add_(10))

    monkeypatch.setattr("fastai_tbx._twin.kept.Held.__init__.__defaults__", (room,))
    learn = tensor_learner(torch.randint(10, (48, 5)), torch.arange(48) % 2, Shifting(20, 2))
    assert ("batch_mixing" in findings_of(learn, run).checked) == is_checked


@given(st.lists(st.integers(1, 9), min_size=2, max_size=20), st.booleans())
def test_moved_rows_keep_the_longest_and_the_order(lengths, is_sorted):
    lengths = torch.tensor(sorted(lengths, reverse=True) if is_sorted else lengths)
    tokens = (torch.arange(int(lengths.max())) < lengths[:, None]) * (lengths[:, None] % 3 + 1)
    for xb in (tokens,), (torch.rand(len(lengths), 4), lengths):
        if order := fewer_rows(xb, len(lengths)):
            assert lengths[order].max() == lengths.max() and order == sorted(order) and len(set(order)) < len(order)
            assert all(order[row] == row for row in order)
        assert order or len(lengths) <= 4


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.integers(4, 12), st.integers(0, 99))
def test_another_future_keeps_the_past_the_padding_and_each_rows_own_tokens(lengths, width, seed):
    tokens = torch.randint(1, 99, (len(lengths), width), generator=torch.Generator().manual_seed(seed))
    tokens *= torch.arange(width) < torch.tensor(lengths)[:, None]
    if (other := other_future(tokens)) is not None:
        assert other[:, : width // 2].equal(tokens[:, : width // 2]) and (other == 0).equal(tokens == 0)
        assert all(set(new) <= set(old) for new, old in zip(other.tolist(), tokens.tolist()))


SCALE = nn.Parameter(torch.tensor(2.0))
ENDINGS = {
    "y_range": (SigmoidRange(*torch.tensor([-1.0, 6])), ("Sigmoid", -1, 6)),
    "turned over": (lambda x: (3 - x.tanh() / 2).T.reshape(-1), ("Tanh", 2.5, 3.5)),
    "in place": (lambda x: x.clone().relu_().double(), ("Relu", 0, math.inf)),
    "a learned scale": (lambda x: x.tanh() * SCALE.exp(), ("", -math.inf, math.inf)),
    "a gate": (lambda x: x.sigmoid() * x, ("", -math.inf, math.inf)),
    "one column": (lambda x: ((y := x.clone())[:, 0].sigmoid_(), y)[1], ("", -math.inf, math.inf)),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_the_range_of_an_output(name):
    with torch.no_grad(), EndingWatch() as watch:
        output = ENDINGS[name][0](torch.randn(4, 3))
    assert watch.of(output) == ENDINGS[name][1]


class TrainsOnly(nn.Sequential):
    def forward(self, x):
        if not self.training and len(set(map(tuple, x.tolist()))) < len(x):
            raise KeyError("a row came twice")
        return super().forward(x)


def test_a_crash_is_a_warning_that_leaves_its_kind_unchecked_and_raises_under_strict(run):
    with pytest.warns(UserWarning, match="The check for batch_mixing failed at step 1.*KeyError") as caught:
        digits(lambda: TrainsOnly(*mlp())).fit(2, cbs=TensorBoardCallback(run))
    assert len(caught) == 1 and "batch_mixing" in diagnose(run).lacking and "random_in_eval" in diagnose(run).checked
    with pytest.warns(UserWarning, match="The check for batch_mixing failed"):
        assert "batch_mixing" in checkup(digits(lambda: TrainsOnly(*mlp()))).lacking
    for strictly in (
        lambda learn: learn.fit(1, cbs=board(run)),
        lambda learn: learn.fit(1, cbs=[TensorBoardCallback(run), Doctor(strict=True)]),
        partial(checkup, strict=True),
    ):
        with pytest.raises(KeyError, match="a row came twice"):
            strictly(digits(lambda: TrainsOnly(*mlp())))


def test_a_metric_that_crashes_on_made_up_predictions_is_a_warning(run):
    def picky(pred, target):
        return [1][int(pred.abs().max() > 5)]

    with pytest.warns(UserWarning, match="The check for metric_mismatch failed.*IndexError"):
        digits(metrics=picky).fit(1, cbs=TensorBoardCallback(run))
    assert "metric_mismatch" in diagnose(run).lacking


def test_a_metric_may_divide_by_the_error(run):
    def psnr(pred, target):
        return 10 * math.log10(1 / (pred - target).square().mean().item())

    assert "metric_mismatch" in findings_of(synth_learner(metrics=psnr), run).lacking


def by_patient(pred, target):
    return accuracy(pred.reshape(-1, 5, 10).mean(1), target[::5])


@pytest.mark.parametrize("metric", [RocAuc(), AccumMetric(by_patient, flatten=False)])
def test_a_metric_that_declines_the_batch_is_not_checked_and_no_crash(metric, run):
    learn = digits(n=300, n_valid=200, metrics=[accuracy, metric])  # a batch of 8 has neither ten classes nor fives
    assert "metric_mismatch" in findings_of(learn, run).lacking


class Best(Metric):
    best = 0.0

    def reset(self):
        self.right = []

    def accumulate(self, learn):
        self.right.append(accuracy(learn.pred, learn.y).item())

    @property
    def value(self):
        Best.best = max(Best.best, np.mean(self.right))
        return Best.best


def noted(pred, target):
    CALLS.append(accuracy(pred, target).item())
    return max(CALLS)


@pytest.mark.parametrize("metric", [Best(), noted, partial(lambda pred, y, inner: inner(pred, y), inner=noted)])
def test_a_metric_with_a_memory_never_sees_made_up_predictions(metric, run):
    def fit(*cbs):
        Best.best = 0.0
        CALLS.clear()
        (learn := digits(metrics=metric)).fit(2, cbs=cbs)
        return fingerprint(learn), list(CALLS)

    assert fit(board(run)) == fit() and "metric_mismatch" in diagnose(run).lacking


COUNT = 0


def counting(pred, target):
    global COUNT
    COUNT += 1


def importing(pred, target):
    import logging

    logging.getLogger().critical(pred)


def in_a_closure():
    seen = {}
    return lambda pred, target: seen.update(last=pred)


ESCAPING = [
    counting,
    importing,
    in_a_closure(),
    lambda pred, target: open("scores", "w"),  # noqa: SIM115
    lambda pred, target: torch.save(pred, "pred.pt"),
    lambda pred, target: [print(row) for row in pred],
    lambda pred, target, seen=[]: seen.append(pred),
    lambda pred, target: setattr(Best, "best", 1),
    lambda pred, target: ConfusionMatrixDisplay.from_predictions(target, pred),
    lambda pred, target: (lambda: noted(pred, target))(),
]


@pytest.mark.parametrize("function", ESCAPING)
def test_code_that_can_reach_out_is_told_from_arithmetic(function):
    assert not Effects(function).stays_inside
    assert Effects(lambda pred, y: np.log(sum(accuracy(pred.log(), y).item() for _ in range(COUNT)))).stays_inside


NOISE = np.random.default_rng(0)


def test_a_global_generator_that_the_model_draws_from_is_put_back(run):
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x + NOISE.normal())

    def fit(*cbs):
        NOISE.bit_generator.state = np.random.default_rng(0).bit_generator.state
        (learn := digits(lambda: Noisy(64, 10))).fit(1, cbs=cbs)
        return fingerprint(learn)

    assert fit(board(run)) == fit()
