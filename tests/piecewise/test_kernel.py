"""Sizes at which the kernels change their way of working, and their longest sums."""

from contextlib import nullcontext

import pytest
import torch
from emulation import emulated
from support import ROWS, assert_agree, deterministic, needs_gpu, threads

import structops
from structops._testing.check import compare, differentiate
from structops._testing.piecewise import draw
from structops._testing.rows import REAL, Source

ROW = ROWS["learned_nonlin"]


@pytest.fixture(
    params=["cpu", "emulated", "emulated in reverse", pytest.param("cuda", marks=needs_gpu)]
)
def device(request):
    name = request.param
    with emulated("piecewise", reversed="reverse" in name) if "emulated" in name else nullcontext():
        yield "cuda" if name == "cuda" else "cpu"


def check(shape, N=16, dtype=torch.float32, device="cpu"):
    """Values and both gradients, and then each gradient alone."""
    args = *draw(Source(dtype, device=device), shape, shape[1], N), 1
    assert compare(ROW, args).share <= 1
    (_, *expected), grads = differentiate(ROW.function, args)
    for i in (0, 1):
        alone = [arg.clone().requires_grad_(i == j) for j, arg in enumerate(args[:2])]
        found = torch.autograd.grad(ROW.function(*alone, 1), alone[i], grads)
        assert_agree(found, expected[i], 8 * torch.finfo(dtype).eps)


# One, two and four registers at each width; memory; more than a block's shared memory.
@pytest.mark.fuzz
@pytest.mark.parametrize("N", [2, 4, 6, 8, 10, 16, 18, 32, 34, 64, 66, 256, 1000])
def test_every_size_of_table(N, device):
    for shape in [(3, 2, 301), (67, 5, 1), (67, 17, 1)]:
        check(shape, N, device=device)


@pytest.mark.fuzz
@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        *[(1, 1, 1), (1, 1, 5003), (1, 2, 3), (1, 3, 1), (1001, 3, 1), (37, 4, 1), (9, 33, 1)],
        *[(5, 130, 1), (3, 601, 1), (7, 70, 2), (3, 67, 31), (3, 5, 32), (2, 259, 49), (2, 3, 515)],
        *[(63, 16, 1), (64, 16, 1), (259, 35, 1)],  # tiles: none, whole, and cut short
    ],
    ids=str,
)
def test_every_shape_of_run(shape, dtype, device):
    check(shape, dtype=dtype, device=device)


@pytest.mark.fuzz
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e38])
@pytest.mark.parametrize("spoiled", ["input", "grad"])
def test_an_extreme_value_in_a_tile_keeps_to_its_own_pieces(value, spoiled):
    x, params = draw(Source(), (75, 19, 1), 19, 12)
    grad, params[:, 1] = torch.full_like(x, 0.5), 0  # flat on the far left
    (x if spoiled == "input" else grad)[[3, 70], [2, 17]] = value
    with structops.backend("torch"):
        expected, _ = differentiate(ROW.function, (x, params, 1), [grad])
    found, _ = differentiate(ROW.function, (x, params, 1), [grad])
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=1e-5, atol=1e-4)


@pytest.mark.fuzz
@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 100_003), (33_001, 3, 1), (131, 777, 1), (67, 2203, 1), (3, 9001, 4), (5, 301, 67)],
    ids=str,
)
def test_threads_cut_runs_anywhere(shape, count):
    with threads(count):
        check(shape)


@pytest.mark.fuzz
@pytest.mark.parametrize(
    "limit", [{"most_blocks": 2}, {"shared_bytes": 48 << 10}, {"multiprocessors": 132}], ids=str
)
@pytest.mark.parametrize("ordered", [False, True], ids=["atomic", "deterministic"])
def test_it_keeps_within_an_emulated_devices_limits(limit, ordered):
    with emulated("piecewise", **limit), deterministic(ordered):
        for shape, N in [((9, 3, 2001), 4), ((3001, 3, 2), 4), ((70, 150, 1), 256)]:
            check(shape, N)


@pytest.mark.parametrize(
    "shape", [(1, 1, 10**7), (5 * 10**6, 2, 1), (625_000, 16, 1)], ids=["plain", "last", "tiles"]
)
@pytest.mark.parametrize(
    "where",
    [
        "cpu",
        "derivation",
        pytest.param("emulated", marks=pytest.mark.full),
        pytest.param("cuda", marks=needs_gpu),
    ],
)
def test_parameter_gradients_over_ten_million_elements(shape, where):
    if where == "emulated" and shape[1] == 16:
        pytest.skip("only the CPU's kernel has tiles")
    x, params = draw(Source(device="cuda" if where == "cuda" else "cpu"), shape, shape[1], 16)
    # Terms of one sign are the hard case: their rounding errors pile up.
    grad = torch.full_like(x, 0.1)
    with structops.backend("torch"):
        exact = differentiate(ROW.function, (x.double(), params.double(), 1), [grad.double()])[0][2]
    with (
        structops.backend("torch" if where == "derivation" else "native"),
        emulated("piecewise", finds_races=False) if where == "emulated" else nullcontext(),
    ):
        found = differentiate(ROW.function, (x, params, 1), [grad])[0][2]
    torch.testing.assert_close(found.double(), exact, rtol=1e-5, atol=0)


@pytest.mark.parametrize("shape", [(8, 4, 1000), (500, 64, 1)], ids=["plain", "last"])
def test_the_emulated_kernel_reads_the_input_once_in_each_direction(shape):
    x, params = draw(Source(), shape, shape[1], 16)
    with emulated("piecewise", finds_races=False) as state:
        state.watch(x)
        differentiate(ROW.function, (x, params, 1))
    assert state.watched_reads == 2 * x.nbytes and state.atomics < x.numel() / 4
