"""An operand that a batch shares: its summed gradient, and its memory."""

import itertools
from functools import partial

import pytest
import torch
from allocation import peak_share
from emulation import emulated
from support import ROWS, assert_agree, deterministic, threads

import structops
from structops import interp_matmul, interp_t_matmul, interpolated_matmul
from structops._testing.check import differentiate, in_double

GATHER, SCATTER, BOTH = (ROWS[f"interp{name}_matmul"] for name in ("", "_t", "olated"))
WHOLE, PARTS = (8, 16), [(), (8, 1)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(*shape, **options):
    return torch.randn(shape, **options).requires_grad_()


def check(row, args):
    found, grads = differentiate(row.function, args)
    assert_agree(found, differentiate(row.oracle, args, grads)[0])


def check_batches(batches, device="cpu", rows=3, size=5, columns=3):
    (i, v, x), options = batches, {"dtype": torch.float64, "device": device}
    W = torch.randint(size, (*i, rows, 2), device=device), leaf(*v, rows, 2, **options)
    check(GATHER, (*W, leaf(*x, size, columns, **options)))
    check(SCATTER, (*W, leaf(*x, rows, columns, **options), size))


@pytest.mark.full_on_emulator
def test_every_pattern_of_two_dimensions(device):
    for batches in itertools.product([(), (3,), (2, 1), (2, 3)], repeat=3):
        check_batches(batches, device)


@pytest.mark.parametrize("dims", [3, 8, 9])
def test_patterns_that_no_one_stride_describes(dims, device):
    odd, even = (tuple(1 + (d + k) % 2 for d in range(dims)) for k in (0, 1))
    check_batches([odd, even, odd], device, rows=2, columns=1)
    check_batches([odd, odd, even], device, rows=2, columns=1)


def test_an_empty_batch_gives_a_shared_operand_a_zero_gradient(each_backend):
    for batches in itertools.permutations([(0,), (2, 1), ()]):
        check_batches(batches)


@pytest.mark.fuzz
@pytest.mark.parametrize("columns", [1, 11, 70])
def test_threads_share_out_a_sum(columns):
    with threads(3):
        check_batches([(7, 1), (1, 5), ()], rows=601, columns=columns)
        check_batches([(7, 5), (), (7, 1)], rows=601, columns=columns)


@pytest.mark.fuzz
@pytest.mark.parametrize("ordered", [False, True], ids=["atomic", "deterministic"])
def test_emulated_sums_over_several_copies(ordered):
    with emulated("interpolation", most_blocks=2) as state, deterministic(ordered):
        check_batches([(30, 2), (2,), (2,)], rows=25, size=3, columns=2)
    assert (state.atomics == 0) == ordered


def test_the_derivation_in_several_blocks():
    with structops.backend("torch"):
        check_batches([(4, 1), (1, 4), ()], rows=130, columns=1024)


def test_long_sums_in_float32_stay_accurate():
    count = 400_000
    indices, values = torch.zeros(count, 1, 1, dtype=torch.long), torch.full((count, 1, 1), 0.1)
    small = torch.full((1, 1), 0.1)
    for function, args in [
        (interp_matmul, (indices, small, small)),
        (partial(interp_t_matmul, size=1), (indices, small, small)),
        (partial(interp_t_matmul, size=1), (indices[:, 0], values[:, 0], values[:, 0])),
    ]:
        found, exact = (function(*x).sum() for x in (args, in_double(args)))
        assert_agree(found, exact.float(), 2e-5)
        found, _ = differentiate(function, args, [torch.ones_like(function(*args))])
        exact, _ = differentiate(function, in_double(args), [torch.ones_like(found[0]).double()])
        assert_agree(found, [x.float() for x in exact], 2e-5)


def shared_calls(part):
    """Calls in which each operand in turn is large, and has only a `part` of the batch."""
    few, many = torch.randint(4, (*WHOLE, 2, 4)), torch.randint(4, (*part, 16, 128))
    return {
        "rhs": (interp_matmul, few, leaf(*WHOLE, 2, 4), leaf(*part, 2048, 16)),
        "W": (interp_matmul, many, leaf(*part, 16, 128), leaf(*WHOLE, 4, 1)),
        "W, transposed": (interp_t_matmul, many, leaf(*part, 16, 128), leaf(*WHOLE, 16, 1), 4),
        "base": (interpolated_matmul, leaf(*part, 256, 256), *[few, leaf(2, 4)] * 2, leaf(2, 1)),
    }


@pytest.mark.parametrize("part", PARTS, ids=str)
@pytest.mark.parametrize("name", ["rhs", "W", "W, transposed", "base"])
def test_a_broadcast_operand_costs_memory_once(name, part, each_backend):
    assert peak_share(*shared_calls(part)[name]) < 4.5


def test_a_shared_rhs_of_the_transpose_costs_memory_once(each_backend):
    args = torch.randint(2, (64, 1024, 1)), leaf(64, 1024, 1), leaf(1024, 256), 2
    assert peak_share(interp_t_matmul, *args) < 12  # the derivation's blocks are 4 MB


def test_the_cuda_kernels_copy_no_shared_operand():
    with emulated("interpolation", finds_races=False):
        assert peak_share(*shared_calls((8, 1))["rhs"]) < 2


@pytest.mark.parametrize("form", ["transposed", "bfloat16"])
@pytest.mark.parametrize("name", ["rhs", "W", "W, transposed", "base"])
def test_an_expanded_operand_costs_memory_once(name, form, each_backend):
    def converted(x):
        if not isinstance(x, torch.Tensor):
            return x
        x = x.detach().bfloat16() if form == "bfloat16" and x.is_floating_point() else x.detach()
        return x.mT.contiguous().mT if form == "transposed" else x

    def expanded(x):
        if isinstance(x, torch.Tensor) and x.shape[:-2] != WHOLE:
            return x.expand(*WHOLE, -1, -1)
        return x.requires_grad_(x.is_floating_point()) if isinstance(x, torch.Tensor) else x

    function, *args = shared_calls((1, 1))[name]
    args = list(map(converted, args))
    wide = list(map(expanded, args))
    assert peak_share(function, *wide) < 12  # of 128 samples
    assert_agree(function(*wide), function(*args), 2**-7 if form == "bfloat16" else 1e-6)


def test_operands_that_are_all_expanded_give_a_result_of_their_own(each_backend):
    i, v, x = torch.randint(3, (3, 2)), torch.randn(3, 2), torch.randn(3, 3)
    for function, args in (interp_matmul, (i, v, x)), (interpolated_matmul, (x, i, v, i, v, x)):
        found = function(args[0], *(arg.expand(4, -1, -1) for arg in args[1:]))
        assert found.is_contiguous()
        assert_agree(found, function(*args).expand(4, -1, -1), 1e-6)


def test_each_repeat_of_an_expanded_operand_has_its_own_gradient(each_backend):
    i, v = torch.randint(5, (4, 3, 2)), torch.randn(4, 3, 2)
    x = leaf(5, 2).expand(4, 5, 2)
    (found,) = torch.autograd.grad(interp_matmul(i, v, x).sum(), x)
    assert_agree(found, interp_t_matmul(i, v, torch.ones(3, 2), 5), 1e-6)


@pytest.mark.parametrize("how", ["vmap", "grad", "compile"])
def test_a_shared_rhs_costs_memory_once_under_a_transform(how):
    function = {
        "vmap": torch.func.vmap(interp_matmul, (0, 0, None)),
        "grad": torch.func.grad(lambda *args: interp_matmul(*args).square().sum(), 2),
        "compile": torch.compile(interp_matmul, fullgraph=True, backend="aot_eager"),
    }[how]
    args = shared_calls(())["rhs"][1:]
    differentiate(function, args)
    assert peak_share(function, *args) < 12


def test_a_bad_index_does_not_reach_the_next_grid(each_backend):
    i, v, x = torch.tensor([[[4]], [[0]]]), torch.ones(2, 1, 1), torch.ones(2, 4, 1)
    for function in torch.func.vmap(interp_matmul), torch.func.vmap(torch.func.vmap(interp_matmul)):
        with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
            function(i[None], v[None], x[None])
