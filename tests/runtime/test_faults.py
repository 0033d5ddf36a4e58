"""A kernel's failure comes from its one call. Only a refusal of the arguments is looked into."""

from unittest import mock

import pytest
import torch
from support import FIRST_OF_KERNELS, each_row_on, private_calls, sample, substitute

import structops
from structops._testing.check import differentiate
from structops.runtime import loader
from structops.runtime.backends import Kernels
from structops.runtime.register import Operator
from structops.runtime.rules import Rules

FAULT = "CUDA error in a structops kernel: an illegal memory access was encountered"
each_row = each_row_on("cpu", rows=[row for row in FIRST_OF_KERNELS if not row.plain])


def planted(name, message, device="cpu"):
    """A kernel that fails, and a context in which it is the loaded one."""
    kernel = mock.Mock(side_effect=RuntimeError(message))
    return kernel, mock.patch.dict(loader.loaded_kernels, {(name, device): kernel})


@each_row
@pytest.mark.parametrize("message", [FAULT, "structops cannot allocate 9 elements"])
def test_a_fault_comes_from_the_only_call(row, message):
    args = sample(row)
    calls = private_calls(row, args)
    names = {op.name().removeprefix("structops::") for op, *_ in calls.forward + calls.backward}
    names = [name for name in names if (name, "cpu") in loader.loaded_kernels]
    assert names
    for name in names:
        kernel, loaded = planted(name, message)
        with loaded, pytest.raises(RuntimeError, match=message):
            differentiate(row.function, args)
        assert kernel.call_count == 1, name


@pytest.mark.parametrize("long_way", [False, True])
def test_a_bad_value_is_blamed_for_a_refusal_but_not_for_a_fault(long_way):
    call = torch.ops.structops.interp_matmul if long_way else structops.interp_matmul
    args = torch.tensor([[7]]), torch.ones(1, 1), torch.ones(2, 1)
    with pytest.raises(IndexError, match="got 7"):
        call(*args)
    kernel, loaded = planted("interp_matmul", FAULT)
    with loaded, pytest.raises(RuntimeError, match=FAULT):
        call(*args)
    assert kernel.call_count == 1


@pytest.mark.parametrize("long_way", [False, True])
@pytest.mark.parametrize("cause", [None, RuntimeError(FAULT)], ids=["full", "broken"])
def test_a_failed_allocation_on_a_gpu_is_out_of_memory_unless_the_gpu_is_broken(long_way, cause):
    x = mock.Mock(is_cpu=False, is_cuda=True, device=torch.device("cuda"))
    rules = Rules((0,), lambda x: [], torch.neg, None, None, False)
    kernels = Kernels("toy", "toy", rules, arity=1, outputs=1)
    kernel, loaded = planted("toy", "structops cannot allocate 9 elements", "cuda")
    stream = mock.Mock(query=mock.Mock(side_effect=cause))
    with (
        loaded,
        mock.patch("torch.cuda.is_current_stream_capturing", return_value=False),
        mock.patch("torch.cuda.current_stream", return_value=stream),
        pytest.raises(RuntimeError, match=FAULT if cause else "^CUDA out of memory") as caught,
    ):
        kernels.forward(x) if long_way else kernels.shortcut("toy", [x], [x], "native")
    assert kernel.call_count == 1
    assert caught.type is (RuntimeError if cause else torch.OutOfMemoryError)


@each_row
@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_operator_names_a_number_that_torch_cannot_hold(row, requires_grad, each_backend):
    call = Operator.__call__
    with mock.patch.object(Operator, "__call__", autospec=True, side_effect=call) as spy:
        row.function(*sample(row))  # which also loads the kernel
    assert spy.called
    for (operator, *args), _ in spy.call_args_list:
        for i in operator.rules.tensors:
            if args[i] is not None and args[i].is_floating_point():
                args[i] = args[i].detach().requires_grad_(requires_grad)
        for i, (kind, name) in enumerate(operator.arguments):
            if kind.endswith("[]"):
                values = [[2**63, *args[i][1:]]]
            elif kind.startswith(("int", "SymInt")):
                values = [2**63, -(2**63) - 1, 10**5000]
            else:
                values = [10**400] * kind.startswith("float")
            for value in values:
                with pytest.raises(ValueError, match=f"^{name}.* got "):
                    operator(*substitute(args, {i: value}))
