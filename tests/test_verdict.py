"""Green means checked, a finding is true, and its advice fits the learner."""

from collections import OrderedDict

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.basics import (
    CrossEntropyLossFlat,
    DataLoaders,
    Learner,
    MSELossFlat,
    RocAucBinary,
    accuracy,
    error_rate,
    noop,
    set_seed,
)
from fastai.callback.mixup import MixUp
from fastai.callback.progress import ProgressCallback
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.tabular.all import Categorify, Normalize, TabularDataLoaders, tabular_learner
from fastai.text.data import LMDataLoader
from fastai.vision.augment import RandTransform
from helpers import At, Board, CpuAmp, board, digits, judged, kinds, mlp, net, tensor_learner, vectors
from torch import nn
from torch.nn import functional as F

from fastai_tbx.all import ActivationStats, Doctor, ParameterStats, Report, Throughput, checkup


def silenced(make, alive=0):
    def build():
        nn.init.constant_((model := make())[0].bias[alive:], -10)
        return model

    return build


# ---- what counts as checked


def test_a_kind_that_could_not_have_fired_is_not_listed_as_checked(run):
    found = judged(vectors(lambda: nn.Linear(8, 3)), run)
    assert set(found.inapplicable) == {
        *("frozen_untrained", "sees_future", "tiny_batch", "metric_mismatch", "amp_overflow", "saturated"),
        *("vanishing_gradients", "wrong_checkpoint", "augmentation_mismatch"),
    }
    assert set(found.lacking) == {"dead_units", "overfitting", "loader_bound", "growing_memory"}
    assert "sees_future (the targets are not the next inputs)" in Report(run)._repr_html_()


def test_three_rises_in_four_epochs_are_overfitting(run):
    set_seed(0)
    x = torch.randn(300, 8)
    y = (x[:, :3] + 0.8 * torch.randn(300, 3)).argmax(1)
    rows = [*range(200), *list(range(200, 300)) * 4]  # an epoch shows each training item four times
    model = net(nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), width=256)()
    [finding] = judged(tensor_learner(x[rows], y[rows], model, 200, 16), run, 4, 3e-3)
    assert finding.kind == "overfitting" and "over 3 epochs" in finding.message


def test_a_language_model_whose_last_batch_is_short_is_still_scored(run):
    text = torch.randint(1, 4, (4000,), generator=torch.Generator().manual_seed(0)).cumsum(0) % 20
    dls = DataLoaders(*(LMDataLoader([part], bs=8, seq_len=12, device="cpu") for part in text.split(3000)))
    learn = Learner(dls, nn.Embedding(20, 20), CrossEntropyLossFlat()).remove_cb(ProgressCallback)
    assert len({x.shape[1] for x, _ in dls.valid}) == 2 and "not_learning" in judged(learn, run, 2, 0.1).checked


class Jitter(RandTransform):
    split_idx = None

    def encodes(self, x: torch.Tensor):
        return x + torch.randn_like(x) if x.is_floating_point() else x


def test_augmentation_leaves_leakage_unchecked_whoever_does_it(tmp_path):
    def leaking(jitter):
        learn = vectors(net())
        learn.dls.loaders[1] = learn.dls.valid.new(learn.dls.train.dataset[:200])
        jitter(learn.dls.train)
        return learn

    def by_hand(dl):
        dl.before_batch = lambda rows: [(x + torch.randn(8), y) for x, y in rows]

    assert kinds(judged(leaking(noop), tmp_path / "plain")) == ["leakage"]
    for name, epochs, jitter in ("fastai", 1, lambda dl: dl.after_batch.add(Jitter())), ("own", 2, by_hand):
        assert "changed at random" in judged(leaking(jitter), tmp_path / name, epochs).reasons["leakage"]
    assert "leakage" in judged(vectors(net()), tmp_path / "sound", 2).checked


@pytest.mark.parametrize(
    "probe",
    [
        lambda: ActivationStats(with_hist=True),
        lambda: ActivationStats(modules="2"),
        lambda: ActivationStats(is_forward=False),
        lambda: ActivationStats(every=1000),
        lambda: ParameterStats(every=1000),
        lambda: Throughput(every=1000),
    ],
)
def test_a_users_probe_blinds_no_check(probe, tmp_path):
    plain, own = (judged(vectors(silenced(net())), tmp_path / str(len(cbs)), cbs=cbs) for cbs in ([], [probe()]))
    assert kinds(plain) == ["dead_units"] and own == plain and own.coverage() == plain.coverage()


def test_what_the_checks_log_for_themselves_does_not_show_in_tensorboard(run):
    judged(vectors(net()), run, cbs=[ActivationStats(modules="2")])
    assert Board(run).under("act_mean/") == ["2"]


# ---- names


def named(name, forward):
    return type(name, (nn.Module,), {"forward": lambda self, x: forward(x)})()


@pytest.mark.parametrize("name", ["Layer", "MCDropout", "BayesianThing"])
def test_dropout_in_eval_is_reported_under_any_name_until_it_is_ignored(name):
    model = net(nn.ReLU(), named(name, lambda x: F.dropout(x, 0.5)))
    assert kinds(checkup(vectors(model), strict=True)) == ["random_in_eval"]
    assert checkup(vectors(model, cbs=Doctor(ignore=["random_in_eval"])), strict=True) == []


def test_a_rectifier_of_any_name_can_die(run):
    assert kinds(judged(vectors(silenced(net(named("Kink", F.relu)))), run)) == ["dead_units"]


@pytest.mark.parametrize("name", ["loss", "my_mse"])
def test_a_broadcast_square_is_found_under_any_name_and_an_embedding_is_not(name):
    def found(loss, forward):
        loss.__name__, x = name, torch.randn(64, 8)
        model = nn.Sequential(nn.Linear(8, 8), named("Head", forward))
        return kinds(checkup(tensor_learner(x, x[:, 0].sin(), model, loss_func=loss), strict=True))

    assert found(lambda out, y: ((out - y) ** 2).mean(), lambda x: x[:, :1] + x[:, 1]) == ["output_mismatch"]
    assert found(lambda out, y: ((out @ out.T - y.outer(y)) ** 2).mean(), noop) == []


def rare_class(layer, metric):
    set_seed(0)
    x = torch.randn(3000, 8)
    y = (torch.rand(3000) < torch.sigmoid(x[:, 0] * 0.7 - 3.2)).long()
    return tensor_learner(x, y, nn.Sequential(OrderedDict({layer: nn.Linear(8, 2)})), 1000, 64, metrics=metric)


def test_one_class_for_all_is_a_note_only_if_a_metric_really_ranks(tmp_path):
    def auc(out, y):
        return accuracy(out, y)

    (ranking := RocAucBinary()).name = "score"
    assert kinds(judged(rare_class("glaucoma_head", auc), tmp_path / "a", 4, 3e-2)) == ["not_learning"]
    found = judged(rare_class("head", ranking), tmp_path / "b", 4, 3e-2)
    assert found == [] and kinds(found.notes)[0] == "not_learning"


def test_a_tiny_batch_does_not_hide_a_training_loss_that_runs_away(run):
    learn = vectors(net(nn.BatchNorm1d(32), nn.ReLU()), n=296, bs=3)
    assert kinds(judged(learn, run, 4, 30.0))[:2] == ["tiny_batch", "diverging"]


# ---- innocent readings


@pytest.mark.parametrize("trend", [1e-4, 1e-3])
def test_a_split_by_date_is_a_note_at_most(trend, run):
    set_seed(0)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": rng.integers(0, 30, 3000), "day": np.sort(rng.uniform(0, 2000, 3000))})
    frame["price"] = rng.normal(0, 0.5, 30)[frame.shop] + frame.day * trend + rng.normal(0, 0.2, 3000)
    columns = {"cat_names": ["shop"], "cont_names": ["day"], "y_names": "price", "valid_idx": range(2700, 3000)}
    dls = TabularDataLoaders.from_df(frame, procs=[Categorify, Normalize], bs=128, device="cpu", **columns)
    learn = tabular_learner(dls, layers=[32]).remove_cb(ProgressCallback)
    assert checkup(learn, strict=True) == [] and (found := judged(learn, run, 3)) == []
    assert "carries on where training ends in column 'day'" in found.notes[0].message


def test_a_later_text_with_other_words_is_not_blamed_on_transforms(run):
    set_seed(0)
    ids = torch.tensor([token for n in range(1000, 3000) for token in (n // 1000, 11, n // 100 % 10, 12, 10)])
    rows = ids[:9984].view(-1, 16).flip(0)
    model = nn.Sequential(nn.Embedding(13, 16), nn.Linear(16, 13))
    found = judged(tensor_learner(rows[:, :-1], rows[:, 1:], model, 312, 32), run, 6)
    assert not [f for f in (*found, *found.notes) if "same transforms" in f.advice]
    assert not [finding for finding in found if "tokens" in finding.message]


def test_a_metric_on_one_of_two_targets_is_not_judged_by_the_other(run):
    def loss(out, kind, group):
        return F.cross_entropy(out[:, :5], kind) + F.cross_entropy(out[:, 5:], group)

    learn = vectors(
        lambda: nn.Linear(8, 8), loss_func=loss, metrics=lambda out, _, group: error_rate(out[:, 5:], group)
    )
    learn.dls.loaders = [
        dl.new([(x, x[:5].argmax(), x[5:].argmax()) for x, _ in dl.dataset]) for dl in learn.dls.loaders
    ]
    learn.dls.n_inp = 1
    assert (found := judged(learn, run, 2, 5e-2)) == [] and "metric_mismatch" in found.lacking


@pytest.mark.parametrize("seed", range(3))
def test_y_range_in_bf16_keeps_its_ends(seed, run):
    set_seed(seed)
    x = torch.randn(80, 8)
    model = nn.Sequential(nn.Linear(8, 1), named("Range", lambda x: x.sigmoid() * 4 + 8))
    learn = tensor_learner(x, (10 + x.sum(1)).clamp(8.2, 11.8), model, loss_func=MSELossFlat(), cbs=CpuAmp("bf16"))
    assert (found := judged(learn, run)) == [] and "target_mismatch" in found.checked


def test_decay_is_counted_by_the_optimizers_steps(tmp_path):
    def fit(name, *cbs):
        return judged(vectors(net(), n=456, noise=0.8, bs=4, cbs=cbs), tmp_path / name, 2, 3e-2, wd=0.8)

    assert fit("accumulating", GradientAccumulation(32)) == []
    assert f"{1 - np.exp(-3e-2 * 0.8 * 64):.0%} of each weight" in fit("plain")[0].message


def test_labels_that_are_passed_to_the_model_are_a_note(run):
    class Margin(nn.Linear):
        def forward(self, x, y):
            return super().forward(x) - 0.3 * F.one_hot(y, 3)

    learn = vectors(lambda: Margin(8, 3))
    learn.dls.loaders = [dl.new([(x, y, y) for x, y in dl.dataset]) for dl in learn.dls.loaders]
    learn.dls.n_inp = 2
    found = judged(learn, run, 2, 0.1)
    assert found == [] and found.notes[0].message == "The target itself is passed as input 1."


@pytest.mark.parametrize("shift, expected", [(1, []), (0, ["leakage"])])
def test_a_model_that_shifts_its_own_labels_does_not_copy_them(shift, expected):
    set_seed(0)
    shifting = named("Shift", lambda tokens: F.pad(tokens, (shift, -shift)))
    tokens = torch.randint(1, 20, (200, 12))
    learn = tensor_learner(tokens, tokens, nn.Sequential(shifting, nn.Embedding(20, 20)))
    assert kinds(checkup(learn, strict=True)) == expected


def test_a_quantizer_that_takes_its_range_from_the_batch_is_a_note():
    quantize = named("Quantize", lambda x: x + ((x / (step := x.abs().max() / 30)).round() * step - x).detach())
    found = checkup(vectors(net(nn.ReLU(), quantize)), strict=True)
    assert found == [] and kinds(found.notes) == ["batch_mixing"]


def perceptual():
    network = nn.Linear(3, 8).eval()

    class Loss(nn.Module):
        def forward(self, out, y):
            return F.l1_loss(self.network(out), self.network(F.one_hot(y, 3).float()))

    (loss := Loss()).network = network
    return loss


@pytest.mark.parametrize(
    "n_out, target, loss",
    [
        (1, lambda x: 255.0 * (x[:, :1] > 0), lambda: lambda out, y: F.binary_cross_entropy_with_logits(out, y / 255)),
        (1, lambda x: x[:, :1].sign(), lambda: lambda out, y: F.binary_cross_entropy_with_logits(out, y.clamp(min=0))),
        (1, lambda x: x.sum(1, keepdim=True), lambda: lambda out, y: -(y.softmax(0) * out.log_softmax(0)).sum()),
        (3, lambda x: x[:, :3].argmax(1), lambda: lambda o, y: F.cross_entropy(o, y) + 1 + F.nll_loss(o.softmax(1), y)),
        (3, lambda x: x[:, :3].argmax(1), perceptual),
    ],
    ids=["masks of 255", "signs", "a ranking", "absolute error", "perceptual"],
)
def test_a_sound_loss_of_the_users_draws_no_finding(n_out, target, loss, run):
    set_seed(0)
    x = torch.randn(1000, 8)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, n_out))
    assert judged(tensor_learner(x, target(x), model, 200, 16, loss()), run, 2) == []


def test_a_final_softmax_hides_no_fault_that_it_cannot_cause(tmp_path):
    def squashed(make):
        return lambda: make().append(nn.Softmax(1))

    assert kinds(judged(vectors(squashed(net(nn.Softmax(0)))), tmp_path / "a")) == ["output_mismatch", "batch_mixing"]
    assert kinds(judged(vectors(squashed(net())), tmp_path / "b", lr=1e-8)) == ["output_mismatch", "stalled"]


def test_a_loss_with_the_wrong_sign_is_diverging(run):
    [finding] = judged(vectors(net(), loss_func=lambda out, y: -F.cross_entropy(out, y)), run, 2)
    assert finding.kind == "diverging" and "sign" in finding.advice


def test_a_warning_waits_for_the_end_of_the_fit(run, capsys):
    heard = []
    digits(scale=16).fit(2, cbs=[board(run), At("after_batch", 8, lambda _: heard.append(capsys.readouterr().out))])
    assert heard == [""] and "unnormalized_input (" in capsys.readouterr().out and Board(run).steps("diagnosis") == [8]


# ---- advice


@pytest.mark.parametrize("loss, squashes", [(CrossEntropyLossFlat(), True), (F.cross_entropy, False)])
def test_advice_promises_probabilities_only_where_get_preds_gives_them(loss, squashes):
    [finding] = checkup(digits(lambda: mlp().append(nn.Softmax(1)), loss_func=loss), strict=True)
    assert ("get_preds squashes" in finding.advice) == squashes == (digits(loss_func=loss).get_preds()[0].min() >= 0)


def test_advice_under_mixup_is_about_the_learners_own_loss(run):
    [finding] = judged(vectors(lambda: net()().append(nn.Softmax(1))), run, cbs=[MixUp()])
    assert "CrossEntropyLossFlat" in finding.message and "get_preds squashes" in finding.advice


def test_a_fault_that_the_restored_weights_have_too_stays_a_warning(run, tmp_path):
    learn = vectors(net(nn.ReLU(), named("Cut", torch.detach)), n=300, path=tmp_path)
    found = judged(learn, run, 20, cbs=[SaveModelCallback(min_delta=9)])
    assert kinds(found) == ["wrong_checkpoint", "unused_parameters"]
    assert "went back to the weights of epoch 0" in Report(run)._repr_html_()


def test_no_gradient_at_all_is_not_blamed_on_the_rate(run):
    class Functional(nn.Sequential):
        def forward(self, x):
            return self[1](F.relu(self[0](x)))

    [finding] = judged(vectors(silenced(lambda: Functional(nn.Linear(8, 32), nn.Linear(32, 3)))), run, 2, 1e-3)
    assert "exactly zero" in finding.message and "Raise" not in finding.advice


def memorising(path):
    return vectors(net(width=256), n=300, noise=0.8, path=path)


def test_the_verdict_is_on_the_weights_that_were_restored(tmp_path):
    learn = memorising(tmp_path)
    found = judged(learn, tmp_path / "run", 25, cbs=[SaveModelCallback()])
    best = int(np.argmin([row[1] for row in learn.recorder.values]))
    assert found == [] and kinds(found.notes) == ["overfitting"] and "Stop earlier" not in found.notes[0].advice
    assert f"went back to the weights of epoch {best}." in Report(tmp_path / "run")._repr_html_()


def test_harm_after_the_epoch_that_any_callback_restores_is_a_note(run):
    saved = {}
    keep = At(
        "after_epoch", 50, lambda learn: saved.update({k: v.clone() for k, v in learn.model.state_dict().items()})
    )
    ruin = At("before_batch", 60, lambda learn: learn.opt.set_hyper("lr", 30.0))
    found = judged(
        vectors(net()), run, 2, cbs=[keep, ruin, At("after_fit", None, lambda x: x.model.load_state_dict(saved))]
    )
    assert found == [] and "diverging" in kinds(found.notes)


def test_advice_does_not_ask_for_a_callback_that_is_there(tmp_path):
    [early] = judged(memorising(tmp_path), tmp_path / "a", 40, cbs=[EarlyStoppingCallback(patience=15)])
    assert early.advice.startswith("Add SaveModelCallback") and "EarlyStoppingCallback" not in early.advice
    assert "GradientClip" in judged(vectors(net()), tmp_path / "b", lr=10)[0].advice
    assert "GradientClip" not in judged(vectors(net()), tmp_path / "c", lr=10, cbs=[GradientClip()])[0].advice


@pytest.mark.parametrize("lr, is_bold", [(3e-3, False), (3e-2, True)])
def test_large_steps_add_to_the_advice_on_overfitting(run, lr, is_bold):
    [finding] = judged(vectors(net(width=512), n=300, noise=0.8), run, 20, lr)
    assert finding.kind == "overfitting" and finding.advice.startswith("Stop earlier")
    assert ("lower learning rate" in finding.advice) == is_bold


def test_dead_units_are_a_note_where_they_do_no_harm(run):
    found = judged(vectors(silenced(net(width=256), alive=32)), run, 2)
    assert found == [] and "88% of the units of 1 never fire" in found.notes[0].message


def test_the_rate_is_blamed_only_on_evidence_of_the_rate(tmp_path):
    [born_dead] = judged(vectors(silenced(net())), tmp_path / "a")
    assert "learning rate" not in born_dead.advice and "first batch" in born_dead.message
    deep = net(nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
    ignoring = Doctor(ignore=["diverging", "rate_too_high"])
    [killed] = judged(vectors(deep), tmp_path / "b", 2, 1.0, cbs=[ignoring])
    assert "lower learning rate" in killed.advice and "One step changed the weights by" in killed.message
    [lost] = judged(vectors(net(), noise=1e6), tmp_path / "c", 1, 1e-3)
    assert lost.kind == "not_learning" and "learning rate" not in lost.advice
