"""What the defaults cost on a GPU. docs/benchmarks.md has the method and the results."""

import argparse
import contextlib
import gc
import tempfile
import time
import warnings
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from fastai.basics import Callback, noop, set_seed
from fastai.callback import hook
from fastai.callback import tensorboard as stock
from fastai.callback.progress import ProgressCallback
from torch.utils.tensorboard import SummaryWriter

from fastai_tbx.all import ActivationStats, ParameterStats, TensorBoardCallback, read_run

EPOCHS, FEW = 2, 8
folder = tempfile.mkdtemp


@dataclass
class Timing:
    "One fit. The times of its batches are in milliseconds."

    seconds: float = 0
    train: list = field(default_factory=list)
    valid: list = field(default_factory=list)
    megabytes: float = 0

    @property
    def step(self):
        return np.median(self.train[1:])

    @property
    def outside_batches(self):
        return self.seconds * 1e3 - sum(self.train) - sum(self.valid)


def timed(learn, cbs, few=None):
    "A whole fit, or one epoch of a `few` batches."
    timing, (train, valid) = Timing(), learn.dls.loaders
    lengths = train.steps, valid.steps

    def one_batch(index, batch):
        start = time.perf_counter()
        type(learn).one_batch(learn, index, batch)
        torch.cuda.synchronize()
        (timing.train if learn.training else timing.valid).append((time.perf_counter() - start) * 1e3)

    learn.one_batch = one_batch
    train.steps, valid.steps = (few, 1) if few else lengths
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    with contextlib.redirect_stdout(None):
        learn.fit(1 if few else EPOCHS, 1e-5, cbs=cbs)
    torch.cuda.synchronize()
    timing.seconds, timing.megabytes = time.perf_counter() - start, torch.cuda.max_memory_allocated() / 2**20
    train.steps, valid.steps = lengths
    return timing


class Histograms(Callback):
    "The usual way to watch parameters."

    def before_fit(self):
        self.writer = SummaryWriter(folder())

    def before_step(self):
        for name, parameter in self.model.named_parameters():
            if parameter.grad is not None:
                self.writer.add_histogram(f"weights/{name}", parameter, self.train_iter)
                self.writer.add_histogram(f"gradients/{name}", parameter.grad, self.train_iter)

    def after_fit(self):
        self.writer.close()


def ours(**kwargs):
    return TensorBoardCallback(folder(), strict=True, **kwargs)


def whole_fits(name, learn):
    "A bare fit runs before ours and after them, and the gap between the two is the noise."
    timed(learn, [], FEW)
    timed(learn, ours(), FEW)
    before, fit = timed(learn, []), timed(learn, cb := ours())
    after = timed(learn, [])
    step, seconds = (before.step + after.step) / 2, (before.seconds + after.seconds) / 2
    print(f"{name}: bare {before.seconds:.2f}, {after.seconds:.2f} s, step {step:.1f} ms, {after.megabytes:.0f} MB")
    steps = read_run(cb.log_dir).scalars.query("tag == 'speed/data_wait' and step > 1").step
    sampled = np.median([fit.train[index - 1] for index in steps]) - step
    parts = [
        f"whole fit {fit.seconds / seconds:.3f}x (+{fit.seconds - seconds:.2f} s)",
        f"memory {fit.megabytes / after.megabytes - 1:+.1%}",
        f"ordinary step {fit.step - step:+.2f} ms",
        f"{len(steps)} sampled {sampled:+.0f} ms ({sampled / step:.2f} steps)",
        f"first {fit.train[0] - after.train[0]:+.0f} ms",
        f"validation batch {np.mean(fit.valid) - np.mean(after.valid):+.2f} ms",
        f"outside batches {fit.outside_batches - after.outside_batches:+.0f} ms",
    ]
    print("  ours:", ", ".join(parts))
    if name == "mlp":
        peer = timed(learn, stock.TensorBoardCallback(folder(), trace_model=False, log_preds=False))
        print(f"  stock's scalars: whole fit +{peer.seconds - seconds:.2f} s")
    return step


def every_step(learn, step, with_stock):
    def added(cb, few=FEW):
        return timed(learn, cb, few).step - step

    def beside(mine, peer, cb, few):
        try:
            theirs = added(cb, few)
        except Exception as error:
            torch.set_autocast_enabled("cuda", False)  # which fastai leaves on after an error
            return f"{peer} fails with {type(error).__name__}"
        return f"{peer} {theirs:+.0f} ms (1/{theirs / mine:.1f})"

    # A scaler skips its first steps, in which `add_histogram` would have nothing to do.
    for cb in learn.cbs.filter(lambda cb: hasattr(type(cb), "param_groups")):
        cb.kwargs["init_scale"] = 128.0
    mine = added(ours(trace_model=False, log_preds=False, every=1, probes=[ParameterStats()]))
    print(f"  parameters at every step {mine:+.1f} ms;", beside(mine, "add_histogram", Histograms(), 2))
    mine = added(ActivationStats(with_hist=True, strict=True))
    peer = beside(mine, "stock's", hook.ActivationStats(with_hist=True), 2) if with_stock else "stock's is left out"
    print(f"  activations at every step {mine:+.1f} ms; {peer}", flush=True)


def main():
    from workloads import WORKLOADS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--no-stock", action="store_true", help="leave out fastai's ActivationStats, which is slow")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in args.only:
        set_seed(0)
        learn = WORKLOADS[name]().remove_cb(ProgressCallback)
        learn.logger = noop
        every_step(learn, whole_fits(name, learn), not args.no_stock)
        del learn
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("There is no CUDA device, so the GPU workloads are left out.")
    else:
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        with tempfile.TemporaryDirectory() as scratch:
            folder = partial(tempfile.mkdtemp, dir=scratch)
            main()
