"Mistakes that `nonfinite` should name, each with its mended twin."

import torch

from cases.kit import Apply, classifier, clusters, cycle, dense, digits, mistake


@mistake("nonfinite")
def gaps_in_a_column_never_filled(path, wrong):
    "A few missing values reach the network as NaN, and the loss is NaN from then on."
    data = clusters().inputs(lambda x: x.masked_fill(torch.rand(x.shape) < 0.0005, torch.nan))
    return classifier(path, data if wrong else data.inputs(torch.nan_to_num), dense(20, 32, 4)), cycle(4, 1e-2)


@mistake("nonfinite")
def log_of_a_rectified_unit(path, wrong):
    "The logarithm of a silent unit is minus infinity."
    model = dense(64, 64, 10)
    model.insert(3, Apply(lambda x: (x + (0 if wrong else 1e-3)).log()))
    return classifier(path, digits(), model, bs=32), cycle(4, 3e-3)
