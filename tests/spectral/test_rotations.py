"""Polar factors, nearest rotations and Kabsch, where an SVD's own gradient fails."""

import math

import pytest
import roma
import scipy.linalg
import torch
from scipy.spatial.transform import Rotation
from spectra import gradient, randn, with_singular_values
from support import assert_agree
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from structops import kabsch, nearest_rotation, polar

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def rotations(count, n=3, seed=5):
    E = randn(count, n, n, seed=seed)
    return (E - E.mT).matrix_exp()


def signed(values, count=2):
    n = len(values)
    return rotations(count, n) * torch.tensor(values).double() @ rotations(count, n, seed=6)


def test_the_values_are_scipys_and_romas(device):
    for shape in [(4, 4), (6, 3), (3, 6)]:
        A = randn(*shape)
        expected = [torch.tensor(x) for x in scipy.linalg.polar(A.numpy())]
        assert_agree([x.cpu() for x in polar(A.to(device))], expected, 1e-13)
    for n in (2, 3, 4, 12):
        A = randn(20, n, n)
        assert_agree(nearest_rotation(A.to(device)).cpu(), roma.special_procrustes(A), 1e-11)
    x, y, w = randn(9, 7, 3), randn(9, 7, 3, seed=2), randn(9, 7).abs()
    found = [t.cpu() for t in kabsch(x.to(device), y.to(device), w.to(device))]
    assert_agree(found, roma.rigid_points_registration(x, y, w), 1e-12)
    x, y = x[0] - x[0].mean(0), y[0] - y[0].mean(0)
    assert_agree(kabsch(x, y).rotation, torch.tensor(Rotation.align_vectors(y, x)[0].as_matrix()))


@each_dtype
@pytest.mark.parametrize("n", [1, 2, 3, 5, 12])
def test_it_is_a_rotation_and_the_nearest_at_any_rank(n, dtype, device):
    A = torch.cat([randn(8, n, r) @ randn(8, r, n, seed=2) for r in (0, 1, n - 1, n)])
    swaps = torch.eye(n).double()[randn(16, n).argsort()] * randn(16, 1, n).sign()
    A = torch.cat([A, swaps, swaps * (torch.arange(n) > 0), A[8:] * (torch.arange(n) > 0)])
    R, allowed = nearest_rotation(A.to(device, dtype)).double().cpu(), 50 * torch.finfo(dtype).eps
    assert (R.det() - 1).abs().max() < allowed and (R @ R.mT - torch.eye(n)).abs().max() < allowed
    S = torch.linalg.svdvals(A)
    best = S.sum(1) - 2 * S[:, -1] * (A.det() < 0)
    assert ((R * A).sum((1, 2)) >= best * (1 - allowed * best.sign())).all()
    assert R[0].equal(torch.eye(n).double())


UNIQUE = [[1, 1, 1], [2, 2, 0], [2, 1, 0], [2, 2, -1], [1, 1], [1, 0], [3, 3, 1, 1]]


@pytest.mark.parametrize("values", UNIQUE, ids=str)
def test_derivatives_are_exact_wherever_the_rotation_is_unique(values, each_backend):
    A = signed(values, 1).requires_grad_()
    assert gradcheck(nearest_rotation, A, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(nearest_rotation, A, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("values", UNIQUE, ids=str)
def test_and_in_float32_at_any_scale(values, device):
    A = signed(values).to(device)
    G = randn(*A.shape, device=device)
    for scale in (1, 1e-20, 1e20):
        found = gradient(nearest_rotation, (scale * A).float(), G.float())
        assert_agree(scale * found.double(), gradient(nearest_rotation, A, G), 5e-6)


@pytest.mark.parametrize(("m", "n"), [(3, 3), (5, 3), (3, 5)])
def test_both_polar_factors_are_exact_at_repeated_values(m, n, each_backend):
    A = with_singular_values([2, 2, 2], m, n).requires_grad_()
    assert gradcheck(polar, A, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(polar, A, check_fwd_over_rev=True, fast_mode=True)


@each_dtype
@pytest.mark.parametrize("values", [[1, 0, 0], [2, 1, -1], [0, 0, 0], [1, -1]], ids=str)
def test_where_it_is_not_unique_only_a_loss_that_cares_gets_nan(values, dtype, device):
    A = signed(values, 20).to(device, dtype)
    G = randn(*A.shape, device=device).to(dtype)
    assert gradient(nearest_rotation, A, G).isnan().flatten(1).any(1).all()
    assert not gradient(nearest_rotation, A, 0 * G).any()
    distance = gradient(lambda A: (nearest_rotation(A) * A).sum(), A, None)
    assert_agree(distance, nearest_rotation(A), 100 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(("m", "n"), [(3, 3), (4, 3), (3, 4)])
def test_a_loss_that_needs_the_limit_at_a_lost_rank_gets_nan(m, n, each_backend):
    A = torch.stack([with_singular_values(s, m, n) for s in ([2, 1, 1], [1, 0, 0], [0, 0, 0])])
    G = randn(3, m, n, seed=2)

    def product(A):
        return torch.matmul(*polar(A))

    for found in (gradient(product, A, G), torch.func.jvp(product, (A,), (G,))[1]):
        assert_agree(found[0], G[0])
        assert found[1:].isnan().all()
    assert_agree(gradient(lambda A: polar(A).P.square().sum(), A, None), 2 * A)


def test_half_precision_drops_no_term_of_a_thin_matrix(each_backend):
    R = rotations(1)[0].float()
    A = R * torch.tensor([1, 1e-3, 1e-3]) @ R.T
    G = R @ torch.tensor([[0, 1, 0], [0, 0, 0.01], [0, 0, 0]]) @ R.T
    under_autocast = gradient(torch.autocast("cpu")(nearest_rotation), A, G)
    assert_agree(under_autocast, gradient(nearest_rotation, A, G), 1e-6)
    x = (randn(200, 20, 3) * torch.tensor([1, 0.03, 0.03]) @ rotations(200)).half()
    y, G = x.flip(-1) * torch.tensor([-1, 1, 1]).half(), randn(200, 3, 3).half()
    found, exact = (
        gradient(lambda x, t=t: kabsch(x, y.to(t)).rotation, x.to(t), G.to(t)).double()
        for t in (torch.float16, torch.float64)
    )
    assert ((found - exact).norm(dim=(1, 2)) / exact.norm(dim=(1, 2))).max() < 0.01


def test_the_ends_of_the_range(each_backend):
    x, R = randn(9, 3), rotations(1)[0]
    for unit in (1e-200, 1e200):
        assert_agree(kabsch(unit * x, unit * x @ R.T).rotation, R)
    A = torch.tensor([1, -1e-17, -1e-17]).diag()
    assert nearest_rotation(A).equal(A.sign()) and polar(A).Q.equal(A.sign())


def test_a_tall_matrix_in_mixed_units_has_full_rank(device):
    A, G = (
        randn(4, 9, 4) * torch.tensor([1e-5, 1e-13, 1e-5, 1e-13]).double(),
        randn(4, 9, 4, seed=2),
    )
    found = gradient(lambda A: polar(A).Q, A.float().to(device), G.float().to(device))
    assert_agree(found.double().cpu(), gradient(lambda A: polar(A).Q, A, G), 1e-4)
    A[..., 1] = A[..., 3]
    assert gradient(lambda A: polar(A).Q, A.to(device), G.to(device)).isnan().any()


@pytest.mark.parametrize(
    ("sides", "offset", "unit"),
    [([1, 1, 1e-4], 0, 1), ([1, 1, 0], 0, 1e-20), ([1, 1e-3, 1e-3], 0, 1e20), ([1, 1, 1], 1e3, 1)],
    ids=["nearly flat", "flat and tiny", "thin and huge", "far away"],
)
def test_kabsch_finds_the_motion_of_raw_float32_clouds(sides, offset, unit, device):
    R, x = rotations(500), randn(500, 12, 3) * torch.tensor(sides) @ rotations(500, seed=7)
    source, target = ((unit * (c + offset)).float().to(device) for c in (x, x @ R.mT + 0.5))
    rotation, translation = kabsch(source, target)
    assert (rotation.cpu() - R).abs().max() < 3e-4
    miss = source.double() @ rotation.double().mT + translation[:, None] - target
    assert miss.abs().max() < 2e-6 * unit * (1 + offset)


@pytest.mark.parametrize("sides", [[1, 1, 0], [1, 1, -0.3]], ids=["flat", "mirrored"])
def test_kabschs_gradient(sides, each_backend):
    x = randn(6, 3)
    y = x * torch.tensor(sides) @ rotations(1)[0]
    args = [t.requires_grad_() for t in (x * torch.tensor(sides).abs(), y, randn(6).abs())]
    assert gradcheck(kabsch, args, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(kabsch, args, fast_mode=True)


@each_dtype
def test_the_distance_between_two_lines_has_a_gradient(dtype, device):
    x = (randn(30, 4, 1) * randn(30, 1, 3, seed=2)).to(device, dtype)
    y = randn(30, 4, 3, seed=3, device=device).to(dtype)

    def distance(x, fixed=lambda motion: motion):
        R, t = map(fixed, kabsch(x, y))
        return (x @ R.mT + t[:, None] - y).square().sum()

    at_the_optimum = gradient(lambda x: distance(x, torch.Tensor.detach), x, None)
    assert_agree(gradient(distance, x, None), at_the_optimum, 1e-4)


def test_weights_leave_points_out_and_batches_broadcast(each_backend):
    x, y, seen = randn(8, 3), randn(2, 1, 8, 3, seed=2), torch.arange(8) < torch.tensor([[5], [0]])
    expected = kabsch(x[:5].expand(2, 5, 3), y[:, 0, :5])
    y[..., 5:, :] = math.nan
    for weights in (seen, seen * torch.tensor(1e-30, dtype=x.dtype)):
        for found, own in zip(kabsch(x, y, weights), expected, strict=True):
            assert_close(found[:, 0], own)
            assert found[:, 1].isnan().all()
    assert gradient(lambda y: kabsch(x, y, seen[0]).rotation.sum(), y, None).isfinite().all()
    with pytest.raises(ValueError, match=r"^weights must be at least 0, got -1"):
        kabsch(x, x, -seen[0].double())
    assert torch.func.vmap(kabsch)(x[None], x[None], -seen[:1].double()).rotation.isnan().all()
