"""First and second order, reverse and forward mode."""

import pytest
import torch
from support import (
    PrivateCalls,
    assert_agree,
    each_row,
    each_row_in,
    of_tensors,
    positions,
    sample,
    substitute,
)
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

from structops._testing.check import differentiate, map_tensors
from structops.runtime.rules import as_tuple


def leaves(row, dtype):
    args = sample(row, dtype, batch=(2,), largest=4)
    return of_tensors(row.function, map_tensors(torch.Tensor.requires_grad_, args))


@each_row_in(torch.float64, torch.complex128)
@pytest.mark.full_on_emulator
def test_gradcheck(row, dtype, each_backend):
    if row.approximate:
        pytest.skip("its gradient and tangent are checked against their definition, the oracle")
    # Every entry of the kernel's Jacobian; random directions for the rest, which share their code.
    assert gradcheck(*leaves(row, dtype), fast_mode=each_backend == "torch")
    options = {"check_batched_grad": True, "check_forward_ad": True, "fast_mode": True}
    assert gradcheck(*leaves(row, dtype), **options)


@each_row_in(torch.float64, torch.complex128)
@pytest.mark.full_on_emulator
def test_gradgradcheck(row, dtype, each_backend):
    if row.approximate:
        pytest.skip("it is no derivative of the result, which its own derivative goes through")
    options = {"check_fwd_over_rev": True, "check_batched_grad": True, "fast_mode": True}
    assert gradgradcheck(*leaves(row, dtype), **options)


@each_row_in(torch.float64, torch.complex128)
@pytest.mark.parametrize("largest", [4, 512])
@pytest.mark.full_on_emulator
def test_each_gradient_alone_is_right_and_the_only_one_computed(row, dtype, largest, each_backend):
    args = sample(row, dtype, batch=(19,), largest=largest)
    expected, grads = differentiate(row.function, args)
    for k, i in enumerate(positions(args)):
        leaf = args[i].clone().requires_grad_()
        outputs = as_tuple(row.function(*substitute(args, {i: leaf})))
        with PrivateCalls() as calls:
            found = torch.autograd.grad(outputs, leaf, grads, materialize_grads=True)
        assert_agree(found, expected[len(grads) + k])
        if row.has_backward:
            results = as_tuple(calls.backward[-1][2])
            assert sum(grad is not None for grad in results) == 1


@each_row
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(row, reentrant, each_backend):
    function, tensors = leaves(row, torch.float64)
    expected, grads = differentiate(function, tensors)
    torch.autograd.backward(checkpoint(function, *tensors, use_reentrant=reentrant), grads)
    assert_agree([tensor.grad for tensor in tensors], expected[len(grads) :])
