"""More than 2^31 elements, in float32. Needs about 18 GB of memory."""

import pytest
from spectra import with_spectrum
from support import assert_agree

import structops


@pytest.mark.huge
@pytest.mark.parametrize(
    ("function", "n"),
    [(structops.eigh, 8), (lambda M: [structops.power_iteration(M, M[..., 0], 2)], 32)],
    ids=["eigh", "power_iteration"],
)
def test_offsets_past_2_to_the_31(function, n):
    small = with_spectrum(range(1, n + 1), (7,))[0].float()  # a wrapped offset finds another
    copies = 2**31 // small.numel() + 1000
    for big, expected in zip(function(small.repeat(copies, 1, 1, 1)), function(small), strict=True):
        for index in (0, copies // 2, copies - 1):
            assert_agree(big[index], expected, 2e-5)
