"Recipes from fastai's tutorials and example scripts."

import random
from functools import partial

import torch
import torch.nn.functional as F
from cases.kit import (
    LETTERS,
    ON_CPU,
    customers,
    cycle,
    flat_cos,
    from_torch,
    garment_bytes,
    garments,
    letter_ids,
    pretrain,
    sound,
    table_dls,
)
from fastai.tabular.all import tabular_learner
from fastai.text.all import (
    AWD_LSTM,
    LMDataLoader,
    Perplexity,
    awd_lstm_lm_config,
    get_language_model,
    rnn_cbs,
)
from fastai.vision.all import (
    Adam,
    Callback,
    CrossEntropyLossFlat,
    DataLoader,
    DataLoaders,
    FlipItem,
    GradientClip,
    IndexSplitter,
    LabelSmoothingCrossEntropy,
    Learner,
    Mish,
    Normalize,
    RandomResizedCrop,
    RandomSplitter,
    accuracy,
    aug_transforms,
    create_body,
    create_head,
    imagenet_stats,
    params,
    ranger,
    top_k_accuracy,
    vision_learner,
)
from torch import nn
from torch.utils import data as torch_data

from recipes.parts import imagenet_tensors, narrow_xresnet, photo_dls, photos, short_resnet, staged


class Pairs:
    "Each picture with another one, of its own class half of the time. Unless `fixed`, partners are drawn anew."

    def __init__(self, images, labels, fixed):
        self.images, self.labels = images, labels
        self.partners = [self.draw(i) for i in range(len(labels))] if fixed else None

    def draw(self, i):
        same = random.random() < 0.5
        return random.choice([j for j, label in enumerate(self.labels) if (label == self.labels[i]) == same and j != i])

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, i):
        j = self.partners[i] if self.partners else self.draw(i)
        return self.images[i], self.images[j], int(self.labels[i] == self.labels[j])


class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = create_body(short_resnet(), cut=-2), create_head(256, 2, ps=0.5)

    def forward(self, left, right):
        return self.head(torch.cat([self.body(left), self.body(right)], 1))


@sound
def tutorial_siamese(path):
    """One pretrained encoder looks at two pictures, and a head says whether they are of one class. Training pairs are
    drawn anew in every epoch.
    Source: fastai/fastai2, nbs/24_tutorial.siamese.ipynb"""
    pixels, labels = garment_bytes(310, (0, 1, 9))
    images, labels = imagenet_tensors(pixels), labels.tolist()
    train = DataLoader(Pairs(images[:160], labels[:160], fixed=False), bs=8, shuffle=True, **ON_CPU)
    valid = DataLoader(Pairs(images[160:], labels[160:], fixed=True), bs=64, **ON_CPU)
    learn = Learner(
        DataLoaders(train, valid, device="cpu"),
        Twins(),
        CrossEntropyLossFlat(),
        splitter=lambda model: [params(model.body), params(model.head)],
        metrics=accuracy,
        path=path,
    )
    learn.freeze()
    return learn, staged(cycle(4, 3e-3), cycle(5, slice(1e-6, 1e-4)))


@sound
def tutorial_imagenette_script(path):
    """An XResNet with Mish, trained from scratch with Ranger, label smoothing and a flat rate that ends in a cosine.
    Source: fastai/fastai, nbs/examples/train_imagenette.py"""
    dls = photo_dls(
        path,
        *photos(630, range(10)),
        splitter=IndexSplitter(range(480, 630)),
        bs=24,
        item_tfms=[RandomResizedCrop(24, min_scale=0.35), FlipItem(0.5)],
        batch_tfms=Normalize.from_stats(*imagenet_stats, cuda=False),
    )
    learn = Learner(
        dls,
        narrow_xresnet(10, act_cls=Mish),
        LabelSmoothingCrossEntropy(),
        opt_func=partial(ranger, mom=0.9, sqr_mom=0.99, eps=1e-6),
        metrics=[accuracy, top_k_accuracy],
        path=path,
    )
    return learn, flat_cos(5, 1e-2, wd=1e-2)


@sound
def tutorial_from_pytorch(path):
    """A plain torch network that ends in log-softmax, on torch's loaders, which shuffle the validation set too.
    Source: fastai/fastai, nbs/examples/migrating_pytorch.ipynb and migrating_pytorch.py"""
    data = garments(3200)
    train = torch_data.DataLoader(torch_data.TensorDataset(data.xt, data.yt), 128, shuffle=True)
    valid = torch_data.DataLoader(torch_data.TensorDataset(*data.valid), 256, shuffle=True)
    body = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.MaxPool2d(2), nn.Dropout2d(0.25), nn.Flatten()
    model = nn.Sequential(*body, nn.Linear(800, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10), nn.LogSoftmax(1))
    return Learner(from_torch(train, valid), model, F.nll_loss, metrics=accuracy, path=path), cycle(6, 1e-2)


@sound
def tutorial_tabular(path):
    """A table with gaps, a random split and the tabular learner with every default.
    Source: fastai/fastai2, nbs/44_tutorial.tabular.ipynb"""
    df = customers(3000, bias=-2.0)
    df.loc[df.sample(frac=0.03).index, "months"] = float("nan")
    dls = table_dls(path, df, "left", valid=list(RandomSplitter()(df)[1]))
    return tabular_learner(dls, metrics=accuracy, path=path), cycle(5, 1e-3)


def stream_dls(ids, bs, seq_len):
    "Loaders for a language model; the last tenth of the text is for validation."
    parts = ids.tensor_split([len(ids) * 9 // 10])
    return DataLoaders(*(LMDataLoader([part], bs=bs, seq_len=seq_len, **ON_CPU) for part in parts), device="cpu")


@sound
def tutorial_wikitext(path):
    """An AWD-LSTM learns letters from scratch under heavy dropout, activation penalties and tight gradient clipping.
    Source: fastai/fastai2, nbs/35_tutorial.wikitext.ipynb"""
    dls = stream_dls(letter_ids()[:32_000] + 2, 32, 20)  # id 1 is for padding
    dropouts = {"input_p": 0.6, "output_p": 0.4, "weight_p": 0.5, "embed_p": 0.1, "hidden_p": 0.2}
    config = awd_lstm_lm_config | dropouts | {"emb_sz": 32, "n_hid": 64, "n_layers": 2}
    learn = Learner(
        dls,
        get_language_model(AWD_LSTM, LETTERS + 2, config=config),
        CrossEntropyLossFlat(),
        opt_func=partial(Adam, wd=0.1, eps=1e-7),
        cbs=[GradientClip(0.1), *rnn_cbs(alpha=2, beta=1)],
        metrics=[accuracy, Perplexity()],
        path=path,
    )
    return learn, cycle(6, 2e-2, moms=(0.8, 0.7, 0.8), div=10)


class KeepLogits(Callback):
    def after_pred(self):
        self.learn.pred = self.pred.logits


@sound
def tutorial_gpt2(path):
    """A pretrained Hugging Face GPT-2 is tuned on new text at a low rate; a callback picks the logits from its output.
    Source: fastai/fastai2, nbs/39_tutorial.transformers.ipynb"""
    from transformers import GPT2Config, GPT2LMHeadModel  # slow to import

    sizes = {"vocab_size": LETTERS, "n_positions": 32, "n_embd": 48, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    old = letter_ids()[:100_000].unfold(0, 33, 33)
    pretrain(model, old[:, :-1], old[:, 1:], 1, loss=lambda out, y: F.cross_entropy(out.logits.transpose(1, 2), y))
    dls = stream_dls(letter_ids()[100_000:130_000], 32, 32)
    learn = Learner(dls, model, CrossEntropyLossFlat(), cbs=KeepLogits, metrics=Perplexity(), path=path)
    return learn, cycle(5, 1e-3)


@sound
def tutorial_medical_frozen(path):
    """Two classes of unequal size and a whole pretrained ResNet, of which only the head and the norms are trained.
    Source: fastai/fastai2, nbs/61_tutorial.medical_imaging.ipynb"""
    images, names = photos(350, (0, 2, 9), 36)
    findings = ["finding" if name == "boot" else "clear" for name in names]
    held_out = IndexSplitter(range(200, 350))
    dls = photo_dls(path, images, findings, splitter=held_out, bs=10, batch_tfms=aug_transforms())
    return vision_learner(dls, "resnet18.a1_in1k", metrics=accuracy, path=path), cycle(5, 1e-3)
