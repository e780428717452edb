"Mistakes that `slow_part` should name, each with its mended twin."

import time

from fastai.basics import Callback

from cases.kit import classifier, cycle, dense, digits, mistake


class Dashboard(Callback):
    "Each call takes a tenth of a second."

    def __init__(self, every):
        self.every = every

    def after_step(self):
        if self.train_iter % self.every == 0:
            time.sleep(0.1)


@mistake("slow_part")
def upload_on_every_step(path, wrong):
    "A callback sends the loss away after each step, and the twin after each hundredth."
    learn = classifier(path, digits(), dense(64, 64, 10))
    return learn.add_cb(Dashboard(1 if wrong else 100)), cycle(4, 3e-3)
