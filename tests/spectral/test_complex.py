"""Hermitian matrices."""

from functools import partial

import pytest
import scipy.linalg
import torch
from spectra import gradient
from support import assert_agree
from torch.autograd import gradcheck, gradgradcheck

import structops
from structops._testing.rows import Source
from structops.spectral.arguments import symmetric

FUNCTIONS = {
    "sqrtm": (structops.sqrtm, scipy.linalg.sqrtm),
    "inv_sqrtm": (structops.inv_sqrtm, lambda M: scipy.linalg.inv(scipy.linalg.sqrtm(M))),
    "logm": (structops.logm, scipy.linalg.logm),
    "expm": (structops.expm, scipy.linalg.expm),
    "powm": (
        partial(structops.powm, p=-0.3, rtol=1e-6),
        partial(scipy.linalg.fractional_matrix_power, t=-0.3),
    ),
    "eigenprojector": (
        partial(structops.eigenprojector, k=2),
        lambda M: (V := scipy.linalg.eigh(M)[1][:, -2:]) @ V.conj().T,
    ),
    "matrix_function": (partial(structops.matrix_function, fn=torch.sin), scipy.linalg.sinm),
}


def randn(*shape):
    return Source(torch.complex128, seed=1).randn(*shape)


def hermitian(values):
    Q = torch.linalg.qr(randn(len(values), len(values)))[0]
    return symmetric(Q * torch.tensor(values) @ Q.mH)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_at_repeated_eigenvalues(name):
    (ours, judge), M = FUNCTIONS[name], hermitian([1, 1, 3, 3])
    expected = torch.tensor(judge(M.numpy()))
    assert_agree(ours(M), expected, 1e-12)
    assert_agree(ours(M.conj().to(torch.complex64)), expected.conj().to(torch.complex64), 1e-5)
    assert gradcheck(ours, M.requires_grad_(), check_forward_ad=True, fast_mode=True)
    M = hermitian([1, 2, 3, 4]).requires_grad_() if name == "matrix_function" else M
    assert gradgradcheck(ours, M, check_fwd_over_rev=True, fast_mode=True)


def test_eigh_fixes_the_phases_and_differentiates_them():
    M = hermitian([-1, 2, 3, 5]).requires_grad_()
    values, V = structops.eigh(M)
    peaks = V.gather(0, V.abs().argmax(0, True))
    assert values.dtype == torch.float64 and peaks.imag.abs().max() < 1e-15 < peaks.real.min()
    assert_agree(V * values @ V.mH, M)
    assert gradcheck(structops.eigh, M, check_forward_ad=True)
    assert gradgradcheck(structops.eigh, M, check_fwd_over_rev=True, fast_mode=True)


def test_eighs_rule_at_repeated_eigenvalues_and_its_series():
    G = randn(4, 4)

    def projector(M, **options):
        U = structops.top_eigh(M, 2, **options).eigenvectors
        return U @ U.mH

    M = hermitian([1, 1, 3, 3])
    expected = gradient(partial(structops.eigenprojector, k=2), M, G)
    assert_agree(gradient(projector, M, G), expected)
    assert_agree(gradient(partial(projector, grad="series", num_terms=99), M, G), expected)
    assert gradient(lambda M: structops.eigh(M)[1], M, G).isnan().all()


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_mixed_units_and_a_lost_rank(dtype):
    X = (randn(2, 6, 50) * torch.tensor([1e-5, 1e-13] * 3)[:, None]).to(dtype)
    X[1, 0] = 1j * X[1, 2]
    white = structops.inv_sqrtm(X @ X.mH) @ X
    assert (white[0] @ white[0].mH - torch.eye(6)).abs().max() < 1e-4 and white[1].isnan().all()


def test_it_compiles_and_maps():
    M, G = torch.stack([hermitian([1, 1, 2]), hermitian([1, 2, 4])]), randn(2, 3, 3)
    for function in (structops.logm, lambda M: structops.eigh(M)[0].exp().diag_embed() + 0j):
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        for way in (compiled, torch.func.vmap(function)):
            assert_agree(gradient(way, M, G), gradient(function, M, G))


def test_a_complex_symmetric_matrix_is_refused():
    X = randn(3, 9)
    with pytest.raises(ValueError, match=r"^matrix must be Hermitian, got "):
        structops.eigh(X @ X.mT)
