import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from fastai_tbx._stats.pool import BINS, Pool, fetch
from fastai_tbx._stats.sampling import sample
from fastai_tbx._stats.together import Together
from fastai_tbx._stats.transfer import to_host

pytestmark = pytest.mark.quick

VALUES = arrays(np.float32, array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=6), elements=st.floats(width=32))
DTYPES = st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64])


@pytest.fixture(autouse=True, scope="module", params=["as on the host", "as on a device"])
def way(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "as on a device":
            patch.setattr("fastai_tbx._stats.reductions.HOST", None)
        yield


def measure(*tensors, **kwargs):
    pool = Pool(hist=True, near_zero=True, limits=(0, 0.97))
    for tensor in tensors:
        pool.add(tensor, **kwargs)
    return fetch([pool])[0]


def check(stats, values, rel=1e-5):
    values = np.asarray(values, np.float64).ravel()
    finite = values[np.isfinite(values)]
    assert (stats.count, stats.nonfinite) == (finite.size, values.size - finite.size)
    if not finite.size:
        assert math.isnan(stats.mean) and stats.counts is None
        return
    std = finite.std(ddof=1) if finite.size > 1 else 0
    assert (stats.min, stats.max) == (finite.min(), finite.max())
    assert stats.mean == pytest.approx(finite.mean(), rel=1e-6, abs=rel * std + 1e-44)
    assert stats.std == pytest.approx(std, rel=rel, abs=1e-44 + 1e-12 * abs(finite.mean()))
    assert stats.near_zero == np.mean(abs(finite) <= np.float32(0.05))
    assert stats.saturated == np.mean(abs(finite) > np.float32(0.97))
    assert stats.counts.sum() == pytest.approx(finite.size) and stats.counts[-1] >= 1
    assert (
        math.isnan(stats.norm)
        if stats.nonfinite
        else stats.norm == pytest.approx(np.linalg.norm(finite), rel=rel, abs=1e-44)
    )


@given(VALUES, DTYPES, st.sampled_from(["dense", "strided", "expanded", "sparse"]))
def test_statistics_match_float64_numpy(values, dtype, form):
    tensor = torch.tensor(values).to(dtype)
    if form == "strided" and tensor.ndim:
        tensor = tensor.transpose(0, -1)[::2]
    elif form == "expanded":
        tensor = tensor.expand(2, *tensor.shape)
    check(measure(tensor.to_sparse() if form == "sparse" else tensor), tensor.double())


@given(st.lists(VALUES, min_size=1, max_size=4))
def test_pooling_equals_concatenating(parts):
    check(measure(*map(torch.tensor, parts)), np.concatenate([part.ravel() for part in parts]))


@given(st.integers(0, 2**16), st.sampled_from([1e-30, 1, 1e30]), st.sampled_from([0, 1e3, 1e6]))
def test_a_mean_far_larger_than_the_spread(seed, scale, offset):
    tensor = (torch.randn(5000, generator=torch.Generator().manual_seed(seed)) + offset) * scale
    check(measure(tensor), tensor, rel=1e-4)


def test_a_large_padded_tensor_in_pieces():
    tensor = torch.randn(40, 64, 600, generator=torch.Generator().manual_seed(0)).transpose(0, 1)
    tensor[:, :, :150], padded = 0, torch.arange(64 * 40).reshape(64, 40, 1) % 7 == 0
    tensor[0, 0], tensor[0, 1, 200], tensor[5, 5, 300] = 1e9, math.nan, 500  # the first is padding
    stats = measure(tensor, unit_dim=2, padded=padded)
    check(stats, tensor[~padded[..., 0]], rel=1e-4)
    assert stats.dead == 0.25


@given(arrays(np.float32, (3, 4, 2), elements=st.floats(width=32)), arrays(bool, (3, 4, 1)))
def test_padding_counts_for_nothing(values, padded):
    check(measure(torch.tensor(values), unit_dim=2, padded=torch.tensor(padded)), values[~padded[..., 0]])


@given(st.lists(VALUES, min_size=1, max_size=4))
def test_tensors_reduced_together_have_the_statistics_that_each_has_alone(parts):
    named = {str(index): torch.tensor(part) for index, part in enumerate(parts)}
    together = Together(named, named)
    for name, found in together.stats(iter(to_host(together.parts))).items():
        alone = measure(named[name])
        assert (found.count, found.nonfinite) == (alone.count, alone.nonfinite)
        if alone.count:
            scale = max(-alone.min, alone.max)
            assert (found.min, found.max, found.counts.tolist()) == (alone.min, alone.max, alone.counts.tolist())
            assert (found.mean, found.std) == pytest.approx((alone.mean, alone.std), abs=1e-5 * scale + 1e-44)


def test_counts_stay_exact_past_float32s_whole_numbers():
    stats = measure(torch.zeros(1).expand(2**24 + 3))
    assert (stats.count, stats.near_zero) == (2**24 + 3, 1)


def test_a_sampled_histogram_is_close_and_draws_on_no_rng():
    tensor = torch.randn(256, 64, 64, generator=torch.Generator().manual_seed(0)) + torch.arange(64) / 16
    state, counts = torch.get_rng_state(), measure(tensor).counts
    assert torch.equal(state, torch.get_rng_state())
    assert abs(counts - np.histogram(tensor, BINS)[0]).sum() < 0.08 * tensor.numel()


@given(st.integers(100, 5000))
def test_a_sample_repeats_no_element(size):
    assert len(sample(torch.arange(size), 99).unique()) == 99


def test_autocast_does_not_lower_the_precision():
    tensor = torch.linspace(1000, 1001, 999)
    with torch.autocast("cpu", torch.bfloat16):
        check(measure(tensor), tensor)
