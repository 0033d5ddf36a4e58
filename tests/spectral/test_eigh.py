"""eigh on hard spectra, and its two gradients where they differ from torch's."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from spectra import gradient, randn, with_spectrum
from support import assert_agree
from torch.func import hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

from structops import eigenprojector, eigh, logm, top_eigh
from structops.spectral.arguments import symmetric


def hard_matrices(n):
    X, i = randn(3, n, 2 * n), torch.arange(n, dtype=torch.float64)
    full, grades = X @ X.mT, 10 ** (-6 * i / n)
    dead, ones = full * (i % 3 > 0) * (i % 3 > 0)[:, None], torch.ones(n, n, dtype=torch.float64)
    neighbours = ones.triu(1).tril(1) + ones.tril(-1).triu(-1)
    return {
        "indefinite": X[..., :n] + X[..., :n].mT,
        "graded": torch.cat([g[:, None] * g * full for g in (grades, grades.flip(0))]),
        "graded spectrum": with_spectrum(grades.tolist(), (3,))[0],
        "low rank": torch.cat([X[..., :k] @ X[..., :k].mT for k in (1, n // 2)]),
        "dead channels": dead,
        "clusters": with_spectrum((i % 2).tolist(), (3,))[0],
        "clusters of both signs": with_spectrum((i % 2 * 2 - 1).tolist(), (3,))[0],
        "graded and indefinite": grades[:, None] * grades * (X[..., :n] + X[..., :n].mT),
        "Hilbert": 1 / (1 + i + i[:, None])[None],
        "Wilkinson": (neighbours + (i - n // 2).abs().diag())[None],
        "zero diagonal": torch.stack([neighbours, ones - torch.eye(n)]),
    }


def worst_errors(M, values, V):
    M, values, V = M.double(), values.double(), V.double()
    size = M.abs().amax((1, 2), keepdim=True)
    residual = ((M @ V - V * values[:, None]) / size).norm(dim=(1, 2)) / (M / size).norm(dim=(1, 2))
    wide = V.cpu().numpy().astype(np.longdouble)  # or this product's own error would be the larger
    return residual.max(), float(abs(wide.swapaxes(1, 2) @ wide - np.eye(M.shape[-1])).max())


@pytest.mark.fuzz
@pytest.mark.full_on_emulator
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("n", [2, 3, 4, 9, 16, 21, 32, 33, 65, 128])
def test_it_is_as_accurate_as_lapack(n, dtype, device):
    factor = 2 if n <= 32 else 3  # the solvers for larger ones round more often
    for k, (name, M) in enumerate(hard_matrices(n).items()):
        M = (M * [1, 1e20, 1e-20][k % 3]).to(dtype)
        values, V = eigh(M.to(device))
        ours, theirs = (
            worst_errors(M, values.cpu(), V.cpu()),
            worst_errors(M, *torch.linalg.eigh(M)),
        )
        for found, yardstick in zip(ours, theirs, strict=True):
            assert found <= factor * yardstick + 4 * torch.finfo(dtype).eps, name
        assert (values.diff() >= 0).all() and (V.amax(1) >= -V.amin(1)).all(), name


@pytest.mark.parametrize("n", [12, 33, 128])
def test_the_kernel_gets_a_graded_matrixs_small_eigenvalues_to_full_precision(n):
    X, grades = randn(9, n, 4 * n), torch.logspace(0, -11, n).double()[torch.arange(n) * 5 % n]
    M = (grades[:, None] * grades * (X @ X.mT)).float()
    M = M.triu() + M.triu(1).mT
    exact = 2 * torch.linalg.cholesky(M.double()).diagonal(0, 1, 2).log().sum(1)
    assert_close(eigh(M).eigenvalues.double().log().sum(1), exact, rtol=0, atol=8e-7 * n)


def test_a_reflection_is_solved_closely_and_drowns_no_small_channel(device):
    M = with_spectrum([-1, 1] * 32, (1,))[0].float()
    values, V = eigh(M.to(device))
    assert worst_errors(M, values.cpu(), V.cpu())[0] < 12 * torch.finfo().eps
    graded = torch.block_diag(M[0], torch.tensor([[1e-9]]))
    assert_close(eigh(graded.to(device)).eigenvalues[32].item(), 1e-9, rtol=1e-6, atol=0)


@pytest.mark.parametrize("n", [48, 128])
def test_a_large_diagonal_matrix_is_exact(n):
    values = torch.stack([1 + randn(n).abs(), randn(n) ** 5 * (torch.arange(n) % 9 > 0)]).float()
    found, V = eigh(values.diag_embed())
    assert found.equal(values.sort().values) and (V * found[:, None] @ V.mT).equal(
        values.diag_embed()
    )


@pytest.mark.parametrize("scale", [1e-36, 1e-20, 1e20, 1e37])
def test_any_scale_works_in_float32(scale, device):
    M = with_spectrum([-2, 1, 2, 3, 4], (3,), device)[0].float()
    (values, V), found = eigh(M), eigh(M * scale)
    assert_agree([found[0] / scale, found[1]], [values, V], 2e-6)


def test_a_matrixs_bits_do_not_depend_on_its_neighbours(device):
    ties = torch.tensor([2.0, 1, 1, 2, 1], device=device).diag()
    mixed = torch.cat(
        [ties[None], 0 * ties[None], symmetric(randn(9, 5, 5, device=device)).float()]
    )
    together = eigh(mixed)
    for i in range(4):
        assert_agree(eigh(mixed[i]), [result[i] for result in together], 0)


@pytest.mark.parametrize("n", [3, 33])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_matrix_that_is_not_finite_is_all_nan_and_spoils_no_other(n, value, device):
    M = symmetric(randn(3, n, n, device=device))
    clean = eigh(M)
    M[1, 0, -1] = value
    d_M = gradient(lambda M: eigh(M)[1], M, torch.ones_like(M))
    for found in (*eigh(M), d_M):
        assert found[1].isnan().all() and found[::2].isfinite().all()
    assert_agree([result[::2] for result in eigh(M)], [result[::2] for result in clean])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_exact_gradient_of_a_whole_clusters_projector_is_right(dtype, device):
    M = with_spectrum([0, 0, 0, 1, 2, 2, 2], (5,), device)[0].to(dtype)
    G = randn(5, 7, 7, device=device).to(dtype)

    def projector(M):
        U = top_eigh(M, 3).eigenvectors
        return U @ U.mT

    found, expected = gradient(projector, M, G), gradient(partial(eigenprojector, k=3), M, G)
    assert_agree(found, expected, 50 * torch.finfo(dtype).eps)
    assert found.equal(found.mT)


def recomposed(solver, fn):
    def function(M):
        values, V = solver(symmetric(M))
        return V * fn(values)[..., None, :] @ V.mT

    return function


@pytest.mark.parametrize("fn", [torch.log, torch.sqrt, torch.rsqrt, torch.square, torch.exp])
@pytest.mark.parametrize("n", [3, 22, 40])
def test_small_distinct_eigenvalues_are_no_worse_than_in_torch(n, fn, device):
    M = with_spectrum(torch.logspace(-6, 0, n).tolist(), (8,))[0].float()
    G = randn(8, n, n).float()
    exact = gradient(recomposed(torch.linalg.eigh, fn), M.double(), G.double())
    theirs = gradient(recomposed(torch.linalg.eigh, fn), M, G)
    ours = gradient(recomposed(eigh, fn), M.to(device), G.to(device)).cpu()
    lost = ours.isnan().flatten(1).any(1)  # allowed only where rounding has ruined torch's too
    ours, theirs, size = (x.norm(dim=(1, 2)) for x in (ours - exact, theirs - exact, exact))
    gaps, true_gaps = (torch.linalg.eigh(x).eigenvalues.diff() for x in (M, M.double()))
    ruined = (theirs > size / 10) | (gaps < true_gaps / 4).any(1)  # the first is partly luck
    assert ruined[lost].all() and ours[~lost].norm() <= 3 * theirs[~lost].norm()


@pytest.mark.parametrize("values", [[-4, 0, 1e-9, 1], [0, 1, 1 + 2**-21, 2]], ids=str)
def test_any_gap_of_a_diagonal_matrix_counts(values, device):
    M = torch.tensor(values, device=device).diag()
    found = gradient(lambda M: eigh(M)[1][1, 2], M, None)
    assert_close(found[1, 2].item(), 0.5 / (values[2] - values[1]))
    tangent = torch.func.jvp(lambda M: eigh(M)[1], (M,), (torch.ones_like(M),))[1]
    assert_close(tangent[1, 2], 2 * found[1, 2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("values", [[2, 2, 3], [1, 1, 1, 4], [0.01, 0.01, 0.5, 0.7, 1]], ids=str)
def test_a_loss_that_needs_a_repeated_pairs_term_is_right_or_nan(values, dtype, device):
    n = len(values)
    rotated, distinct = with_spectrum(values, (40,))[0], with_spectrum(range(1, n + 1))[0]
    M = torch.cat([distinct[None], torch.tensor(values).diag()[None], rotated]).to(device, dtype)
    G = randn(*M.shape, device=device).to(dtype)
    for loss in (recomposed(eigh, torch.exp), lambda M: eigh(M)[1]):
        for found in (gradient(loss, M, G), torch.func.jvp(loss, (M,), (G,))[1]):
            assert found[0].isfinite().all() and found[1:].isnan().flatten(1).any(1).all()

    # Around a zero of the function, a gap that is rounding noise can still give the right quotient.
    found = gradient(recomposed(eigh, torch.log), M, G)
    kept, allowed = found.isfinite().flatten(1).all(1), 1000 * torch.finfo(dtype).eps
    assert kept[0] and not kept[1]
    assert_agree(found[kept], gradient(logm, M, G)[kept], allowed)


@pytest.mark.parametrize("n", [32, 64])
def test_half_precision_does_not_make_distinct_eigenvalues_repeat(n, each_backend):
    X, G = randn(10, n, 4 * n), randn(10, n, n)
    M, root = (X @ X.mT).float(), recomposed(torch.autocast("cpu")(eigh), torch.sqrt)
    expected = gradient(recomposed(torch.linalg.eigh, torch.sqrt), M.double(), G)
    assert_agree(gradient(root, M, G.float()).double(), expected, 1e-3)
    assert gradient(recomposed(eigh, torch.sqrt), M.bfloat16(), G.bfloat16()).isfinite().all()


def test_a_second_derivative_ignores_a_repeated_eigenvalue_that_nothing_depends_on(each_backend):
    M = torch.tensor([1.0, 1, 3], dtype=torch.float64).diag()
    found = torch.autograd.functional.hessian(lambda M: eigh(M)[0][-1] ** 2, M)
    assert found[2, 2, 2, 2] == 2 and found[0, 2, 0, 2] == 1.5 and not found[0, 1].any()
    at_its_minimum = torch.autograd.functional.hessian(lambda M: (eigh(M)[0] - 1).square().sum(), M)
    assert at_its_minimum[0, 1].isnan().all()


def test_forward_mode_around_vmap():
    M, E = with_spectrum([1, 2, 3], (4,))[0], randn(4, 3, 3)
    assert_agree(*(torch.func.jvp(f, (M,), (E,))[1] for f in (vmap(eigh), eigh)))


def test_a_repeated_eigenvalue_harms_no_loss_that_has_a_gradient_there(device):
    M, Q = with_spectrum([1, 1, 1, 2, 4], (20,), device)
    G, top = randn(20, 5, 5, device=device), Q[..., -1:]

    def loss(M):
        values, V = eigh(M)
        return values.log().sum() + (V[..., :3] @ V[..., :3].mT * G).sum()

    expected = M.inverse() - gradient(partial(eigenprojector, k=2), M, G)
    assert_agree(gradient(loss, M, None), expected)
    assert_agree(torch.func.grad(loss)(M), expected)
    assert_agree(torch.func.grad(lambda M: eigh(M)[0][:, -1].sum())(M), top @ top.mT)
    assert torch.func.grad(lambda M: eigh(M)[0][:, 0].sum())(M).isfinite().all()
    assert torch.func.jvp(lambda M: top_eigh(M, 2)[1], (M,), (G,))[1].isfinite().all()


@pytest.mark.parametrize("autocast", [False, True])
def test_a_projectors_gradient_survives_half_precision(autocast, each_backend):
    M = with_spectrum([1, 1, 1, 3, 3], (20,))[0].to(torch.float32 if autocast else torch.bfloat16)
    G = randn(20, 5, 5).bfloat16()

    def projector(M):
        with torch.autocast("cpu", enabled=autocast):
            U = top_eigh(M, 2).eigenvectors
            return U @ U.mT

    expected = gradient(partial(eigenprojector, k=2), M.double(), G.double())
    assert_agree(gradient(projector, M, G).double(), expected, 2**-6)


@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
def test_second_derivatives_are_right_or_nan(outer, inner):
    M = torch.tensor([[1.0, 1, 3], [1, 2, 3]], dtype=torch.float64).diag_embed()
    found = vmap(outer(inner(lambda M: eigh(M)[0].log().sum())))(M)
    assert found[0].isnan().all()
    assert_agree(found[1], hessian(lambda M: symmetric(M).logdet())(M[1]))


@pytest.mark.parametrize("terms", [1, 2, 7, 20, 1000])
def test_the_series_weights(terms, device):
    values = [0, 0, 0.5, 1.9, 2, 2]
    M = torch.tensor(values, dtype=torch.float64, device=device).diag()
    G, expected = randn(6, 6, device=device), torch.zeros_like(M)
    V = eigh(M).eigenvectors
    X = V.T @ G
    for j in range(2, 6):
        for i in range(j):
            weight = sum((values[i] / values[j]) ** k for k in range(terms)) / values[j]
            expected[i, j] = expected[j, i] = weight * (X[i, j] - X[j, i]) / 2
    found = gradient(lambda M: eigh(M, grad="series", num_terms=terms)[1], M, G)
    assert_agree(found, V @ expected @ V.T)


def test_the_series_is_bounded_on_singular_matrices_and_nan_on_indefinite_ones(device):
    X = randn(3, 8, 2, device=device).float()
    M = X @ X.mT
    M[1], M[2] = 0, M[2] - torch.eye(8, device=device)
    G = torch.ones_like(M)
    found = gradient(lambda M: eigh(M, grad="series")[1], M, G)
    assert found[0].norm() <= 20 * G[0].norm() / eigh(M[0])[0][-2]
    assert not found[1].any() and found[2].isnan().all()


@pytest.mark.parametrize("used", [0, 1])
def test_one_result_alone_has_the_gradient_of_both_with_a_zero(used, device):
    M = symmetric(randn(3, 5, 5, device=device)).requires_grad_()
    grads = [randn(*y.shape, device=device) * (i == used) for i, y in enumerate(eigh(M))]
    assert_agree(
        gradient(lambda M: eigh(M)[used], M, grads[used]), torch.autograd.grad(eigh(M), M, grads)
    )


def test_the_gradient_of_one_result_compiles(each_backend):
    M, g = symmetric(randn(3, 5, 5)), randn(3, 5)
    compiled = torch.compile(lambda M: eigh(M).eigenvalues, fullgraph=True, backend="aot_eager")
    assert_agree(gradient(compiled, M, g), gradient(lambda M: eigh(M)[0], M, g))


@pytest.mark.parametrize("function", [eigh, partial(top_eigh, k=1)], ids=["eigh", "top_eigh"])
def test_bad_options(function):
    for name, value, error in [
        ("grad", "unrolled", ValueError),
        ("grad", None, TypeError),
        ("num_terms", 0, ValueError),
        ("num_terms", 2.0, TypeError),
    ]:
        with pytest.raises(error, match=f"^{name} must .* got "):
            function(torch.eye(2), **{name: value})


@pytest.mark.full
def test_inductor_does_not_simplify_a_nan_away():
    M = symmetric(randn(2, 3, 3))
    M[0, 0, 1] = math.nan
    values = torch.compile(torch.func.vmap(lambda M: eigh(M)[0]))(M)
    assert values[0].isnan().all() and values[1].isfinite().all()
