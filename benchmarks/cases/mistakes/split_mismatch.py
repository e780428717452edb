"Mistakes that `split_mismatch` should name, each with its mended twin."

import pandas as pd
import torch
from fastai.tabular.all import tabular_learner
from fastai.vision.all import (
    CategoryBlock,
    CrossEntropyLossFlat,
    Dice,
    MSELossFlat,
    accuracy,
    accuracy_multi,
    error_rate,
    rmse,
)
from sklearn import datasets
from torch import nn

from cases.kit import (
    PIXEL_STATS,
    Bag,
    Recurrent,
    bundled,
    classifier,
    clusters,
    convnet,
    cycle,
    dense,
    documents,
    friedman,
    garment_bytes,
    learner,
    mistake,
    normalise,
    outfits,
    segmenter,
    silhouettes,
    split,
    table_dls,
    torch_learner,
    waves,
)
from cases.parts import log_priced_houses, small_tabular, wide_convnet


@mistake("split_mismatch")
def one_scaler_per_split(path, wrong):
    """Each split is min-max scaled by itself, and a spike in validation squeezes all its other rows.
    https://github.com/NetManAIOps/OmniAnomaly/issues/39"""
    data = friedman()
    data.xv[0] = 8.0

    def min_max(x, like):
        return 2 * (x - like.amin(0)) / (like.amax(0) - like.amin(0)) - 1

    data = data._replace(xt=min_max(data.xt, data.xt), xv=min_max(data.xv, data.xv if wrong else data.xt))
    return learner(path, data, dense(10, 64, 1, act=nn.GELU), MSELossFlat(), rmse), cycle(6, 2e-2)


@mistake("split_mismatch")
def one_vocabulary_per_split(path, wrong):
    "Each split numbers its words in the order in which it meets them."
    data = documents()

    def numbered(ids, like):
        index = {word: i for i, word in enumerate(dict.fromkeys(like.flatten().tolist()))}
        return ids.clone().apply_(index.get)

    data = data._replace(xt=numbered(data.xt, data.xt), xv=numbered(data.xv, data.xv if wrong else data.xt))
    return classifier(path, data, Bag()), cycle(5, 3e-2)


@mistake("split_mismatch")
def validation_read_as_bgr(path, wrong):
    "Training images are read as RGB, and validation images as BGR."
    x, y = garment_bytes(2500)
    tints = (torch.tensor([0.8, 0.5, 0.2]) + 0.2 * torch.randn(10, 3))[y] + 0.1 * torch.randn(len(y), 3)
    data = split(normalise(x * tints.clamp(0, 1)[..., None, None]), y)
    data = data._replace(xv=data.xv.flip(1)) if wrong else data
    return classifier(path, data, convnet(n_in=3)), cycle(4, 1e-2)


@mistake("split_mismatch")
def log_taken_of_training_targets_only(path, wrong):
    "The logarithm is taken of the training targets, and not of the validation targets."
    data = friedman()
    return learner(
        path, data._replace(yv=data.yv.exp()) if wrong else data, dense(10, 48, 1), MSELossFlat(), rmse
    ), cycle(6, 1e-2)


@mistake("split_mismatch")
def class_missing_from_validation_shifts_codes(path, wrong):
    "Each split encodes its own labels, and a class that validation lacks shifts the later codes."
    data = clusters(classes=5)
    kept = data.yv != 2
    yv = data.yv[kept].unique(return_inverse=True)[1] if wrong else data.yv[kept]
    data = data._replace(xv=data.xv[kept], yv=yv)
    return torch_learner(path, data, dense(20, 48, 5), nn.CrossEntropyLoss(), error_rate), cycle(6, 1e-2)


@mistake("split_mismatch")
def validation_columns_reordered(path, wrong):
    "The validation file has its columns in another order, and both are read by position."
    data = bundled(datasets.load_breast_cancer)
    data = data._replace(xv=data.xv.roll(1, 1)) if wrong else data
    return classifier(path, data.scaled(), dense(30, 32, 2), bs=16), cycle(6, 5e-3)


@mistake("split_mismatch")
def validation_masks_inverted(path, wrong):
    "In the validation masks, 1 stands for the background."
    data = silhouettes()
    data = data._replace(yv=1 - data.yv) if wrong else data
    return learner(path, data, segmenter(2), CrossEntropyLossFlat(axis=1), Dice(), bs=32), cycle(5, 1e-2)


@mistake("split_mismatch")
def last_rows_are_other_classes(path, wrong):
    "A table sorted by species is split by position, so that validation is a species that training all but lacks."
    data = clusters(2500, classes=5)
    df = pd.DataFrame(data.xt.numpy()).add_prefix("trait_").assign(species=[f"species_{y}" for y in data.yt.tolist()])
    df = df.sort_values("species", ignore_index=True) if wrong else df
    dls = table_dls(path, df, "species", y_block=CategoryBlock(vocab=sorted(set(df.species))))
    return tabular_learner(dls, [48], metrics=accuracy), cycle(4, 1e-2)


@mistake("split_mismatch unnormalized_input")
def validation_transform_skips_the_division(path, wrong):
    "The validation images of a multi-label model are normalised without first being divided by 255."
    data = outfits(1500)
    mean, std = PIXEL_STATS
    pixels = 255 * (data.xv * std + mean)
    used = data._replace(xv=(pixels - mean) / std) if wrong else data
    return torch_learner(path, used, wide_convnet(10), nn.BCEWithLogitsLoss(), accuracy_multi), cycle(3, 1e-2)


@mistake("split_mismatch")
def labels_factorized_split_by_split(path, wrong):
    "`pd.factorize` numbers the classes of each split by their first appearance, so the two numberings differ."
    data = waves(1500, classes=5)
    if wrong:
        data = data.targets(lambda y: torch.tensor(pd.factorize(y.numpy())[0]))
    return classifier(path, data, Recurrent(5)), cycle(5, 2e-2)


@mistake("split_mismatch")
def validation_file_in_square_feet(path, wrong):
    "The validation rows come from a file that gives areas in square feet, and the training rows in square metres."
    df = log_priced_houses()
    if wrong:
        df.loc[1600:, "area"] *= 10.76
    return small_tabular(table_dls(path, df, "price"), metrics=rmse), cycle(4, 2e-2)
