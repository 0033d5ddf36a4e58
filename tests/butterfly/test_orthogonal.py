"""`OrthogonalButterfly` is a rotation, at any size and any angles."""

import pytest
import torch
from support import assert_agree

from structops.nn import OrthogonalButterfly


def turned(*args, **options):
    rotation = OrthogonalButterfly(*args, dtype=torch.float64, **options)
    torch.nn.init.uniform_(rotation.angles, -3, 3)
    return rotation


@pytest.mark.parametrize("size", [1, 2, 3, 17, 64, 100, 768])
@pytest.mark.parametrize("nblocks", [1, 2, 3])
def test_it_starts_as_the_identity_and_stays_orthogonal(size, nblocks):
    x, rotation = torch.randn(2, 3, size, dtype=torch.float64), turned(size, nblocks)
    assert OrthogonalButterfly(size, nblocks)(x.float()).equal(x.float())
    R = rotation.to_dense()
    assert (R @ R.T - torch.eye(size)).abs().max() < 1e-14
    assert_agree([rotation(x), rotation.inverse(x)], [x @ R.T, x @ R])
    assert nblocks == 1 or R.ne(0).all()


def test_every_angle_counts_and_has_the_right_gradient():
    rotation, x = turned(11, 2), torch.randn(4, 11, dtype=torch.float64)

    def rotate(angles):
        return torch.func.functional_call(rotation, {"angles": angles}, (x,))

    assert torch.autograd.gradcheck(rotate, rotation.angles)
    assert torch.autograd.grad(rotation(x).sum(), rotation.angles)[0].ne(0).all()
    assert OrthogonalButterfly(64, 2).angles.numel() == 2 * 32 * 6


@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_fills_a_module_from_the_meta_device(assign):
    rotation, empty = turned(11), turned(11, device="meta")
    assert list(rotation.state_dict()) == ["angles"]
    empty = empty if assign else empty.to_empty(device="cpu")
    empty.load_state_dict(rotation.state_dict(), assign=assign)
    assert empty.to_dense().equal(rotation.to_dense())
