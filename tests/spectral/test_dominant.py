"""`power_iteration` without `num_iter`: the eigenvector itself, or NaN."""

import math
from functools import partial

import pytest
import torch
from spectra import gradient, randn, with_spectrum
from support import assert_agree, kernels_run_by
from torch.testing import assert_close

from structops import power_iteration, power_iteration_once, top_eigh
from structops._testing.check import differentiate

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def embedded(block, n, device):
    """An n by n matrix, in a general basis, that is dominated by the eigenvalues of `block`."""
    Q, rest = with_spectrum(range(n))[1], torch.linspace(-0.5, 0.5, n - 2).diag()
    return (Q @ torch.block_diag(torch.tensor(block, dtype=Q.dtype), rest) @ Q.T).to(device)


@each_dtype
@pytest.mark.parametrize("n", [2, 7, 32, 64])
@pytest.mark.parametrize("gap", [0.5, 1e-3])
@pytest.mark.parametrize("scale", [1e-30, -1, 1e30])
@pytest.mark.full_on_emulator
def test_the_eigenvector_and_its_gradient(n, gap, scale, dtype, device):
    M, Q = with_spectrum([*torch.linspace(-0.9, 1 - gap, n)[1:].tolist(), 1], (3,), device)
    g, allowed = randn(3, n, device=device), 16 * torch.finfo(dtype).eps / gap
    (v, d_M), _ = differentiate(power_iteration, [(scale * M).to(dtype)], [g.to(dtype)])
    top = Q[..., -1] * (Q[..., -1] * v).sum(-1, keepdim=True).sign()
    assert_agree(v.double(), top, allowed)
    sign = (top_eigh(M, 1)[1][..., 0] * top).sum(-1, keepdim=True)
    expected = gradient(lambda M: top_eigh(M, 1)[1][..., 0] * sign, M, g)
    assert_agree(scale * (d_M + d_M.mT).double() / 2, expected, 4 * allowed)


@pytest.mark.parametrize("n", [5, 40])
def test_it_is_the_limit_of_the_steps_for_any_matrix(n, device):
    M, start = randn(4, n, n, device=device).abs() - 0.3, randn(4, n, seed=2, device=device)
    M[1] *= -1
    expected, grads = differentiate(lambda M: power_iteration(M, start, 300), [M])
    assert_agree(differentiate(lambda M: power_iteration(M, start), [M], grads)[0], expected)
    assert not gradient(partial(power_iteration, M), start, grads[0]).any()


@pytest.mark.parametrize("gap", [0.7, 1e-3])
def test_a_large_matrix(gap):
    M, Q = with_spectrum([*torch.linspace(0, 1 - gap, 299).tolist(), 1])
    for start in (Q[:, -1] / 100 + Q[:, 0], -Q[:, -1]):
        assert_agree(power_iteration(M, start), Q[:, -1] * (start @ Q[:, -1]).sign(), 1e-11)
    assert_close(power_iteration(M, Q[:, -2]).dot(Q[:, -1]).abs().item(), 1.0)


@each_dtype
@pytest.mark.parametrize("n", [2, 9, 40, 256])
def test_a_matrix_with_no_dominant_eigenvector_alone_is_nan(n, dtype, device):
    turns = [
        [[math.cos(t), -math.sin(t)], [math.sin(t), math.cos(t)]] for t in (0.01, 1, math.pi / 2)
    ]
    blocks = [[[2, 0], [0, 1]], [[1, 0], [0, -1]], *turns]
    M = torch.stack([embedded(block, n, device) for block in blocks]).to(dtype)
    (v, d_M), _ = differentiate(power_iteration, [M])
    assert v[0].isfinite().all() and d_M[0].isfinite().all()
    assert v[1:].isnan().all() and d_M[1:].isnan().all()


def test_no_unit_hides_a_complex_pair(device):
    M = torch.tensor([[0.6, -0.8e7], [0.8e-7, 0.6]], device=device)
    assert power_iteration(M).isnan().all()


def test_pagerank_on_a_cycle(device):
    cycle = torch.eye(12, dtype=torch.float64, device=device).roll(1, 0)
    M = 0.99 * cycle + 0.01 * torch.eye(12, dtype=torch.float64, device=device)[:, :1]
    expected = 0.99 ** torch.arange(12, dtype=torch.float64, device=device)
    assert_agree(power_iteration(M), expected / expected.norm())


def test_a_start_without_any_part_of_the_eigenvector(device):
    M = torch.tensor([1.0, 3, 2], device=device).diag()
    starts = torch.tensor([[0.0, 0, 1], [0, 0, 0]], device=device)
    assert_close(power_iteration(M, starts).abs(), M[1].expand(2, 3) / 3)


@pytest.mark.parametrize("n", [3, 40])
def test_a_repeated_eigenvalue_gives_one_of_its_vectors_and_no_gradient(n, device):
    M = torch.stack([torch.eye(n, device=device), embedded([[1, 0], [0, 1]], n, device).float()])
    start = randn(n, device=device).float()
    (v, d_M, _), _ = differentiate(power_iteration, (M, start))
    assert_close([v[0], M[1] @ v[1]], [start / start.norm(), v[1]])
    assert d_M.isnan().all()
    assert differentiate(partial(power_iteration, grad="series"), [M])[0][1].isfinite().all()


@pytest.mark.parametrize("n", [3, 40])
def test_a_zero_matrix_keeps_the_start_and_a_nilpotent_one_ends(n, device):
    M, start = torch.zeros(2, n, n, device=device), randn(n, device=device).float().abs()
    M[1, 0, 1] = M[1, 1, 2] = 1
    (v, d_M, d_start), _ = differentiate(power_iteration, (M, start))
    assert_close(v, power_iteration(M, start, 19))
    assert not d_M.any() and not d_start.any()


def test_the_series_is_taken_at_the_eigenvector(device):
    M = with_spectrum([0.5, 0.99, 1], (3,), device)[0]
    found, grads = differentiate(partial(power_iteration, grad="series"), [M])
    assert found[0].equal(power_iteration(M))
    assert_agree(found[1], gradient(lambda M: power_iteration_once(M, found[0]), M, grads[0]))


def test_a_matrixs_bits_do_not_depend_on_its_neighbours(each_backend):
    M = torch.stack([with_spectrum([0, 0.3, top, 1])[0] for top in (0.5, 0.9, 0.9999, 1)]).float()
    together, (g,) = differentiate(power_iteration, [M])
    for i in range(3):
        alone = differentiate(power_iteration, [M[i]], [g[i]])[0]
        assert_agree(alone, [y[i] for y in together], 0 if each_backend == "native" else 1e-2)
    assert kernels_run_by(lambda: power_iteration(M)) == ["dominant"] * (each_backend == "native")


def test_too_many_steps_are_refused():
    for function in (power_iteration, power_iteration_once):
        with pytest.raises(ValueError, match=r"^num_iter must be at most 16777216, got "):
            function(torch.eye(2), torch.ones(2), 10**9)


def test_the_operator_is_well_registered(each_backend):
    M, start = randn(2, 1, 4, 4).abs().requires_grad_(), randn(2, 3, 4).requires_grad_()
    results = torch.library.opcheck(torch.ops.structops.dominant.default, (M, start))
    assert set(results.values()) == {"SUCCESS"}
