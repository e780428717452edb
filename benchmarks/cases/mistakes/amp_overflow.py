"Mistakes that `amp_overflow` should name, each with its mended twin."

from torch import nn

from cases.kit import classifier, cycle, dense, digits, learner, mistake
from cases.parts import CpuFp16


@mistake("amp_overflow")
def scale_doubles_after_every_step(path, wrong):
    "The scaler's growth_interval is 1, so it overflows on every other step."
    scaler = CpuFp16(growth_interval=1 if wrong else 2000)
    return classifier(path, digits(), dense(64, 64, 10), bs=32, cbs=scaler), cycle(4, 3e-3)


@mistake("amp_overflow nonfinite")
def loss_too_steep_for_half_precision(path, wrong):
    "The loss is multiplied so far that its gradients overflow float16 at any usual scale."
    factor = 1e6 if wrong else 1

    def loss(out, y):
        return factor * nn.functional.cross_entropy(out, y)

    return learner(path, digits(), dense(64, 64, 10), loss, bs=32, cbs=CpuFp16()), cycle(4, 3e-3)
