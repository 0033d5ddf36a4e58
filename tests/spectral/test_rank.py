"""Singular matrices have one outcome, and channels may have any units."""

from functools import partial
from unittest import mock

import pytest
import torch
from spectra import gradient, randn, with_spectrum
from support import assert_agree
from torch.testing import assert_close

from structops import eigh, inv_sqrtm, logm, matrix_function, sqrtm
from structops.spectral import solver

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
UNITS = {
    "alike": lambda n: torch.full((n,), 1e-5, dtype=torch.float64),
    "volts and teslas": lambda n: torch.tensor([1e-5, 1e-13, 1e-5], dtype=torch.float64).repeat(n)[
        :n
    ],
    "all different": lambda n: 10 ** (4 * randn(n, seed=3).tanh()),
}
each_unit = pytest.mark.parametrize("units", UNITS.values(), ids=UNITS)


def singular_samples(n):
    """Eight draws each of four ways to lose a rank."""
    X = randn(8, n, 200)
    referenced, repeated, few = X - X.mean(1, keepdim=True), X.clone(), X.clone()
    repeated[:, 0], few[..., n - 1 :] = 1.7 * X[:, 2], 0
    return torch.cat([referenced, repeated, few, (1 + randn(8, n, n - 1) / 3) @ X[:, 1:]])


def covariance(X, units, dtype):
    X = (units[:, None] * X).to(dtype)
    return X @ X.mT / X.shape[-1]


@each_dtype
@each_unit
@pytest.mark.parametrize("n", [3, 22, 40])
@pytest.mark.full_on_emulator
def test_a_singular_matrix_alone_is_nan(n, units, dtype, device):
    M = covariance(torch.cat([randn(1, n, 200), singular_samples(n)]), units(n), dtype).to(device)
    for function in (logm, inv_sqrtm):
        found = function(M)
        assert found[0].isfinite().all() and found[1:].isnan().all()
    assert gradient(logm, M, torch.ones_like(M))[1:].isnan().all()
    assert sqrtm(M).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_and_so_is_one_that_was_rounded_to_half_precision(dtype, each_backend):
    X = torch.cat([randn(1, 6, 200), singular_samples(6)])
    found = logm((X @ X.mT / 200).to(dtype))
    assert found[0].isfinite().all() and found[1:].isnan().all()


@each_dtype
@each_unit
@pytest.mark.parametrize("n", [6, 40])
def test_a_full_rank_covariance_is_right_in_any_units(n, units, dtype, device):
    M = covariance(randn(3, n, 200), units(n), dtype).to(device)
    allowed = 1e-4 if dtype == torch.float32 else 1e-10
    W, identity = inv_sqrtm(M).double(), torch.eye(n, device=device)
    assert (W @ M.double() @ W - identity).abs().max() < allowed
    assert (W @ sqrtm(M).double() @ sqrtm(M).double() @ W - identity).abs().max() < allowed
    exact = 2 * torch.linalg.cholesky(M.double()).diagonal(0, 1, 2).log().sum(1)
    logarithms = [Y.diagonal(0, 1, 2) for Y in (logm(M), matrix_function(M, torch.log))]
    for found in (*logarithms, eigh(M)[0].log()):
        assert_close(found.double().sum(1), exact, rtol=0, atol=10 * allowed)


@pytest.mark.parametrize("n", [6, 40])
def test_units_beyond_the_solvers_reach_give_nan(n, each_backend):
    for unit in (1e-12, 1e-20, 1e-23, 1e-30, 1e-60):
        units = torch.tensor([1, unit], dtype=torch.float64).repeat(n // 2)
        M = covariance(randn(n, 200), units, torch.float64)
        W = inv_sqrtm(M)
        assert (unit < 1e-23 and W.isnan().all()) or (W @ M @ W - torch.eye(n)).abs().max() < 1e-6


@pytest.mark.parametrize("n", [3, 22, 40])
def test_a_condition_number_of_1e5_is_not_singular_in_float32(n, device):
    M = with_spectrum(torch.logspace(-5, 0, n).tolist(), (9,), device)[0].float()
    assert_agree(logm(M).double(), logm(M.double()), 2e-3)


@pytest.mark.parametrize("n", [16, 64])
def test_a_tiny_eps_does_not_wipe_out_an_eigenvalue_that_float32_resolves(n, device):
    M = with_spectrum([2e-6] + [1] * (n - 1), (9,), device)[0].float()
    assert_agree(inv_sqrtm(M, 1e-10).double(), inv_sqrtm(M.double(), 1e-10), 0.1)


@each_dtype
@pytest.mark.parametrize("n", [6, 40])
def test_rounding_noise_counts_as_zero(n, dtype, device):
    values = torch.tensor([0, 0] + [1e4] * (n - 2), dtype=torch.float64, device=device)
    M, Q = with_spectrum(values.tolist(), (9,), device)
    G, allowed = randn(9, n, n, device=device), 100 * torch.finfo(dtype).eps
    for function, images in [
        (sqrtm, values.sqrt()),
        (partial(logm, eps=1e-14), (values + 1e-14).log()),
        (partial(inv_sqrtm, eps=1e-14), (values + 1e-14).rsqrt()),
    ]:
        assert_agree(function(M.to(dtype)).double(), Q * images @ Q.mT, allowed)
    total = values.sqrt() + values.sqrt()[:, None]
    expected = Q @ (Q.mT @ (G + G.mT) / 2 @ Q / total).nan_to_num(0, 0, 0) @ Q.mT
    assert_agree(gradient(sqrtm, M.to(dtype), G.to(dtype)).double(), expected, allowed)


@each_dtype
@pytest.mark.parametrize("n", [48, 128])
def test_a_large_singular_matrix_is_found_beside_any_common_signal(n, dtype):
    X = randn(60, n, 4 * n)
    X += torch.linspace(0, 1, 60)[:, None, None] * randn(60, n, 1, seed=2).sign() * X[:, :1]
    assert logm(covariance(X, torch.ones(n), dtype)).isfinite().all()
    assert logm(covariance(X - X.mean(1, keepdim=True), torch.ones(n), dtype)).isnan().all()


def test_a_matrix_on_mps_is_solved_on_the_cpu():
    """No such device is at hand, so a stand-in says that it is on one."""
    M = with_spectrum([1, 2, 3])[0].float()
    stand_in, moved = mock.Mock(device=torch.device("mps"), cpu=lambda: M), []
    with mock.patch.object(torch.Tensor, "to", lambda x, device: moved.append(device.type) or x):
        values, V = solver._decompose(stand_in, 2**-23, None)
    assert moved == ["mps", "mps"]
    assert_agree(V * values @ V.T, M, 1e-6)


def test_an_eps_beyond_the_dtype_is_no_error(each_backend):
    assert (inv_sqrtm(torch.eye(2), eps=1e300) == 0).all()
