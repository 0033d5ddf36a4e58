"""`ks_multiply` past 2^31 elements. A CPU widens bfloat16, so float32 takes less: about 18 GB."""

import pytest
import torch
from support import assert_agree, needs_gpu

import structops
from structops._testing.rows import Source


@pytest.mark.huge
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_offsets_past_2_to_the_31(where):
    source = Source(device=where)
    weight = source.randn(8, 4, 4, 32).requires_grad_()
    small = source.randn(7, 1024)  # a wrapped offset lands on a different sample
    copies = 2**31 // small.numel() + 1000

    def step(x):
        y = structops.ks_multiply(weight, x)
        return y.detach(), torch.autograd.grad(y, weight, y.detach())[0]

    (y, d_weight), (big, big_d_weight) = step(small), step(small.repeat(copies, 1, 1))
    for index in (0, copies // 2, copies - 1):
        assert_agree(big[index], y, 1e-6)
    assert_agree(big_d_weight / copies, d_weight, 1e-3)
