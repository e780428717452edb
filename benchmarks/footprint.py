"""The memory that the defaults add to a fit, and the time that they add to its first step and to an epoch's end.

docs/benchmarks.md has the method and the results. It needs Linux, and exits 1 if a figure is over its limit.
"""

import argparse
import contextlib
import ctypes
import gc
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

if "--pretend" in sys.argv:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    import pretend_device  # noqa: F401

import torch
from fastai.text.all import AWD_LSTM, LMDataLoader, TensorText, awd_lstm_lm_config, language_model_learner
from fastai.vision.all import (
    CategoryBlock,
    CrossEntropyLossFlat,
    DataBlock,
    DataLoaders,
    ImageBlock,
    IndexSplitter,
    Learner,
    MaskBlock,
    Normalize,
    PILImage,
    PILMask,
    ProgressCallback,
    accuracy,
    imagenet_stats,
    noop,
    resnet18,
    set_seed,
    unet_learner,
    vision_learner,
)
from torch import nn

from fastai_tbx.all import TensorBoardCallback

TRAIN, VALID, EPOCHS = 4, 2, 2  # batches, and epochs; suspects are first kept in the second
WORDS = 50_000
DEVICE = torch.device("cuda" if {"--pretend", "--cuda"} & set(sys.argv) else "cpu")


def noise(index, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(index))


def loaders(blocks, get_x, get_y, bs, valid=VALID, **kwargs):
    splitter = IndexSplitter(range(bs * TRAIN, bs * (TRAIN + valid)))
    block = DataBlock(blocks, get_x=get_x, get_y=get_y, splitter=splitter, **kwargs)
    return block.dataloaders(range(bs * (TRAIN + valid)), bs=bs, num_workers=0, device=DEVICE)


def photos(y_block, get_y, bs, side):
    def photo(index):
        return PILImage.create((noise(index, side, side, 3) * 255).byte().numpy())

    return loaders(
        (ImageBlock, y_block), photo, get_y, bs, batch_tfms=Normalize.from_stats(*imagenet_stats, cuda=False)
    )


def unfrozen(large):
    dls = photos(CategoryBlock, lambda index: index % 10, 16, 224 if large else 32)
    return vision_learner(dls, resnet18, pretrained=False, metrics=accuracy)


def frozen(large):
    "With its BatchNorm layers frozen too, so that the bare fit keeps no activation of the body."
    learn = unfrozen(large)
    learn.train_bn = False
    learn.create_opt()
    learn.freeze()
    return learn


def unet(large):
    side = 128 if large else 32

    def mask(index):
        return PILMask.create((noise(index, side, side) * 32).byte().numpy())

    return unet_learner(photos(MaskBlock(list(map(str, range(32)))), mask, 4, side), resnet18, pretrained=False)


def volumes(large):
    "The smallest of models, so that what we keep of its items cannot hide behind its activations."
    side = 128 if large else 8

    def volume(index):
        return noise(index, 1, side, side, side) - 0.5

    dls = loaders((None, None), volume, lambda index: (volume(index)[0] > 0).long(), 1, valid=20)
    model = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv3d(4, 2, 1))
    return Learner(dls, model, nn.CrossEntropyLoss())


def language_model(large):
    words, bs, length = WORDS if large else 50, 8, 72

    def text(batches):
        tokens = TensorText(torch.randint(2, words, (batches * bs * length + 1,)))
        return LMDataLoader([tokens], bs=bs, seq_len=length, num_workers=0)

    dls = DataLoaders(text(TRAIN), text(VALID), device=DEVICE)
    dls.vocab = [f"w{index}" for index in range(words)]
    config = awd_lstm_lm_config | {"emb_sz": 64, "n_hid": 128}
    return language_model_learner(dls, AWD_LSTM, config, pretrained=False, metrics=accuracy)


def classes(large):
    names = [f"c{index}" for index in range(WORDS if large else 50)]
    blocks = None, CategoryBlock(names, sort=False)
    dls = loaders(blocks, lambda index: noise(index, 64), lambda index: names[index * 97 % len(names)], 128)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, len(names)))
    return Learner(dls, model, CrossEntropyLossFlat(), metrics=accuracy)


WORKLOADS = {build.__name__: build for build in (frozen, unfrozen, unet, volumes, language_model, classes)}


def megabytes(key):
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 2**10


def measure(name, ours, large=True):
    "One fit. Its peak includes the model, and on the host it counts from before the learner is built."
    set_seed(0)
    gc.collect()
    base, learn = megabytes("VmRSS"), WORKLOADS[name](large).remove_cb(ProgressCallback)
    learn.logger, steps = noop, []

    def one_batch(index, batch):
        start = time.perf_counter()
        type(learn).one_batch(learn, index, batch)
        if learn.training:
            steps.append(time.perf_counter() - start)

    def all_batches():
        start = time.perf_counter()
        type(learn).all_batches(learn)
        passes.append((start, time.perf_counter()))

    learn.one_batch, learn.all_batches, passes = one_batch, all_batches, []
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        start = time.perf_counter()
        learn.fit(EPOCHS, 1e-4, cbs=[TensorBoardCallback(folder, strict=True)] * ours)
        end = time.perf_counter()
    # What lies between the passes over the loaders belongs to an epoch's end, and the fit's own end counts too.
    gaps = [after - before for (_, before), (after, _) in zip(passes, [*passes[1:], (end, end)])]
    return {
        "peak": torch.cuda.max_memory_allocated() / 2**20 if DEVICE.type == "cuda" else megabytes("VmHWM") - base,
        "first": passes[0][0] - start + steps[0],
        "step": statistics.median(steps[1:]),
        "end": max(map(sum, zip(gaps[::2], gaps[1::2]))),
        "fit": end - start,
    }


def in_a_process(name, ours, *options):
    command = [sys.executable, __file__, "--one", name, *["--ours"] * ours, *options]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True, env=os.environ | {"MPLBACKEND": "Agg"}
    )
    return json.loads(done.stdout)


def memory(name, *options):
    bare, ours = (in_a_process(name, flag, *options)["peak"] for flag in (False, True))
    return f"{bare:.0f} {ours - bare:+.0f}", ours <= 1.1 * bare + 64


def times(name):
    bare, ours = (in_a_process(name, flag) for flag in (False, True))
    first, end = ours["first"] - bare["first"], ours["end"] - bare["end"]
    cells = f"{bare['step']:.2f} | {first:+.2f} ({first / bare['step']:.1f} steps) | {end:+.2f}"
    return cells, first <= 4 * bare["step"] + 0.3 and end <= 1


def main(names):
    device, passed = "--cuda" if torch.cuda.is_available() else "--pretend", True
    print(f"| Workload | Host, MB | Device ({device[2:]}), MB | Step, s | First step, s | Epoch's end, s |")
    for name in names:
        cells, within = zip(memory(name, "--exact"), memory(name, device), times(name))
        passed &= all(within)
        print(f"| {name} | {' | '.join(cells)} |{'' if all(within) else ' OVER THE LIMIT'}", flush=True)
    return int(not passed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--one", choices=WORKLOADS, help="measure one fit in this process, and print JSON")
    for flag in "--ours", "--exact", "--pretend", "--cuda":
        parser.add_argument(flag, action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if not args.one:
        sys.exit(main(args.only))
    torch.set_num_threads(1)
    if args.exact:  # freed tensors go back to the system at once, so that the peak is that of live memory
        ctypes.CDLL(None).mallopt(-3, 2**16)
    measure(args.one, args.ours, large=False)  # for the imports, fonts and caches of a process's first fit
    print(json.dumps(measure(args.one, args.ours)))
