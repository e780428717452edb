"Mistakes that `constant_input` should name, each with its mended twin."

import math

import torch
import torch.nn.functional as F
from fastai.vision.all import (
    MSELossFlat,
    accuracy,
    rmse,
)
from torch import nn
from torch.utils.data import DataLoader, Dataset

from cases.kit import (
    WORDS,
    Bag,
    Recurrent,
    classifier,
    convnet,
    cycle,
    dense,
    documents,
    friedman,
    from_torch,
    garment_bytes,
    garments,
    image_dls,
    learner,
    messages,
    mistake,
    split,
    text_dls,
    torch_learner,
    vocabulary,
)


@mistake("constant_input")
def tokenizer_never_splits(path, wrong):
    "The tokenizer splits on tabs, so each text is one rare token and becomes `xxunk`."
    dls = text_dls(path, *messages(), split_char="\t" if wrong else " ")
    return classifier(path, dls, Bag(2, len(dls.vocab[0]))), cycle(3, 5e-2)


@mistake("constant_input")
def floats_stored_as_bytes(path, wrong):
    "Images scaled to just under 1 are stored in a byte array, which truncates every pixel to 0."
    x, y = garment_bytes()
    stored = torch.empty(x.shape, dtype=torch.uint8 if wrong else torch.float32)
    stored[:] = x / 256
    return classifier(path, split((stored.float() - 0.29) / 0.32, y), convnet(norm=None)), cycle(4, 1e-2)


class Cached(Dataset):
    def __init__(self, x, y, stale):
        self.x, self.y, self.stale = x, y, stale

    def __len__(self):
        return len(self.y)

    def __getitem__(self, i):
        return self.x[-1 if self.stale else i], self.y[i]


@mistake("constant_input")
def dataset_returns_last_image(path, wrong):
    "`__getitem__` uses a leftover index, and pairs the same image with every label."
    data = garments()
    train, valid = Cached(data.xt, data.yt, wrong), Cached(*data.valid, wrong)
    return classifier(path, from_torch(DataLoader(train, 64, True), DataLoader(valid, 64)), convnet()), cycle(4, 5e-3)


@mistake("constant_input")
def truncation_keeps_the_padding(path, wrong):
    "Documents are padded on the left and then cut on the right, which leaves only padding."
    data = documents().inputs(lambda ids: F.pad(ids, (48, 0)))
    data = data.inputs(lambda ids: ids[:, :16] if wrong else ids[:, -16:])
    return classifier(path, data, Recurrent(4, tokens=WORDS)), cycle(3, 2e-2)


@mistake("constant_input")
def nan_mean_filled_with_zeros(path, wrong):
    "One missing value makes the mean NaN, and `nan_to_num` then zeroes every input."
    data = friedman()
    data.xt[0, 0] = math.nan
    mean = data.xt.mean() if wrong else data.xt.nanmean()
    data = data.inputs(lambda x: (x - mean).nan_to_num())
    return learner(path, data, dense(10, 48, 1), MSELossFlat(), rmse), cycle(6, 1e-2)


@mistake("constant_input")
def vocabulary_keyed_by_bytes(path, wrong):
    "The vocabulary's keys are bytes and the words are strings, so every word is looked up as unknown."
    words = vocabulary()
    index = {word.encode() if wrong else word: i for i, word in enumerate(words)}
    data = documents().inputs(lambda ids: ids.clone().apply_(lambda i: index.get(words[i], 1)))
    model = nn.Sequential(nn.EmbeddingBag(WORDS, 16), nn.Linear(16, 4))
    return torch_learner(path, data, model, F.cross_entropy, accuracy), cycle(5, 3e-2)


@mistake("constant_input")
def vocabulary_in_another_case(path, wrong):
    "The texts are in capitals and the given vocabulary in lower case, so every word becomes `xxunk`."
    texts, labels = messages(400)
    vocab = ["xxunk", "xxpad", *sorted({word for text in texts for word in text.split()})]
    dls = text_dls(path, [text.upper() for text in texts] if wrong else texts, labels, vocab=vocab)
    return classifier(path, dls, Bag(2, len(vocab))), cycle(3, 8e-2)


@mistake("constant_input")
def float_images_cast_to_bytes(path, wrong):
    "Images scaled to 0..1 are cast to bytes for `PILImage` without multiplying by 255, and come out black."
    images, labels = garment_bytes(500, (0, 1, 7, 8))
    scaled = images / 256
    dls = image_dls(path, (scaled if wrong else scaled * 256).byte(), labels.tolist())
    return classifier(path, dls, convnet(4)), cycle(3, 1e-2)
