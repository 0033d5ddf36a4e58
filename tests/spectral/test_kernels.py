"""Every size and batch at which the kernels change their way of working."""

from functools import partial

import pytest
import torch
from emulation import emulated
from spectra import randn, with_spectrum
from support import assert_agree, needs_gpu

import structops
from structops._testing.check import differentiate, relative_error

pytestmark = pytest.mark.fuzz
SYMMETRIC = [
    structops.eigh,
    partial(structops.eigh, grad="series"),
    structops.logm,
    partial(structops.powm, p=-0.3, rtol=0),
    partial(structops.eigenprojector, k=1),
]
ITERATIONS = [partial(structops.power_iteration, grad=grad) for grad in ("unrolled", "series")]


def check(function, args, device="cpu", growth=1):
    with structops.backend("torch"):
        expected, grads = differentiate(function, args)
    for dtype, tolerance in [(torch.float64, 1e-12), (torch.float32, 2e-5)]:
        moved = [a.to(device, dtype) if isinstance(a, torch.Tensor) else a for a in (*args, *grads)]
        found, _ = differentiate(function, moved[: len(args)], moved[len(args) :])
        assert_agree([y.to("cpu", torch.float64) for y in found], expected, tolerance * growth)


def check_symmetric(n, count, device="cpu"):
    for function in SYMMETRIC:
        check(function, [with_spectrum(range(1, n + 1), (count,))[0]], device, max(1, n / 32))
    if n <= 32:
        check(structops.power_iteration, [randn(count, n, n).abs()], device)


def check_iterations(n, count, steps, device="cpu"):
    # The shift slows the steps, or the gradient for the start would decay into rounding noise.
    M = randn(count, n, n).abs() + n * steps / 4 * torch.eye(n)
    for function in ITERATIONS:
        check(function, (M, randn(count, n, seed=2).abs(), steps), device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_every_size_on_real_hardware(device):
    for n in range(1, 33):
        check_symmetric(n, 19, device)
    for n, count in [(33, 40), (40, 1), (41, 3), (49, 3), (64, 2), (97, 2), (128, 2)]:
        check_symmetric(n, count, device)
    for n in [*range(1, 42), 63, 64, 65, 257, 512]:
        check_iterations(n, 19 if n < 99 else 2, 5, device)


@pytest.mark.parametrize("order", ["emulated", "emulated in reverse"])
@pytest.mark.parametrize(
    ("n", "count"), [(1, 130), (2, 1), (3, 37), (6, 9), (11, 5), (16, 3), (32, 1)]
)
def test_teams_within_a_warp_and_across_warps(n, count, order):
    with emulated("spectral", reversed="reverse" in order, most_blocks=2):
        check_symmetric(n, count)
        check_iterations(n, count, 3)


@pytest.mark.parametrize("order", ["emulated", "emulated in reverse"])
@pytest.mark.parametrize(
    ("n", "count", "steps"), [(33, 3, 2), (259, 1, 1), (7, 35, 60), (40, 2, 90)]
)
def test_large_matrices_and_steps_that_overflow_shared_memory(n, count, steps, order):
    with emulated("spectral", reversed="reverse" in order, shared_bytes=48 << 10, most_blocks=2):
        check_iterations(n, count, steps)


def check_factored(n):
    """Graded matrices take the one-sided solver: definite, singular, and with 2×2 pivots."""
    X, units = randn(n, 2 * n), torch.logspace(0, -3, n, dtype=torch.float64)
    hollow = (X[:, :n] + X[:, :n].T) * (1 - torch.eye(n))
    M = torch.stack([X @ X.T, X @ X.T * (units < 0.1) * (units < 0.1)[:, None], hollow])
    M = M * units * units[:, None]
    for dtype, tolerance in [(torch.float64, 1e-14), (torch.float32, 5e-6)]:
        values, V = (x.double() for x in structops.eigh(M.to(dtype)))
        assert_agree(
            [V * values[:, None] @ V.mT, V.mT @ V],
            [M, torch.eye(n).double().expand_as(M)],
            tolerance,
        )


def test_every_size_of_the_one_sided_solver():
    for n in [*range(33, 50), 63, 64, 65, 80, 81, 127, 128]:
        check_factored(n)


@pytest.mark.parametrize("order", ["emulated", "emulated in reverse"])
def test_large_eigenproblems_in_shared_and_in_global_memory(order):
    settings = {"reversed": True, "shared_bytes": 4 << 10} if "reverse" in order else {}
    with emulated("spectral", most_blocks=2, **settings):
        check_factored(33)
        check(structops.logm, [with_spectrum(range(1, 35))[0]])


@pytest.mark.fuzz
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_lone_matrix_gets_what_it_gets_in_a_batch(dtype):
    generator = torch.Generator().manual_seed(0)
    for n in range(11, 33):
        M = torch.randn(200, n, n, dtype=dtype, generator=generator)
        M = M + M.mT
        M[1], M[2] = torch.eye(n), M[2, :, :2] @ M[2, :, :2].T
        batch = structops.eigh(M)
        for i in range(3):
            (values, V), tolerance = structops.eigh(M[i]), 16 * torch.finfo(dtype).eps
            assert_agree(values, batch[0][i], tolerance)
            # Any solver's residual, LAPACK's too, passes that tolerance now and then.
            in_batch = relative_error(batch[1][i] * batch[0][i] @ batch[1][i].T, M[i])
            assert in_batch <= 2 * tolerance
            assert_agree(V * values @ V.T, M[i], max(tolerance, in_batch))
