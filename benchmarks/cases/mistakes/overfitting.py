"Mistakes that `overfitting` should name, each with its mended twin."

import numpy as np
from fastai.tabular.all import tabular_learner
from fastai.vision.all import (
    accuracy,
)
from torch import nn

from cases.kit import (
    LETTERS,
    Recurrent,
    classifier,
    clusters,
    customers,
    cycle,
    dense,
    mistake,
    next_letters,
    steady,
    table_dls,
)


@mistake("overfitting")
def wide_net_on_few_noisy_rows(path, wrong):
    "A wide network trains for forty epochs on 300 noisy rows."
    data = clusters(1500, classes=2, flip_y=0.3).train_rows(slice(300))
    return classifier(path, data, dense(20, 256, 128, 2)), steady(40 if wrong else 4, 2e-3)


@mistake("overfitting")
def postcode_embedding_memorised(path, wrong):
    "A postcode that only a few customers share gets a wide embedding, by which they are memorised."
    df = customers(1500)
    if wrong:
        df["postcode"] = np.random.randint(10_000, 10_500, len(df)).astype(str)
    return tabular_learner(table_dls(path, df, "left"), [64, 32], metrics=accuracy), cycle(10, 1e-2)


@mistake("overfitting")
def lstm_memorises_a_page(path, wrong):
    "A language model is trained for thirty epochs on two pages of text."
    model = Recurrent(LETTERS, tokens=LETTERS, every=True, cell=nn.LSTM, width=96)
    data = next_letters(600).train_rows(slice(128))
    return classifier(path, data, model, bs=32), steady(30 if wrong else 8, 2e-2)
