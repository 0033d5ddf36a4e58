"""What the contract suite does not draw: long rows, edges of the maths, and the public forms."""

import math

import pytest
import torch
from support import assert_agree, deterministic, kernels_run_by, threads

from structops import vecchia_conditional
from structops._testing.check import differentiate, on_device
from structops._testing.vecchia import OPERATORS, dense_covariance
from structops.vecchia.arguments import KERNELS

oracle = OPERATORS[0].oracle


def problem(count=9, sites=40, m=6, d=2):
    torch.manual_seed(0)
    x, points, values = (
        torch.randn(n, k).double() for n, k in [(count, d), (sites, d), (sites, 2)]
    )
    scales = [0.5 + torch.rand(n).double() for n in (d, 1, sites)]
    return [x, points, values, torch.rand(count, sites).argsort()[:, :m], *scales]


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_oracle_is_gpytorchs_kernel(kernel):
    kernels = pytest.importorskip("gpytorch").kernels
    nu = KERNELS.index(kernel) + 0.5
    stock = kernels.RBFKernel() if kernel == "rbf" else kernels.MaternKernel(nu)
    x, points, *_ = problem()
    stock.double().lengthscale = 0.75
    assert_agree(dense_covariance(kernel, x, points, 0.75), stock(x, points).to_dense(), 1e-7)


@pytest.mark.parametrize("m", [1, 2, 3, 4, 5, 6, 31, 32, 33, 65, 120, 121])
def test_every_remainder_and_the_most_neighbours(m, device):
    args = (*problem(3, 130, m), "matern52")
    expected, grads = differentiate(oracle, args)
    found, _ = differentiate(vecchia_conditional, on_device(args, device), on_device(grads, device))
    assert_agree(on_device(found, "cpu"), expected, 1e-11)


@pytest.mark.parametrize(("m", "kernels"), [(120, ["vecchia_conditional"]), (121, [])])
def test_the_kernel_serves_up_to_its_limit(m, kernels):
    assert kernels_run_by(lambda: vecchia_conditional(*problem(3, 130, m))) == kernels


@pytest.mark.parametrize("kernel", KERNELS)
def test_repeated_points_without_noise_give_their_mean_and_finite_gradients(kernel, device):
    x, points, values, *_ = on_device(problem(sites=3), device)
    points, values, j = points.repeat(4, 1), values.repeat(4, 1), torch.arange(12, device=device)
    one = x.new_ones(1)
    args = points[:3].clone(), points, values, j, one, one, 0 * one, kernel
    (mean, variance, *gradients), _ = differentiate(vecchia_conditional, args)
    assert_agree(mean, values[:3], 1e-5)
    assert (variance > 0).all() and (variance < 1e-10).all()
    assert all(g.isfinite().all() for g in gradients) and gradients[-1] == 0


def test_the_floor_follows_the_output_scale(device):
    x, points, values, j, lengthscale, _, _ = on_device(problem(), device)
    scale = x.new_tensor([3.0]).requires_grad_()
    variance = vecchia_conditional(x, points, values, j, lengthscale, scale, 0.0)[1].sum()
    assert_agree(torch.autograd.grad(variance, scale)[0][0], variance / 3)


def test_without_neighbours_it_is_the_prior_whatever_the_tables_hold(device):
    x, points, values, j, *scales = on_device(problem(), device)
    for neighbors in (j * 0 - 1, j[:, :0]):
        args = x, points * math.nan, values * math.nan, neighbors, *scales
        (mean, variance, d_x, d_points, *_), _ = differentiate(vecchia_conditional, args)
        assert not (mean.any() or d_x.any() or d_points.any()) and variance.eq(scales[1]).all()


def test_map_coordinates_in_float32_lose_nothing_to_their_offset(device):
    x, points, values, j, *scales = (t.float() if t.is_floating_point() else t for t in problem())
    near = (100 * x).round(), (100 * points).round()
    rest = values, j, 137 * scales[0], *scales[1:]
    moved, plain = (on_device([t + by for t in near] + [*rest], device) for by in (4e6, 0))
    assert_agree(vecchia_conditional(*moved), vecchia_conditional(*plain), 0)


@pytest.mark.parametrize("kernel", KERNELS)
def test_distant_points_are_independent(kernel, device):
    x, points, *rest = on_device(problem(), device)
    mean, variance = vecchia_conditional(1e9 * x, 1e9 * points, *rest, kernel)
    assert not mean.any() and variance.eq(rest[-2]).all()


def test_numbers_vectors_and_shared_neighbours():
    x, points, values, j, *_ = problem()
    scales = x.new_full((2,), 0.5), x.new_tensor([2.0]), x.new_full((40,), 0.25)
    mean, variance = vecchia_conditional(x, points, values, j[0].expand(9, -1), *scales)
    found = vecchia_conditional(x, points, values[:, 1], j[0], 0.5, 2, x.new_tensor(0.25))
    assert_agree(found, [mean[:, 1], variance])


def test_one_output_alone_has_its_gradient(device):
    args = on_device((*problem(), "rbf"), device)
    for k in (0, 1):
        found, grads = differentiate(lambda *args, k=k: vecchia_conditional(*args)[k], args)
        assert_agree(found, differentiate(lambda *args, k=k: oracle(*args)[k], args, grads)[0])


def test_threads_and_the_deterministic_form_give_the_same_sums(device):
    args = on_device((*problem(300, m=12), "matern32"), device)
    with threads(1):
        expected, grads = differentiate(vecchia_conditional, args)
    with threads(3), deterministic():
        assert_agree(differentiate(vecchia_conditional, args, grads)[0], expected)
