"""Sizes and values at which the CPU kernel changes its way of working."""

import pytest
import torch
from support import ROWS, assert_agree, threads

import structops
from structops._bench.fresh import peak_bytes
from structops._bench.table import cases_of
from structops._testing.check import compare, differentiate
from structops._testing.rows import Source

UNTIED, TIED = ROWS["butterfly_multiply"], ROWS["butterfly_multiply_tied"]
DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


def untied(source, log_n, increasing=True, nblocks=1):
    twiddle = source.randn(1, nblocks, log_n, 2 ** (log_n - 1), 2, 2, scale=0.5**0.5)
    return twiddle, source.randn(*source.batch, 1, 2**log_n), increasing, None


def tied(source, log_n, increasing=True):
    twiddle = source.randn(1, 2**log_n - 1, 2, 2, scale=0.5**0.5)
    return twiddle, source.randn(*source.batch, 2**log_n), increasing


@pytest.mark.fuzz
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("log_n", range(1, 15))
def test_every_size_with_few_and_many_rows(log_n, dtype):
    for batch, count in [(1, 1), (3, 3), (37 if log_n < 13 else 9, 2)]:
        source, increasing = Source(dtype, (batch,)), (log_n + batch // 2) % 2 == 0
        with threads(count):
            assert compare(UNTIED, untied(source, log_n, increasing, nblocks=2)).share <= 1
            assert compare(TIED, tied(source, log_n, not increasing)).share <= 1


@pytest.mark.parametrize(("row", "make"), [(UNTIED, untied), (TIED, tied)], ids=["untied", "tied"])
@pytest.mark.full
def test_a_million_points(row, make):
    assert compare(row, make(Source(batch=(2,)), 20)).share <= 1


def test_a_million_point_fft():
    layer = structops.nn.Butterfly(2**20, 2**20, bias=False, complex=True, init="fft_no_br")
    x = Source(torch.complex64).randn(2**20)
    bit_reversed = x.reshape([2] * 20).permute(*range(19, -1, -1)).flatten()
    assert_agree(layer(bit_reversed), torch.fft.fft(x, norm="ortho"), 1e-6)


@pytest.mark.fuzz
@pytest.mark.parametrize("m", [1, 3, 5, 8, 9, 100, 1023, 1025, 9001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128, torch.float16], ids=str)
def test_a_factor_of_any_width(m, dtype):
    source = Source(dtype)
    for batch in (1, 131):
        args = source.randn(2, 2, m), source.randn(batch, 2, m)
        assert compare(ROWS["butterfly_factor_mult"], args).share <= 1


@pytest.mark.fuzz
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_converts_every_value_as_torch_does(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    x = torch.stack([every, torch.zeros_like(every)])
    for scale in (1.0, 1.5, 0.3, 2.0**-9, 255.0):  # exact; ties; inexact; underflow; overflow
        ABCD = torch.full((2, 2, len(every)), scale, dtype=dtype)
        expected = (ABCD[0, 0].float() * every.float()).to(dtype)
        found = structops.butterfly_factor_mult(ABCD, x)[0]
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_an_empty_input_is_all_padding(each_backend):
    twiddle, x, _, _ = untied(Source(), 3)
    (y, d_twiddle, d_x), _ = differentiate(structops.butterfly_multiply, (twiddle, x[..., :0]))
    assert y.equal(torch.zeros(3, 1, 8)) and not d_twiddle.any() and d_x.shape == (3, 1, 0)


@pytest.mark.parametrize(("row", "make"), [(UNTIED, untied), (TIED, tied)], ids=["untied", "tied"])
def test_only_the_twiddle_and_the_input_are_saved(row, make, each_backend):
    twiddle, x, *options = make(Source(), 6)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        row.function(twiddle.requires_grad_(), x.requires_grad_(), *options)
    assert [tensor.data_ptr() for tensor in saved] == [twiddle.data_ptr(), x.data_ptr()]


@pytest.mark.parametrize("label", ["untied (2560, 1024)", "untied (256, 16384)"])
def test_a_training_step_stays_within_four_times_its_arguments(label):
    [(index, case)] = [(i, c) for i, c in enumerate(cases_of("butterfly")) if c.label == label]
    peak = peak_bytes("butterfly", index)
    if peak is None:
        pytest.skip("peak memory is read from /proc")
    assert case.input_bytes < peak <= 4 * case.input_bytes
