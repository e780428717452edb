"""The code that a GPU runs: counted on meta tensors, and checked on the CPU."""

import math

import numpy as np
import pytest
import torch
from helpers import At, Board, board, digits
from hypothesis import given
from hypothesis import strategies as st
from test_stats import DTYPES, VALUES
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models import resnet50
from zoo import ZOO

from fastai_tbx._observe import budget, layers
from fastai_tbx._observe.tensors import tensors
from fastai_tbx._stats import together
from fastai_tbx._stats.pool import Pool, fetch
from fastai_tbx._stats.together import Snapshot, Together
from fastai_tbx._stats.transfer import to_host
from fastai_tbx.all import ActivationStats

aten = torch.ops.aten


class Counting(TorchDispatchMode):
    "Counts the operations that are not views, and the bytes that they read and write."

    def __init__(self):
        super().__init__()
        self.operations, self.moved, self.largest = 0, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if tensors(result) and not func.is_view and func.overloadpacket not in (aten.empty, aten.empty_like):
            read = tensors(args[1:]) + [result] if func.overloadpacket is aten.index_select else tensors(args)
            self.operations += 1
            self.moved += sum(tensor.nbytes for tensor in read + tensors(result))
            self.largest = max(self.largest, *(tensor.nbytes for tensor in tensors(result)))
        return result


@pytest.fixture(scope="module")
def resnet():
    with torch.device("meta"):
        return resnet50()


def count_activation(x, unit_dim):
    Pool(True, True, quick=True).add(x, unit_dim)  # the places of a sample are found once for each size
    with Counting() as counted:
        Pool(True, True, quick=True).add(x, unit_dim)
    return counted


def test_the_operations_and_bytes_for_a_resnet50s_activations(resnet):
    outputs = []
    watched = layers.select(resnet, layers.has_weights_or_fires)
    hooks = [module.register_forward_hook(lambda m, args, out: outputs.append(out.half())) for module in watched]
    resnet(torch.empty(128, 3, 224, 224, device="meta"))
    for hook in hooks:
        hook.remove()
    counts = [count_activation(x, 1) for x in outputs]
    pieces = [math.ceil(x.nbytes / budget.SCRATCH) for x in outputs]
    assert len(counts) == 156 and [counted.operations for counted in counts] == [4 + 2 * n for n in pieces]
    assert max(counted.largest for counted in counts) <= 1.1 * budget.SCRATCH  # a piece has whole rows
    # Six passes. The samples and the results for each unit are under a hundredth of a pass.
    assert 6 < sum(counted.moved for counted in counts) / sum(x.nbytes for x in outputs) <= 6.01


def test_a_language_models_logits_are_not_copied_whole():
    logits = torch.empty(8, 512, 50257, dtype=torch.bfloat16, device="meta")
    with Counting() as padded:
        Pool(True, True, quick=True).add(logits, 2, torch.empty(8, 512, 1, dtype=torch.bool, device="meta"))
    assert max(count_activation(logits, 2).largest, padded.largest) <= budget.SCRATCH


def test_the_operations_for_all_of_a_resnet50s_parameters(resnet):
    named = dict(resnet.named_parameters())
    with Counting() as counted:
        snapshot = Snapshot(named)
        Together(named, named), Together(named, named), snapshot.changes()  # the gradients, and then the weights
    assert counted.operations <= 500 and counted.largest <= budget.SCRATCH / 3


def assert_alike(found, expected, names="count nonfinite min max near_zero dead"):
    assert np.array_equal(*([getattr(s, name) for name in names.split()] for s in (found, expected)), equal_nan=True)
    if expected.count:
        assert found.mean == pytest.approx(expected.mean, rel=1e-6, abs=1e-5 * expected.std + 1e-44)
        assert found.std == pytest.approx(expected.std, rel=1e-4, abs=1e-44 + 1e-12 * abs(expected.mean))
        assert found.counts.sum() == pytest.approx(expected.count)


@given(st.integers(0, 2**16), DTYPES, st.sampled_from([1e-30, 1e-7, 0.05, 1, 1e30]), st.sampled_from([0, 3, 1e3]))
def test_the_quick_way_is_exact_or_says_that_it_is_not(seed, dtype, scale, offset):
    x = ((torch.randn(6, 5, 40, generator=torch.Generator().manual_seed(seed)) + offset) * scale).to(dtype)
    x[:, 2] *= seed % 2
    [found], [expected] = (fetch([Pool(True, True, quick=quick).add(x, 1)]) for quick in (True, False))
    if found.estimated:  # from a sample, which here has every value
        assert scale not in (0.05, 1) or offset == 1e3
        assert_alike(found, expected, "count nonfinite min max near_zero")
    else:
        assert_alike(found, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_quick_way_counts_the_values_on_either_side_of_near_zero(device, dtype):
    x = torch.full((2, 1), 0.05, dtype=dtype)
    x = torch.cat([x.nextafter(x * 0), x, x.nextafter(x * 2), x * 9], 1) * torch.tensor([[1], [-1]])
    [found], [expected] = (fetch([Pool(near_zero=True, quick=quick).add(x.to(device), 1)]) for quick in (True, False))
    assert found.near_zero == expected.near_zero in (0.25, 0.5)


@given(st.lists(VALUES, min_size=1, max_size=4), st.integers(0, 30_000))
def test_tensors_together_are_described_as_each_alone(parts, size):
    named = {"long": torch.arange(float(size)).sin(), **{str(i): torch.tensor(part) for i, part in enumerate(parts)}}
    named["channels last"] = torch.arange(120.0).view(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fastai_tbx._stats.reductions.HOST", None)
        patch.setattr(together, "_AT_ONCE", 8192)
        reduced = Together(named, named)
    for name, found in reduced.stats(iter(to_host(reduced.parts))).items():
        assert_alike(found, fetch([Pool(hist=True).add(named[name])])[0], "count nonfinite min max")


def test_a_layer_that_needs_care_gets_one_estimated_point_and_no_second_forward(as_on_a_device, capsys):
    class Mask(nn.Threshold):
        def forward(self, x):
            print(int((x <= 0).sum()))
            return super().forward(x)

    def build():
        return nn.Sequential(nn.Linear(64, 4000), Mask(0, -math.inf), nn.ReLU(inplace=True), nn.Linear(4000, 10))

    digits(build).fit(1, cbs=(stats := ActivationStats(modules="1", strict=True)))
    counts, (first, *later) = list(map(int, capsys.readouterr().out.split())), stats.to_frame().nonfinite
    assert len(counts) == 4 + 2 and later == counts[1:4] and first == pytest.approx(counts[0], rel=0.05)


def test_one_bad_value_outside_the_sample_is_not_lost():
    x = torch.ones(100, 1000)
    x[0, 1] = math.inf
    [found] = fetch([Pool(True, True, quick=True).add(x, 1)])
    assert (found.nonfinite, found.mean, found.max, found.estimated) == (1, 1, 1, True)


class LikeMPS(TorchDispatchMode):
    "Refuses what Apple's GPUs lack."

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        assert func.overloadpacket not in (aten.take, aten.hardshrink), f"MPS has no {func}"
        assert not any(tensor.dtype == torch.float64 for tensor in tensors(result)), f"{func} gave float64"
        return result


@pytest.mark.parametrize("name", ["language_model", "vision_cls"])
def test_no_operation_or_dtype_that_apples_gpus_lack(name, tmp_path, run, as_on_a_device):
    learn, mode = ZOO[name](tmp_path), LikeMPS()
    # The loader works on the host, where float64 is allowed.
    enter, leave = At("before_batch", None, lambda _: mode.__enter__(), -99), lambda _: mode.__exit__(None, None, None)
    try:
        learn.fit(1, cbs=[enter, board(run), At("after_batch", None, leave, 999)])
    finally:
        while torch._C._len_torch_dispatch_stack():
            leave(learn)
    assert Board(run).under("act_std/") and Board(run).under("update_ratio/")
