"""The Kronecker-sparse kernels, at patterns that take each of their paths."""

import pytest
import torch
from support import ROWS, assert_agree, kernels_run_by, needs_gpu, threads

from structops import ks_multiply
from structops._testing.check import compare, differentiate
from structops._testing.rows import Source

ROW = ROWS["ks_multiply"]
PATTERNS = {
    "every width": [(13, 2, 19, 5, d) for d in (*range(1, 10), 16, 17, 24)],
    "packed on a GPU": [(261, 1, 17, 3, 2)],
    "deep and wide blocks": [(7, 1, 3, 1100, 4), (7, 1, 1100, 3, 8), (2, 1, 20, 300, 1)],
    "weights beyond the cache": [(1, 9, 30, 31, 16), (101, 2, 30, 31, 32)],
}


def draw(batch, a, b, c, d, **options):
    source = Source(**options)
    return source.randn(a, b, c, d, scale=c**-0.5), source.randn(batch, a * c * d)


@pytest.mark.fuzz
@pytest.mark.full_on_emulator
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kind", PATTERNS)
def test_patterns(kind, dtype, device):
    for sizes in PATTERNS[kind]:
        for count in (1, 3):
            with threads(count):
                assert compare(ROW, draw(*sizes, dtype=dtype, device=device)).share <= 1, sizes


def test_a_nan_stays_within_its_block(device):
    W, x = draw(7, 2, 9, 4, 3, device=device)
    x.view(7, 2, 4, 3)[6, 1, 0, 1] = torch.nan
    y, d_W, _ = differentiate(ks_multiply, (W, x))[0]
    assert y.isnan().sum() == 9 and y.view(7, 2, 9, 3)[6, 1, :, 1].isnan().all()
    assert d_W.isnan().sum() == 9 and d_W[1, :, 0, 1].isnan().all()


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(("side", "dtype"), [(5, torch.complex128), (520, torch.float64)])
def test_complex_and_large_blocks_go_to_torch(side, dtype, where):
    W, x = draw(3, 2, side, side, 1, dtype=dtype, device=where)
    found, grads = differentiate(ks_multiply, (W, x))
    assert_agree(found, differentiate(ROW.oracle, (W, x), grads)[0])
    assert found[0].is_contiguous() and not kernels_run_by(lambda: ks_multiply(W, x))
    for bad, error in [(x[:, 1:], ValueError), (x.real.float(), TypeError), (None, TypeError)]:
        with pytest.raises(error, match=r"^input must"):
            ks_multiply(W, bad)
