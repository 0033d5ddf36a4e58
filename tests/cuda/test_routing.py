"""The calls that go to torch on a GPU. The tensors here have a device, and hold no data."""

import pytest
import torch
from support import PrivateCalls, deterministic
from torch._subclasses import FakeTensorMode

import structops
from structops.affine import indexed
from structops.butterfly import kronecker_sparse
from structops.runtime import backends


@pytest.fixture(autouse=True)
def trusted_fakes(monkeypatch):
    monkeypatch.setattr(backends, "is_trusted", lambda *_: True)
    with FakeTensorMode():
        yield


def tensors(*shapes, device="cuda", dtype=torch.float32):
    return [torch.empty(shape, device=device, dtype=dtype) for shape in shapes]


def back_ends_with_a_kernel(module, *args):
    return {name for name in backends.BACKENDS if module._operator.kernels._wanted(args, name)}


def reaches_the_operator(function, *args):
    with PrivateCalls() as calls:
        function(*args)
    return bool(calls.forward)


@pytest.mark.parametrize(
    ("words", "mode", "device", "slow"),
    [
        (200_000, True, "cuda", True),
        (200_000, False, "cuda", False),
        (200_000, True, "cpu", False),
        (10_000, True, "cuda", False),
    ],
)
def test_a_large_table_in_deterministic_mode(words, mode, device, slow):
    x, W = tensors((8, 256), (words, 256), device=device)
    [j] = tensors((8, 5), device=device, dtype=torch.long)
    with deterministic(mode):
        found = back_ends_with_a_kernel(indexed, x, W, None, j)
    assert found == ({"native"} if slow else {"native", "auto"})


@pytest.mark.parametrize(
    ("pattern", "batch", "device", "slow"),
    [
        ((1, 16, 4096, 1), 8, "cuda", True),
        ((1, 4096, 16, 1), 1, "cuda", True),
        ((1, 16, 4096, 1), 65_536, "cuda", False),
        ((8, 16, 16, 4), 8, "cuda", False),
        ((1, 16, 4096, 1), 8, "cpu", False),
    ],
)
def test_thin_blocks_on_a_small_batch(pattern, batch, device, slow):
    a, _, c, d = pattern
    args = tensors(pattern, (batch, a * c * d), device=device)
    found = back_ends_with_a_kernel(kronecker_sparse, *args)
    assert found == ({"native"} if slow else {"native", "auto"})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_half_precision_goes_to_the_tensor_cores(dtype, device):
    def reaches(function, *shapes):
        return reaches_the_operator(function, *tensors(*shapes, device=device, dtype=dtype))

    ours = device == "cpu" or dtype == torch.float32
    assert reaches(structops.ks_multiply, (2, 64, 64, 2), (99, 256)) == ours
    assert reaches(structops.ks_multiply, (2, 16, 16, 2), (99, 64))
    assert reaches(structops.baddbmm, *[(99, 4, 4)] * 3) == ours
