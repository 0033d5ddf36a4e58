"""Sizes past their limits are refused before anything is allocated, and those at them are not."""

from functools import partial

import pytest
import torch

import structops
from structops import nn, transforms


def vast(*shape, dtype=torch.float32):
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)


def model():
    return torch.nn.Sequential(torch.nn.Linear(4, 4, device="cpu"))


TRANSFORMS = transforms.fft, transforms.ifft, transforms.dct, transforms.dst, transforms.hadamard
SIZES = [
    ("in_features", 2**28, lambda n: nn.Butterfly(n, 4)),
    ("out_features", 2**28, lambda n: nn.Butterfly(4, n)),
    ("nblocks", 4096, lambda n: nn.Butterfly(4, 4, nblocks=n)),
    ("in_features", 2**28, lambda n: nn.Monarch(n, 4)),
    ("out_features", 2**28, lambda n: nn.Monarch(4, n)),
    ("groups", 4096, lambda n: nn.Monarch(4, 4, n)),
    ("size", 2**28, nn.OrthogonalButterfly),
    ("nblocks", 4096, lambda n: nn.OrthogonalButterfly(8, n)),
    ("size", 2**28, nn.Block2x2DiagProduct),
    ("n", 2**30, structops.bit_reversal),
    ("nblocks", 4096, lambda n: structops.add_butterfly_adapters(model(), ["0"], nblocks=n)),
]
COSTLY_AT_THE_LIMIT = [
    *(("n", 2**24, transform) for transform in TRANSFORMS),
    ("groups", 4096, lambda n: nn.Monarch.from_dense(vast(4, 4), groups=n)),
    ("groups", 4096, lambda n: structops.replace_linear(model(), ["0"], groups=n)),
    ("perm", 2**30, lambda n: nn.Permutation(range(n))),
    (
        "output_size",
        2,
        lambda n: structops.butterfly_multiply(vast(1, 1, 1, 1, 2, 2), vast(1, 2), True, n),
    ),
]


@pytest.mark.parametrize(("name", "limit", "call"), SIZES + COSTLY_AT_THE_LIMIT)
def test_past_a_limit(name, limit, call):
    for size in (2 * limit, 2**40, 2**63, 2**70):
        with pytest.raises(ValueError, match=f"^{name} must .*(at most|between).* got "):
            call(size)


@pytest.mark.parametrize(("name", "limit", "call"), SIZES)
def test_at_a_limit(name, limit, call):
    with torch.device("meta"):
        assert call(limit) is not None
        with pytest.raises(ValueError, match=f"^{name} must be at most {limit}, got "):
            call(limit + 1)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("in_features, out_features and nblocks", partial(nn.Butterfly, 2**20, 2**28, nblocks=99)),
        ("in_features, out_features and groups", partial(nn.Monarch, 10**6, 10**6)),
        ("size and nblocks", partial(nn.OrthogonalButterfly, 2**24, 1000)),
        ("matrix", partial(nn.Butterfly.from_dense, vast(2**20, 2**20))),
        ("matrix", partial(nn.Monarch.from_dense, vast(2**20, 2**20))),
        ("column", partial(transforms.circulant, vast(2**40))),
        ("row", partial(transforms.toeplitz, vast(3), vast(2**40))),
        ("perm", partial(nn.Permutation, vast(2**40, dtype=torch.int64))),
    ],
)
def test_implied_sizes(name, call):
    with pytest.raises(ValueError, match=rf"^{name} must .*2\^\d+.* got "):
        call()


def test_an_adapter_that_is_too_large_changes_nothing():
    layers = model().append(torch.nn.Linear(2**24, 1, device="meta"))
    with pytest.raises(ValueError, match=r"^size and nblocks must"):
        structops.add_butterfly_adapters(layers, ["0", "1"], nblocks=1000)
    assert [p.requires_grad for p in layers.parameters()] == [True] * 4
