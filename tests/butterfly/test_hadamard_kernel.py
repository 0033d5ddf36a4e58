"""The Hadamard kernels, at each length that takes another path."""

import pytest
import torch
from support import ROWS, assert_agree

from structops import hadamard_transform
from structops._testing.check import compare
from structops._testing.rows import Source

ROW = ROWS["hadamard_transform"]


@pytest.mark.fuzz
@pytest.mark.parametrize("dtype", ROW.dtypes, ids=str)
def test_every_length(dtype, device):
    for log_n in [*range(11), 12, 13, 14, 16]:
        x = Source(dtype, device=device).randn(3 if log_n < 14 else 1, 2**log_n)
        assert compare(ROW, (x, 2 ** (-log_n / 2))).share <= 1, log_n


@pytest.mark.full_on_emulator
def test_three_passes(device):
    x = Source(torch.bfloat16, device=device).randn(2**20)
    assert compare(ROW, (x, 2.0**-10)).share <= 1


def test_half_precision_does_not_overflow_on_the_way(device):
    x = torch.full((16384,), 100.0, dtype=torch.float16, device=device)
    assert hadamard_transform(x, 1 / 16384).tolist() == [100] + [0] * 16383


def test_the_input_is_not_kept():
    x = torch.randn(3, 8, requires_grad=True)
    between = 2 * x
    y = hadamard_transform(between)
    between.zero_()
    assert_agree(torch.autograd.grad(y, x, y), 32 * x, 1e-6)
