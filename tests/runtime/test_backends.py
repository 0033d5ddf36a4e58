"""Which back end runs, forwards and backwards, eagerly and compiled."""

import pytest
import torch
from support import HARDWARE, assert_agree, each_row_on, kernels_run_by, needs_jit, sample
from torch.utils._python_dispatch import TorchDispatchMode

import structops
from structops._testing.check import differentiate
from structops._testing.table import OPERATORS
from structops.runtime.backends import current_backend

NAME = "butterfly_factor_mult"


def loss(ABCD, x):
    return structops.butterfly_factor_mult(ABCD, x).square().sum()


@pytest.mark.parametrize("compiler", [None, "aot_eager", "inductor"])
def test_a_backward_uses_the_back_end_of_its_forward_unless_compiled(compiler):
    torch.compiler.reset()
    function = torch.compile(loss, backend=compiler, fullgraph=True) if compiler else loss
    ABCD, x = torch.ones(2, 2, 3, requires_grad=True), torch.ones(4, 2, 3)
    function(ABCD, x).backward()
    for forward, backward in [("native", "torch"), ("torch", "native")]:

        def step(forward=forward, backward=backward):
            with structops.backend(forward):
                y = function(ABCD, x)
            with structops.backend(backward):
                assert torch.autograd.grad(y, ABCD)[0].equal(torch.full((2, 2, 3), 16.0))

        choices = {NAME: forward, f"{NAME}_vjp": backward if compiler else forward}
        with torch.compiler.set_stance("fail_on_recompile"):
            assert kernels_run_by(step) == [k for k, choice in choices.items() if choice != "torch"]


class BackwardOn(TorchDispatchMode):
    """Runs each backward operator on this back end, as a compiled graph may."""

    def __init__(self, name):
        super().__init__()
        self.name, self.calls = name, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_backward = function.name().endswith("_vjp")
        self.calls += is_backward
        with structops.backend(self.name if is_backward else current_backend()):
            return function(*args, **(kwargs or {}))


@each_row_on(*HARDWARE, rows=[row for row in OPERATORS if row.has_backward])
@pytest.mark.parametrize(("forward", "backward"), [("native", "torch"), ("torch", "native")])
def test_what_a_forward_saves_serves_either_backward(row, forward, backward):
    for dtype in {torch.float64, torch.complex128} & set(row.dtypes):
        for seed in range(4):
            args = sample(row, dtype, seed=seed)
            expected, grads = differentiate(row.function, args)
            with structops.backend(forward), BackwardOn(backward) as mode:
                assert_agree(differentiate(row.function, args, grads)[0], expected)
            assert mode.calls


def test_a_choice_made_inside_a_compiled_function_is_not_lost():
    def function(ABCD, x):
        with structops.backend("torch"):
            return loss(ABCD, x)

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager")
    assert kernels_run_by(lambda: compiled(torch.ones(2, 2, 3), torch.ones(2, 3))) == []
    assert current_backend() == "native"


def test_the_choice_is_restored_after_an_error():
    with pytest.raises(KeyError), structops.backend("torch"):
        raise KeyError
    assert current_backend() == "native"


@pytest.mark.parametrize("name", ["cuda", "", None])
def test_an_unknown_name_is_refused_at_once(name):
    with pytest.raises(
        ValueError, match=f"^name must be 'auto', 'native' or 'torch', got {name!r}"
    ):
        structops.backend(name)


def test_tracers_see_the_operator_and_not_its_kernel():
    from torch.fx.experimental.proxy_tensor import make_fx

    args = torch.ones(2, 2, 3), torch.ones(2, 3)
    loss(*args)  # loads the kernel, after which plain calls go straight to it
    assert f"structops.{NAME}" in make_fx(loss)(*args).code


@needs_jit
def test_a_jit_trace_sees_the_function():
    args = torch.ones(2, 2, 3), torch.ones(2, 3)
    loss(*args)
    with pytest.warns((DeprecationWarning, FutureWarning, torch.jit.TracerWarning)):
        graph = str(torch.jit.trace(loss, args).graph)
    assert "structops::call(" in graph and f'"{NAME}"' in graph
