"Mistakes that `overregularized` should name, each with its mended twin."

from functools import partial

import torch
import torch.nn.functional as F
from fastai.collab import collab_learner
from fastai.vision.all import (
    SGD,
    BCEWithLogitsLossFlat,
    OptimWrapper,
    accuracy,
)

from cases.kit import (
    Bag,
    binary_masks,
    classifier,
    clusters,
    cycle,
    dense,
    digits,
    documents,
    garments,
    learner,
    logit_accuracy,
    mistake,
    rating_dls,
    ratings,
    segmenter,
    steady,
    torch_dls,
    torch_learner,
)


@mistake("overregularized")
def collab_decay_of_ten(path, wrong):
    "A weight decay of 10 instead of 0.1 keeps a recommender's factors near zero."
    learn = collab_learner(rating_dls(path, ratings()), n_factors=8, y_range=(0.5, 5.5))
    return learn, cycle(5, 3e-2, wd=10.0 if wrong else 0.1)


@mistake("overregularized")
def torch_adam_with_fastai_decay(path, wrong):
    "A weight decay that suits AdamW is given to torch's Adam, which adds it to the gradients."
    optimizer = torch.optim.Adam if wrong else torch.optim.AdamW
    opt_func = partial(OptimWrapper, opt=optimizer, weight_decay=0.3)
    return classifier(path, digits(), dense(64, 64, 32, 10), opt_func=opt_func, bs=32), steady(6, 3e-3)


@mistake("overregularized")
def decay_exponent_lost_its_sign(path, wrong):
    "The weight decay is 5e1 rather than 5e-4, for a segmenter without BatchNorm."
    learn = learner(path, binary_masks(), segmenter(norm=None), BCEWithLogitsLossFlat(), logit_accuracy, bs=32)
    return learn, steady(5, 5e-3, wd=5e1 if wrong else 5e-4)


@mistake("overregularized")
def penalty_summed_into_mean_loss(path, wrong):
    "A summed L2 penalty is added to a mean loss, with a factor that makes it the larger by far."
    model, factor = dense(20, 64, 4), 0.2 if wrong else 1e-4

    def penalised(out, y):
        return F.cross_entropy(out, y) + factor * sum(p.pow(2).sum() for p in model.parameters())

    return torch_learner(path, clusters(), model, penalised, accuracy), cycle(6, 1e-2)


@mistake("overregularized")
def momentum_typed_as_weight_decay(path, wrong):
    "The 0.9 that was meant as SGD's momentum is passed as its weight decay."
    opt = partial(SGD, mom=0.0 if wrong else 0.9)
    learn = classifier(path, garments(2000), dense(196, 64, 10), opt_func=opt)
    return learn, steady(5, 3e-2, wd=0.9 if wrong else 0.0)


@mistake("overregularized")
def adamw_decay_given_to_torch_adam(path, wrong):
    "A text model gets AdamW's usual decay of 0.1 in `torch.optim.Adam`, where it is an L2 term in the gradient."
    learn = classifier(path, documents(2500), Bag(), dls=torch_dls)
    kind = torch.optim.Adam if wrong else torch.optim.AdamW
    learn.opt = OptimWrapper(opt=kind(learn.model.parameters(), weight_decay=0.1))
    return learn, steady(5, 2e-2)
