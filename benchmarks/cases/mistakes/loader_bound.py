"Mistakes that `loader_bound` should name, each with its mended twin."

import time

from cases.kit import (
    classifier,
    cycle,
    dense,
    digits,
    fastai_dls,
    mistake,
)


@mistake("loader_bound")
def slow_loader(path, wrong):
    "Each batch takes a quarter of a second to load, and a few milliseconds to train on."
    dls = fastai_dls(digits())
    if wrong:
        dls.train.before_batch = lambda batch: time.sleep(0.25) or batch
    return classifier(path, dls, dense(64, 64, 10)), cycle(4, 3e-3)
