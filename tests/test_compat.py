"""Each private member of torch and fastai that we rely on. A failure here means that it has moved."""

import ast
import inspect
from pathlib import Path

import pytest
import torch
from fastai.basics import Callback, Learner, Recorder, TensorImage, TfmdDL, TfmdLists, Transform
from fastai.callback import schedule
from fastai.distributed import DistributedDL
from fastai.learner import SkipToEpoch
from helpers import digits
from torch import nn

from fastai_tbx._observe import compat

pytestmark = pytest.mark.quick
PACKAGE = Path(compat.__file__).parent.parent


def under(context, action):
    with context:
        return action()


def written_by(action):
    class Mode(compat.OperatorMode):
        def before(self, namespace, written):
            seen.append((namespace, [tensor.tolist() for tensor in written]))

    seen = []
    under(Mode(), action)
    return seen


def source_of(method):
    return inspect.getsource(getattr(Learner, method))


def hook_tables():
    module = nn.ReLU()
    for kind in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
        getattr(module, f"register_{kind}_hook")(print)
    return {key for key, value in vars(module).items() if isinstance(value, dict) and print in value.values()}


def compiled_in_place():
    (module := nn.ReLU()).compile(backend="eager")
    return module


def collectives_are_counted():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        before = compat.collectives_so_far()
        torch.distributed.all_reduce(torch.ones(1))
        return compat.collectives_so_far() > before
    finally:
        torch.distributed.destroy_process_group()


class OnValidation(Transform):
    split_idx = 1

    def encodes(self, x):
        return -x


class AsksItsModel(Callback):
    _default = "model"


def lookups_are_told_apart():
    usual, other = Callback(), AsksItsModel()
    usual.learn, other.model = NORM, NORM
    return usual.eps == other.eps and compat.asks_its_learner(usual) and not compat.asks_its_learner(other)


ONE, NORM = torch.ones(1, 1), nn.BatchNorm1d(1)
CHECKS = {
    "no_torch_function": lambda: type(under(compat.no_torch_function(), TensorImage(ONE).sum)) is torch.Tensor,
    "no_autocast": lambda: (
        under(torch.autocast("cpu"), lambda: under(compat.no_autocast(), lambda: ONE @ ONE)).dtype == torch.float32
    ),
    "has_storage": lambda: compat.has_storage(ONE) and not compat.has_storage(ONE.to_sparse()),
    "foreach_norm": lambda: compat.foreach_norm([torch.tensor([3.0, 4.0])])[0] == 5,
    "joined": lambda: compat.joined([ONE, torch.zeros(2)]).tolist() == [1, 0, 0],
    "set_grad_enabled": lambda: under(
        torch.no_grad(), lambda: compat.set_grad_enabled(True) or torch.is_grad_enabled()
    ),
    "sparse_values": lambda: compat.sparse_values(torch.eye(2).to_sparse()).tolist() == [1, 1],
    "in_transform": lambda: not compat.in_transform() and torch.vmap(lambda x: x * bool(compat.in_transform()))(ONE),
    "Conv": lambda: issubclass(nn.ConvTranspose3d, compat.Conv),
    "Norm": lambda: issubclass(nn.InstanceNorm1d, compat.Norm),
    "Dropout": lambda: issubclass(nn.Dropout2d, compat.Dropout) and compat.Dropout(0.3).p == 0.3,
    "BatchNorm": lambda: issubclass(nn.SyncBatchNorm, compat.BatchNorm) and "forward" in vars(compat.BatchNorm),
    "default_store": lambda: pytest.raises(ValueError, compat.default_store).match("process group"),
    "collectives_so_far": collectives_are_counted,
    "CHILDREN": lambda: vars(nn.Sequential(NORM))[compat.CHILDREN] == {"0": NORM},
    "PARAMETERS": lambda: list(vars(NORM)[compat.PARAMETERS]) == ["weight", "bias"],
    "BUFFERS": lambda: "running_mean" in vars(NORM)[compat.BUFFERS],
    "COMPILED_CALL": lambda: callable(vars(compiled_in_place())[compat.COMPILED_CALL]),
    "COMPILED_CHILD": lambda: torch.compile(NORM, backend="eager").get_submodule(compat.COMPILED_CHILD) is NORM,
    "HOOKS": lambda: hook_tables() == compat.HOOKS,
    "uncompiled": lambda: compat.uncompiled(torch.compile(under, backend="eager")) is under,
    "result_shape": lambda: compat.result_shape(NORM.weight.expand(2, 3).grad_fn) == [2, 3],
    "version": lambda: compat.version(torch.ones(2).zero_()) == compat.version(torch.ones(2)) + 1,
    "is_enabled": lambda: [compat.is_enabled(torch.autocast("cpu", enabled=on)) for on in (True, False)] == [1, 0],
    "OperatorMode": lambda: written_by(lambda: ONE.neg().abs_()) == [("aten", []), ("aten", [[[-1]]])],
    "WITH_EVENTS": lambda: "event_type" in inspect.signature(getattr(Learner, compat.WITH_EVENTS)).parameters,
    "CALL_ONE": lambda: "for cb in self.cbs.sorted('order'): cb(event_name)" in source_of(compat.CALL_ONE),
    "RECORDERS_METRICS": lambda: all(isinstance(vars(Recorder)[name], property) for name in compat.RECORDERS_METRICS),
    "BROADCAST": lambda: "rank" in inspect.signature(getattr(DistributedDL, compat.BROADCAST)).parameters,
    "BATCH_EVENTS": lambda: {"after_pred", "after_epoch"} & compat.BATCH_EVENTS == {"after_pred"},
    "asks_its_learner": lookups_are_told_apart,
    "start_epoch": lambda: compat.start_epoch(SkipToEpoch(3)) == 3,
    "teach_types": lambda: compat.teach_types(dl := TfmdDL([None]), int, 7) or (dl.n_inp, dl.decode(1)) == (7, 1),
    "knows_its_types": lambda: (dl := digits().dls.train).n_inp and compat.knows_its_types(dl),
    "epoch_order": lambda: list(dl := digits().dls.valid) and compat.epoch_order(dl) == list(range(16)),
    "no_operator_modes": lambda: written_by(lambda: under(compat.no_operator_modes(), lambda: torch.ones(1))) == [],
    "rows_of": lambda: list(compat.rows_of(TfmdLists([5, 6], OnValidation(), split_idx=0), [1], 1)) == [-6],
    "schedule_ends": lambda: compat.schedule_ends(schedule.combined_cos(0.5, 1, 3, 2)) == [1, 3, 3, 2],
    "schedule_phases": lambda: compat.schedule_phases(schedule.SchedPoly(1, 3, 2)) == [("poly2", 1, 3)],
    "schedule_turns": lambda: compat.schedule_turns(schedule.combined_cos(0.25, 1, 3, 2)) == [0.25],
}


@pytest.mark.parametrize("name", compat.__all__)
def test_the_private_member_is_where_compat_expects_it(name):
    assert CHECKS[name](), f"compat.{name} no longer does its job with this torch or fastai"


def test_no_other_module_uses_a_private_member_of_a_library():
    "Every attribute with one leading underscore must be one that the package itself defines."
    trees = [ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py") if path.name != "compat.py"]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    named = [node for node in nodes if isinstance(node, ast.Attribute | ast.Name)]
    ours |= {getattr(node, "attr", None) or node.id for node in named if isinstance(node.ctx, ast.Store)}
    used = {node.attr for node in named if isinstance(node, ast.Attribute)}
    assert {name for name in used - ours if name.startswith("_") and not name.endswith("__")} == set()
