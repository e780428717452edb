"""Time several fits at once by letting them take turns, so that a noisy machine slows them all alike."""

import contextlib
import gc
import random
import threading
import time

import torch


class Turns:
    "Each fit has a thread, and only the one whose turn it is runs."

    def __init__(self, names):
        self.queue, self.changed = list(names), threading.Condition()
        self.next_round, self.rng = [], random.Random(0)
        self.seconds = dict.fromkeys(names, 0.0)

    def take(self, name):
        with self.changed:
            self.changed.wait_for(lambda: self.queue[0] == name)
        self.start = time.perf_counter()

    def give(self, name, again=True):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds[name] += time.perf_counter() - self.start
        with self.changed:
            self.queue, self.next_round = self.queue[1:], self.next_round + [name] * again
            if not self.queue:  # in a new order, since a fit's speed depends on what ran just before it
                self.queue, self.next_round = self.rng.sample(self.next_round, len(self.next_round)), []
            self.changed.notify_all()


def time_fits(make_learner, callbacks, epochs, steps_a_turn):
    "The seconds that a whole fit takes with each of `callbacks`, a dict of lists."
    turns, errors = Turns(callbacks), []

    def fit(name, learn):
        plain = learn.one_batch

        def one_batch(index, batch):  # not a callback, which would add to the cost of every fit
            plain(index, batch)
            if (index + 1) % steps_a_turn == 0:
                for cb in callbacks[name]:  # a threaded writer must do its work in its own turn
                    if "writer" in vars(cb):
                        cb.writer.flush()
                turns.give(name)
                turns.take(name)

        learn.one_batch = one_batch
        turns.take(name)
        try:
            learn.fit(epochs, cbs=callbacks[name])
        except Exception as error:
            errors.append(error)
        finally:
            turns.give(name, again=False)

    threads = [threading.Thread(target=fit, args=(name, make_learner())) for name in callbacks]
    gc.collect()  # or one fit would pay for a full collection that the imports and the set-up have made due
    with contextlib.redirect_stdout(None):  # waiting for a turn looks to Doctor like waiting for data
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]
    return turns.seconds
