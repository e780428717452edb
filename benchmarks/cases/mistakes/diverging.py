"Mistakes that `diverging` should name, each with its mended twin."

from fastai.vision.all import SGD, MSELossFlat, ParamScheduler, SchedExp
from torch import nn

from cases.kit import (
    Attender,
    classifier,
    cycle,
    dense,
    friedman,
    garments,
    hide_future,
    learner,
    mistake,
    next_letters,
    steady,
    torch_learner,
)


@mistake("diverging")
def sgd_rate_given_to_adam(path, wrong):
    "Adam runs a regression at a peak rate of 3."
    return learner(path, friedman(), dense(10, 64, 64, 1), MSELossFlat()), cycle(5, 3.0 if wrong else 1e-2)


@mistake("diverging")
def schedule_grows_instead_of_decaying(path, wrong):
    "An exponential schedule is given its factor of decay, 10, as its last rate."
    schedule = ParamScheduler({"lr": SchedExp(3e-3, 10.0 if wrong else 3e-4)})
    return classifier(path, garments(), dense(196, 64, 32, 10), cbs=schedule), steady(6, 1e-3)


@mistake("diverging")
def summed_loss_under_sgd(path, wrong):
    "The squared error is summed over the batch, which multiplies the step of SGD by 64."
    loss = nn.MSELoss(reduction="sum" if wrong else "mean")
    return torch_learner(path, friedman(), nn.Linear(10, 1), loss, opt_func=SGD), steady(4, 0.0155)


@mistake("diverging")
def transformer_at_a_hundred_times_the_rate(path, wrong):
    "A transformer trains at a flat rate of 1, where 0.01 was meant."
    model = Attender(mask=hide_future)
    return classifier(path, next_letters(1500), model), steady(3, 1.0 if wrong else 1e-2)
