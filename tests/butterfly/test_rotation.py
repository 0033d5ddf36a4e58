"""`HadamardRotation`, and the paths through its kernels."""

import copy
import pickle
from unittest.mock import patch

import pytest
import torch
from emulation import emulated
from support import assert_agree, kernels_run_by

import structops
from structops._testing.check import differentiate
from structops._testing.rows import Source
from structops.nn import HadamardRotation

REAL_WIDTHS = [576, 1536, 11008, 13696, 14336]


def test_it_is_orthogonal_and_flat_at_every_width(each_backend):
    for n in [*range(1, 70), 96, 255, 257, 514, 576]:
        rotation = HadamardRotation(n, dtype=torch.float64)
        R, x = rotation.to_dense(), torch.randn(2, 3, n, dtype=torch.float64)
        assert_agree(R @ R.T, torch.eye(n).double(), 3e-14)
        assert R.abs().max() <= (2 / n) ** 0.5 * (1 + 1e-14)
        assert_agree([rotation(x), rotation.inverse(x)], [x @ R.T, x @ R], 3e-14)


@pytest.mark.parametrize("n", REAL_WIDTHS)
def test_a_real_width_is_one_kernel_and_spreads_an_outlier(n):
    rotation, x = HadamardRotation(n), torch.eye(5, n).roll(n // 3, 1)
    assert kernels_run_by(lambda: rotation(x)) == ["hadamard_rotation"]
    assert rotation(x).abs().max() <= (2 / n) ** 0.5 * (1 + 1e-6)
    assert_agree(rotation.inverse(rotation(x)), x, 1e-6)


def test_a_power_of_two_without_signs_is_the_transform(device):
    for n in (1, 8, 1024):
        x = torch.randn(3, n, device=device)
        rotation = HadamardRotation(n, signs=False, device=device)
        assert_agree(rotation(x), structops.hadamard_transform(x, n**-0.5), 1e-6)
        assert not rotation.state_dict() and rotation.to_dense().device == x.device


def test_blocks_are_rotated_on_their_own():
    rotation = HadamardRotation(36, block_size=12)
    block = HadamardRotation(12, signs=False).to_dense()
    assert_agree(rotation.to_dense(), torch.block_diag(block, block, block) * rotation.signs, 1e-6)


def check_kernel(n, block, rows):
    rotation = HadamardRotation(n, block_size=block)
    for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
        x, g = Source(dtype).randn(2, rows, n)
        # By the FFT, as a product with Hartley's matrix rounds as much as the kernel does.
        with structops.backend("torch"), patch("structops.butterfly.rotation.LARGEST_ORDER", 0):
            expected = differentiate(rotation, [x.double()], [g.double()])[0]
        found = differentiate(rotation, [x], [g])[0]
        allowed = torch.finfo(dtype).eps * (0.51 if dtype.itemsize == 2 else 8)
        assert_agree([y.double() for y in found], expected, allowed)


@pytest.mark.fuzz
@pytest.mark.parametrize("order", [1, 3, 5, 7, 9, 11, 13, 43, 255])
def test_every_tile_of_the_cpus_kernel(order):
    for bits in (0, 1, 3, 4, 5, 6, 9):
        check_kernel(order << bits, order << bits, 37 if bits < 5 else 2)
        check_kernel(3 * order << bits, order << bits, 3)


@pytest.mark.parametrize("reversed", [False, True])
@pytest.mark.parametrize(
    ("n", "block", "rows"),
    [(7, 7, 700), (72, 24, 70), (576, 576, 7), (3072, 3072, 3), (1024, 128, 5)],
)
def test_tiles_in_a_gpus_shared_and_global_memory(n, block, rows, reversed):
    with emulated(
        "butterfly", reversed=reversed, most_blocks=2, shared_bytes=(48, 4)[reversed] << 10
    ):
        check_kernel(n, block, rows)


def test_the_signs_are_saved_and_survive_casts_and_averages():
    torch.manual_seed(0)
    rotation, other, x = HadamardRotation(600), HadamardRotation(600), torch.randn(2, 600)
    assert list(rotation.state_dict()) == ["signs"] and rotation.signs.abs().eq(1).all()
    assert abs(rotation.signs.mean()) < 0.15 and not other(x).equal(rotation(x))
    other.load_state_dict(rotation.state_dict())
    averaged = copy.deepcopy(rotation)
    averaged.signs.mul_(0.999999)
    copies = other, averaged, pickle.loads(pickle.dumps(rotation)), copy.deepcopy(rotation).half()
    assert all(each(x).equal(rotation(x)) for each in copies)


def test_on_the_meta_device_and_in_repr():
    rotation = HadamardRotation(12, block_size=6, device="meta")
    assert rotation(torch.empty(3, 12, device="meta")).shape == (3, 12)
    rotation.to_empty(device="cpu").reset_parameters()
    assert rotation.signs.abs().eq(1).all()
    assert repr(rotation) == "HadamardRotation(n=12, block_size=6)"


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *(("n", n, ValueError) for n in (0, 2**28 + 1)),
        *(("block_size", size, ValueError) for size in (0, 5, 24)),
        ("n", 12.0, TypeError),
        ("signs", 1, TypeError),
    ],
)
def test_bad_settings(name, value, error):
    with pytest.raises(error, match=f"^{name} must .* got "):
        HadamardRotation(**{"n": 12, name: value})


def test_bad_input():
    for x, error in [
        (torch.ones(24), ValueError),
        (torch.ones(12) * 1j, TypeError),
        ([1], TypeError),
    ]:
        with pytest.raises(error, match=r"^input must .* got "):
            HadamardRotation(12)(x)
    with pytest.raises(ValueError, match=r"structops\.nn\.HadamardRotation takes any n"):
        structops.hadamard_transform(torch.ones(12))
