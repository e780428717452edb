"""Nineteen tiny, seeded learners, one for each application. `ZOO[name](folder, **learner_kwargs)` builds one."""

from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from fastai.callback.progress import ProgressCallback
from fastai.collab import CollabDataLoaders, collab_learner
from fastai.tabular.all import Categorify, FillMissing, TabularDataLoaders, tabular_learner
from fastai.text.all import (
    AWD_LSTM,
    BaseTokenizer,
    Perplexity,
    TextBlock,
    Tokenizer,
    TransformBlock,
    awd_lstm_clas_config,
    awd_lstm_lm_config,
    language_model_learner,
    text_classifier_learner,
)
from fastai.vision.all import (
    BBoxBlock,
    BBoxLblBlock,
    CategoryBlock,
    CrossEntropyLossFlat,
    DataBlock,
    DataLoaders,
    ImageBlock,
    IndexSplitter,
    Learner,
    MaskBlock,
    MultiCategoryBlock,
    Normalize,
    PointBlock,
    RegressionBlock,
    RMSProp,
    accuracy,
    accuracy_multi,
    foreground_acc,
    mae,
    set_seed,
    unet_learner,
    vision_learner,
)
from fastai.vision.gan import GANLearner, basic_critic, basic_generator, generate_noise
from fastcore.basics import noop
from sklearn.datasets import load_digits, load_wine
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader

N_TRAIN, N_VALID, BS, SIZE = 32, 16, 8, 32  # 4 train + 2 valid batches per epoch (except language_model)
N = N_TRAIN + N_VALID
VALID_IDX = list(range(N_TRAIN, N))
DL_KW = {"bs": BS, "num_workers": 0, "device": torch.device("cpu")}
ZOO = {}


def _builder(f):
    "Register `f` in `ZOO`; each call seeds the RNGs, and gives a learner that prints nothing."

    def build(tmp, **kwargs):
        set_seed(0)
        tmp = Path(tmp)
        tmp.mkdir(parents=True, exist_ok=True)
        learn = f(tmp, **kwargs)
        learn.logger = noop
        return learn.remove_cb(ProgressCallback)

    build.__name__, build.__doc__ = f.__name__, f.__doc__
    ZOO[f.__name__] = build
    return build


# ---- vision: items are indices into sklearn's digits 0, 1 and 2 ----
@lru_cache(None)
def _digits():
    d = load_digits(n_class=3)
    return d.images[:N], d.target[:N]


def _gray(i):
    return np.kron(_digits()[0][i] * 15, np.ones((4, 4))).astype(np.uint8)


def _image(i):
    return np.stack([_gray(i)] * 3, -1)


def _label(i):
    return ("zero", "one", "two")[_digits()[1][i]]


def _labels(i):
    return [_label(i)] + (["bold"] if _gray(i).mean() > 72 else [])


def _ink(i):
    return float(_gray(i).mean() / 255)


def _mask(i):
    return (_gray(i) > 100).astype(np.uint8)


def _centre(i):
    return torch.tensor(np.argwhere(_mask(i)).mean(0)[::-1].copy()).float()


def _box_label(i):
    return [_label(i)]


def _box(i):
    p = np.argwhere(_mask(i))[:, ::-1]
    return [[*p.min(0).tolist(), *p.max(0).tolist()]]


def _image_dls(tmp, y_block, get_y, valid_idx=VALID_IDX):
    norm = Normalize.from_stats([0.3] * 3, [0.35] * 3, cuda=False)
    blocks = (ImageBlock, *(y_block if isinstance(y_block, tuple) else (y_block,)))
    return DataBlock(
        blocks, n_inp=1, get_x=_image, get_y=get_y, splitter=IndexSplitter(valid_idx), batch_tfms=norm
    ).dataloaders(list(range(N)), path=tmp, **DL_KW)


def tiny_cnn(pretrained=False, **kwargs):
    "Three stride-2 conv/BatchNorm/ReLU stages and a pooling head that fastai cuts off."
    stages = [
        nn.Sequential(nn.Conv2d(i, o, 3, 2, 1, bias=False), nn.BatchNorm2d(o), nn.ReLU())
        for i, o in ((3, 8), (8, 16), (16, 16))
    ]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2))


def _body_head(model):
    return [list(model[0].parameters()), list(model[1:].parameters())]


def _cnn(dls, **kwargs):
    return vision_learner(dls, tiny_cnn, pretrained=False, lin_ftrs=[16], splitter=_body_head, **kwargs)


@_builder
def vision_cls(tmp, **kw):
    "Single-label classification, two parameter groups."
    return _cnn(_image_dls(tmp, CategoryBlock, _label), **{"metrics": accuracy, **kw})


@_builder
def multi_label(tmp, **kw):
    return _cnn(_image_dls(tmp, MultiCategoryBlock, _labels), **{"metrics": accuracy_multi, **kw})


@_builder
def image_regression(tmp, **kw):
    return _cnn(_image_dls(tmp, RegressionBlock, _ink), **{"metrics": mae, **kw})


@_builder
def segmentation(tmp, **kw):
    dls = _image_dls(tmp, MaskBlock(["background", "ink"]), _mask)
    return unet_learner(dls, tiny_cnn, pretrained=False, splitter=_body_head, **{"metrics": foreground_acc, **kw})


@_builder
def keypoints(tmp, **kw):
    return _cnn(_image_dls(tmp, PointBlock, _centre), y_range=(-1, 1), **kw)


class BoxNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.box, self.label = tiny_cnn()[:-1], nn.Linear(16, 4), nn.Linear(16, 4)

    def forward(self, x):
        h = self.body(x).as_subclass(torch.Tensor)
        return self.box(h).tanh()[:, None], self.label(h)[:, None]


class BoxLoss(nn.Module):
    def forward(self, pred, box, label):
        box, label = box.as_subclass(torch.Tensor), label.as_subclass(torch.Tensor)
        return nn.functional.l1_loss(pred[0], box) + nn.functional.cross_entropy(pred[1][:, 0], label[:, 0])

    def decodes(self, pred):
        return pred[0], pred[1].argmax(-1)


@_builder
def bbox(tmp, **kw):
    "One box per image: two targets and a tuple output."
    return Learner(_image_dls(tmp, (BBoxBlock, BBoxLblBlock), [_box, _box_label]), BoxNet(), BoxLoss(), **kw)


@_builder
def no_valid(tmp, **kw):
    "Classification with an empty validation set (6 train batches)."
    return _cnn(_image_dls(tmp, CategoryBlock, _label, valid_idx=[]), **{"metrics": accuracy, **kw})


@_builder
def gan(tmp, **kw):
    "WGAN with an empty validation set, as in the fastai tutorial."
    dls = DataBlock(
        (TransformBlock, ImageBlock),
        get_x=generate_noise,
        get_y=_image,
        splitter=IndexSplitter([]),
        batch_tfms=Normalize.from_stats([0.5] * 3, [0.5] * 3, cuda=False),
    ).dataloaders(list(range(N)), path=tmp, **DL_KW)
    return GANLearner.wgan(
        dls,
        basic_generator(SIZE, 3, n_features=4),
        basic_critic(SIZE, 3, n_features=4),
        opt_func=RMSProp,
        show_img=False,
        **kw,
    )


# ---- text: whitespace tokens, 4-19 words plus xxbos, so batches are padded and chunked ----
VOCAB = "xxunk xxpad xxbos xxeos the film plot was very good great fun bad dull awful".split()


@lru_cache(None)
def _reviews():
    rng, rows = np.random.default_rng(0), []
    for i in range(N):
        words = VOCAB[4:9] + (VOCAB[9:12] if i % 2 else VOCAB[12:])
        rows.append(("xxbos " + " ".join(rng.choice(words, rng.integers(4, 20))), "pos" if i % 2 else "neg"))
    return rows


def _text(i):
    return _reviews()[i][0]


def _sentiment(i):
    return _reviews()[i][1]


def _text_block(is_lm):
    "`TextBlock` without spaCy or worker processes."
    return TextBlock(Tokenizer(BaseTokenizer(), rules=[]), vocab=VOCAB, is_lm=is_lm, seq_len=8)


@_builder
def text_cls(tmp, config=None, **kw):
    "AWD_LSTM classifier; `seq_len=8`, so SentenceEncoder calls the RNN up to 3 times a batch."
    dls = DataBlock(
        (_text_block(False), CategoryBlock), get_x=_text, get_y=_sentiment, splitter=IndexSplitter(VALID_IDX)
    ).dataloaders(list(range(N)), path=tmp, **DL_KW)
    config = {**awd_lstm_clas_config, "emb_sz": 8, "n_hid": 12, "n_layers": 2, **(config or {})}
    return text_classifier_learner(
        dls, AWD_LSTM, config=config, pretrained=False, seq_len=8, lin_ftrs=[8], **{"metrics": accuracy, **kw}
    )


@_builder
def language_model(tmp, config=None, **kw):
    "AWD_LSTM language model (stateful: the hidden state carries across batches)."
    dls = DataBlock(_text_block(True), get_x=_text, splitter=IndexSplitter(VALID_IDX)).dataloaders(
        list(range(N)), path=tmp, seq_len=8, **DL_KW
    )
    config = {**awd_lstm_lm_config, "emb_sz": 8, "n_hid": 12, "n_layers": 2, **(config or {})}
    return language_model_learner(
        dls, AWD_LSTM, config=config, pretrained=False, **{"metrics": [accuracy, Perplexity()], **kw}
    )


# ---- tabular and collaborative filtering ----
@_builder
def tabular(tmp, **kw):
    df = load_wine(as_frame=True).frame.sample(N, random_state=0).reset_index(drop=True)
    df["strength"] = np.where(df.alcohol > 13, "strong", "light")
    dls = TabularDataLoaders.from_df(
        df,
        path=tmp,
        procs=[Categorify, FillMissing, Normalize],
        cat_names=["strength"],
        cont_names=["ash", "hue", "proline"],
        y_names="target",
        y_block=CategoryBlock(),
        valid_idx=VALID_IDX,
        **DL_KW,
    )
    return tabular_learner(dls, layers=[8], **{"metrics": accuracy, **kw})


@_builder
def collab(tmp, **kw):
    rows = [(u, i, float(1 + (u * i) % 5)) for u in range(8) for i in range(6)]
    dls = CollabDataLoaders.from_df(
        pd.DataFrame(rows, columns=["user", "item", "rating"]), valid_pct=1 / 3, seed=0, path=tmp, **DL_KW
    )
    return collab_learner(dls, n_factors=4, y_range=(0, 5.5), **{"metrics": mae, **kw})


# ---- plain PyTorch data and models ----
def _flat_digits():
    x, y = _digits()
    return torch.tensor(x).float().flatten(1) / 16, torch.tensor(y)


def _torch_learner(tmp, rows, model, loss_func=None, **kw):
    rows = list(rows)
    dls = DataLoaders(DataLoader(rows[:N_TRAIN], BS, shuffle=True), DataLoader(rows[N_TRAIN:], BS), path=tmp)
    return Learner(dls, model, loss_func or CrossEntropyLossFlat(), **{"metrics": accuracy, **kw})


def _mlp():
    return nn.Sequential(nn.Linear(64, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))


@_builder
def plain_torch(tmp, **kw):
    "`torch.utils.data.DataLoader`s, a plain `Learner` and a PyTorch loss."
    return _torch_learner(tmp, zip(*_flat_digits()), _mlp(), nn.CrossEntropyLoss(), **kw)


def _fastai_learner(tmp, rows, model, loss_func, **kw):
    rows = list(rows)
    dls = DataLoaders.from_dsets(rows[:N_TRAIN], rows[N_TRAIN:], path=tmp, **DL_KW)
    return Learner(dls, model, loss_func, **kw)


class TwoInputNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = _mlp()

    def forward(self, top, bottom):
        return self.mlp(torch.cat([top, bottom], 1))


@_builder
def two_input(tmp, **kw):
    x, y = _flat_digits()
    return _fastai_learner(
        tmp, zip(x[:, :32], x[:, 32:], y), TwoInputNet(), CrossEntropyLossFlat(), **{"metrics": accuracy, **kw}
    )


class DictNet(TwoInputNet):
    def forward(self, batch):
        logits = super().forward(batch["top"], batch["bottom"])
        return {"logits": logits, "probs": logits.softmax(-1)}


def dict_loss(pred, y):
    return nn.functional.cross_entropy(pred["logits"], y)


def dict_accuracy(pred, y):
    return accuracy(pred["logits"], y)


@_builder
def dict_io(tmp, **kw):
    "Dict input, dict output."
    rows = [({"top": x[:32], "bottom": x[32:]}, y) for x, y in zip(*_flat_digits())]
    return _fastai_learner(tmp, rows, DictNet(), dict_loss, **{"metrics": dict_accuracy, **kw})


class SeqNet(nn.Module):
    "Embedding -> `self.core` (GRU, BiLSTM, packed LSTM or attention) -> Linear, on right-padded (0) tokens."

    def __init__(self, kind):
        super().__init__()
        self.kind, self.emb = kind, nn.Embedding(len(VOCAB), 8, padding_idx=0)
        self.core = {
            "gru": partial(nn.GRU, 8, 8),
            "bilstm": partial(nn.LSTM, 8, 4, 2, bidirectional=True),
            "packed": partial(nn.LSTM, 8, 8),
            "attention": partial(nn.MultiheadAttention, 8, 2),
        }[kind](batch_first=True)
        self.head = nn.Linear(8, 2)

    def forward(self, tokens):
        x, pad = self.emb(tokens), tokens == 0
        if self.kind == "packed":
            x = pack_padded_sequence(x, (~pad).sum(1).cpu(), batch_first=True, enforce_sorted=False)
            return self.head(self.core(x)[1][0][-1])
        out = self.core(x, x, x, key_padding_mask=pad) if self.kind == "attention" else self.core(x)
        return self.head(out[0].mean(1))


def _seq_learner(tmp, kind, **kw):
    ids = [torch.tensor([VOCAB.index(w) for w in text.split()]) for text, _ in _reviews()]
    x = nn.utils.rnn.pad_sequence(ids, batch_first=True)
    return _fastai_learner(
        tmp, zip(x, torch.arange(N) % 2), SeqNet(kind), CrossEntropyLossFlat(), **{"metrics": accuracy, **kw}
    )


@_builder
def gru(tmp, **kw):
    return _seq_learner(tmp, "gru", **kw)


@_builder
def bilstm(tmp, **kw):
    return _seq_learner(tmp, "bilstm", **kw)


@_builder
def packed_lstm(tmp, **kw):
    return _seq_learner(tmp, "packed", **kw)


@_builder
def attention(tmp, **kw):
    return _seq_learner(tmp, "attention", **kw)
