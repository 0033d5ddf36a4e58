"""A matrix that is plainly not symmetric is refused; rounding and `gradcheck` are not."""

from functools import partial

import pytest
import torch
from emulation import emulated
from spectra import randn
from support import assert_agree

import structops

each_function = pytest.mark.parametrize(
    "function",
    [
        structops.sqrtm,
        structops.inv_sqrtm,
        structops.logm,
        lambda M: structops.eigh(M)[0],
        lambda M: structops.top_eigh(M, 1)[0],
        partial(structops.eigenprojector, k=1),
        partial(structops.matrix_function, fn=torch.tanh),
    ],
    ids=["sqrtm", "inv_sqrtm", "logm", "eigh", "top_eigh", "eigenprojector", "matrix_function"],
)


def covariances(n):
    return [randn(n, 2 * n, seed=seed).cov() for seed in (1, 2)]


@each_function
@pytest.mark.parametrize("n", [5, 40])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_product_or_a_triangle_is_refused_at_any_scale(function, n, dtype, each_backend):
    A, B = covariances(n)
    for bad in (A @ B, 1e-20 * A.tril(), 1e20 * A.triu()):
        with pytest.raises(
            ValueError, match=r"^matrix must be symmetric, got .* at \(2, .*M.mT\) / 2"
        ):
            function(torch.stack([A, B, bad]).to(dtype))


@pytest.mark.parametrize(("dtype", "unit"), [(torch.float32, 1e4), (torch.float64, 1e12)], ids=str)
def test_one_channel_in_a_large_unit_hides_nothing(dtype, unit, each_backend):
    units = torch.tensor([unit, 1, 1, 1, 1], dtype=torch.float64)
    with pytest.raises(ValueError, match=r"^matrix must be symmetric"):
        structops.logm((covariances(5)[0] * units * units[:, None]).tril().to(dtype))


def test_a_triangle_is_refused_however_weak_its_correlations(each_backend):
    units, weak = torch.tensor([1] + [1e-8] * 7), 0.01 + torch.eye(8)
    for M in (weak, weak * units * units[:, None]):
        for triangle in (M.tril(), M.triu()):
            with torch.autocast("cpu"), pytest.raises(ValueError, match=r"^matrix must be symm"):
                structops.eigh(triangle)


def test_it_is_refused_under_transforms_and_in_a_compiled_graph():
    A, B = covariances(4)
    compiled = torch.compile(structops.sqrtm, backend="aot_eager", fullgraph=True)
    for way in (torch.func.vmap(structops.sqrtm), torch.func.jacrev(structops.sqrtm), compiled):
        with pytest.raises(ValueError, match=r"^matrix must be symmetric"):
            way((A @ B)[None])


def test_the_cuda_kernel_asserts():
    A, B = covariances(4)
    with emulated("spectral"), pytest.raises(RuntimeError, match="assert: matrix_is_symmetric"):
        structops.runtime.loader.loaded_kernels["eigh", "cpu"](A @ B, 0, 0.0, 1e-16, None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_rounding_passes(dtype, device):
    S, A = covariances(12)[0].to(device, dtype), randn(30, 12, 12, device=device).to(dtype)
    M = A @ S @ A.mT
    assert not M.equal(M.mT)
    expected = torch.linalg.eigvalsh(M.double() / 2 + M.double().mT / 2)
    assert_agree(structops.eigh(M)[0].double(), expected, 4 * torch.finfo(dtype).eps)
    assert structops.eigh(M.float().double() if dtype == torch.float32 else M)[0].isfinite().all()


def test_so_does_the_rounding_of_autocast_and_of_a_subtraction(each_backend):
    S, A = covariances(6)[0].float(), randn(200, 6, 6).float()
    with torch.autocast("cpu"):
        assert structops.sqrtm(A @ S @ A.mT + torch.eye(6)).isfinite().all()
    S = A @ A.mT + torch.eye(6)
    conditional = S - S[..., :3] @ torch.linalg.solve(S[:, :3, :3], S[:, :3])
    assert structops.sqrtm(conditional).isfinite().all()


@each_function
@pytest.mark.parametrize("diagonal", [[0.01, 0.02, 0.03], [0, 1, 2]], ids=str)
def test_gradcheck_passes(function, diagonal, each_backend):
    M = torch.tensor(diagonal, dtype=torch.float64).diag().requires_grad_()
    shifts = function in (structops.sqrtm, structops.inv_sqrtm, structops.logm)
    function = partial(function, eps=0.5) if shifts else function
    if shifts and diagonal[0] == 0:  # where a step below zero is no rounding
        assert function(M + torch.full((3, 3), 1e-6).triu()).isfinite().all()
    else:
        assert torch.autograd.gradcheck(function, M)
