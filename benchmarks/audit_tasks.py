"""The data and learners on which `audit.py` measures. Each task is `task(n)`, which gives inputs and true labels, and
`learner(inputs, labels, valid)`, where `valid` lists the validation rows."""

import gzip
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from cases import kit
from fastai.tabular.all import CategoryBlock, Normalize, TabularDataLoaders, tabular_learner
from fastai.text.all import BaseTokenizer, DataBlock, IndexSplitter, TextBlock, Tokenizer
from fastai.vision.all import DataLoaders, IntToFloatTensor, TensorImageBW, aug_transforms
from torch import nn

PATH = tempfile.gettempdir()


@cache
def fashion_mnist():
    "The 60,000 training pictures, at 28x28."
    folder = Path("/usr/share/datasets/fashion-mnist")
    images = gzip.decompress((folder / "train-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((folder / "train-labels-idx1-ubyte.gz").read_bytes())[8:]
    return np.frombuffer(images, np.uint8).reshape(-1, 28, 28), np.frombuffer(labels, np.uint8).astype(int)


def _rows(inputs, labels, valid):
    rows, is_valid = list(zip(inputs, torch.tensor(labels))), np.isin(range(len(labels)), valid)
    return [[rows[index] for index in np.flatnonzero(is_valid == side)] for side in (False, True)]


def pictures(n):
    images, labels = fashion_mnist()
    rows = np.random.permutation(len(labels))[:n]
    return images[rows], labels[rows]


def picture_learner(images, labels, valid):
    augment = aug_transforms(max_rotate=5, max_lighting=0.1, max_warp=0)
    steps = [IntToFloatTensor(), *augment, Normalize.from_stats([0.29], [0.35], cuda=False)]
    inputs = [TensorImageBW(image[None]) for image in images]
    splits = _rows(inputs, labels, valid)
    dls = DataLoaders.from_dsets(*map(_Split, splits, (0, 1)), after_batch=steps, **kit.ON_CPU)
    model = nn.Sequential(
        kit.conv(1, 16, 2), kit.conv(16, 32, 2), kit.conv(32, 32, 2), nn.Flatten(), nn.Linear(512, 10)
    )
    return kit.classifier(PATH, dls, model)


class _Split(list):
    "fastai augments a dataset whose `split_idx` is 0."

    def __init__(self, rows, split_idx):
        super().__init__(rows)
        self.split_idx = split_idx


def table(n):
    data = kit.clusters(n, flip_y=0)
    return torch.cat([data.xt, data.xv]).numpy(), torch.cat([data.yt, data.yv]).numpy()


def table_learner(values, labels, valid, **columns):
    frame = pd.DataFrame(values).add_prefix("x")
    names = list(frame)
    frame = frame.assign(label=labels, **columns)
    options = {"y_block": CategoryBlock(), "valid_idx": list(valid), "bs": 64, **kit.ON_CPU}
    dls = TabularDataLoaders.from_df(frame, PATH, [Normalize], [], names, "label", **options)
    return tabular_learner(dls, layers=[64, 32])


def texts(n):
    data = kit.documents(n, signal=0.4)
    rows, labels = torch.cat([data.xt, data.xv]).tolist(), torch.cat([data.yt, data.yv]).numpy()
    words = kit.vocabulary()
    return np.array([" ".join(words[i] for i in row[: np.random.randint(10, 17)]) for row in rows], object), labels


def text_learner(texts, labels, valid):
    block = DataBlock(
        (TextBlock(Tokenizer(BaseTokenizer(), rules=[]), vocab=["xxunk", "xxpad", *kit.vocabulary()]), CategoryBlock),
        get_x=lambda i: texts[i],
        get_y=lambda i: labels[i],
        splitter=IndexSplitter(valid),
    )
    dls = block.dataloaders(list(range(len(texts))), path=PATH, bs=64, **kit.ON_CPU)
    return kit.classifier(PATH, dls, kit.Bag(words=kit.WORDS + 2))


class Task(NamedTuple):
    data: object
    learner: object
    epochs: int
    rate: float


TASKS = {
    "pictures": Task(pictures, picture_learner, 6, 5e-3),
    "table": Task(table, table_learner, 8, 1e-2),
    "text": Task(texts, text_learner, 5, 3e-2),
}
