"""Data and models that the rebuilt recipes share.

The recipes keep their sources' losses, metrics, splits, callbacks, optimizers and schedules. To run in seconds on one
core they use less data, smaller batches and narrower models, and they leave out half precision.
"""

from copy import deepcopy
from functools import cache

import timm
import torch
import torch.nn.functional as F
from cases.kit import ON_CPU, garment_bytes
from fastai.vision.all import (
    CategoryBlock,
    DataBlock,
    ImageBlock,
    MaskBlock,
    RandomSplitter,
    ResBlock,
    XResNet,
    imagenet_stats,
    model_meta,
    params,
)
from torch import nn

GARMENTS = "shirt trousers pullover dress coat sandal blouse sneaker bag boot".split()
DISTINCT = (0, 1, 4, 5, 8, 9)  # six classes that are seldom confused


def as_photos(pixels, size=32):
    "Grey pictures, enlarged, as RGB arrays."
    large = F.interpolate(pixels.float(), size=size, mode="bilinear").clamp(0, 255).byte()
    return large.permute(0, 2, 3, 1).repeat(1, 1, 1, 3).numpy()


def imagenet_tensors(pixels, size=32):
    "Grey pictures, enlarged, in three channels that are normalised as for ImageNet."
    mean, std = torch.tensor(imagenet_stats)[..., None, None]
    return (F.interpolate(pixels / 255, size=size, mode="bilinear") - mean) / std


def photos(n, classes=DISTINCT, size=32):
    "Garments as RGB arrays, and their names."
    pixels, labels = garment_bytes(n, classes)
    return as_photos(pixels, size), [GARMENTS[classes[label]] for label in labels]


def photo_dls(path, images, labels, y_block=CategoryBlock, splitter=None, bs=12, item_tfms=None, batch_tfms=None):
    "A `DataBlock` of RGB arrays. Unless there is a `splitter`, 150 random ones are for validation."
    block = DataBlock(
        (ImageBlock, y_block),
        get_x=lambda i: images[i],
        get_y=lambda i: labels[i],
        splitter=splitter or RandomSplitter(150.5 / len(images)),
        item_tfms=item_tfms,
        batch_tfms=batch_tfms,
    )
    return block.dataloaders(list(range(len(images))), path=path, bs=bs, val_bs=64, **ON_CPU)


def mask_dls(path, codes, levels, n=270, bs=6):
    "Noisy 16x16 garments, and for each pixel how many `levels` of brightness it passes."
    clean = F.interpolate(garment_bytes(n)[0].float(), size=16, mode="bilinear")
    masks = sum((clean[:, 0] > level).byte() for level in levels).numpy()
    images = as_photos(clean + 20 * torch.randn(clean.shape), 16)
    return photo_dls(path, images, masks, MaskBlock(codes), bs=bs)


@cache
def _imagenet_resnet():
    with torch.random.fork_rng():  # so that a case draws the same numbers whether or not it is the first to ask
        return timm.create_model("resnet18.a1_in1k", pretrained=True)


def short_resnet(pretrained=True):
    "ResNet-18 up to the end of its third block (128 maps), as an architecture for fastai's vision learners."
    net = deepcopy(_imagenet_resnet()) if pretrained else timm.create_model("resnet18")
    stem = net.conv1, net.bn1, net.act1, net.maxpool
    return nn.Sequential(*stem, net.layer1, net.layer2[:1], nn.AdaptiveAvgPool2d(1), nn.Flatten())


def _early_late_and_head(model):
    return [params(model[0][:5]), params(model[0][5:]), params(model[1:])]


model_meta[short_resnet] = {"cut": -2, "split": _early_late_and_head, "stats": imagenet_stats}


def narrow_xresnet(n_out, **kwargs):
    "fastai's XResNet with a slim stem, an eighth of the width, and one block in each stage."
    return XResNet(ResBlock, 1, [1, 1, 1, 1], n_out=n_out, stem_szs=(16, 16, 64), widen=0.125, **kwargs)


def staged(first, second):
    "Two fits, with the whole model unfrozen for the second."

    def fit(learn, cbs):
        first(learn, cbs)
        learn.unfreeze()
        second(learn, cbs)

    return fit


def in_turn(*fits):
    def fit(learn, cbs):
        for one in fits:
            one(learn, cbs)

    return fit
