"Models and data that the cases of several kinds share."

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from fastai.callback.fp16 import MixedPrecision
from fastai.tabular.all import tabular_learner
from fastai.text.all import (
    AWD_LSTM,
    LMDataLoader,
    TensorText,
    awd_lstm_lm_config,
    language_model_learner,
)
from fastai.vision.all import (
    DataLoaders,
)
from torch import nn

from cases.kit import (
    ALPHABET,
    LETTERS,
    WORDS,
    Apply,
    column,
    conv_body,
    dense,
    garment_bytes,
    garments,
    houses,
    letter_ids,
    pretrain,
    ratings,
    split,
    standardised,
)


def teacher_probabilities():
    data = garments()
    teacher = pretrain(dense(196, 64, 10), data.xt, data.yt, epochs=4).requires_grad_(False)
    return data._replace(yt=teacher(data.xt).softmax(1), yv=teacher(data.xv).softmax(1)), data.valid


def letter_model(path, **kwargs):
    ids = letter_ids()
    loader = partial(LMDataLoader, bs=32, seq_len=20, num_workers=0)
    dls = DataLoaders(loader([TensorText(ids[:24_000])]), loader([TensorText(ids[24_000:29_761])]), device="cpu")
    dls.vocab = list(ALPHABET)
    config = awd_lstm_lm_config | {"emb_sz": 24, "n_hid": 64, "n_layers": 2, "pad_token": None}
    return language_model_learner(dls, AWD_LSTM, config, 0.1, pretrained=False, path=path, **kwargs)


class Recommender(nn.Module):
    "A dot product of user and item vectors plus their biases; `keepdim` says whether the product stays a column."

    def __init__(self, keepdim=True, width=8):
        super().__init__()
        self.user, self.item = nn.Embedding(151, width), nn.Embedding(101, width)
        self.user_bias, self.item_bias = nn.Embedding(151, 1), nn.Embedding(101, 1)
        self.keepdim = keepdim
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.1)

    def vectors(self, user, item):
        return self.user(user), self.item(item)

    def forward(self, pairs):
        user, item = pairs.unbind(1)
        product = torch.mul(*self.vectors(user, item)).sum(1, keepdim=self.keepdim)
        return 3.2 + product + self.user_bias(user) + self.item_bias(item)


class WordConvolutions(nn.Module):
    "Classifies one-hot words by convolutions of three widths, which `hold` collects."

    def __init__(self, hold):
        super().__init__()
        self.convs = hold([nn.Conv1d(WORDS, 6, width) for width in (1, 2, 3)])
        self.head = nn.Linear(18, 4)

    def forward(self, ids):
        x = F.one_hot(ids, WORDS).float().transpose(1, 2)
        return self.head(torch.cat([layer(x).relu().amax(-1) for layer in self.convs], 1))


class OwnAttention(nn.Module):
    "A next-letter model with one hand-written attention head, whose scores pass through `hide`."

    def __init__(self, hide, width=32):
        super().__init__()
        self.embed, self.position = nn.Embedding(LETTERS, width), nn.Embedding(12, width)
        self.project, self.head, self.hide = nn.Linear(width, 3 * width), nn.Linear(width, LETTERS), hide

    def forward(self, ids):
        x = self.embed(ids) + self.position(torch.arange(ids.shape[1]))
        query, key, value = self.project(x).chunk(3, -1)
        scores = self.hide(query @ key.mT / x.shape[-1] ** 0.5)
        return self.head(x + scores.softmax(-1) @ value)


def letter_convolution(trim, width=32):
    "A next-letter convolution that pads two steps on both sides and keeps the slice `trim` of its output."
    return nn.Sequential(
        nn.Embedding(LETTERS, width),
        Apply(lambda x: x.mT),
        nn.Conv1d(width, width, 3, padding=2),
        Apply(lambda x: x[..., trim].relu().mT),
        nn.Linear(width, LETTERS),
    )


def rating_pairs():
    df = ratings()
    return split(torch.tensor(df[["user", "item"]].to_numpy()), column(torch.tensor(df.rating.to_numpy())))


def log_priced_houses(n=2000):
    df = houses(n)
    return df.assign(price=standardised(np.log(df.price)))


def placed_garments(n=1500):
    "A small garment on a canvas of 14x14, and its centre in pixels."
    small = F.avg_pool2d(garment_bytes(n)[0].float(), 2)
    corners, canvas = torch.randint(8, (n, 2)), torch.zeros(n, 1, 14, 14)
    for image, garment, (top, left) in zip(canvas, small, corners):
        image[:, top : top + 7, left : left + 7] = garment
    return canvas.byte(), corners + 3.5


def wide_convnet(n_out, *end):
    return nn.Sequential(conv_body(), nn.Flatten(), nn.Linear(32 * 4 * 7, n_out), *end)


def small_tabular(dls, **kwargs):
    return tabular_learner(dls, layers=[32], **kwargs)


class CpuFp16(MixedPrecision):
    "What `to_fp16()` does on a GPU."

    def before_fit(self):
        self.autocast, self.scales = torch.autocast("cpu", torch.float16), []
        self.learn.scaler = torch.amp.GradScaler("cpu", **self.kwargs)
