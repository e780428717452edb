"Recipes from fastai's courses and from Walk with fastai."

from functools import partial
from operator import getitem

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from cases.kit import (
    ON_CPU,
    customers,
    cycle,
    fine_tune,
    from_torch,
    garment_bytes,
    sound,
    split,
    steady,
    table_dls,
    torch_dls,
)
from fastai.tabular.all import TabularModel, tabular_config, tabular_learner
from fastai.vision.all import (
    AccumMetric,
    CategoryBlock,
    DataBlock,
    DataLoaders,
    EarlyStoppingCallback,
    GradientAccumulation,
    ImageBlock,
    IndexSplitter,
    Learner,
    LinBnDrop,
    LossMetrics,
    Mish,
    Normalize,
    NormType,
    OptimWrapper,
    PILImageBW,
    RandomSplitter,
    TfmdDL,
    TransformBlock,
    accuracy,
    aug_transforms,
    create_body,
    create_head,
    error_rate,
    exp_rmspe,
    imagenet_stats,
    ranger,
    sigmoid_range,
    unet_learner,
    vision_learner,
)
from fastai.vision.gan import GANLearner, basic_critic, basic_generator, generate_noise
from sklearn.metrics import recall_score
from torch import nn
from torch.utils.data import DataLoader

from recipes.parts import DISTINCT, as_photos, in_turn, photo_dls, photos, short_resnet, staged


def torch_optimizer(kind, **kwargs):
    return partial(OptimWrapper, opt=partial(kind, **kwargs))


TORCH_CYCLE = {"pct_start": 0.3, "div_final": 2.5e5}  # the shape of torch's OneCycleLR


@sound
def course_titanic(path):
    """A small table with gaps, two layers of ten units, and sixteen epochs at a high, constant rate.
    Source: fastai/course22, 06-why-you-should-use-a-framework.ipynb"""
    df = customers(1300, strength=1.5, bias=-0.7)
    df.loc[np.random.rand(len(df)) < 0.2, "bill"] = np.nan
    dls = table_dls(path, df, "left", valid=list(RandomSplitter()(df)[1]), y_block=CategoryBlock())
    return tabular_learner(dls, [10, 10], metrics=accuracy, path=path), steady(16, 0.03)


@sound
def course_gradient_accumulation(path):
    """Fine-tuning at a high rate, in half-size batches whose gradients are added up before each step.
    Source: fastai/course22, 10-scaling-up-road-to-the-top-part-3.ipynb"""
    augment = aug_transforms(size=32, min_scale=0.75)
    dls = photo_dls(path, *photos(470, size=40), bs=8, batch_tfms=augment)
    learn = vision_learner(dls, short_resnet, metrics=error_rate, cbs=GradientAccumulation(16), path=path)
    return learn, fine_tune(5, 0.01)


@sound
def course_store_sales(path):
    """Log sales from embeddings of shop and date, with a range that starts at zero and the last weeks held out. A
    cycle with strong weight decay is followed by two gentler ones.
    Source: fastai/course-v3, nbs/dl1/lesson6-rossmann.ipynb"""
    day, shop = np.divmod(np.arange(160 * 20), 20)
    offer, distance = np.random.rand(len(day)) < 0.4, np.random.lognormal(7, 1, 20)[shop]
    level = 8.6 + 0.35 * np.random.randn(20)[shop] + 0.15 * np.cos(day % 7) + 0.3 * offer
    df = pd.DataFrame({"shop": shop, "weekday": day % 7, "offer": offer}).astype(str)
    df["distance"], df["log_sales"] = distance, level + 0.1 * np.random.randn(len(day))
    dls = table_dls(path, df, "log_sales", valid=list(df.index[day >= 145]), bs=128)
    config = tabular_config(ps=[0.001, 0.01], embed_p=0.04)
    y_range = 0, df.log_sales.max() + np.log(1.2)
    learn = tabular_learner(dls, [200, 100], config=config, y_range=y_range, metrics=exp_rmspe, path=path)
    return learn, in_turn(cycle(6, 1e-2, wd=0.2), cycle(5, 3e-4), cycle(5, 3e-4))


class PerceptualLoss(nn.Module):
    "L1 distances between two pictures, between a fixed network's maps of them, and between those maps' Gram matrices."

    def __init__(self):
        super().__init__()
        net = short_resnet().eval().requires_grad_(False)
        self.stages = nn.ModuleList([net[:3], net[3:5]])

    def forward(self, out, target):
        out, target = out.as_subclass(torch.Tensor), target.as_subclass(torch.Tensor)
        self.pixels, self.maps, self.grams = F.l1_loss(out, target), 0, 0
        for stage, weight in zip(self.stages, (5, 2)):
            out, target = stage(out), stage(target)
            self.maps += weight * F.l1_loss(out, target)
            self.grams += 5 * weight**2 * F.l1_loss(self.gram(out), self.gram(target))
        return self.pixels + self.maps + self.grams

    @staticmethod
    def gram(maps):
        return torch.einsum("nchw,ndhw->ncd", maps, maps) / maps[0].numel()


@sound
def course_super_resolution(path):
    """A U-Net with weight norm sharpens blurred pictures under a perceptual loss, whose parts are the metrics. Each
    cycle spends nine tenths of its time warming up.
    Source: fastai/course-v3, nbs/dl1/lesson7-superres.ipynb"""
    pixels = garment_bytes(230)[0].float()
    sharp, blurred = as_photos(pixels, 16), as_photos(F.avg_pool2d(pixels, 2), 16)
    tfms = [*aug_transforms(max_zoom=2.0), Normalize.from_stats(*imagenet_stats, cuda=False)]
    dls = photo_dls(path, blurred, sharp, ImageBlock, bs=4, batch_tfms=tfms)
    learn = unet_learner(
        dls,
        short_resnet,
        n_out=3,
        loss_func=PerceptualLoss(),
        metrics=LossMetrics("pixels,maps,grams"),
        wd=1e-3,
        blur=True,
        norm_type=NormType.Weight,
        path=path,
    )
    return learn, staged(cycle(1, slice(1e-2), pct_start=0.9), cycle(5, slice(1e-5, 1e-3), pct_start=0.9))


@sound
def course_wgan(path):
    """A Wasserstein GAN with clipped weights and Adam without momentum. As in the lesson, nothing is held out.
    Source: fastai/course-v3, nbs/dl1/lesson7-wgan.ipynb"""
    images, _ = photos(480, (0, 1, 9), 16)
    block = DataBlock(
        (TransformBlock, ImageBlock(PILImageBW)),
        get_x=generate_noise,
        get_y=lambda i: images[i, ..., 0],
        splitter=IndexSplitter([]),
        batch_tfms=Normalize.from_stats([0.5], [0.5], cuda=False),
    )
    dls = block.dataloaders(list(range(len(images))), path=path, bs=8, **ON_CPU)
    generator = basic_generator(16, 1, n_features=16, n_extra_layers=1)
    critic = basic_critic(16, 1, n_features=16, n_extra_layers=1)
    adam = torch_optimizer(torch.optim.Adam, betas=(0.0, 0.99))
    learn = GANLearner.wgan(dls, generator, critic, opt_func=adam, path=path)
    learn.recorder.train_metrics, learn.recorder.valid_metrics = True, False
    return learn, steady(10, 3e-3, wd=0.0)


class Variational(nn.Module):
    "Returns the logits of the pixels, and the mean and log variance of the code."

    def __init__(self, pixels=196, width=100, code=50):
        super().__init__()

        def layer(n_in, n_out, act=nn.SiLU):
            linear = nn.Linear(n_in, n_out)
            nn.init.kaiming_normal_(linear.weight, a=0.2)
            return nn.Sequential(linear, act(), nn.BatchNorm1d(n_out))

        self.encode = nn.Sequential(layer(pixels, width), layer(width, width), layer(width, 2 * code, nn.Identity))
        self.decode = nn.Sequential(layer(code, width), layer(width, width), layer(width, pixels, nn.Identity))

    def forward(self, x):
        mean, log_var = self.encode(x).chunk(2, 1)
        return self.decode(mean + torch.randn_like(mean) * (log_var / 2).exp()), mean, log_var


def reconstruction(out, x):
    return F.binary_cross_entropy_with_logits(out[0], x)


def divergence(out, x):
    _, mean, log_var = out
    return (mean**2 + log_var.exp() - log_var - 1).mean() / 2


@sound
def course_vae(path):
    """A dense variational autoencoder with batch norm after every layer, torch's Adam, and both terms as metrics.
    Source: fastai/course22p2, nbs/29_vae.ipynb"""
    x = garment_bytes(4000)[0].flatten(1) / 255
    learn = Learner(
        torch_dls(split(x, x), 128),
        Variational(),
        lambda out, x: reconstruction(out, x) + divergence(out, x),
        opt_func=torch_optimizer(torch.optim.Adam, eps=1e-5, weight_decay=0),
        metrics=[divergence, reconstruction],
        path=path,
    )
    return learn, cycle(14, 3e-2, **TORCH_CYCLE)


class TimedBlock(nn.Module):
    "A residual block that is told the noise step, and starts as the identity."

    def __init__(self, width):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1)) for _ in range(2)
        )
        self.step = nn.Linear(32, width)
        nn.init.zeros_(self.second[-1].weight)

    def forward(self, x, step):
        return x + self.second(self.first(x) + self.step(step)[..., None, None])


class Denoiser(nn.Module):
    "A U-Net of two levels."

    def __init__(self):
        super().__init__()
        self.step = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU())
        self.start, self.down = nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 32, 3, 2, 1)
        self.blocks = nn.ModuleList(TimedBlock(width) for width in (16, 32, 16))
        self.up = nn.Sequential(nn.Conv2d(32, 16, 1), nn.Upsample(scale_factor=2))
        self.end = nn.Sequential(nn.GroupNorm(8, 16), nn.SiLU(), nn.Conv2d(16, 1, 3, padding=1))
        nn.init.zeros_(self.end[-1].weight)

    def forward(self, x, steps):
        angles = steps[:, None] * torch.logspace(0, -3, 8)
        step = self.step(torch.cat([angles.sin(), angles.cos()], 1))
        fine = self.blocks[0](self.start(x), step)
        coarse = self.blocks[1](self.down(fine), step)
        return self.end(self.blocks[2](fine + self.up(coarse), step))


@sound
def course_diffusion(path):
    """A U-Net with zeroed last layers predicts the noise that the loaders add, afresh for validation too.
    Source: fastai/course22p2, nbs/19_DDPM_v3.ipynb"""
    kept = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)[:, None, None, None]

    def add_noise(pictures):
        clean = torch.stack(pictures)
        steps, noise = torch.randint(1000, (len(clean),)), torch.randn_like(clean)
        return kept[steps].sqrt() * clean + (1 - kept[steps]).sqrt() * noise, steps, noise

    train, valid = (garment_bytes(1250)[0] / 255 - 0.5).split(960)
    dls = from_torch(*(DataLoader(part, 32, part is train, collate_fn=add_noise) for part in (train, valid)))
    dls.n_inp = 2
    adamw = torch_optimizer(torch.optim.AdamW, eps=1e-5)
    return Learner(dls, Denoiser(), nn.MSELoss(), opt_func=adamw, path=path), cycle(5, 1e-2, **TORCH_CYCLE)


class ThreeHeads(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.body = create_body(short_resnet(), cut=-2)
        self.heads = nn.ModuleList(create_head(128, size) for size in sizes)

    def forward(self, x):
        maps = self.body(x)
        return [head(maps) for head in self.heads]


class HeadRecall(AccumMetric):
    "The macro recall of one of several outputs."

    def __init__(self, head, name):
        super().__init__(recall_score, to_np=True, invert_arg=True, name=name, average="macro")
        self.head = head

    def accumulate(self, learn):
        self.accum_values(learn.pred[self.head].argmax(1), learn.yb[self.head])


def weighted_heads(outs, *targets):
    return sum(weight * F.cross_entropy(out, y) for weight, out, y in zip((2, 1, 1), outs, targets))


@sound
def course_three_targets(path):
    """One pretrained body, never frozen, with a head for each of three labels; the loss is a weighted sum.
    Source: walkwithfastai/walkwithfastai.github.io, nbs/course2020/vision/06_Multimodal_Head_and_Kaggle.ipynb"""
    pixels, kinds = garment_bytes(470, DISTINCT)
    turned, inverted = torch.randint(2, (2, 470))
    pixels = torch.where(turned.view(-1, 1, 1, 1) == 1, pixels.transpose(2, 3), pixels)
    images = as_photos(torch.where(inverted.view(-1, 1, 1, 1) == 1, 255 - pixels, pixels))
    block = DataBlock(
        (ImageBlock, CategoryBlock, CategoryBlock, CategoryBlock),
        n_inp=1,
        getters=[partial(getitem, column) for column in (images, kinds.tolist(), turned.tolist(), inverted.tolist())],
        splitter=RandomSplitter(0.32),
        batch_tfms=[*aug_transforms(do_flip=False), Normalize.from_stats(*imagenet_stats, cuda=False)],
    )
    dls = block.dataloaders(list(range(470)), path=path, bs=16, val_bs=64, **ON_CPU)
    recalls = [HeadRecall(head, name) for head, name in enumerate(["kind", "turned", "inverted"])]
    return Learner(dls, ThreeHeads(dls.c), weighted_heads, metrics=recalls, path=path), cycle(5, 1e-3)


class TableAutoencoder(nn.Module):
    "Rebuilds a row's category and numbers, after a tenth of the cells have been swapped with those of other rows."

    def __init__(self, kinds, low, high):
        super().__init__()
        self.encode = TabularModel([(kinds, 4)], len(low), 16, [128, 64], ps=0.1, embed_p=0.01, act_cls=Mish())
        self.decode = nn.Sequential(LinBnDrop(16, 64, p=0.1, act=Mish()), LinBnDrop(64, 128, p=0.1, act=Mish()))
        self.kind, self.numbers, self.range = nn.Linear(128, kinds), nn.Linear(128, len(low)), (low, high)

    def swapped(self, cells):
        if not self.training:
            return cells
        return torch.where(torch.rand(cells.shape) < 0.1, cells[torch.randperm(len(cells))], cells)

    def forward(self, kind, numbers):
        features = self.decode(self.encode(self.swapped(kind), self.swapped(numbers)))
        return self.kind(features), sigmoid_range(self.numbers(features), *self.range)


def row_loss(out, kind, numbers):
    return F.cross_entropy(out[0], kind[:, 0]) + F.mse_loss(out[1], numbers)


@sound
def course_table_autoencoder(path):
    """A denoising autoencoder for table rows with Ranger. It is given a hundred epochs and stops at the first that
    brings no gain.
    Source: walkwithfastai/walkwithfastai.github.io, nbs/03_tab.ae.ipynb"""
    causes = torch.randn(4000, 3)
    numbers = causes @ F.normalize(torch.randn(3, 6), dim=0) + 0.2 * torch.randn(4000, 6)
    kinds = (causes @ torch.randn(3, 5) + torch.randn(4000, 5)).argmax(1, keepdim=True)
    rows = list(zip(kinds, numbers, kinds, numbers))
    train = TfmdDL(rows[:3200], bs=128, shuffle=True, **ON_CPU)
    dls = DataLoaders(train, TfmdDL(rows[3200:], bs=128, **ON_CPU), device="cpu")
    dls.n_inp = 2
    model = TableAutoencoder(5, *numbers[:3200].aminmax(dim=0))

    def fit(learn, cbs):
        learn.fit_flat_cos(100, 4e-3, cbs=[EarlyStoppingCallback(), *cbs])

    return Learner(dls, model, row_loss, opt_func=ranger, wd=0.01, path=path), fit
