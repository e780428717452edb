"""One fingerprint of the whole process, around each of our entry points, for every learner of the zoo."""

import gc
import random
import threading
import warnings

import fsspec
import numpy as np
import pytest
import torch
from helpers import CpuAmp, board, fingerprint, on_gpu
from torch import nn
from zoo import ZOO

from fastai_tbx.all import (
    StepInspector,
    TensorBoardProjectorCallback,
    TrainSetMetrics,
    audit,
    checkup,
    diagnose,
    export_graph,
    projector_word_embeddings,
)

pytestmark = pytest.mark.slow


def shallow(value):
    "The attributes of an object: plain ones by value, and the others by identity."
    plain = int | float | str | None
    return {key: item if isinstance(item, plain) else id(item) for key, item in getattr(value, "__dict__", {}).items()}


def autocast_depth():
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    return depth


def torch_state():
    return {
        "cuda": [state.tolist() for state in torch.cuda.get_rng_state_all()] if torch.cuda.is_available() else None,
        "autocast": [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")],
        "nesting": (autocast_depth(), torch.is_autocast_cache_enabled()),
        "grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "modes of torch": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "global hooks": [len(table) for name, table in vars(nn.modules.module).items() if name.endswith("_hooks")],
    }


def outcome(learn, folder):
    "What two processes that did the same must agree on."
    parameters = list(learn.model.parameters())
    return {
        **fingerprint(learn),
        **torch_state(),
        "parameters": [(p.device, p.requires_grad, p.grad is None or p.grad.abs().sum().item()) for p in parameters],
        "hooks": [[len(v) for k, v in vars(m).items() if k.endswith("_hooks")] for m in learn.model.modules()],
        "files": {path: path.is_dir() or path.read_bytes() for path in folder.rglob("*")},
        "callbacks": [type(cb) for cb in learn.cbs],
    }


def state_of(generator):
    if isinstance(generator, random.Random):
        return generator.getstate()
    return repr(generator.bit_generator.state if isinstance(generator, np.random.Generator) else generator.get_state())


def process(learn, folder, generators):
    "And what must not change within one."
    pipelines = [vars(dl).get(name) for dl in learn.dls.loaders for name in ("after_item", "after_batch")]
    transforms = [step for pipeline in pipelines for step in getattr(pipeline, "fs", ())]
    objects = [learn, learn.loss_func, learn.dls, *learn.dls.loaders, *pipelines, *transforms]
    return outcome(learn, folder) | {
        "every generator": list(map(state_of, generators)),
        "attributes": list(map(shallow, [*objects, *learn.cbs, *learn.metrics, *learn.model.modules()])),
        "files in memory": fsspec.filesystem("memory").find("/"),
        "warnings": (list(warnings.filters), np.geterr()),
        "threads": threading.active_count(),
    }


def differences(found, expected):
    return [key for key in expected if found[key] != expected[key]]


def build(name, mode, device, folder):
    learn = ZOO[name](folder)
    if mode == "mixed":
        learn = learn.to_fp16() if device == "cuda" else learn.add_cb(CpuAmp("fp16", init_scale=4.0))
    if mode == "frozen":
        for parameter in list(learn.model.parameters())[:-2]:
            parameter.requires_grad_(False)
    return on_gpu(learn) if device == "cuda" else learn


def validate(learn, *cbs):
    if len(learn.dls.valid):
        learn.validate(cbs=list(cbs))


# fastai's own WGAN fails in half precision, and it decides for itself what is frozen.
CASES = [(name, mode) for name in ZOO for mode in ("full", "mixed", "frozen") if name != "gan" or mode == "full"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name, mode", CASES)
def test_no_entry_point_leaves_a_trace(name, mode, device, tmp_path, run, no_mkldnn, monkeypatch):
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    learn = build(name, mode, device, folder)
    learn.fit(2, 1e-3)
    validate(learn)
    learn.fit(1, 1e-3)
    expected = outcome(learn, folder)

    def untraced(*actions):
        kinds = random.Random, np.random.RandomState, np.random.Generator
        generators = [o for o in gc.get_objects() if type(o) in kinds]
        for action in actions:
            before = process(learn, folder, generators)
            action()
            assert differences(process(learn, folder, generators), before) == [], action.__code__.co_firstlineno

    def words():
        if any(isinstance(module, nn.Embedding) for module in learn.model.modules()):
            projector_word_embeddings(learn, log_dir=run / "words")

    def suspects():
        if len(tb.item_losses.to_frame()):
            tb.item_losses.show(2)

    def items():
        if name != "language_model":
            assert "raised" not in str(audit(learn, tb))

    learn, tb = build(name, mode, device, folder), board(run / "fit", projector=True)
    alone = lambda: checkup(learn, strict=True), lambda: export_graph(learn, run / "graph"), words, items
    untraced(*alone)
    learn.fit(2, 1e-3, cbs=[tb, TrainSetMetrics(16, strict=True), StepInspector(4, strict=True)])
    untraced(*alone, suspects, lambda: diagnose(run / "fit"), lambda: tb.report().save(run / "report.html"))
    validate(learn, TensorBoardProjectorCallback(run / "points"))
    learn.fit(1, 1e-3, cbs=tb)
    assert differences(outcome(learn, folder), expected) == []
