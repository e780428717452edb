"""The path through CUDA: half precision, generators and waits, and on a real GPU cuDNN, CUDA graphs and NCCL too."""

import gc
import os
import subprocess
import sys
import time
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.basics import Adam, Callback, DataLoaders, Learner, OptimWrapper, Recorder, set_seed
from helpers import At, Board, bare, board, digits, fingerprint, on_gpu, tensor_learner, throw
from torch import nn
from torchvision.models import resnet18
from zoo import ZOO

from fastai_tbx.all import (
    ActivationStats,
    NonFiniteWatch,
    ParameterStats,
    TensorBoardCallback,
    Timing,
    TrainSetMetrics,
    checkup,
    export_graph,
)

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:NaN or Inf")]
PRECISIONS = {"fp32": lambda learn: learn, "fp16": Learner.to_fp16, "bf16": Learner.to_bf16}
MODES = PRECISIONS | {"non_native": Learner.to_non_native_fp16}


@pytest.fixture(autouse=True)
def repeatable():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
    torch.clear_autocast_cache()


def assert_untouched(build, run, *extra):
    def fit(*cbs):
        set_seed(0)
        (learn := build()).fit(2, 1e-3, cbs=list(cbs))
        return fingerprint(learn) | {"cuda": torch.rand(1, device="cuda").item(), "recorded": None}

    try:
        expected = fit()
    except Exception as error:
        torch.set_autocast_enabled("cuda", False)  # which fastai leaves on after an error
        pytest.skip(f"fastai alone fails: {error!r}")
    found = fit(board(run, projector=True), *extra)
    seen = Board(run)
    assert seen.graph() and "Sample results" in seen.tags and "nonfinite" not in seen.tags and seen.under("act_std/")
    # Under CUDA graphs, about one bare fit in four ends on a second set of weights.
    if found != expected and (other := next((again for _ in range(20) if (again := fit()) != expected), None)):
        if other != found:
            pytest.skip("fastai alone does not repeat itself")
        expected = other
    assert [key for key in expected if found[key] != expected[key]] == []


@pytest.mark.parametrize("mode", PRECISIONS)
@pytest.mark.parametrize("name", ZOO)
def test_the_defaults_change_nothing_and_log_everything(name, mode, tmp_path, run):
    assert_untouched(lambda: MODES[mode](on_gpu(ZOO[name](tmp_path))), run)


@pytest.mark.parametrize("name", ["vision_cls", "segmentation", "text_cls"])
def test_with_master_weights(name, tmp_path, run):
    assert_untouched(lambda: on_gpu(ZOO[name](tmp_path)).to_non_native_fp16(), run)


@pytest.mark.parametrize("name", ["text_cls", "language_model", "bilstm"])
def test_with_train_set_metrics(name, tmp_path, run):
    assert_untouched(lambda: on_gpu(ZOO[name](tmp_path)).to_fp16(), run, TrainSetMetrics())


class DropLSTM(nn.Module):
    "cuDNN's own dropout between the layers, and torch's after them."

    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(4, 8, 3, dropout=0.4, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(8, 2))

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


def small():
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 2))


def on_noise(model, *shape, n=24, **kwargs):
    return on_gpu(tensor_learner(torch.randn(n, *shape), torch.arange(n) % 2, model, n_valid=4, bs=4, **kwargs))


def compiled(model, *shape, opt_func=Adam, **kwargs):
    torch.compiler.reset()
    return on_noise(torch.compile(model, **kwargs), *shape, opt_func=opt_func)


FUSED_ADAMW = partial(OptimWrapper, opt=partial(torch.optim.AdamW, fused=True))
SPECIAL = {
    "cudnn_dropout": lambda: on_noise(DropLSTM(), 5, 4),
    "channels_last": lambda: on_noise(resnet18(num_classes=2), 3, 32, 32).to_channelslast(),
    "inductor": lambda: compiled(small(), 6).to_fp16(),
    # fastai's own optimizers keep the gradients' tensors, which the next replay of a graph overwrites.
    "cuda_graphs": lambda: compiled(small(), 6, opt_func=FUSED_ADAMW, mode="reduce-overhead"),
    "compiled_beside_cudnn_dropout": lambda: compiled(DropLSTM(), 5, 4, backend="eager"),
    "fused_adamw": lambda: on_noise(small(), 6, opt_func=FUSED_ADAMW).to_fp16(),
}


COMPILED = [pytest.param(name, marks=pytest.mark.real_gpu) for name in ("inductor", "cuda_graphs")]


@pytest.mark.parametrize("name", [*sorted(SPECIAL.keys() - {"inductor", "cuda_graphs"}), *COMPILED])
def test_cudnn_compile_and_fused_optimizers(name, run):
    assert_untouched(SPECIAL[name], run, TrainSetMetrics())


@pytest.mark.parametrize("mode", ["fp16", "non_native"])
def test_gradients_are_unscaled(mode, tmp_path, run):
    def note(learn):
        gradients = [p.grad.float().flatten() for p, *_ in learn.opt.all_params(with_grad=True)]
        true[learn.train_iter + 1] = torch.cat(gradients).norm().item()

    true, learn = {}, MODES[mode](on_gpu(ZOO["two_input"](tmp_path)))
    learn.fit(6, cbs=[At("before_step", None, note, order=10.5), bare(run, ParameterStats(), every=1)])
    seen = Board(run)
    assert true and dict(zip(seen.steps("grad_norm/total"), seen.values("grad_norm/total"))) == pytest.approx(
        true, 1e-2
    )
    assert any(max(seen.values(f"update_ratio/{name}")) > 0 for name in seen.under("update_ratio/"))


class Fault(nn.Module):
    def __init__(self, func):
        super().__init__()
        self.func, self.weight, self.armed = func, nn.Parameter(torch.ones(8)), False

    def forward(self, x):
        x = x * self.weight.to(x.dtype)
        return self.func(x) if self.armed else x


FAULTS = {"forward": torch.log, "backward": lambda x: (x * x).sqrt(), "overflow": lambda x: x * 6e4 * 100}


@pytest.mark.parametrize("stop", [False, True])
@pytest.mark.parametrize(
    "fault, mode", [*((fault, mode) for fault in ("forward", "backward") for mode in PRECISIONS), ("overflow", "fp16")]
)
def test_the_origin_of_a_nan(fault, mode, stop, run):
    set_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Sequential(nn.Dropout(0.3), Fault(FAULTS[fault])), nn.Linear(8, 2))
    watch, arm = NonFiniteWatch(stop), At("before_batch", 6, lambda _: setattr(model[1][1], "armed", True))
    MODES[mode](on_noise(model, 6, n=164)).fit(1, cbs=[arm, board(run), watch])
    assert (watch.origin.module, watch.origin.phase) == ("1.1", fault.replace("overflow", "forward"))
    assert watch.origin.step == 6 or (fault, mode) == ("backward", "fp16")  # where the loss scale must fall first
    assert not stop or all(p.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("mode", PRECISIONS)
def test_the_values_of_activations(mode):
    learn, outputs = MODES[mode](on_noise(resnet18(num_classes=2), 3, 64, 64)), []
    learn.model.layer1[0].bn1.register_forward_hook(lambda m, args, out: outputs.append(out.detach().double().cpu()))
    learn.fit(1, cbs=(stats := ActivationStats(True, "layer1.0.bn1", strict=True)))
    x, row = outputs[0], stats.to_frame().iloc[0][["mean", "std", "min", "max", "near_zero"]]
    expected = [x.mean(), x.std(), x.min(), x.max(), (x.abs() <= 0.05).double().mean()]
    assert np.allclose(row.astype(float), expected, rtol=1e-5, atol=1e-6)


def test_the_exported_graph_is_in_half_precision(tmp_path, run):
    export_graph(on_gpu(ZOO["segmentation"](tmp_path)).to_fp16(), run)
    assert "float16" in str(Board(run).graph())


@pytest.mark.parametrize("mode", PRECISIONS)
def test_the_checks_find_a_mistake_and_pass_a_sound_learner(mode, run):
    learn = MODES[mode](on_gpu(digits(n=400)))
    assert checkup(learn) == []
    learn.model.append(nn.Softmax(1))
    before = fingerprint(learn), torch.cuda.get_rng_state().tolist()
    assert [finding.kind for finding in checkup(learn)] == ["output_mismatch"]
    assert (fingerprint(learn), torch.cuda.get_rng_state().tolist()) == before
    learn.fit(1, cbs=(tb := board(run)))
    assert "output_mismatch" in [finding.kind for finding in tb.doctor.findings]


@pytest.mark.parametrize("mode", PRECISIONS)
def test_item_losses_are_those_of_get_preds(mode, run):
    learn = MODES[mode](on_gpu(digits(n=200)))
    learn.fit(2, cbs=(tb := board(run)))
    frame = tb.item_losses.to_frame()
    valid = frame.query("split == 'valid'").sort_values("index")
    assert len(frame) == 200 and frame.loss.notna().all()
    assert valid.loss.tolist() == pytest.approx(learn.get_preds(with_loss=True)[2].tolist(), rel=1e-3)


def waits(learn, *cbs):
    "For each batch of the second epoch, the lines of this package that made the host wait for an idle device."
    found, plain = {}, learn.one_batch

    def one_batch(index, batch):
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                plain(index, batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        if learn.epoch:
            lines = [f"{Path(w.filename).name}:{w.lineno}" for w in caught if "synchronizing" in str(w.message)]
            found[learn.training, index] = Counter(lines)

    learn.one_batch = one_batch
    learn.fit(2, 1e-3, cbs=list(cbs))
    return found


@pytest.mark.parametrize("mode", PRECISIONS)
@pytest.mark.parametrize("name", ["vision_cls", "segmentation", "language_model", "tabular"])
def test_no_batch_has_a_hidden_wait(name, mode, tmp_path, run):
    "torch does not count the wait for a `Transfer`, so nothing at all may be added, on a sampled step either."
    without, ours = (waits(MODES[mode](on_gpu(ZOO[name](tmp_path))), *cbs) for cbs in ([], [board(run, every=2)]))
    assert all(without.values())
    assert {batch: ours[batch] - without[batch] for batch in ours if ours[batch].total() > without[batch].total()} == {}


@pytest.mark.real_gpu
@pytest.mark.parametrize("backend, size", [("nccl", 1), ("gloo", 2)])
def test_ranks_with_sync_batch_norm(backend, size, tmp_path):
    "NCCL refuses two ranks on one card, and gloo lets them share it."
    command = [sys.executable, Path(__file__).with_name("rank_scenarios.py"), str(size), tmp_path, "on_one_gpu"]
    subprocess.run(command, env=os.environ | {"TEST_BACKEND": backend}, check=True)
    assert [path.read_text() for path in tmp_path.glob("on_one_gpu/rank*.txt")] == ["ok"] * size


class Collecting(list):
    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            gc.collect(0 if index else 2)
        return super().__getitem__(index)


@pytest.mark.parametrize("is_interrupted", [True, False])
def test_a_worker_that_collects_the_garbage_of_an_earlier_fit_survives(is_interrupted, run):
    rows = Collecting(zip(torch.randn(40, 6), torch.arange(40) % 2))
    dls = DataLoaders.from_dsets(rows, rows, bs=8, num_workers=1, shuffle=False, device=torch.device("cuda"))
    learn = Learner(dls, nn.Linear(6, 2), nn.CrossEntropyLoss())
    gc.disable()
    try:
        if is_interrupted:
            with pytest.raises(KeyboardInterrupt):
                learn.fit(1, cbs=[At("after_backward", 3, throw(KeyboardInterrupt)), board(run)])
        else:
            learn.fit(1, cbs=board(run))
        learn.remove_cbs([At, TensorBoardCallback]).fit(1)
    finally:
        gc.enable()
    assert len(learn.recorder.losses) == 5


def keep_busy(seconds):
    "Queue about this much work, without a wait."
    if "pretend_device" in sys.modules:
        return sys.modules["pretend_device"].work(seconds)
    torch.cuda._sleep(int(seconds * 2.5e9))  # cycles; no GPU's clock is quicker


def test_the_devices_time_goes_to_the_part_that_queued_it_and_not_to_the_next_that_waits():
    class ReadsTheLoss(Callback):
        def after_backward(self):
            self.loss.item()

    learn, timing = on_gpu(digits(n=16 + 160)), Timing(strict=True)
    learn.fit(1)
    learn.model.register_forward_hook(lambda *_: keep_busy(0.1))
    start = time.perf_counter()
    learn.fit(1, cbs=[timing, ReadsTheLoss()])
    wall, seconds = time.perf_counter() - start, timing.to_frame().set_index(["part", "name"]).seconds
    assert seconds["forward", "Sequential"] >= 22 * 0.099 > 4 * seconds["callback"].sum()
    assert seconds.sum() == pytest.approx(wall, rel=0.05)


def test_timing_adds_no_wait():
    learn = on_gpu(digits()).remove_cb(Recorder)
    learn.dls.loaders = [[tuple(t.cuda() for t in batch) for batch in dl] for dl in learn.dls.loaders]
    learn.fit(1)
    keep_busy(8)
    try:
        learn.fit(1, cbs=(timing := Timing(strict=True)))
        assert len(timing.to_frame()) and not torch.cuda.current_stream().query()
    finally:
        torch.cuda.synchronize()
