"""The share of a one-minute fit that goes to the checks, and to `ItemLosses`."""

import contextlib
import functools
import inspect
import tempfile
import time
import warnings
from collections import Counter
from unittest.mock import patch

import torch
from cases import kit
from fastai.vision.all import resnet18
from torch import nn

from fastai_tbx._reading.reading import Reading
from fastai_tbx.all import Doctor, ItemLosses, TensorBoardCallback
from fastai_tbx.probes._measure.data import DataMeasures
from fastai_tbx.probes._measure.settings import LearnerSettings
from fastai_tbx.probes._measure.setup import SetupMeasures

PARTS = {"the checks": (SetupMeasures, DataMeasures, LearnerSettings, Doctor, Reading), "`ItemLosses`": (ItemLosses,)}


def large_images():
    return kit.garments(2000).inputs(lambda x: nn.functional.interpolate(x, 32).expand(-1, 3, -1, -1))


FITS = {
    "resnet18, 1,600 images": (large_images, lambda: resnet18(num_classes=10)),
    "MLP, 80,000 rows": (lambda: kit.clusters(100_000), lambda: kit.dense(20, 256, 128, 4)),
}


@contextlib.contextmanager
def clocked(spent):
    "Add the time of each event of each of `PARTS` to `spent`."

    def timed(part, method):
        @functools.wraps(method)  # which keeps the marks that let a probe rest
        def call(*args):
            start = time.perf_counter()
            result = method(*args)
            spent[part] += time.perf_counter() - start
            return result

        return call

    with contextlib.ExitStack() as stack:
        for part, kinds in PARTS.items():
            for kind in kinds:
                for name, method in list(vars(kind).items()):
                    if inspect.isfunction(method) and name.startswith(("before_", "after_", "watch")):
                        stack.enter_context(patch.object(kind, name, timed(part, method)))
        yield


def seconds_of(learn, epochs, folder):
    start = time.perf_counter()
    with learn.no_bar(), contextlib.redirect_stdout(None):
        learn.fit_one_cycle(epochs, cbs=TensorBoardCallback(folder, strict=True))
    return time.perf_counter() - start


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print("| Fit | Seconds | Step, ms | " + " | ".join(PARTS) + " |\n" + "|---" * 5 + "|")
    for name, (make_data, make_model) in FITS.items():
        with tempfile.TemporaryDirectory() as root:
            data = make_data()
            epochs = max(round(60 / seconds_of(kit.classifier(root, data, make_model()), 1, f"{root}/trial")), 1)
            with clocked(spent := Counter()):
                seconds = seconds_of(learn := kit.classifier(root, data, make_model()), epochs, f"{root}/run")
        shares = " | ".join(f"{spent[part] / seconds:.2%}" for part in PARTS)
        print(f"| {name} | {seconds:.0f} | {seconds / learn.train_iter * 1e3:.3g} | {shares} |", flush=True)
