"""Matrix functions at repeated, nearly repeated and zero eigenvalues, judged without `eigh`."""

import math
from functools import partial

import pytest
import torch
from spectra import gradient, randn, with_spectrum
from support import assert_agree, exports_a_jvp
from torch.func import jacfwd, jacrev, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from structops import eigenprojector, expm, inv_sqrtm, logm, matrix_function, powm, sqrtm

GAPS = [0, 1e-15, 1e-12, 1e-9, 1e-7, 1e-5, 1e-3, 1e-1]
CLAMPING = [sqrtm, inv_sqrtm, logm]


def roots(M):
    """Denman and Beavers' iteration, which tends to the root and its inverse."""
    Y, Z = M, torch.eye(M.shape[-1], dtype=M.dtype, device=M.device)
    for _ in range(12):
        Y, Z = (Y + Z.inverse()) / 2, (Z + Y.inverse()) / 2
    return Y, Z


def logarithm(M):
    """2 artanh((M − I) / (M + I)), by its series."""
    identity = torch.eye(M.shape[-1], dtype=M.dtype, device=M.device)
    X = (M - identity) @ (M + identity).inverse()
    return 2 * sum(X.matrix_power(k) / k for k in range(1, 61, 2))


def projector(M):
    """By Newton's iteration for the matrix sign, with the cut at 2."""
    identity = torch.eye(M.shape[-1], dtype=M.dtype, device=M.device)
    X = M - 2 * identity
    for _ in range(12):
        X = (X + X.inverse()) / 2
    return (identity + X) / 2


PAIRS = {
    "sqrtm": (sqrtm, lambda M: roots(M)[0]),
    "inv_sqrtm": (inv_sqrtm, lambda M: roots(M)[1]),
    "logm": (logm, logarithm),
    "powm": (partial(powm, p=-0.25), lambda M: roots(roots(M)[0])[1]),
    "powm 1.5": (partial(powm, p=1.5), lambda M: M @ roots(M)[0]),
    "expm": (expm, torch.linalg.matrix_exp),
    "eigenprojector": (partial(eigenprojector, k=2), projector),
    "exp": (partial(matrix_function, fn=torch.exp), torch.linalg.matrix_exp),
    "sqrt": (partial(matrix_function, fn=torch.sqrt), lambda M: roots(M)[0]),
    "cube": (partial(matrix_function, fn=lambda x: x**3), lambda M: M @ M @ M),
    "relu": (
        partial(matrix_function, fn=lambda x: (x - 2).relu_()),
        lambda M: projector(M) @ M - 2 * projector(M),
    ),
}
each_pair = pytest.mark.parametrize(("ours", "judge"), PAIRS.values(), ids=PAIRS)


def closing(device="cpu"):
    spectra = [[0.5, 1, 1 + gap, 1 + 2 * gap, 3, 3 + gap] for gap in GAPS]
    return torch.stack([with_spectrum(values, device=device)[0] for values in spectra])


def of_symmetric_part(judge):
    return lambda M: judge((M + M.mT) / 2)


@each_pair
def test_gradients_are_exact_as_eigenvalues_meet(ours, judge, device):
    M, G = closing(device), randn(len(GAPS), 6, 6, device=device)
    found = gradient(ours, M, G)
    assert_close(ours(M), judge(M), rtol=0, atol=1e-11)
    assert_close(found, gradient(of_symmetric_part(judge), M, G), rtol=0, atol=1e-9)
    assert_agree(found, found.mT, 1e-15)


@each_pair
@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
def test_and_so_they_are_under_torch_func(ours, judge, jacobian):
    M = closing()
    expected = vmap(jacrev(of_symmetric_part(judge)))(M)
    assert_close(vmap(jacobian(ours))(M), expected, rtol=0, atol=1e-9)


@each_pair
def test_hessians_at_distinct_eigenvalues(ours, judge):
    M, G = closing()[-1], randn(6, 6)
    expected = torch.func.hessian(lambda M: (of_symmetric_part(judge)(M) * G).sum())(M)
    for outer, inner in [(jacfwd, jacrev), (jacrev, jacrev), (jacfwd, jacfwd)]:
        assert_agree(outer(inner(lambda M: (ours(M) * G).sum()))(M), expected, 1e-10)


@pytest.mark.parametrize("name", PAIRS)
def test_hessians_as_eigenvalues_meet_are_exact_or_else_nan(name, each_backend):
    (ours, judge), M, (G, E) = PAIRS[name], closing(), randn(2, len(GAPS), 6, 6)

    def by_autograd(f):
        A = M.clone().requires_grad_()
        return torch.autograd.grad(torch.autograd.grad(f(A), A, G, create_graph=True), A, E)[0]

    def forward_over_reverse(f):
        return torch.func.jvp(lambda M: torch.func.vjp(f, M)[1](G)[0], (M,), (E,))[1]

    def reverse_over_forward(f):
        return torch.func.vjp(lambda M: torch.func.jvp(f, (M,), (E,))[1], M)[1](G)[0]

    def twice_forward(f):
        return torch.func.jvp(lambda M: torch.func.jvp(f, (M,), (E,))[1], (M,), (G,))[1]

    for way in (by_autograd, forward_over_reverse, reverse_over_forward, twice_forward):
        found, expected = way(ours), way(of_symmetric_part(judge))
        if getattr(ours, "func", ours) is not matrix_function:
            assert_close(found, expected, rtol=0, atol=1e-9)
        else:
            assert found[:4].isnan().all()
            assert_close(found[4:], expected[4:], rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("n", [2, 40])
def test_derivatives_of_the_logarithm_along_a_line_from_the_identity(n, dtype):
    identity, t = torch.eye(n, dtype=dtype), torch.zeros((), dtype=dtype)

    def line(t):
        return logm(identity + t * identity.flip(0)).trace()  # n log(1 − t²) / 2

    assert jacrev(jacrev(line))(t) == -n
    assert jacrev(jacrev(jacrev(line)))(t).isnan()


def test_third_derivatives_at_distinct_eigenvalues():
    M, E, t = closing()[-1], randn(6, 6), torch.zeros((), dtype=torch.float64)
    found, expected = (
        jacrev(jacfwd(jacrev(lambda t, f=f: f(M + t * (E + E.T)))))(t) for f in PAIRS["sqrtm"]
    )
    assert_agree(found, expected, 1e-10)


@pytest.mark.parametrize("fn", [partial(torch.softmax, dim=-1), lambda x: x / x.sum()])
def test_a_function_that_mixes_eigenvalues_has_the_right_gradient_or_nan(fn):
    def judge(M):
        Y = M if fn(torch.tensor([1.0, 3]))[0] == 0.25 else M.matrix_exp()
        return Y / Y.trace()

    G = randn(6, 6)
    for gap, M in zip(GAPS, closing(), strict=True):
        found = gradient(partial(matrix_function, fn=fn), M, G)
        if gap < 1e-8:
            assert found.isnan().all()
        else:
            assert_agree(found, gradient(of_symmetric_part(judge), M, G), 1e-7)


@pytest.mark.parametrize("n", [2, 40])
def test_the_root_at_the_identity(n, device):
    found = gradient(lambda M: sqrtm(M)[0, 1], torch.eye(n, device=device), None)
    assert found[0, 1] == found[1, 0] == 0.25 and found.count_nonzero() == 2


@pytest.mark.parametrize("function", CLAMPING)
@pytest.mark.parametrize("n", [12, 48])
def test_rounding_does_not_break_a_singular_covariance(function, n, device):
    X, G = 30 * randn(4, n, 3, device=device).float(), randn(4, n, n, device=device).float()
    assert torch.linalg.eigvalsh(X @ X.mT).min() < -1e-4
    assert function(X @ X.mT, 1e-4).isfinite().all()
    assert gradient(lambda X: function(X @ X.mT, 1e-4), X, G).isfinite().all()


def test_the_root_of_a_singular_covariance_has_the_samples_true_gradient(device):
    X, G = randn(5, 2, device=device), randn(5, 5, device=device)
    X[3:] = 0
    expected = gradient(lambda X: X @ roots(X.T @ X)[1] @ X.T, X, G)
    assert_agree(gradient(lambda X: sqrtm(X @ X.T), X, G), expected, 1e-7)


@pytest.mark.parametrize("function", CLAMPING)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_an_indefinite_matrix_alone_gives_nan(function, dtype, device):
    slack = math.sqrt(torch.finfo(dtype).eps)
    values = torch.tensor([[-0.9 * slack, 1], [-1.1 * slack, 1], [0, 1]], device=device)
    M = torch.diag_embed(8 * values).to(dtype)
    shifted = partial(function, eps=2.0)
    for found in (shifted(M), gradient(shifted, M, torch.ones_like(M))):
        assert found[1].isnan().all() and found[0].isfinite().all() and found[0].equal(found[2])


@pytest.mark.parametrize("function", CLAMPING)
@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_any_scale_works_in_float32(function, scale, device):
    M, G = scale * closing(device), randn(len(GAPS), 6, 6, device=device)
    for found, exact in [
        (function(M.float()), function(M)),
        (gradient(function, M.float(), G.float()), gradient(function, M, G)),
    ]:
        assert (found - exact).norm() < 1e-5 * exact.norm()


def test_a_projector_without_a_gap_is_still_one_and_has_a_nan_gradient(device):
    M = torch.diag_embed(torch.tensor([[1.0, 2, 2], [1, 1, 2]], device=device))
    P, found = eigenprojector(M, 1), gradient(partial(eigenprojector, k=1), M, torch.ones_like(M))
    assert_close([P @ P, M @ P], [P, 2 * P])
    assert found[0].isnan().all() and found[1].isfinite().all()


@pytest.mark.parametrize(
    ("fn", "values", "slope"),
    [
        (torch.sqrt, [1e-12, 4e-12, 1], 1 / 3e-6),
        (torch.exp, [1e-12, 2e-12, 1], 1),
        (lambda x: x.exp() - 1, [1e-12, 2e-12, 1], 1),
        (torch.abs, [-1e-9, 3e-9, 1], 0.5),
        (torch.sin, [0, 4 * math.pi, 20], 0),
        (lambda x: x > 0.9, [0, 1, 2], 1),
        (lambda x: x + (x > 0), [-1e-9, 1e-9, 1], 1 + 5e8),
        (torch.ones_like, [1, 1, 2], 0),
    ],
    ids=["small", "close", "cancelling", "kink", "periodic", "step", "jump", "constant"],
)
def test_the_slope_of_an_awkward_function(fn, values, slope):
    M = torch.tensor(values, dtype=torch.float64).diag()
    found = gradient(lambda M: matrix_function(M, fn)[0, 1], M, None)
    assert_close(2 * found[0, 1].item(), float(slope), rtol=1e-9, atol=1e-12)


def test_parameters_of_the_function_get_gradients_and_broadcast(each_backend):
    M, t = closing()[:3].requires_grad_(), randn(3, 1).requires_grad_()
    G = randn(3, 6, 6)

    def heat(M, t):
        return matrix_function(M, lambda x: (t * x).exp())

    expected = torch.autograd.grad((t[..., None] * (M + M.mT) / 2).matrix_exp(), (M, t), G)
    assert_agree(torch.autograd.grad(heat(M, t), (M, t), G), expected, 1e-11)
    assert_agree(torch.autograd.grad(heat(M.detach(), t), t, G), expected[1], 1e-11)
    assert_agree(torch.func.vjp(vmap(heat), M, t)[1](G), expected, 1e-11)


def test_a_function_that_returns_no_real_tensor_is_refused():
    for fn in (lambda x: x.tolist(), lambda x: 1j * x):
        with pytest.raises(TypeError, match=r"^fn must return a real Tensor, got "):
            matrix_function(torch.eye(2), fn)


def test_a_function_that_cancels_inside_on_a_small_spectrum():
    M = torch.tensor([1e-3, 1e-3 + 1e-8, 2e-3]).diag()
    found = gradient(lambda M: matrix_function(M, lambda x: x.exp() - 1)[0, 1], M, None)
    assert_close(2 * found[0, 1].item(), math.exp(1e-3), rtol=1e-6, atol=0)


@exports_a_jvp
@pytest.mark.parametrize("strict", [False, True])
def test_a_program_exported_without_gradients_still_has_the_right_one(strict):
    class Exponential(torch.nn.Module):
        def forward(self, M):
            return matrix_function(M, torch.exp)

    M, G = closing()[0], randn(6, 6)
    with torch.no_grad():
        program = torch.export.export(Exponential(), (M,), strict=strict).module()
    assert_agree(gradient(program, M, G), gradient(Exponential(), M, G))


def test_a_checkpoint_runs_only_twice():
    runs = []

    def region(M):
        runs.append(None)
        return matrix_function(M, torch.exp)

    M, G = closing()[0], randn(6, 6)
    found = gradient(partial(checkpoint, region, use_reentrant=False), M, G)
    assert len(runs) == 2
    assert_agree(found, gradient(region, M, G))
