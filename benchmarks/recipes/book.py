"Recipes from the chapters of fastai's book."

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from cases.kit import (
    ON_CPU,
    cycle,
    fine_tune,
    garment_bytes,
    houses,
    messages,
    pretrain,
    rating_dls,
    ratings,
    sound,
    steady,
    text_dls,
)
from fastai.collab import collab_learner
from fastai.tabular.all import Categorify, FillMissing, TabularPandas, tabular_learner
from fastai.text.all import AWD_LSTM, LMDataLoader, TextLearner, awd_lstm_clas_config, text_classifier_learner
from fastai.vision.all import (
    SGD,
    ActivationStats,
    CategoryBlock,
    ConvLayer,
    CrossEntropyLossFlat,
    DataBlock,
    DataLoader,
    DataLoaders,
    FuncSplitter,
    ImageBlock,
    IndexSplitter,
    Learner,
    MultiCategoryBlock,
    Normalize,
    Optimizer,
    PILImageBW,
    PointBlock,
    RandomResizedCrop,
    ResBlock,
    accuracy,
    accuracy_multi,
    aug_transforms,
    error_rate,
    imagenet_stats,
    unet_learner,
    vision_learner,
)
from torch import nn

from recipes.parts import (
    DISTINCT,
    GARMENTS,
    as_photos,
    mask_dls,
    narrow_xresnet,
    photo_dls,
    photos,
    short_resnet,
    staged,
)


@sound
def book_segmentation_fine_tune(path):
    """A U-Net on a pretrained encoder, fine-tuned with every default and no metric.
    Source: fastai/fastbook2e, intro.ipynb"""
    dls = mask_dls(path, ["background", "dark", "bright"], (30, 140))
    return unet_learner(dls, short_resnet, path=path), fine_tune(5, 2e-3)


@sound
def book_ratings_fine_tune(path):
    """A dot-product recommender that goes through fine_tune although nothing in it is pretrained.
    Source: fastai/fastbook2e, intro.ipynb"""
    dls = rating_dls(path, ratings(4000, 70, 70), bs=64)
    return collab_learner(dls, y_range=(0.5, 5.5), path=path), fine_tune(10, 2e-3)


@sound
def book_bears_random_crops(path):
    """Three easy classes, random crops and the standard augmentations; a pretrained network is fine-tuned.
    Source: fastai/fastbook2e, production.ipynb"""
    crops = RandomResizedCrop(32, min_scale=0.5)
    dls = photo_dls(path, *photos(390, (0, 3, 4), 40), item_tfms=crops, batch_tfms=aug_transforms())
    return vision_learner(dls, short_resnet, metrics=error_rate, path=path), fine_tune(5, 2e-3)


def distance_from_label(out, y):
    return (out.sigmoid() - y).abs().mean()


def right_side_of_zero(out, y):
    return ((out > 0) == y.bool()).float().mean()


@sound
def book_two_classes_by_hand(path):
    """Two layers and plain SGD, with the distance of the sigmoid from the label as loss. As in the chapter, the
    loaders hold one class after the other and are not shuffled.
    Source: fastai/fastbook2e, mnist_basics.ipynb"""
    pixels, labels = garment_bytes(2000, (0, 7))

    def loader(rows):
        rows = rows[labels[rows].argsort(descending=True)]
        return DataLoader(list(zip(pixels[rows].flatten(1) / 255, labels[rows, None])), bs=128, **ON_CPU)

    dls = DataLoaders(*map(loader, torch.arange(2000).split(1600)), device="cpu")
    model = nn.Sequential(nn.Linear(196, 30), nn.ReLU(), nn.Linear(30, 1))
    learn = Learner(dls, model, distance_from_label, opt_func=SGD, metrics=right_side_of_zero, path=path)
    return learn, steady(40, 0.1)


@sound
def book_pets_discriminative_rates(path):
    """Presized and augmented pictures; the head is trained first, then everything at tiny rates that grow with depth.
    Source: fastai/fastbook2e, pet_breeds.ipynb"""
    augment = aug_transforms(size=32, min_scale=0.75)
    dls = photo_dls(path, *photos(390, size=40), batch_tfms=augment)
    learn = vision_learner(dls, short_resnet, metrics=error_rate, path=path)
    return learn, staged(cycle(3, 3e-3), cycle(5, slice(1e-6, 1e-4)))


@sound
def book_multi_label(path):
    """Pictures of several garments, each tagged with all of them. Accuracy is taken at a threshold of 0.2, and the
    head gets four epochs to itself.
    Source: fastai/fastbook2e, multicat.ipynb"""
    n = 390
    pixels, labels = garment_bytes(2 * n, DISTINCT)
    images = as_photos(torch.cat([pixels[:n], pixels[n:]], -1), 40)
    tags = [sorted({GARMENTS[DISTINCT[label]] for label in pair}) for pair in labels.view(2, n).T]
    crops = RandomResizedCrop(32, min_scale=0.35)
    dls = photo_dls(path, images, tags, MultiCategoryBlock, IndexSplitter(range(240, n)), item_tfms=crops)
    learn = vision_learner(dls, short_resnet, metrics=partial(accuracy_multi, thresh=0.2), path=path)
    return learn, fine_tune(5, 3e-3, freeze_epochs=4)


@sound
def book_centre_point(path):
    """Regression of the point at which an object lies, through a sigmoid range. One whole kind of object is held out.
    Source: fastai/fastbook2e, multicat.ipynb"""
    pixels, labels = garment_bytes(620, (0, 2, 4, 6))
    corners = torch.randint(19, (len(pixels), 2))
    placed = torch.stack([F.pad(one, (x, 18 - x, y, 18 - y)) for one, (x, y) in zip(pixels, corners.tolist())])
    held_out = FuncSplitter(lambda i: labels[i] == 3)
    dls = photo_dls(
        path, as_photos(placed), corners + 7.0, PointBlock, held_out, 20, batch_tfms=aug_transforms(size=32)
    )
    return vision_learner(dls, short_resnet, y_range=(-1, 1), path=path), fine_tune(5, 1e-2)


@sound
def book_progressive_resizing(path):
    """An XResNet trained from scratch on small pictures, then given larger ones in smaller batches and fine-tuned.
    Source: fastai/fastbook2e, sizing_and_tta.ipynb"""
    images, labels = photos(470)

    def loaders(bs, size):
        tfms = [*aug_transforms(size=size, min_scale=0.75), Normalize.from_stats(*imagenet_stats, cuda=False)]
        return photo_dls(path, images, labels, splitter=IndexSplitter(range(320, 470)), bs=bs, batch_tfms=tfms)

    def fit(learn, cbs):
        learn.fit_one_cycle(4, 3e-3, cbs=cbs)
        learn.dls = loaders(16, 28)
        learn.fine_tune(5, 1e-3, cbs=cbs)

    return Learner(loaders(32, 20), narrow_xresnet(6), CrossEntropyLossFlat(), metrics=accuracy, path=path), fit


@sound
def book_ratings_network(path):
    """A recommender that feeds user and item embeddings to two dense layers, with strong weight decay.
    Source: fastai/fastbook2e, collab.ipynb"""
    dls = rating_dls(path, ratings(6000, 100, 80), bs=64)
    return collab_learner(dls, use_nn=True, y_range=(0, 5.5), layers=[100, 50], path=path), cycle(5, 5e-3, wd=0.1)


@sound
def book_auction_prices(path):
    """A wide tabular network predicts log prices within a fixed range; the latest months are for validation.
    Source: fastai/fastbook2e, tabular.ipynb"""
    df = houses(6000)
    df["month"] = np.sort(np.random.randint(120, size=len(df)))
    df["price"] = np.log(df.price / 10) + 0.001 * df.month
    df.loc[np.random.rand(len(df)) < 0.1, "age"] = np.nan
    splits = [list(df.index[rows]) for rows in (df.month < 110, df.month >= 110)]
    procs, numbers = [Categorify, FillMissing, Normalize], ["area", "age", "rooms", "month"]
    table = TabularPandas(df, procs, ["district"], numbers, "price", splits=splits)
    dls = table.dataloaders(256, path=path, **ON_CPU)
    learn = tabular_learner(dls, [500, 250], y_range=(8, 12), n_out=1, loss_func=F.mse_loss, path=path)
    return learn, cycle(5, 1e-2)


class NextWord(nn.Module):
    "An AWD-LSTM encoder with a decoder tied to its embeddings, for pretraining."

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, ids):
        self.encoder.reset()
        return (self.encoder(ids) @ self.encoder.encoder.weight.T).transpose(1, 2)


@sound
def book_gradual_unfreezing(path):
    """ULMFiT's classifier: a language model's encoder is unfrozen in four stages, each at lower rates.
    Source: fastai/fastbook2e, nlp.ipynb"""
    dls = text_dls(path, *messages(900, 3))
    config = awd_lstm_clas_config | {"emb_sz": 32, "n_hid": 48, "n_layers": 2}
    learn = text_classifier_learner(
        dls, AWD_LSTM, config=config, pretrained=False, drop_mult=0.5, metrics=accuracy, path=path
    )
    ids = torch.stack([text.as_subclass(torch.Tensor)[:10] for text, _ in dls.train_ds])
    pretrain(NextWord(learn.model[0].module).eval(), ids[:, :-1], ids[:, 1:], epochs=15, lr=2e-2)
    learn.freeze()

    def fit(learn, cbs):
        learn.fit_one_cycle(1, 2e-2, cbs=cbs)
        for group, epochs, lr in (-2, 1, 1e-2), (-3, 1, 5e-3), (0, 5, 1e-3):
            learn.freeze_to(group)
            learn.fit_one_cycle(epochs, slice(lr / 2.6**4, lr), cbs=cbs)

    return learn, fit


class TiedLstm(nn.Module):
    "Keeps its state between batches, and also returns its activations before and after dropout."

    def __init__(self, words, width=64, drop=0.4):
        super().__init__()
        self.embed, self.decode = nn.Embedding(words, width), nn.Linear(width, words)
        self.decode.weight = self.embed.weight
        self.lstm, self.drop, self.state = nn.LSTM(width, width, 2, batch_first=True), nn.Dropout(drop), None

    def reset(self):
        self.state = None

    def forward(self, ids):
        states, last = self.lstm(self.embed(ids), self.state)
        self.state = tuple(part.detach() for part in last)
        dropped = self.drop(states)
        return self.decode(dropped), [states], [dropped]


@sound
def book_counting_lstm(path):
    """A stateful LSTM with tied weights, dropout and activation penalties reads numbers in order, digit by digit. The
    highest fifth is for validation.
    Source: fastai/fastbook2e, nlp_dive.ipynb"""
    ids = torch.tensor(["0123456789.".index(sign) for number in range(1, 3000) for sign in f"{number}."])
    parts = ids.tensor_split([len(ids) * 4 // 5])
    streams = [part[: (len(part) - 1) // 512 * 512 + 1] for part in parts]
    dls = DataLoaders(*(LMDataLoader([ids], bs=32, seq_len=16, **ON_CPU) for ids in streams), device="cpu")
    learn = TextLearner(dls, TiedLstm(11), loss_func=CrossEntropyLossFlat(), metrics=accuracy, path=path)
    return learn, cycle(15, 1e-2, wd=0.1)


@sound
def book_batch_norm_convnet(path):
    """Strided convolutions down to one pixel, each followed by batch norm (the last too), at a high rate and with
    activation statistics recorded.
    Source: fastai/fastbook2e, convolutions.ipynb"""
    pixels, labels = garment_bytes(2000)
    block = DataBlock(
        (ImageBlock(PILImageBW), CategoryBlock),
        get_x=lambda i: pixels[i, 0].numpy(),
        get_y=lambda i: GARMENTS[labels[i]],
        splitter=IndexSplitter(range(1600, 2000)),
        batch_tfms=Normalize(),
    )
    dls = block.dataloaders(list(range(2000)), path=path, bs=80, **ON_CPU)

    def halve(n_in, n_out, size=3, act=nn.ReLU):
        return nn.Sequential(nn.Conv2d(n_in, n_out, size, 2, size // 2), act(), nn.BatchNorm2d(n_out))

    model = nn.Sequential(halve(1, 8, 5), halve(8, 16), halve(16, 32), halve(32, 10, act=nn.Identity), nn.Flatten())
    learn = Learner(dls, model, F.cross_entropy, metrics=accuracy, cbs=ActivationStats(with_hist=True), path=path)
    return learn, cycle(5, 0.06)


def imagenette_dls(path):
    tfms = [*aug_transforms(size=24, min_scale=0.5), Normalize.from_stats(*imagenet_stats, cuda=False)]
    return photo_dls(path, *photos(630), splitter=IndexSplitter(range(480, 630)), bs=24, batch_tfms=tfms)


@sound
def book_bottleneck_resnet(path):
    """A ResNet of bottleneck blocks behind a three-layer stem, trained from scratch with torch's own loss.
    Source: fastai/fastbook2e, resnet.ipynb"""
    stem = ConvLayer(3, 16, stride=2), ConvLayer(16, 16), ConvLayer(16, 32), nn.MaxPool2d(3, 2, 1)
    blocks = ResBlock(4, 8, 8), ResBlock(4, 8, 16, stride=2), ResBlock(4, 16, 32, stride=2)
    model = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 6))
    return Learner(imagenette_dls(path), model, nn.CrossEntropyLoss(), metrics=accuracy, path=path), cycle(6, 3e-3)


def gather_velocity(p, mom, velocity=0, **_):
    return {"velocity": p.grad.data + mom * velocity}


def follow_velocity(p, lr, velocity, **_):
    p.data.sub_(velocity, alpha=lr)


@sound
def book_own_momentum(path):
    """An untrained ResNet with fastai's head, and SGD with momentum put together from optimizer callbacks.
    Source: fastai/fastbook2e, accel_sgd.ipynb"""
    momentum = partial(Optimizer, cbs=[gather_velocity, follow_velocity], mom=0.9)
    dls = imagenette_dls(path)
    learn = vision_learner(dls, short_resnet, pretrained=False, opt_func=momentum, metrics=accuracy, path=path)
    return learn, cycle(5, 0.01)
