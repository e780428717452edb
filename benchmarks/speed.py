"""Our cost beside the peers', as ratios within one run. docs/benchmarks.md has the method and the results."""

import argparse
import json
import multiprocessing
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pandas as pd
import psutil
import torch
from fastai.basics import (
    Callback,
    CrossEntropyLossFlat,
    DataLoaders,
    Datasets,
    Learner,
    accuracy,
    noop,
    params,
    set_seed,
)
from fastai.callback import hook
from fastai.callback import tensorboard as stock
from fastai.callback.progress import ProgressCallback
from fastai.tabular.all import Categorify, FillMissing, TabularDataLoaders, tabular_learner
from fastai.text.all import AWD_LSTM, LMDataLoader, Numericalize, awd_lstm_lm_config, language_model_learner
from fastai.vision.all import Categorize, Normalize, TensorImage, create_unet_model, resnet18
from tbparse import SummaryReader
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from turns import time_fits

from fastai_tbx.all import ActivationStats, ParameterStats, SyncWriter, TensorBoardCallback, Timing, read_run
from fastai_tbx.probes.graph import GraphRecorder

SCRATCH, DEVICE = tempfile.mkdtemp(), "cpu"


def folder():
    return Path(tempfile.mkdtemp(dir=SCRATCH))


def quiet(learn):
    learn.logger = noop
    return learn.remove_cb(ProgressCallback)


class Batches(list):
    "Ready batches, so that the loader's time does not hide ours."

    def __init__(self, batch, steps):
        super().__init__([batch] * steps)
        self.dataset = []


def mlp(steps, layers=3):
    set_seed(0)
    batch = torch.randn(64, 64, device=DEVICE), torch.randint(10, (64,), device=DEVICE)
    hidden = [nn.Sequential(nn.Linear(128 if i else 64, 128), nn.ReLU()) for i in range(layers - 1)]
    model = nn.Sequential(hidden[0], nn.Sequential(*hidden[1:]), nn.Linear(128, 10)).to(DEVICE)
    dls = DataLoaders(Batches(batch, steps), Batches(batch, 5))
    return quiet(
        Learner(dls, model, CrossEntropyLossFlat(), metrics=accuracy, splitter=lambda model: [*map(params, model)])
    )


def resnet(steps, valid=4):
    set_seed(0)
    images = TensorImage(torch.rand(256, 3, 64, 64))
    splits = [range(32 * steps), range(32 * steps, 32 * (steps + valid))]
    data = Datasets(
        range(32 * (steps + valid)), [lambda i: images[i % 256], [lambda i: i % 256 % 10, Categorize()]], splits=splits
    )
    dls = data.dataloaders(
        bs=32,
        num_workers=0,
        device=DEVICE,
        after_batch=Normalize.from_stats([0.5] * 3, [0.3] * 3, cuda=DEVICE != "cpu"),
    )
    return quiet(Learner(dls, resnet18(num_classes=10), metrics=accuracy))


def awd_lstm(steps):
    set_seed(0)
    vocab = [f"w{i}" for i in range(4000)]
    texts = [[vocab[i] for i in row] for row in (torch.rand(steps * 11 // 10, 32 * 36) ** 3 * 4000).long().tolist()]
    data = Datasets(texts, [Numericalize(vocab)], splits=[range(steps), range(steps, len(texts))], dl_type=LMDataLoader)
    config = awd_lstm_lm_config | {"emb_sz": 200, "n_hid": 512}
    dls = data.dataloaders(bs=32, seq_len=36, device=DEVICE)
    return quiet(language_model_learner(dls, AWD_LSTM, config, pretrained=False, metrics=accuracy))


def table(rows=4480):
    "Six categorical columns and three continuous ones, of which one has gaps."
    set_seed(0)
    rng = np.random.default_rng(0)
    kinds = {f"kind{i}": rng.integers(0, 3 + 4 * i, rows).astype(str) for i in range(6)}
    sizes = {f"size{i}": rng.normal(size=rows) for i in range(3)}
    frame = pd.DataFrame(kinds | sizes)
    frame.loc[::50, "size0"] = np.nan
    frame["y"] = np.where(frame.size1 + (frame.kind0 == "1") + rng.normal(size=rows) / 2 > 0.5, "yes", "no")
    procs, valid = [Categorify, FillMissing, Normalize], list(range(rows * 4 // 5, rows))
    dls = TabularDataLoaders.from_df(frame, ".", procs, list(kinds), list(sizes), "y", valid_idx=valid, device=DEVICE)
    return quiet(tabular_learner(dls, metrics=accuracy))


class Histograms(Callback):
    "The usual way to watch parameters."

    def __init__(self):
        self.writer = SummaryWriter(folder())

    def before_step(self):
        for name, parameter in self.model.named_parameters():
            self.writer.add_histogram(f"weights/{name}", parameter, self.train_iter)
            self.writer.add_histogram(f"gradients/{name}", parameter.grad, self.train_iter)


def ours(**kwargs):
    return [TensorBoardCallback(folder(), strict=True, **kwargs)]


def row(work, peer, ratio, must, aim, detail):
    def shown(value):
        return (
            f"{value:.3f}x" if must > 1 else f"1/{1 / value:.1f}".removesuffix(".0") if value > 0 else "below the noise"
        )

    verdict = "aim met" if ratio <= aim else "met" if ratio <= must else "MISSED"
    print(f"| {work} | {peer} | {shown(ratio)} | {shown(must)} | {shown(aim)} | {verdict} | {detail} |", flush=True)


def against(peer, make_peer, make_learner, steps, steps_a_turn, rows):
    "Compare added times. The peer runs twice, which shows the noise."
    time_fits(
        partial(make_learner, 3), {"warm-up": make_peer(), **{work: make() for work, (make, *_) in rows.items()}}, 1, 3
    )
    callbacks = {
        "none": [],
        "peer": make_peer(),
        **{work: make() for work, (make, *_) in rows.items()},
        "again": make_peer(),
    }
    seconds = time_fits(partial(make_learner, steps), callbacks, 1, steps_a_turn)
    added = {name: (value - seconds["none"]) / steps * 1e3 for name, value in seconds.items()}
    for work, (_, must, aim) in rows.items():
        detail = f"adds {added[work]:.3g} ms to {seconds['none'] / steps * 1e3:.3g}; "
        detail += f"the peer {added['peer']:.3g} and {added['again']:.3g}"
        row(work, peer, added[work] / statistics.mean([added["peer"], added["again"]]), must, aim, detail)


def scalars():
    few = partial(ours, trace_model=False, log_preds=False)
    rows = {
        "scalars only, MLP": (partial(few, probes=[]), 1 / 5, 1 / 15),
        "scalars and `Timing`, MLP": (lambda: few(probes=[Timing()]), 1 / 5, 1 / 15),
        "all defaults, MLP": (ours, 0.33, 0.15),
    }
    against("stock, scalars only", lambda: [stock.TensorBoardCallback(folder(), False, False)], mlp, 5000, 10, rows)


def activations():
    rows = {
        "`ActivationStats` every step, resnet18": (
            lambda: [ActivationStats(with_hist=True, strict=True)],
            1 / 4,
            1 / 10,
        )
    }
    against("stock's", lambda: [hook.ActivationStats(with_hist=True)], resnet, 40, 1, rows)


def parameters():
    every_step = partial(ours, trace_model=False, log_preds=False, every=1)
    rows = {"`ParameterStats` every step, resnet18": (lambda: every_step(probes=[ParameterStats()]), 1 / 4, 1 / 8)}
    against("`add_histogram`", lambda: [Histograms()], resnet, 25, 1, rows)


def defaults(name, make):
    "Two epochs of 50 steps. A longer fit is sampled less often, and costs less."
    time_fits(partial(make, 10), {"warm-up": ours()}, 1, 10)
    first = make(50)
    first.create_opt()

    def sharing():
        "Copies of a model differ in speed by a few percent, with where their memory lies. So the fits share one."
        learn = make(50)
        learn.model, learn.opt = first.model, first.opt
        return learn

    ratios, own, gaps = [], [], []
    for _ in range(3):
        seconds = time_fits(sharing, {"none": [], "ours": (cbs := ours()), "again": []}, 2, 1)
        bare = (seconds["none"] + seconds["again"]) / 2
        ratios.append(seconds["ours"] / bare)
        own.append(cbs[0].timing.to_frame().query("part == 'fastai_tbx'").seconds.sum() / bare)
        gaps.append(abs(seconds["none"] - seconds["again"]) / bare)
    detail = f"{', '.join(f'{ratio:.3f}' for ratio in ratios)} of {bare:.0f} s; {statistics.median(own):.1%} in our "
    detail += f"code; two bare fits differ by up to {max(gaps):.1%}"
    row(f"all defaults, {name}, 100 steps", "no callback", statistics.median(ratios), 1.02, 1.01, detail)


def cnn():
    defaults("resnet18", resnet)


def rnn():
    defaults("AWD_LSTM", awd_lstm)


def short():
    "As in a sweep. Each epoch has its own samples, charts and checks, so the same steps cost more in three."
    time_fits(table, {"warm-up": ours()}, 1, 10)
    for epochs, work in ((1, "168 steps"), (3, "3 epochs of 56 steps")):
        make = partial(table, 13440 // epochs)
        rounds = [time_fits(make, {"none": [], "ours": ours()}, epochs, 10) for _ in range(15)]
        ratios = sorted(seconds["ours"] / seconds["none"] for seconds in rounds)
        detail = f"{ratios[0]:.2f} to {ratios[-1]:.2f}, of {statistics.median(r['none'] for r in rounds):.2f} s"
        row(f"all defaults, a table, {work}", "no callback", statistics.median(ratios), 1.4, 1.15, detail)


def many():
    "The last fits of a long run take turns with the first fits of new ones, in case the machine's speed has changed."
    learn, cbs, young, first, last = mlp(4), ours(quiet=True), mlp(4), [], []
    with redirect_stdout(None):  # made-up data draws findings
        for index in range(1000):
            last.append(seconds_of(partial(learn.fit, 1, cbs=cbs)))
            if index >= 950:
                if index % 10 == 0:
                    young.fit(1, cbs=(new := ours(quiet=True)))
                first.append(seconds_of(partial(young.fit, 1, cbs=new)))
    first, last = statistics.median(first), statistics.median(last[950:])
    detail = f"{last * 1e3:.0f} ms; the first {first * 1e3:.0f}"
    row("the last of 1,000 fits of one run", "the first", last / first, 1.2, 1.0, detail)


def accounting():
    fits = {
        "MLP": partial(mlp, 1000),
        "table": table,
        "resnet18": partial(resnet, 5),
        "AWD_LSTM": partial(awd_lstm, 10),
    }
    gaps = {}
    for name, make in fits.items():
        with redirect_stdout(None):  # made-up data draws findings
            wall = seconds_of(partial(make().fit, 2, cbs=(cbs := ours())))
        gaps[name] = wall / cbs[0].timing.to_frame().seconds.sum()
    detail = ", ".join(f"{name} {gap:.4f}" for name, gap in gaps.items())
    row(
        "a fit's wall time",
        "the sum of `Timing`'s rows",
        max(max(gaps.values()), 1 / min(gaps.values())),
        1.05,
        1.01,
        detail,
    )


def seconds_of(func):
    start = time.perf_counter()
    func()
    return time.perf_counter() - start


def graph():
    "In a fit the forward runs anyway, but it is counted against us here."
    model, x = (
        create_unet_model(resnet18, 2, (64, 64), pretrained=False).to(DEVICE),
        torch.rand(8, 3, 64, 64, device=DEVICE),
    )

    def record():
        with GraphRecorder(model, (x,)) as recorder:
            model(x)
        recorder.write(SyncWriter(folder()))

    def add_graph():
        with SummaryWriter(folder()) as writer:
            writer.add_graph(model, x)

    rounds = [[seconds_of(func) for func in (record, add_graph, lambda: model(x))] for _ in range(5)]
    mine, theirs, forward = map(statistics.median, zip(*rounds))
    row(
        "graph of a U-Net",
        "`add_graph`",
        mine / theirs,
        1 / 5,
        1 / 10,
        f"{mine:.2f} s, of which the forward is {forward:.2f}; the peer {theirs:.2f}",
    )


def reading():
    for layout, write in (("20 to an event", SyncWriter.add_scalars), ("one to an event", None)):
        with SyncWriter(run := folder()) as writer:
            for step in range(1, 50_001):
                values = {f"tag_{i}": step / (i + 1) for i in range(20)}
                for part in [values] if write else [{tag: value} for tag, value in values.items()]:
                    writer._write(step, part)
        mine = seconds_of(partial(read_run, run))
        accumulator = seconds_of(EventAccumulator(str(run), {"scalars": 0}).Reload)
        tbparse = seconds_of(lambda run=run: SummaryReader(str(run)).scalars)
        detail = f"{mine:.2f} s; `EventAccumulator` {accumulator:.1f}, tbparse {tbparse:.1f}"
        row(
            f"reading a million scalars, {layout}",
            "the faster",
            mine / min(accumulator, tbparse),
            1 / 10,
            1 / 25,
            detail,
        )


def open_in_tensorboard(run, last_step):
    "Start TensorBoard on loopback, and return once it serves the run's last point."
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={run}", "--host=127.0.0.1", f"--port={port}"]
    server, opener = subprocess.Popen(command, stderr=subprocess.DEVNULL), build_opener(ProxyHandler({}))
    try:
        for _ in range(600):
            with suppress(OSError, IndexError):
                if (
                    json.load(opener.open(f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?run=.&tag=raw_loss"))[
                        -1
                    ][1]
                    == last_step
                ):
                    return
            time.sleep(0.1)
        raise TimeoutError(f"TensorBoard did not show {run} in a minute")
    finally:
        server.terminate()


def one_size(steps, layers, logged):
    "Runs in a process of its own, so that memory starts from the same level."
    mlp(20, layers).fit(1, cbs=ours())
    learn, cbs, before = mlp(steps // 10, layers), ours() if logged else [], psutil.Process().memory_info().rss
    seconds = seconds_of(partial(learn.fit, 10, cbs=cbs))
    memory = (psutil.Process().memory_info().rss - before) / 2**20
    if not logged:
        return seconds, memory
    size = sum(path.stat().st_size for path in cbs[0].log_dir.iterdir()) / 2**20
    return seconds, memory, size, seconds_of(partial(open_in_tensorboard, cbs[0].log_dir, steps))


def scaling():
    print("\n| Steps | Layers | Step, ms | Without us | Memory gained, MB | Without us | Disk, MB | Opens in, s |")
    print("|---" * 8 + "|")
    for steps, layers in ((10_000, 3), (100_000, 3), (10_000, 30)):
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            (base, base_memory), (seconds, memory, size, read) = pool.starmap(
                one_size, [(steps, layers, on) for on in (False, True)], 1
            )
        times = f"{seconds / steps * 1e3:.2f} | {base / steps * 1e3:.2f}"
        print(
            f"| {steps:,} | {layers} | {times} | {memory:.0f} | {base_memory:.0f} | {size:.1f} | {read:.2f} |",
            flush=True,
        )


PARTS = scalars, short, many, accounting, activations, parameters, cnn, rnn, graph, reading, scaling

if __name__ == "__main__":
    parts = {part.__name__: part for part in PARTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    DEVICE = args.device
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print("| Work | Peer | Ratio | Must reach | Aim | Result | Times |\n" + "|---" * 7 + "|")
    try:
        for name in args.only:
            if name != "scaling" or DEVICE == "cpu":  # CUDA does not survive a fork
                parts[name]()
    finally:
        shutil.rmtree(SCRATCH)
