"""Sizes and limits at which the CUDA kernels change their way of working."""

from contextlib import nullcontext

import pytest
import torch
from emulation import emulated
from support import ROWS, assert_agree, deterministic, each_row_on, needs_gpu

import structops
from structops._testing.check import compare, differentiate
from structops._testing.rows import COMPLEX, REAL, Source

UNTIED, TIED = ROWS["butterfly_multiply"], ROWS["butterfly_multiply_tied"]
LEVELS, FACTOR = ROWS["butterfly_multiply_intermediate"], ROWS["butterfly_factor_mult"]


@pytest.fixture(params=["emulated", "emulated in reverse", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    on_gpu = request.param == "cuda"
    with nullcontext() if on_gpu else emulated("butterfly", reversed="reverse" in request.param):
        yield "cuda" if on_gpu else "cpu"


def untied(source, log_n, increasing=True, nblocks=1, nstack=1, cut=0):
    twiddle = source.randn(nstack, nblocks, log_n, 2 ** (log_n - 1), 2, 2, scale=0.5**0.5)
    return twiddle, source.randn(*source.batch, 1, 2**log_n - cut), increasing, 2**log_n - cut


def tied(source, log_n, increasing=True, nstack=1):
    twiddle = source.randn(nstack, 2**log_n - 1, 2, 2, scale=0.5**0.5)
    return twiddle, source.randn(*source.batch, 2**log_n), increasing


def check(row, args):
    """Values, both gradients, and the input's gradient alone, which has a path of its own."""
    assert compare(row, args).share <= 1
    (_, _, expected), grads = differentiate(row.function, args)
    x = args[1].clone().requires_grad_()
    found = torch.autograd.grad(row.function(args[0], x, *args[2:]), x, grads)
    assert_agree(found, expected, 8 * torch.finfo(x.dtype).eps)


# n = 2; one warp; the smallest and the largest block of each kernel, and one more.
@pytest.mark.fuzz
@pytest.mark.parametrize("log_n", range(1, 14))
@pytest.mark.parametrize("batch", [1, pytest.param(9, marks=pytest.mark.full_on_emulator)])
def test_every_size_in_both_directions(log_n, batch, device):
    source = Source(batch=(batch,), device=device)
    for increasing in (True, False):
        check(UNTIED, untied(source, log_n, increasing))
        check(TIED if (batch > 1) == increasing else LEVELS, tied(source, log_n, increasing))


@pytest.mark.fuzz
@pytest.mark.parametrize("dtype", REAL + COMPLEX, ids=str)
@pytest.mark.parametrize(("log_n", "batch"), [(1, 1031), (5, 67), (9, 11), (13, 1)])
@pytest.mark.full_on_emulator
def test_every_dtype_with_stacks_blocks_and_padding(log_n, batch, dtype, device):
    source, many = Source(dtype, (batch,), device=device), 3 if log_n < 13 else 1
    check(UNTIED, untied(source, log_n, nblocks=max(2, many), nstack=many, cut=1))
    check(LEVELS, tied(source, log_n, False, nstack=many))


@pytest.mark.fuzz
@pytest.mark.parametrize("m", [1, 3, 31, 33, 255, 257, 1025])
def test_a_factor_of_any_width(m, device):
    for dtype, batch in [(torch.float16, 1), (torch.float32, 131), (torch.complex128, 29)]:
        source = Source(dtype, device=device)
        check(FACTOR, (source.randn(2, 2, m), source.randn(batch, 2, m)))


@pytest.mark.parametrize("log_n", [10, 13])
def test_the_deterministic_form_over_several_passes(log_n, device):
    source = Source(batch=(5,), device=device)
    with deterministic():
        check(UNTIED, untied(source, log_n, nstack=2))
        check(TIED, tied(source, log_n, False, nstack=2))


@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.full), pytest.param("cuda", marks=needs_gpu)]
)
@pytest.mark.parametrize("log_n", [16, 22])
def test_three_passes_and_more(log_n, where):
    source = Source(batch=(1,), device=where)
    with emulated("butterfly", finds_races=False) if where == "cpu" else nullcontext():
        assert compare(TIED, tied(source, log_n, increasing=log_n > 16)).share <= 1


LIMITS = {
    "a grid of two blocks": {"most_blocks": 2},
    "48 KB of shared memory": {"shared_bytes": 48 << 10},
    "an L2 cache that makes the batch go in chunks": {"cache_bytes": 1024},
    "132 multiprocessors": {"multiprocessors": 132},
}


@pytest.mark.fuzz
@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("ordered", [False, True], ids=["atomic", "deterministic"])
@pytest.mark.full
def test_it_keeps_within_an_emulated_devices_limits(limit, ordered):
    with emulated("butterfly", **LIMITS[limit]), deterministic(ordered):
        check(UNTIED, untied(Source(batch=(5,)), 12, nblocks=2, cut=3))
        check(LEVELS, tied(Source(torch.bfloat16, (3,)), 13))
        check(FACTOR, (Source().randn(2, 2, 700), Source(seed=1).randn(30, 2, 700)))


@each_row_on("emulated", "cuda", rows=[UNTIED, TIED, LEVELS, FACTOR])
@pytest.mark.parametrize("far", ["rows", "columns"])
def test_offsets_past_2_to_the_32(row, far):
    """Only the pages that hold the input are touched, so on a CPU this takes little memory."""
    source = Source(torch.bfloat16, (9,), 1024, choose=lambda options: options[-1])
    weight, x, *options = row.sample(source)
    strides = list(x.stride())
    dim = 0 if far == "rows" else -1
    if far == "columns":
        strides = [stride // x.shape[-1] for stride in strides]
    strides[dim] = 2**32 // (x.shape[dim] - 1) + 1
    spread = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)
    found, grads = differentiate(row.function, (weight, spread, *options))
    assert_agree(found, differentiate(row.function, (weight, x, *options), grads)[0], 2**-8)


def traffic(work, watched):
    """Launches, and the bytes read from `watched` and written anywhere, as multiples of its own."""
    with emulated("butterfly", finds_races=False) as state:
        state.watch(watched)
        work()
    return (
        state.launches,
        state.watched_reads / watched.nbytes,
        state.bytes_written / watched.nbytes,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex128], ids=str)
@pytest.mark.parametrize("log_n", [1, 8, 12])
def test_a_forward_reads_and_writes_the_data_once(log_n, dtype):
    args = untied(Source(dtype, (11,)), log_n, nblocks=3)
    assert traffic(lambda: structops.butterfly_multiply(*args), args[1]) == (1, 1, 1)


def test_a_longer_forward_takes_two_passes():
    args = untied(Source(batch=(2,)), 13)
    assert traffic(lambda: structops.butterfly_multiply(*args), args[1]) == (2, 1, 2)


def test_a_forward_reads_each_twiddle_once_for_eight_rows():
    args = untied(Source(batch=(16,)), 12)
    assert traffic(lambda: structops.butterfly_multiply(*args), args[0])[1] == 2


@pytest.mark.parametrize(("log_n", "expected"), [(9, (1, 1, 1)), (12, (3, 2, 3)), (15, (3, 2, 3))])
def test_the_backwards_passes(log_n, expected):
    twiddle, x, *_ = untied(Source(batch=(2,)), log_n)
    y = structops.butterfly_multiply(twiddle.requires_grad_(), x.requires_grad_())
    assert traffic(lambda: y.backward(torch.ones_like(y)), x) == expected


def test_twiddle_gradients_leave_a_block_once_however_many_rows_it_takes():
    twiddle, x, *_ = untied(Source(batch=(100,)), 9)
    with emulated("butterfly", multiprocessors=2, finds_races=False) as state:
        differentiate(structops.butterfly_multiply, (twiddle, x))
    assert state.atomics == 2 * twiddle.numel()


def test_nothing_is_launched_for_an_empty_batch():
    with emulated("butterfly") as state:
        (_, d_twiddle, _), _ = differentiate(UNTIED.function, untied(Source(batch=(0,)), 4))
    assert state.launches == 0 and not d_twiddle.any()
