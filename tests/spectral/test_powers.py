"""`powm`, `expm` and `rtol`."""

from functools import partial

import numpy
import pytest
import scipy.linalg
import torch
from pyriemann.geometry.mean import mean_riemann
from spectra import gradient, randn, with_spectrum
from support import assert_agree
from torch.autograd import gradcheck, gradgradcheck

from structops import expm, inv_sqrtm, logm, powm, sqrtm
from structops._bench.spectral import riemannian_mean


def test_the_values_are_scipys_and_pyriemanns(each_backend):
    X = randn(6, 40, 90)
    M = X @ X.mT / 90
    for p in (-0.25, 0, 1 / 3, 2.5):
        expected = scipy.linalg.fractional_matrix_power(M[0].numpy(), p)
        assert_agree(powm(M[0], p), torch.tensor(numpy.real(expected)), 1e-12)
    assert_agree(expm(M - M[0]), torch.tensor(scipy.linalg.expm((M - M[0]).numpy())), 1e-13)
    assert_agree(expm(logm(M)), M, 1e-13)
    assert_agree(riemannian_mean(M, 40), torch.tensor(mean_riemann(M.numpy(), tol=1e-12)), 1e-10)


@pytest.mark.parametrize("p", [-1 / 3, 0.1, 1, 1.7])
@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_any_scale_works_in_float32(p, scale, device):
    M = scale * with_spectrum([1, 1, 1.00001, 7], (3,), device)[0]
    G, f = randn(3, 4, 4, device=device), partial(powm, p=p)
    assert_agree(f(M.float()).double(), f(M), 2e-6)
    assert_agree(gradient(f, M.float(), G.float()).double(), gradient(f, M, G), 3e-6)


@pytest.mark.parametrize("p", [0, 1, 2, 3])
def test_whole_powers_of_a_singular_matrix_have_the_products_gradient(p, device):
    M, G = with_spectrum([0, 0, 1, 2], (3,), device)[0], randn(3, 4, 4, device=device)
    product = gradient(lambda M: ((M + M.mT) / 2).matrix_power(p) + 0 * M, M, G)
    assert_agree(powm(M, p), M.matrix_power(p), 1e-14)
    assert_agree(gradient(partial(powm, p=p), M, G), product, 1e-14)


def test_without_rtol_a_singular_or_indefinite_matrix_is_nan(device):
    M = torch.tensor([[0.0, 1], [-1, 1]], device=device).diag_embed()
    assert powm(M, -0.25).isnan().all()
    for p in (0, 1, 0.3):
        f = partial(powm, p=p)
        for found in (f(M), gradient(f, M, torch.ones_like(M))):
            assert found[0].isfinite().all() and found[1].isnan().all()


DROPPING = {
    "powm": (partial(powm, p=-0.25), lambda x: x**-0.25),
    "projector": (partial(powm, p=0), torch.ones_like),
    "inv_sqrtm": (inv_sqrtm, torch.rsqrt),
    "logm": (logm, torch.log),
}
each_dropping = pytest.mark.parametrize(("function", "f"), DROPPING.values(), ids=DROPPING)


@each_dropping
@pytest.mark.parametrize("eps", [0.0, 0.5])
def test_small_eigenvalues_stay_zero(function, f, eps, device):
    values = torch.tensor([-0.01, 0, 0, 0.05, 2, 2, 3], dtype=torch.float64, device=device)
    M, Q = with_spectrum(values.tolist(), (3,), device)
    dropping = partial(function, eps=eps, rtol=0.1)
    assert_agree(dropping(M), Q[..., 4:] * f(values[4:] + eps) @ Q[..., 4:].mT, 1e-13)
    assert gradcheck(dropping, M[0].requires_grad_(), fast_mode=True)
    assert not dropping(0 * M).any() and not gradient(dropping, 0 * M, M).any()
    assert dropping(M - torch.eye(7, device=device)).isnan().all()


@each_dropping
def test_and_have_exact_second_derivatives(function, f):
    M = with_spectrum([0, 0, 0.05, 2, 2, 3])[0].requires_grad_()
    dropping = partial(function, rtol=0.1)
    assert gradcheck(dropping, M, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(dropping, M, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("n", [6, 64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_an_rtol_of_zero_finds_the_rank_in_any_units(n, dtype, each_backend):
    X = randn(8, 2, n // 2, 300)
    X = (X - X.mean(2, keepdim=True)) * torch.tensor([1e-5, 1e-13]).double()[:, None, None]
    X = X.flatten(1, 2).to(dtype)
    ranks = powm(X @ X.mT, 0, rtol=0).diagonal(0, 1, 2).sum(1)
    assert (ranks.round() == n - 2).all()


def test_the_pseudo_inverse_is_torchs(each_backend):
    X = randn(4, 9, 3)
    M = X @ X.mT
    assert_agree(powm(M, -1, rtol=1e-9), torch.linalg.pinv(M, rtol=1e-9), 1e-12)
    assert_agree(powm(M, 0.5, rtol=0), sqrtm(M), 1e-13)


def test_the_exponential_of_a_wide_spectrum(device):
    M = with_spectrum([-200, -3, -3, 50], (3,), device)[0]
    G = randn(3, 4, 4, device=device)
    expected = gradient(lambda M: ((M + M.mT) / 2).matrix_exp(), M, G)
    assert_agree(gradient(expm, M.float(), G.float()).double(), expected, 1e-4)


def test_bad_options():
    for name, value, error in [
        ("p", torch.nan, ValueError),
        ("p", torch.tensor(1.0), TypeError),
        ("rtol", -0.1, ValueError),
        ("rtol", 2, ValueError),
        ("rtol", "0", TypeError),
    ]:
        with pytest.raises(error, match=f"^{name} must .* got "):
            powm(torch.eye(2), **{"p": 1, name: value})
