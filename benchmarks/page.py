"""The time and size of the report: python benchmarks/page.py

The usual run is a real fit of a resnet18. The others are made from its events: the folder is 100 copies of it, and the
long run has its tags, with 100,000 steps of made-up values and one spike. Each time is the median of three.
"""

import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from fastai.vision.all import CategoryBlock, DataBlock, ImageBlock, accuracy, resnet18, set_seed, vision_learner
from sklearn.datasets import load_sample_images

from fastai_tbx import Report, SyncWriter, TensorBoardCallback, read_run

STEPS, SPIKE, RUNS, CROP = 100_000, 54_321, 100, 128


def usual_run(log_dir: Path) -> None:
    "Tell crops of scikit-learn's two photographs apart, so that the page has real pictures to carry."
    set_seed(0)
    photos, corners = load_sample_images().images, np.random.randint(0, 290, (120, 2))

    def crop(index: int) -> np.ndarray:
        top, left = corners[index]
        return photos[index % 2][top : top + CROP, left : left + CROP].copy()

    block = DataBlock((ImageBlock, CategoryBlock), get_x=crop, get_y=lambda index: index % 2)
    dls = block.dataloaders(range(len(corners)), bs=8, num_workers=0)
    learn = vision_learner(dls, resnet18, pretrained=False, metrics=accuracy)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(5, cbs=TensorBoardCallback(log_dir, quiet=True))


def long_run(log_dir: Path, usual: Path) -> None:
    "Tags that the usual run has on each step come on each step here, and the others 100 times."
    by_tag = read_run(usual).scalars.groupby("tag", sort=False).value
    counts, last = by_tag.size(), by_tag.last()
    each_step, sampled = last[counts == counts.max()].to_dict(), last[counts < counts.max()].to_dict()
    losses = np.exp(-np.arange(STEPS + 1) / 40_000) * np.random.uniform(0.9, 1.1, STEPS + 1)
    losses[SPIKE] = 10
    with SyncWriter(log_dir) as writer:
        for step in range(1, STEPS + 1):
            scalars = each_step | {"raw_loss": losses[step], "train_loss": np.exp(-step / 40_000)}
            writer.add_scalars("", scalars | (sampled if step % (STEPS // 100) == 0 else {}), step)


def has_spike(page: str) -> bool:
    "Whether the highest point of the raw loss is where the spike was put."
    path = re.search(r'data-name="raw_loss".*? d="([^"]*)"', page, re.S)[1]
    x, y = np.array(re.findall(r"([\d.]+) (-?[\d.]+)", path), float).T
    return bool(abs((x[y.argmin()] - x[0]) / (x[-1] - x[0]) - SPIKE / STEPS) < 0.01)


def seconds(action) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def row(name: str, log_dir: Path, file: Path) -> str:
    command = [Path(sys.executable).with_name("fastai-tbx"), "report", log_dir, "-o", file]
    inside = seconds(lambda: Report(log_dir).save(file))
    outside = seconds(lambda: subprocess.run(command, check=True, capture_output=True))
    return f"| {name} | {inside:.2f} s | {outside:.2f} s | {file.stat().st_size / 1e6:.2f} MB |"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        usual, long, many, file = (Path(folder, name) for name in ("usual", "long", "many", "page.html"))
        usual_run(usual)
        long_run(long, usual)
        for index in range(RUNS):
            shutil.copytree(usual, many / f"run{index}")
        print("| Runs | `Report(...).save(...)` | `fastai-tbx report` | Size |\n|---|---|---|---|")
        print(row("a usual run", usual, file))
        print(row(f"{RUNS} runs", many, file))
        print(row(f"{STEPS:,} steps", long, file))
        print(f"\nThe spike is {'drawn' if has_spike(file.read_text()) else 'LOST'}.")


if __name__ == "__main__":
    main()
