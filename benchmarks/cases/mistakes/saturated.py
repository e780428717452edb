"Mistakes that `saturated` should name, each with its mended twin."

from torch import nn

from cases.kit import Recurrent, classifier, cycle, dense, digits, mistake


def enlarged(model, gain):
    "`model`, with all its weights but the last multiplied by `gain`."
    for weight in [p for p in model.parameters() if p.ndim > 1][:-1]:
        weight.data.mul_(gain)
    return model


@mistake("saturated")
def huge_weights_into_tanh(path, wrong):
    "The weights before two tanh layers start 30 times too large."
    model = enlarged(dense(64, 64, 64, 10, act=nn.Tanh), 30 if wrong else 1)
    return classifier(path, digits(), model, bs=32), cycle(4, 3e-3)


@mistake("saturated")
def huge_weights_in_an_rnn(path, wrong):
    "A plain RNN's weights start 15 times too large."
    model = enlarged(Recurrent(10, n_in=8, cell=nn.RNN), 15 if wrong else 1)
    return classifier(path, digits().inputs(lambda x: x.view(-1, 8, 8)), model), cycle(5, 1e-2)
