"""The check itself: it must notice one wrong element, wherever that is."""

import math
from dataclasses import replace

import pytest
import torch
from support import ROWS, assert_agree, each_row_in, sample

import structops
from structops._testing.check import Yardstick, compare, differentiate, scales_for
from structops._testing.rows import Source

# Of the result's largest element. Half precision has no finer steps.
SLIGHTLY = {torch.float64: 1e-11, torch.float32: 1e-4, torch.float16: 2**-8, torch.bfloat16: 2**-5}


def with_element(y, index, value):
    y = y.clone(memory_format=torch.contiguous_format)
    y.view(-1)[index] = value
    return y


def spoiled(y):
    """Copies of `y` with one element slightly off, NaN, or lost."""
    flat = y.flatten()
    step = SLIGHTLY[y.real.dtype] * flat.abs().max()
    yield with_element(y, -1, flat[-1] + step)
    yield with_element(y, 0, flat[0] - step)
    yield with_element(y, len(flat) // 2, math.nan)
    yield with_element(y, (flat.abs() >= step).nonzero()[-1], 0)


def assert_each_fault_is_noticed(row, dtype, scale):
    args = sample(row, dtype, scale=scale)
    yardstick = Yardstick(row, args)
    for k, y in enumerate(differentiate(row.function, args, yardstick.grads)[0]):
        assert yardstick.judge(k, y).share <= 1, k
        wrongs = spoiled(y) if y.any() else [with_element(y, -1, 1e-6)]
        for fault, wrong in enumerate(wrongs):
            assert yardstick.judge(k, wrong).share > 1, (k, fault)


@each_row_in(on=["cpu"])
def test_one_wrong_element_in_any_result_or_gradient(row, dtype):
    assert_each_fault_is_noticed(row, dtype, 1)


@each_row_in(torch.float32, on=["cpu"])
@pytest.mark.parametrize("scale", scales_for(torch.float32))
@pytest.mark.full
def test_one_wrong_element_at_other_scales(row, dtype, scale):
    assert_each_fault_is_noticed(row, dtype, scale)


@pytest.mark.parametrize("dtype", SLIGHTLY, ids=str)
@pytest.mark.parametrize("k", [0, 2], ids=["output", "gradient"])
def test_large_samples_do_not_hide_a_small_ones_fault(dtype, k):
    row = ROWS["interp_matmul"]
    indices, values, rhs = sample(row, dtype, batch=(2, 3))
    values[1, 2] /= 1e3 if dtype == torch.float16 else 1e12
    args = indices, values, rhs
    yardstick = Yardstick(row, args)
    y = differentiate(row.function, args, yardstick.grads)[0][k]
    assert yardstick.judge(k, y).share <= 1
    for wrong in spoiled(y[1, 2]):
        whole = y.clone()
        whole[1, 2] = wrong
        assert yardstick.judge(k, whole).share > 1


def test_half_precision_may_round_only_once():
    row = ROWS["hadamard_transform"]
    x = Source(torch.bfloat16).randn(3, 64)
    twice = structops.hadamard_transform(x, 1.0) * 0.3
    assert Yardstick(row, (x, 0.3)).judge(0, twice).share > 1


def test_a_sum_that_cancels_is_judged_by_its_terms():
    row, x = ROWS["baddbmm"], Source().randn(50, 1, 16)
    zeros = torch.zeros(50, 1, 1)
    args = zeros, x - x.mean(-1, keepdim=True), torch.ones(50, 16, 1), 1.0, 1.0
    yardstick = Yardstick(row, args)
    for y in (row.function(*args), args[1].flip(-1).sum(-1, keepdim=True), zeros):
        assert yardstick.judge(0, y).share <= 1
    assert yardstick.judge(0, with_element(zeros, -1, 1e-4)).share > 1


@pytest.mark.parametrize(
    "fault", [lambda y: y * (1 + 5e-5), lambda y: y + 1 - 1], ids=["skewed", "unstable"]
)
def test_a_fault_that_both_paths_share_is_noticed(fault):
    row = ROWS["butterfly_multiply"]
    faulty = replace(row, function=lambda *args: fault(row.function(*args)))
    assert compare(faulty, sample(row, torch.float32, scale=1e-6), dense=True).share > 1


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_assert_agree_is_relative_and_elementwise(scale):
    y = torch.full((10**5,), scale, dtype=torch.float32)
    assert_agree(y * (1 + 1e-6), y, 1e-5)
    for wrong, right in [(with_element(y, -1, scale * 1.001), y), (y, 0 * y), (y * math.nan, y)]:
        with pytest.raises(AssertionError):
            assert_agree(wrong, right, 1e-5)
