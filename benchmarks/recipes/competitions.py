"Recipes from Kaggle notebooks and from other people's projects."

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from cases.kit import (
    ON_CPU,
    WORDS,
    cycle,
    documents,
    garment_bytes,
    pretrain,
    sound,
    table_dls,
)
from fastai.tabular.all import tabular_learner
from fastai.vision.all import (
    BCEWithLogitsLossFlat,
    Brightness,
    Callback,
    CategoryBlock,
    Contrast,
    DataBlock,
    DataLoader,
    DataLoaders,
    EarlyStoppingCallback,
    Hue,
    ImageBlock,
    IndexSplitter,
    Learner,
    MatthewsCorrCoef,
    Normalize,
    RandomSplitter,
    ReduceLROnPlateau,
    RegressionBlock,
    RocAucBinary,
    Saturation,
    SaveModelCallback,
    WeightedDL,
    accuracy,
    aug_transforms,
    error_rate,
    setup_aug_tfms,
    unet_learner,
    vision_learner,
)
from sklearn.model_selection import StratifiedKFold
from torch import nn

from recipes.parts import DISTINCT, as_photos, mask_dls, photo_dls, photos, short_resnet, staged


class AngularMargin(nn.Module):
    "Scaled cosines between features and class vectors, with a margin added to the angle of the true class."

    def __init__(self, n_in, n_out, scale=30, margin=0.5):
        super().__init__()
        self.centres = nn.Parameter(nn.init.xavier_uniform_(torch.empty(n_out, n_in)))
        self.scale, self.margin, self.labels = scale, margin, None

    def forward(self, features):
        cosines = F.normalize(features.as_subclass(torch.Tensor)) @ F.normalize(self.centres).T
        widened = (cosines.clamp(-0.9999, 0.9999).acos() + self.margin).clamp(max=torch.pi).cos()
        return self.scale * torch.where(F.one_hot(self.labels, len(self.centres)).bool(), widened, cosines)


class HandOverLabels(Callback):
    def before_batch(self):
        self.model[1][-1].labels = self.y.as_subclass(torch.Tensor)


@sound
def project_arcface(path):
    """An ArcFace layer ends a pretrained network. A callback hands it the labels of every batch, so the margin counts
    in validation too. The best weights are kept.
    Source: daisukelab/metric_learning, CIFAR-10/Benchmark_CIFAR10_Anomaly=1_Cosine.ipynb"""
    dls = photo_dls(path, *photos(470), bs=16)
    learn = vision_learner(dls, short_resnet, metrics=accuracy, cbs=HandOverLabels, path=path)
    learn.model[1][-1] = AngularMargin(512, dls.c)
    learn.create_opt()
    learn.freeze()

    def unfrozen(learn, cbs):
        learn.fit_one_cycle(5, slice(3e-3), cbs=[SaveModelCallback(), *cbs])

    return learn, staged(cycle(1, slice(3e-3)), unfrozen)


def score_rmse(out, y):
    return 100 * F.mse_loss(out.flatten().sigmoid(), y).sqrt()


@sound
def kaggle_popularity_fold(path):
    """A score from 0 to 100 is learned as a soft label under binary cross-entropy, on one stratified fold, with early
    stopping and the best weights kept. A pretrained ResNet stands in for the source's Swin transformer.
    Source: kongwilson/pawpularity, using_fastai/loader.py"""
    pixels, kinds = garment_bytes(450, DISTINCT)
    scores = (0.2 + 0.08 * kinds + 0.1 * torch.randn(450)).clamp(0.01, 1).numpy()
    _, fold = next(StratifiedKFold(3, shuffle=True).split(scores, pd.qcut(scores, 12, labels=False)))
    colours = setup_aug_tfms([Brightness(), Contrast(), Hue(), Saturation()])
    dls = photo_dls(path, as_photos(pixels), scores, RegressionBlock, IndexSplitter(fold), batch_tfms=colours)
    model = short_resnet().append(nn.Linear(128, 1))

    def fit(learn, cbs):
        best = SaveModelCallback("score_rmse", comp=np.less)
        stop = EarlyStoppingCallback("score_rmse", comp=np.less, min_delta=0.1, patience=5)
        learn.fit_one_cycle(6, 1e-3, cbs=[best, stop, *cbs])

    return Learner(dls, model, BCEWithLogitsLossFlat(), metrics=score_rmse, path=path), fit


@sound
def kaggle_rare_fraud(path):
    """A table in which one row in fifty is positive, left unbalanced and judged by accuracy and the area under the ROC.
    Source: aorursy/KT_dataset_py, ccjoshua_credit-card-fraud-using-fastai-tabular.py"""
    fraud = np.random.rand(8000) < 0.02
    df = pd.DataFrame(np.random.randn(8000, 14) + np.outer(fraud, np.random.randn(14))).add_prefix("component_")
    df["amount"], df["fraud"] = np.random.lognormal(3, 1.3, 8000), fraud.astype(int)
    dls = table_dls(path, df, "fraud", [Normalize], list(RandomSplitter()(df)[1]), y_block=CategoryBlock())
    return tabular_learner(dls, [200, 100], metrics=[accuracy, RocAucBinary()], path=path), cycle(5, 1e-2)


def generalised_dice(out, mask):
    "Dice loss over the whole batch, with each class weighted by the inverse square of its area."
    chances = out.as_subclass(torch.Tensor).softmax(1).movedim(1, -1).flatten(0, 2)
    truth = F.one_hot(mask.as_subclass(torch.Tensor).flatten().long(), 2)
    weights = truth.sum(0).clamp(min=1).float() ** -2
    return 1 - 2 * (weights * chances * truth).sum() / (weights * (chances + truth)).sum()


@sound
def project_generalised_dice(path):
    """A U-Net with self-attention finds a small foreground under generalised Dice loss, with almost no weight decay
    and no metric. The cited files give no schedule, so it gets one cycle.
    Source: fast-radiology/hydrocephalus, src/hydrocephalus/learner.py and losses.py"""
    dls = mask_dls(path, ["background", "bright"], (170,))
    learn = unet_learner(dls, short_resnet, loss_func=generalised_dice, self_attention=True, wd=1e-7, path=path)
    return learn, cycle(5, 3e-4)


@sound
def project_oversampling(path):
    """Rare classes are drawn as often as the common one in training, while validation keeps the true shares. The head
    is trained first, then everything.
    Source: galastra-bgu/iBex, trainx8.py"""
    images, names = photos(470, range(10))
    names = pd.Series(names).where(lambda name: name.isin(["bag", "trousers"]), "other")
    block = DataBlock(
        (ImageBlock, CategoryBlock),
        get_x=lambda i: images[i],
        get_y=lambda i: names[i],
        splitter=IndexSplitter(range(320, 470)),
        batch_tfms=aug_transforms(),
    )
    weights = 1 / names[:320].map(names[:320].value_counts()).to_numpy()
    dls = block.dataloaders(
        list(range(470)), path=path, bs=16, dl_type=WeightedDL, wgts=weights, dl_kwargs=[{}, {"wgts": None}], **ON_CPU
    )
    return vision_learner(dls, short_resnet, metrics=error_rate, path=path), staged(cycle(2, 3e-3), cycle(5, 3e-4))


@sound
def project_plateau(path):
    """Fine-tuning that keeps its best weights, with ReduceLROnPlateau on top of the one-cycle schedule. The
    augmentations are the milder of the two sets in the script.
    Source: MRW-Code/dl_morphology_labelling, training/data_processing/model_training_script.py"""
    dls = photo_dls(path, *photos(430), bs=16, batch_tfms=aug_transforms(mult=2, pad_mode="zeros", min_scale=0.5))

    def fit(learn, cbs):
        learn.fine_tune(6, cbs=[SaveModelCallback(), ReduceLROnPlateau(min_delta=0.1, patience=2), *cbs])

    return vision_learner(dls, short_resnet, metrics=[error_rate, accuracy], path=path), fit


class ModelComputesLoss(Callback):
    "For batches that are one dictionary: the model gets the labels and returns the loss, and the metrics get both."

    def before_batch(self):
        self.labels = self.x["labels"]

    def after_pred(self):
        self.learn.loss_grad, self.learn.loss = self.pred.loss, self.pred.loss.clone()
        self.learn.pred = self.pred.logits

    def after_loss(self):
        self.learn.yb = (self.labels,)


class Keywords(nn.Module):
    "Calls a model with the entries of a dictionary."

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, batch):
        return self.inner(**batch)


@sound
def project_transformer_with_labels(path):
    """A pretrained Hugging Face RoBERTa is given `labels=` and computes its own loss. The weights with the best
    Matthews correlation are kept.
    Source: walkwithfastai/walkwithfastai.github.io, nbs/07_nlp.external.transformers-glue.ipynb"""
    from transformers import RobertaConfig, RobertaForMaskedLM, RobertaForSequenceClassification  # slow to import

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    config = RobertaConfig(vocab_size=WORDS, max_position_embeddings=20, pad_token_id=0, **sizes)
    texts = documents(2000, 2).xt
    masked = texts.masked_fill(torch.rand(texts.shape) < 0.15, 1)
    base = pretrain(RobertaForMaskedLM(config), masked, texts, loss=lambda out, y: F.cross_entropy(out.logits.mT, y))
    model = RobertaForSequenceClassification(config)
    model.roberta.load_state_dict(base.roberta.state_dict())

    def loader(ids, labels, **kwargs):
        mask = (torch.arange(16) < torch.randint(11, 17, (len(ids), 1))).long()
        rows = [({"input_ids": x, "attention_mask": m, "labels": y},) for x, m, y in zip(ids * mask, mask, labels)]
        return DataLoader(rows, **kwargs, **ON_CPU)

    data = documents(2500, 2)
    dls = DataLoaders(loader(data.xt, data.yt, bs=32, shuffle=True), loader(*data.valid, bs=64), device="cpu")

    def fit(learn, cbs):
        learn.fit_one_cycle(5, 1e-3, cbs=[SaveModelCallback("matthews_corrcoef"), *cbs])

    metric = MatthewsCorrCoef()
    return Learner(dls, Keywords(model), F.cross_entropy, metrics=metric, cbs=ModelComputesLoss, path=path), fit
