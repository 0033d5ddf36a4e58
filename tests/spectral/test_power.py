"""Power iteration: the original code's faults, scales, shapes and the series."""

from functools import partial

import pytest
import torch
from allocation import peak_bytes
from spectra import gradient, randn, with_spectrum
from support import ROOT, assert_agree, kernels_run_by
from torch.testing import assert_close

import structops
from structops import power_iteration, power_iteration_once, power_iteration_unstable
from structops._testing import spectral as peers
from structops._testing.check import differentiate

FILE = ROOT.parent / "shared" / "reference" / "spectral.pt"
each_gradient = pytest.mark.parametrize("grad", ["unrolled", "series"])


@pytest.mark.skipif(not FILE.exists(), reason="the reference values are not beside the checkout")
def test_against_the_original_code_where_that_is_right(each_backend):
    for case in torch.load(FILE, weights_only=True):
        y = getattr(structops, case["name"])(*case["args"], **case["kwargs"])
        grads = torch.autograd.grad(
            y, [a for a in case["args"] if a.requires_grad], case["cotangents"]
        )
        assert_close([y, *grads], [*case["outputs"], *case["input_grads"]], rtol=1e-8, atol=1e-12)


def test_the_gradient_uses_the_transpose(device):
    M, (e1, e2) = torch.tensor([[1.0, 0], [1, 1]], device=device), torch.eye(2, device=device)
    found = gradient(lambda M: power_iteration_unstable(M, e1, 2), M, e2)
    assert round(found[0, 0].item(), 4) == -0.2683


def test_the_series_keeps_the_eigenvalues_sign(device):
    M, (e1, e2) = torch.tensor([[-2.0, 0], [0, 1]], device=device), torch.eye(2, device=device)
    assert_close(gradient(lambda M: power_iteration_once(M, e1, 40), M, e2)[1, 0].item(), -1 / 3)


@each_gradient
@pytest.mark.parametrize("n", [2, 40])
@pytest.mark.parametrize("scale", [1e-30, 1e-8, 1e30])
def test_any_scale_works_in_float32(grad, n, scale, device):
    M = with_spectrum([1.0] * (n - 1) + [2.0], device=device)[0].float()
    v, g = randn(2, n, device=device).float()
    function = partial(power_iteration, num_iter=9, grad=grad)
    (y, d_M, d_v), _ = differentiate(function, (M, v), [g])
    for length in (1, scale):
        found, _ = differentiate(function, (M * scale, v * length), [g])
        assert_close(found[0].norm().item(), 1.0)
        assert_agree([found[0], found[1] * scale, found[2] * length], [y, d_M, d_v], 1e-5)


@each_gradient
@pytest.mark.parametrize("n", [3, 40])
def test_a_product_of_zero_keeps_the_vector_and_finite_gradients(grad, n, device):
    shift = torch.zeros(n, n, device=device)
    shift[0, 1] = 1
    M = torch.stack([0 * shift, shift, shift])
    v = torch.stack([shift[0] + 1, shift[0] + 1, 0 * shift[0]])
    function = partial(power_iteration, num_iter=4, grad=grad)
    found, (g,) = differentiate(function, (M, v))
    assert_close(found[0], torch.stack([v[0] / v[0].norm(), shift[:, 1], v[2]]))
    assert all(x.isfinite().all() for x in found) and not found[1][0].any()
    assert_close(found[1:], list(torch.func.vjp(function, M, v)[1](g)))


def test_a_step_multiplies_no_two_matrices():
    M, v = randn(200, 200), randn(200, 1)
    for function in (power_iteration, power_iteration_once):
        with structops.backend("torch"), torch.profiler.profile(with_flops=True) as profile:
            found, _ = differentiate(function, (M, v, 10))
        assert 0 < sum(event.flops for event in profile.events()) < 100 * 200**2
        assert found[2].shape == v.shape


def test_the_default_start_is_fixed_generic_and_leaves_the_random_state(device):
    state = torch.get_rng_state()
    for top in ([1.0, -1, 1, -1], [1.0, 1, 1, 1], [0.0, 0, 2, 0], [1.0, -1, -1, 1]):
        top = torch.tensor(top, device=device) / 2
        M = (torch.eye(4, device=device) + 2 * top.outer(top)).expand(3, 4, 4)
        found = power_iteration(M)
        assert found.shape == (3, 4) and found.equal(power_iteration(M))
        assert_close((found @ top).abs(), torch.ones(3, device=device))
    assert torch.get_rng_state().equal(state)


@each_gradient
@pytest.mark.parametrize("n", [1, 3, 40])
@pytest.mark.parametrize(
    ("matrices", "vectors"), [((), (3,)), ((3,), ()), ((2, 1), (3,)), ((3,), (2, 1))], ids=str
)
@pytest.mark.parametrize("num_iter", [3, None])
def test_batch_dimensions_broadcast(grad, n, matrices, vectors, num_iter, each_backend):
    M, v = randn(*matrices, n, n).abs(), randn(*vectors, n, seed=2).abs()
    batch = torch.broadcast_shapes(matrices, vectors)
    function = partial(power_iteration, num_iter=num_iter, grad=grad)

    def expanded(M, v):
        return function(M.expand(*batch, n, n), v.expand(*batch, n)[..., None])[..., 0]

    expected, grads = differentiate(expanded, (M, v))
    if n > 1 or vectors != (2, 1):  # which ends as a column does
        assert_agree(differentiate(function, (M, v), grads)[0], expected)
    assert n == 1 or function(M, v[..., None]).equal(function(M, v)[..., None])


def test_the_series_is_its_closed_form_and_within_its_bound(device):
    values = torch.tensor([-1.9, 0, 1, 2 - 1e-9, 2, 2], dtype=torch.float64, device=device)
    M, Q = with_spectrum(values.tolist(), device=device)
    v, others, g = Q[:, -1], Q[:, :-1], randn(6, device=device)
    weights = sum((values[:-1] / 2) ** k for k in range(20)) / 2
    found = gradient(lambda M: power_iteration_once(M, v), M, g)
    assert_agree(found, (others @ (weights * (g @ others))).outer(v))
    assert found.norm() <= 20 * g.norm() / 2
    assert power_iteration_once(M, v).equal(v)


def test_a_long_series_is_the_true_derivative_of_first_and_second_order(each_backend):
    M = randn(4, 4).abs().requires_grad_()
    function = partial(power_iteration, num_iter=80, grad="series")
    assert torch.autograd.gradcheck(function, M, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, M, check_fwd_over_rev=True, fast_mode=True)


def test_sizes_beyond_the_kernels_go_to_torch():
    M, v = randn(513, 513).abs(), randn(513, 1).abs()
    assert kernels_run_by(lambda: power_iteration(M, v, 19)) == []
    assert kernels_run_by(lambda: power_iteration(M[1:, 1:], v[1:], 19)) == ["power_iteration"]
    expected, grads = differentiate(peers.power_iteration, (M, v))
    assert_agree(differentiate(power_iteration, (M, v, 19), grads)[0], expected)


def test_an_unknown_gradient_is_refused():
    with pytest.raises(ValueError, match=r"^grad must be one of .* got 'exact'"):
        power_iteration(torch.eye(2), grad="exact")


def test_autocast_does_not_reach_the_gradient_under_torch_func():
    M, loss = randn(5, 5).float().abs(), lambda M: power_iteration(M)[0]
    with torch.autocast("cpu"):
        found = torch.func.grad(loss)(M)
    assert_agree(found, gradient(loss, M, None), 1e-6)


@each_gradient
@pytest.mark.parametrize("num_iter", [19, None])
def test_a_matrix_that_many_vectors_share_costs_memory_once(grad, num_iter, each_backend):
    M, v = randn(2, 1, 32, 32).abs(), randn(2, 4000, 32, seed=2).abs()
    function, copies = partial(power_iteration, num_iter=num_iter, grad=grad), 32 * v.nbytes
    assert peak_bytes(lambda: function(M.expand(2, 4000, 32, 32), v)) < copies / 4
    assert peak_bytes(lambda: differentiate(function, (M, v))) < copies * 0.6
    found, grads = differentiate(lambda M: function(M, v), [M])
    expected, _ = differentiate(lambda M: function(M.repeat(1, 4000, 1, 1), v), [M], grads)
    assert_agree(found, expected)
