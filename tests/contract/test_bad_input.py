"""Clear errors, the same on both back ends, and no way around them."""

import inspect
from typing import get_args

import pytest
import torch
from support import each_row, positions, private_calls, sample, substitute

import structops
from structops._testing.check import map_tensors
from structops._testing.rows import BadCall, Source
from structops.runtime.loader import find_kernel

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def spoiled_tensors(args, names, row):
    for i in positions(args):
        # Where two tensors differ either may be blamed, and the message names both.
        changes = [(args[i].double(), TypeError)] * (not row.mixes_dtypes)
        changes += [(args[i].to("meta"), ValueError)]
        changes += [(args[i].cpu(), ValueError)] * (row.device != "cpu")
        for value, error in changes if len(positions(args)) > 1 else []:
            yield BadCall(substitute(args, {i: value}), error, f".*{names[i]}")
        nested = torch.nested.nested_tensor([args[i].flatten()] * 2)
        integers = [args[i].long()] * (i > 0 or not row.mixes_dtypes)
        for value in (*integers, args[i].to_sparse(), args[i].to(torch.float8_e5m2), nested):
            yield BadCall(substitute(args, {i: value}), TypeError, names[i])


def bad_calls(row):
    args, parameters = sample(row, torch.float32), inspect.signature(row.function).parameters
    yield from row.bad_calls(Source())
    yield from spoiled_tensors(args, list(parameters), row)
    for i, (arg, parameter) in enumerate(zip(args, parameters.values(), strict=False)):
        required = isinstance(arg, (torch.Tensor, bool)) and parameter.default is not None
        required &= type(None) not in get_args(parameter.annotation)
        takes_floats = isinstance(arg, float) or float in get_args(parameter.annotation)
        wrong = [[1.0]] + ["yes"] * (not isinstance(arg, str)) + [2.5] * (not takes_floats)
        for value in wrong + [None] * required:
            yield BadCall(substitute(args, {i: value}), TypeError, parameter.name)


def is_device_assert(error):
    """How a CUDA kernel refuses a bad value. Only the emulator lives to tell of it."""
    return isinstance(error, RuntimeError) and "device-side assert" in str(error)


def kernel_of(row, operator):
    """The binding's own entry, if it has one."""
    name = operator.name().removeprefix("structops::")
    return find_kernel(row.family, name, row.device) if name in row.kernels else None


@each_row
@pytest.mark.parametrize("requires_grad", [False, True])
def test_errors_name_the_argument_and_are_the_same_on_both_paths(row, requires_grad):
    row.function(*sample(row))  # so that a loaded kernel gets the first look
    for args, error, culprit in bad_calls(row):
        args = map_tensors(lambda x: x.detach().requires_grad_(requires_grad), args)
        messages = set()
        for name in ("native", "torch"):
            with structops.backend(name), pytest.raises((error, RuntimeError)) as caught:
                row.function(*args)
            if not is_device_assert(caught.value):
                assert isinstance(caught.value, error) and caught.match(f"^{culprit}.* got ")
                messages.add(str(caught.value))
        assert len(messages) == 1


@each_row
def test_the_private_operators_refuse_bad_input_too(row, each_backend):
    if row.variant or row.plain:
        pytest.skip("it has no operator of its own")
    public = sample(row, torch.float32)
    for operator, args, _ in private_calls(row, public).forward:
        names = [argument.name for argument in operator._schema.arguments]
        calls = list(spoiled_tensors(args, names, row))
        if row.structured and not row.mixes_dtypes:  # not the public function's arguments
            for i in positions(args)[: 1 if "matmul" in operator.name() else None]:
                wide = args[i].repeat_interleave(99, -1)
                calls.append((substitute(args, {i: wide}), ValueError, names[i]))
        elif len(args) == len(public) and not any(isinstance(arg, str) for arg in public):
            calls += row.bad_calls(Source())
        for bad, error, _ in calls:
            with pytest.raises((error, RuntimeError)) as caught:
                operator(*bad)
            assert isinstance(caught.value, error) or is_device_assert(caught.value)
            if kernel := kernel_of(row, operator):
                with pytest.raises(RuntimeError):
                    kernel(*bad)


@each_row
def test_the_private_backward_refuses_a_gradient_that_does_not_fit(row, each_backend):
    if row.variant or not row.has_backward:
        pytest.skip("it has no backward operator of its own")
    vjp, args, _ = private_calls(row, sample(row)).backward[-1]
    y = args[first := positions(args)[0]]
    for grad in (y[..., :-1], y[:1] if len(y) > 1 else y[0], y.float(), y.flatten()):
        bad = substitute(args, {first: grad})
        with pytest.raises(ValueError, match="grad"):
            vjp(*bad)
        with pytest.raises(RuntimeError):
            kernel_of(row, vjp)(*bad)


@each_row
def test_a_result_too_large_to_allocate_raises(row):
    if row.variant:
        pytest.skip("pairs are copied by torch")
    args = sample(row, torch.float32, batch=(1,))
    giants = {
        i: args[i].expand(*args[i].shape[:dim], 2**52, *args[i].shape[dim + 1 :])
        for i, dim in enumerate(row.batch_dims(*args))
        if dim is not None
    }
    with pytest.raises(RuntimeError, match="allocate"):
        row.function(*substitute(args, giants))
