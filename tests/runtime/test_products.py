"""`full_matmul` is `@`, out of autocast's reach."""

import pytest
import torch
from torch.autograd.functional import jacobian
from torch.func import grad, jacfwd, vmap
from torch.profiler import ProfilerActivity, profile

from structops.runtime.precision import full_matmul
from structops.runtime.rules import without_autocast

SHAPES = [
    ((3, 4), (4, 2)),
    ((2, 3, 4), (2, 4, 2)),
    ((3, 4), (2, 4, 2)),
    ((2, 1, 3, 4), (3, 4, 1)),
    ((1, 2, 3, 1), (2, 1, 1, 2)),
    ((0, 3, 4), (1, 4, 2)),
    ((2, 3, 0), (0, 2)),
    ((4,), (2, 4, 3)),
    ((2, 3, 4), (4,)),
    ((4,), (4,)),
]


def operands(shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_values_and_derivatives(shapes, dtype):
    a, b = operands(shapes, dtype)
    torch.testing.assert_close(full_matmul(a, b).mul_(2), 2 * a @ b)
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(full_matmul, (a, b), check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(full_matmul, (a, b), check_fwd_over_rev=True, **options)


def test_a_vectorised_jacobian_can_be_differentiated():
    a, b = operands([(3, 4), (2, 4, 2)], torch.float64)

    def gradient(f):
        by_a, _ = jacobian(f, (a, b), create_graph=True, vectorize=True)
        return torch.autograd.grad(by_a.square().sum(), b)

    torch.testing.assert_close(gradient(full_matmul), gradient(torch.matmul))


def test_expanded_operands():
    a, b = (x.expand(2, 3, 4, 4) for x in operands([(1, 1, 4, 4), (1, 3, 4, 4)]))
    found, expected = full_matmul(a, b), a @ b
    assert found.is_contiguous()
    weight = torch.randn_like(expected)
    torch.testing.assert_close(
        (found, torch.autograd.grad(found, (a, b), weight)),
        (expected, torch.autograd.grad(expected, (a, b), weight)),
    )


def protected(a, b):
    with without_autocast([a]):
        return full_matmul(a, b)


class Protected(torch.nn.Module):
    def forward(self, a, b):
        return protected(a, b)


def first(f, a, b):
    return torch.autograd.grad(f(a, b).sin().sum(), (a, b))


def second(f, a, b):
    found = torch.autograd.grad(f(a, b).sin().sum(), (a, b), create_graph=True)
    return torch.autograd.grad(sum(g.square().sum() for g in found), (a, b))


def transformed(f, a, b):
    def loss(a, b):
        return f(a, b).sin().sum()

    return vmap(grad(loss, (0, 1)), (None, 0))(a, b), jacfwd(grad(loss), 1)(a, b)


WAYS = {
    "backward": first,
    "second order": second,
    "torch.func": transformed,
    "aot_eager": lambda f, *x: first(torch.compile(f, backend="aot_eager", dynamic=True), *x),
    "inductor": lambda f, *x: first(torch.compile(f, fullgraph=True), *x),
    "compiled torch.func": lambda f, *x: torch.compile(
        grad(lambda *x: f(*x).sin().sum(), (0, 1)), backend="aot_eager", fullgraph=True
    )(*x),
    "export": lambda f, *x: first(torch.export.export(Protected(), x).module(), *x),
}


@pytest.mark.parametrize("way", WAYS)
def test_autocast_does_not_reach_it(way):
    torch.compiler.reset()
    a, b = operands([(2, 1, 3, 4), (2, 6, 4, 7)])
    reference = WAYS[way] if way in ("second order", "torch.func") else first
    expected = reference(torch.matmul, a.double(), b.double())
    with torch.autocast("cpu"):
        found = WAYS[way](protected, a, b)
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("expanded", [False, True])
def test_a_shared_operand_costs_memory_once(turned, expanded):
    shared, x = operands([(2, 1, 128, 128), (2, 64, 128, 1)])
    a = shared.detach().expand(2, 64, 128, 128) if expanded else shared
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        (full_matmul(x.mT, a) if turned else full_matmul(a, x)).sum().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in run.events()) <= 2 * shared.nbytes
