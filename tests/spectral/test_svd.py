"""svd on hard matrices, and its gradient where singular values repeat or vanish."""

import math

import pytest
import scipy.linalg
import torch
from emulation import emulated
from spectra import gradient, randn, with_singular_values
from support import assert_agree
from torch.testing import assert_close

import structops
from structops import polar, svd
from structops._testing.check import differentiate
from structops._testing.svd import thin_svd

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def hard_matrices(m, n):
    A, k = randn(3, m, n), min(m, n)
    rows, columns = (torch.logspace(-8, 0, size, dtype=torch.float64) for size in (m, n))
    return {
        "random": A,
        "graded": torch.cat([A * columns, A * columns.flip(0), A * rows[:, None]]),
        "graded spectrum": with_singular_values(torch.logspace(0, -6, k), m, n, (3,)),
        "clusters": with_singular_values(1 + torch.arange(k) % 2, m, n, (3,)),
        "orthogonal": with_singular_values([1] * k, m, n, (3,)),
        "low rank": torch.cat([A[..., :r] @ A[:, :r] for r in (1, (k + 1) // 2)]),
        "dead": torch.cat([A * (torch.arange(n) % 2 == 0), A * (torch.arange(m) < 1)[:, None]]),
    }


def worst_errors(A, U, S, Vh):
    A, U, S, Vh = (x.double().cpu() for x in (A, U, S, Vh))
    unit, identity = A.abs().amax((1, 2), keepdim=True), torch.eye(S.shape[-1])
    residual = ((U * S[:, None] @ Vh - A) / unit).norm(dim=(1, 2)) / (A / unit).norm(dim=(1, 2))
    return residual.max(), torch.stack([U.mT @ U - identity, Vh @ Vh.mT - identity]).abs().max()


@pytest.mark.fuzz
@pytest.mark.full_on_emulator
@each_dtype
@pytest.mark.parametrize(
    ("m", "n"), [(1, 1), (2, 2), (3, 3), (4, 3), (3, 40), (9, 9), (32, 32), (70, 33), (128, 128)]
)
def test_it_is_as_accurate_as_lapack_at_any_scale(m, n, dtype, device):
    for k, (name, A) in enumerate(hard_matrices(m, n).items()):
        A = (A * [1, 1e20, 1e-20][k % 3]).to(dtype)
        found = svd(A.to(device))
        for ours, theirs in zip(
            worst_errors(A, *found), worst_errors(A, *thin_svd(A)), strict=True
        ):
            assert ours <= 2 * theirs + 4 * torch.finfo(dtype).eps, name
        assert (found.S.diff() <= 0).all() and (found.S >= 0).all(), name


def test_the_values_are_scipys(each_backend):
    A = randn(4, 11, 6)
    assert_agree(svd(A).S, torch.tensor(scipy.linalg.svdvals(A.numpy())), 1e-14)


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 3), (2, 3, 0), (0, 0), (200, 0)], ids=str)
def test_empty_matrices(shape, each_backend):
    A = torch.zeros(shape, requires_grad=True)
    assert [x.shape for x in svd(A)] == [x.shape for x in thin_svd(A)]
    Q, P = polar(A)
    assert Q.shape == shape and P.shape == (*shape[:-2], shape[-1], shape[-1]) and not P.any()
    sum(x.sum() for x in (*svd(A), Q, P)).backward()
    assert A.grad.shape == shape


@pytest.mark.parametrize(("m", "n"), [(3, 3), (5, 2), (2, 5), (20, 12), (130, 3)])
def test_a_zero_or_diagonal_matrix_is_exact(m, n, device):
    values = torch.arange(min(m, n), 0, -1) * 0.7
    A = torch.zeros(2, m, n)
    A[1].diagonal().copy_(-values.flip(0))
    U, S, Vh = (x.cpu() for x in svd(A.to(device)))
    assert S.equal(torch.stack([0 * values, values])) and (U * S[:, None] @ Vh).equal(A)
    assert (U.mT @ U == torch.eye(min(m, n))).all() and (Vh @ Vh.mT == torch.eye(min(m, n))).all()


@pytest.mark.parametrize("n", [3, 20])
def test_rows_and_columns_in_any_units_keep_their_singular_values(n, device):
    units = torch.tensor([1e-13, 1e-5], dtype=torch.float64).repeat(n)[:n]
    B = randn(4, n, n) / (3 * n**0.5) + torch.eye(n)
    for A in (B * units, units[:, None] * B):
        exact = B.logdet() + units.log().sum()
        found = svd(A.to(device, torch.float32)).S.double().log().sum(1).cpu()
        assert_close(found, exact, rtol=0, atol=1e-4)


@pytest.mark.parametrize("n", [3, 12])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_matrix_that_is_not_finite_is_all_nan_and_spoils_no_other(n, value, device):
    A = randn(3, n + 1, n, device=device)
    A[1, 0, -1] = value
    for found in (*svd(A), gradient(lambda A: svd(A).U, A, A.nan_to_num(0, 0))):
        assert found[1].isnan().all() and found[::2].isfinite().all()


def test_a_matrixs_bits_do_not_depend_on_its_neighbours(device):
    A = torch.cat([with_singular_values([1] * 5, 5, 5, (2,)), randn(9, 5, 5)]).float().to(device)
    for i in range(3):
        assert_agree(svd(A[i]), [x[i] for x in svd(A)], 0)


def orthogonal(A):
    U, _, Vh = svd(A)
    return U @ Vh


def recomposed(A):
    U, S, Vh = svd(A)
    return U * S[..., None, :] @ Vh


@each_dtype
@pytest.mark.parametrize(("m", "n"), [(3, 3), (5, 3), (3, 5), (12, 12)])
def test_at_repeated_values_the_gradient_is_right_or_nan(m, n, dtype, device):
    k = min(m, n)
    A = with_singular_values([2] * k, m, n, (9,)).to(device, dtype)
    A[0], G = torch.eye(m, n), randn(9, m, n, device=device).to(dtype)
    allowed = 100 * torch.finfo(dtype).eps
    assert_agree(gradient(orthogonal, A, G), gradient(lambda A: polar(A).Q, A, G), allowed)
    assert_agree(gradient(lambda A: svd(A).S.square().sum(), A, None), 2 * A, allowed)
    for loss in (recomposed, lambda A: svd(A).U @ randn(k, n, seed=2).to(A)):
        for found in (gradient(loss, A, G), torch.func.jvp(loss, (A,), (G,))[1]):
            assert found.isnan().flatten(1).any(1).all()


@pytest.mark.parametrize(("m", "n"), [(4, 4), (6, 4)])
def test_vanishing_values_harm_only_a_loss_on_their_own_vectors(m, n, device):
    A, G = with_singular_values([3, 1, 0, 0], m, n, (5,)).to(device), randn(5, m, n, device=device)

    def leading(A, svd=svd):
        U, S, Vh = svd(A)
        return U[..., :2] * S[..., None, :2] @ Vh[..., :2, :]

    difference = (leading(A + 1e-6 * G, thin_svd) - leading(A - 1e-6 * G, thin_svd)) / 2e-6
    assert_agree(gradient(leading, A, G), difference, 1e-8)  # the map is its own transpose
    assert gradient(recomposed, A, G).isnan().flatten(1).any(1).all()


def test_second_derivatives_are_right_or_nan(each_backend):
    A = torch.stack([with_singular_values(s, 4, 3) for s in ([3, 2, 1], [2, 2, 1], [3, 2, 0])])
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        found = torch.func.vmap(jacobian(jacobian(lambda A: svd(A).S.square().sum())))(A)
        assert_agree(found[0], 2 * torch.eye(12, dtype=A.dtype).view(4, 3, 4, 3))
        assert found[1:].isnan().flatten(1).any(1).all()


def check_kernels(m, n, count):
    A = with_singular_values(range(n + 2, 2, -1), m, n, (count,))
    A[::2, 0] *= -1
    for function in [svd, polar] + [structops.nearest_rotation] * (m == n):
        with structops.backend("torch"):
            expected, grads = differentiate(function, [A])
        for dtype, tolerance in [(torch.float64, 1e-11), (torch.float32, 3e-6 * (n + 5))]:
            found, _ = differentiate(function, [A.to(dtype)], [g.to(dtype) for g in grads])
            assert_agree([y.double() for y in found], expected, tolerance)


@pytest.mark.fuzz
def test_every_way_of_working_on_a_cpu():
    for n in [*range(1, 19), 31, 32, 33, 40, 41]:
        for count in (1, 35):
            check_kernels(n + 5 * (n % 2), n, count)
    for m, n in [(3, 3), (128, 2), (128, 10), (49, 49), (128, 97), (128, 128)]:
        check_kernels(m, n, 2)


@pytest.mark.parametrize("order", ["emulated", "emulated in reverse"])
@pytest.mark.parametrize(("m", "n", "count"), [(1, 1, 130), (3, 3, 37), (9, 6, 5), (40, 13, 2)])
def test_teams_on_a_gpu(m, n, count, order):
    settings = {"reversed": True, "shared_bytes": 12 << 10} if "reverse" in order else {}
    with emulated("spectral", most_blocks=2, **settings):
        check_kernels(m, n, count)
