"""`Worst losses` and `TrainSetMetrics` call the loss again, which a loss with a memory must not notice."""

import logging
from collections import deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import Board, board, digits, fingerprint
from torch import nn

from fastai_tbx._reach import reachable
from fastai_tbx.all import TrainSetMetrics

CALLS = 0


def warmed(pred, target, calls):
    return nn.functional.cross_entropy(pred, target) + float(calls) / 100 * pred.pow(2).mean()


class Counting(nn.Module):
    calls = 0

    def forward(self, pred, target):
        self.calls += 1
        return warmed(pred, target, self.calls)


class Combined:
    def __init__(self):
        self.parts = {"counting": [Counting()]}

    def __call__(self, pred, target):
        return self.parts["counting"][0](pred, target)


class Model(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)
        self.register_buffer("calls", torch.zeros(()))

    def loss(self, pred, target):
        return warmed(pred, target, self.calls.add_(1))


def in_a_closure(_):
    calls = 0

    def loss(pred, target):
        nonlocal calls
        calls += 1
        return warmed(pred, target, calls)

    return loss


def in_a_global(_):
    def loss(pred, target):
        global CALLS
        CALLS += 1
        return warmed(pred, target, CALLS)

    globals()["CALLS"] = 0
    return loss


def appending(pred, target, seen):
    seen.append(1)
    return warmed(pred, target, len(seen))


def adding(pred, target, state):
    state.calls += 1
    return warmed(pred, target, state.calls)


LOSSES = {
    "module": lambda _: Counting(),
    "nested": lambda _: Combined(),
    "method": lambda model: model.loss,
    "closure": in_a_closure,
    "global": in_a_global,
    "list": lambda _: partial(appending, seen=[]),
    "deque": lambda _: partial(appending, seen=deque()),
    "tensor": lambda _: partial(adding, state=SimpleNamespace(calls=torch.zeros(()))),
    "array": lambda _: partial(adding, state=SimpleNamespace(calls=np.zeros(()))),
}


@pytest.mark.parametrize("kind", LOSSES)
def test_training_is_the_same(kind, run):
    def fit(*cbs):
        learn = digits(Model)
        learn.loss_func = LOSSES[kind](learn.model)
        learn.fit(2, cbs=cbs)
        return fingerprint(learn) | {"recorded": [row[:2] for row in learn.recorder.values]}

    assert fit(board(run), TrainSetMetrics()) == fit()
    assert len(Board(run).tables("Worst losses")[-1]) == 9


def test_the_search_stops_at_a_learner_and_at_other_libraries():
    learn, logger, mine = digits(), logging.getLogger("loss"), Combined()
    found = {id(value) for value in reachable(lambda: (learn, logger, mine))}
    assert id(mine) in found and not found & {id(learn), id(learn.model), id(logger)}
