"""How well `audit` finds what is planted, beside cleanlab. docs/items.md has the method and the results."""

import argparse
import contextlib
import io
import itertools
import multiprocessing
import resource
import time
import warnings

import numpy as np
import pandas as pd
import torch
from audit_tasks import PATH, TASKS, fashion_mnist, picture_learner, table_learner
from cases import kit
from cleanlab.filter import find_label_issues
from fastai.basics import noop, set_seed
from fastai.callback.progress import ProgressCallback
from PIL import Image
from sklearn.model_selection import KFold

from fastai_tbx.all import ItemLosses, apply_fixes, audit

SEEDS = range(3, 6)  # the limits of the audit were chosen on 0, 1 and 2


def trained(task, learn, *cbs):
    learn.remove_cb(ProgressCallback).add_cbs(cbs).logger = noop
    learn.fit_one_cycle(TASKS[task].epochs, TASKS[task].rate)
    return learn


def audited(learn):
    with contextlib.redirect_stdout(io.StringIO()):
        return audit(learn)


def by_row(frame, cut):
    "In the order of the data, whose rows from `cut` on are for validation."
    return frame.set_index(frame["index"] + cut * (frame.split == "valid")).sort_index()


def f1(flags, wrong):
    return 2 * (flags & wrong).sum() / (flags.sum() + wrong.sum())


def labels(task, noise, seed):
    set_seed(seed)
    x, truth = TASKS[task].data(9000)
    classes, make = truth.max() + 1, TASKS[task].learner
    rare = (6, 2, 5)[seed % 3] % classes  # of the pictures: shirts, which are also the hardest, pullovers, and sandals
    kept = (truth != rare) | (np.random.rand(len(truth)) < 0.1)
    x, truth = x[kept], truth[kept]
    size, cut = len(truth) * 2 // 3, len(truth) * 8 // 15  # the last third is for the test, and stays clean
    wrong = np.random.rand(size) < noise
    y = np.where(wrong, (truth[:size] + np.random.randint(1, classes, size)) % classes, truth[:size])
    learn = trained(task, make(x[:size], y, range(cut, size)), ItemLosses(strict=True))
    found = audited(learn)
    frame = found.to_frame()
    ours = (by_row(frame, cut).issue == "wrong_label").to_numpy()
    probabilities = np.zeros((size, classes))
    for _, held in KFold(5, shuffle=True, random_state=seed).split(y):
        probabilities[held] = trained(task, make(x[:size], y, held)).get_preds()[0].numpy()
    theirs = find_label_issues(y, probabilities, n_jobs=1)
    sound_rare = ~wrong & (y == rare)
    row = {"flagged": ours.sum(), "cleanlab flagged": theirs.sum()}
    row |= {"sound rare": ours[sound_rare].mean(), "cleanlab sound rare": theirs[sound_rare].mean()}
    row |= {"valid in top 100": (frame.split[:100] == "valid").sum()}
    if noise:
        row |= {"F1": f1(ours, wrong), "cleanlab F1": f1(theirs, wrong)}
        row |= {"suggested right": (by_row(frame, cut).suggested == truth[:size])[ours & wrong].mean()}
    if noise == 0.1:
        for name, given in ("test before", y), ("test after", y), ("test with true labels", truth):
            set_seed(seed)
            learn = make(
                np.concatenate([x[:cut], x[size:]]), np.r_[given[:cut], truth[size:]], range(cut, cut + len(x) - size)
            )
            learn.dls = apply_fixes(learn.dls, found.fixes()) if name == "test after" else learn.dls
            outputs, targets = trained(task, learn).get_preds()
            row[name] = (outputs.argmax(1) == targets.flatten()).float().mean().item()
    return row


def recompressed(quality):
    def change(image):
        image.save(file := io.BytesIO(), "jpeg", quality=quality)
        return Image.open(file)

    return change


def resized(side):
    return lambda image: image.resize((side, side)).resize(image.size, Image.Resampling.BILINEAR)


COPIES = {"exact": noop, "halved": resized(14), "3/4": resized(21), "doubled": resized(56)}
COPIES |= {"JPEG 75": recompressed(75), "JPEG 30": recompressed(30)}


def copies(seed):
    "Of each kind, 25 copies go into training and 25 into validation."
    set_seed(seed)
    images, y = TASKS["pictures"].data(6000)
    kinds = np.repeat(list(COPIES), 50)
    made = np.stack([np.array(COPIES[kind](Image.fromarray(image))) for kind, image in zip(kinds, images)])
    order = np.r_[6000 + np.arange(0, len(made), 2), range(6000), 6000 + np.arange(1, len(made), 2)]
    cut = len(order) - 1200
    learn = picture_learner(
        np.concatenate([images, made])[order], np.r_[y, y[: len(made)]][order], range(cut, len(order))
    )
    frame = by_row(audited(learn).to_frame(), cut)
    frame = frame[frame.same_as.notna()]
    in_valid = (frame.split == "valid") ^ (frame.issue == "leaked")
    pairs = {tuple(sorted(order[[row, other]])) for row, other in zip(frame.index, frame.same_as + cut * in_valid)}
    is_found = pd.Series([(index, 6000 + index) in pairs for index in range(len(made))])
    return {
        **is_found.groupby(kinds, sort=False).mean(),
        "all": is_found.mean(),
        "false pairs": 1 - is_found.sum() / len(pairs),
    }


def slices(plant, seed):
    "The errors have nothing to do with the columns, except in the planted slice, where half the labels are luck."
    set_seed(seed)
    x, y = np.random.randn(4000, 6), np.random.randint(2, size=4000)
    x[:, 0] = 2 * (y ^ (np.random.rand(4000) < 0.1)) - 1
    about = {f"group{i}": np.random.choice(list("abcdefgh"), 4000) for i in range(3)}
    about |= {f"amount{i}": np.random.uniform(0, 100, 4000) for i in range(3)}
    weak = {"none": np.zeros(4000, bool), "value": about["group1"] == "c", "range": abs(about["amount1"] - 60) < 6}[
        plant
    ]
    y = np.where(weak & (np.random.rand(4000) < 0.5), np.random.randint(2, size=4000), y)
    found = audited(trained("table", table_learner(x, y, range(3000, 4000), **about))).slices()["slice"].tolist()
    expected = {"none": "", "value": "group1 = c", "range": "amount1"}[plant]
    return {"first, or any if none": bool(found) and expected in found[0]}


def cost(task, size):
    "In a process of its own, so that the peak of memory is the audit's."
    set_seed(0)
    if task == "pictures":  # blends of two, so that they all differ
        images, y = fashion_mnist()
        first, second = np.random.randint(len(y), size=(2, size))
        x = np.concatenate(
            [
                images[a] // 4 * 3 + images[b] // 4
                for a, b in zip(*(np.array_split(part, 100) for part in (first, second)))
            ]
        )
        learn = picture_learner(x, y[first], range(size * 4 // 5, size))
    else:
        x = np.random.randn(size, 20).astype(np.float32)
        y = (x[:, :4] + 0.3 * np.random.randn(size, 4)).argmax(1)
        if task == "table":
            learn = table_learner(x, y, range(size * 4 // 5, size))
        else:
            data = kit.split(torch.tensor(x), torch.tensor(y))
            learn = kit.classifier(PATH, data, kit.dense(20, 64, 32, 4), dls=kit.torch_dls)
    learn.remove_cb(ProgressCallback).add_cb(ItemLosses(strict=True)).logger = noop
    learn.fit(1, 3e-3)
    start = time.perf_counter()
    for _ in range(5):  # validation is a fifth of the data
        learn.validate()
    middle, memory = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    audited(learn)
    seconds, grown = time.perf_counter() - middle, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory
    return {
        "validation (s)": middle - start,
        "audit (s)": seconds,
        "passes": seconds / (middle - start),
        "MB": grown / 1024,
    }


def report(pool, function, cases, seeds=SEEDS):
    jobs = [(*case, *seed) for case in cases for seed in (zip(seeds) if seeds else [()])]
    names = [" ".join(map(str, job[: len(cases[0])])) for job in jobs]
    rows = pd.DataFrame(pool.starmap(function, jobs, 1), names).astype(float)
    print(rows.groupby(level=0, sort=False).mean().round(3).to_string(na_rep=""), end="\n\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["labels", "copies", "slices", "cost"], help="default: all")
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS), help="for the labels")
    parser.add_argument("--items", type=int, default=10**6, help="for the cost")
    args = parser.parse_args()
    parts = args.only or ["labels", "copies", "slices", "cost"]
    warnings.simplefilter("ignore")
    with multiprocessing.get_context("fork").Pool() as pool:
        if "labels" in parts:
            report(pool, labels, list(itertools.product(args.tasks, (0, 0.03, 0.1))))
        if "copies" in parts:
            report(pool, copies, [()])
        if "slices" in parts:
            report(pool, slices, [("value",), ("range",), ("none",)], range(30))
    if "cost" in parts:
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            report(pool, cost, [(task, args.items) for task in ("tensors", "table", "pictures")], None)
