"Mistakes that `growing_memory` should name, each with its mended twin."

from fastai.basics import Callback

from cases.kit import classifier, cycle, dense, digits, mistake


class WeightHistory(Callback):
    def __init__(self, whole):
        self.whole, self.kept = whole, []

    def after_step(self):
        weight = max(self.model.parameters(), key=lambda p: p.numel()).detach()
        self.kept.append(weight.clone() if self.whole else weight.norm().item())


@mistake("growing_memory")
def weights_kept_on_every_step(path, wrong):
    "A callback keeps a layer's weights, to plot their norm later."
    learn = classifier(path, digits(), dense(64, 640, 640, 10))
    return learn.add_cb(WeightHistory(wrong)), cycle(6, 1e-3)
