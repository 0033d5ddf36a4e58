"""GridGP against the dense exact Gaussian process in float64, by each of its solvers."""

import math
import warnings

import numpy
import pytest
import torch
from torch.testing import assert_close

gpytorch = pytest.importorskip("gpytorch")
from gpytorch.kernels import (  # noqa: E402
    ConstantKernel,
    MaternKernel,
    PeriodicKernel,
    RBFKernel,
    RQKernel,
    ScaleKernel,
)

from structops.gp import GridGP, resolution  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::linear_operator.utils.warnings.NumericalWarning")


class Slanted(gpytorch.kernels.Kernel):
    """Stationary, with a grain along a diagonal. GPyTorch does not know it as stationary."""

    def forward(self, x1, x2, **params):
        east, north = (x1[:, None] - x2).unbind(-1)
        return (-2 * (east + north) ** 2 - 8 * (east - north) ** 2).exp()


def scaled(kind, lengthscale, **options):
    return ScaleKernel(kind(**options).initialize(lengthscale=lengthscale)).initialize(
        outputscale=1.5
    )


def survey(count, d, noise=0.2):
    """Points around a hole, on a slope."""
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(2 * count, d, dtype=torch.float64, generator=generator)
    x = x[(x - 0.4).norm(dim=1) > 0.04 * d**2][:count]
    errors = torch.randn(count, dtype=x.dtype, generator=generator)
    return x, (6 * x).sin().sum(1) + x[:, 0] + 0.5 + math.sqrt(noise) * errors


def dense(kernel, noise, mean, x, y, test):
    """The log likelihood, and universal kriging from its bordered system."""
    features = {"zero": 0, "constant": 1, "linear": 4}[mean]
    H, h = (torch.cat([torch.ones_like(t[:, :1]), t], 1)[:, :features] for t in (x, test))
    Sigma = kernel(x).to_dense() + noise * torch.eye(len(x))
    with torch.no_grad():
        bordered = torch.cat([torch.cat([Sigma, H], 1), torch.cat([H.T, 0 * H.T @ H], 1)])
        right = torch.cat([kernel(x, test).to_dense(), h.T])
        solved = torch.linalg.solve(
            bordered, torch.cat([right, torch.cat([y, 0 * H[0]])[:, None]], 1)
        )
        variances = kernel(test).to_dense().diagonal() - (right * solved[:, :-1]).sum(0)
    density = torch.distributions.MultivariateNormal(
        H @ solved[len(x) :, -1], Sigma, validate_args=False
    )
    return density.log_prob(y), solved[:, -1] @ right, variances.sqrt()


def matern(lengthscale, nu=1.5, **options):
    return scaled(MaternKernel, lengthscale, nu=nu, **options)


def additive():
    return matern(0.5, 2.5, active_dims=[0]) + scaled(RBFKernel, 0.2, active_dims=[1])


ARD = torch.tensor([0.15, 0.4])
CASES = {  # the kernel, the dimension, max_direct, the noise, and the solver that must run
    "exact": (lambda: matern(0.2, 0.5) + ConstantKernel(), 2, 3000, 0.01, "Exact"),
    "1-D": (lambda: scaled(RBFKernel, 0.05), 1, 500, 0.2, "Direct"),
    "periodic": (lambda: scaled(PeriodicKernel, 1.0), 1, 500, 0.2, "Direct"),
    "periodic iterative": (lambda: scaled(PeriodicKernel, 1.0), 1, 0, 0.2, "Iterative"),
    "ARD": (lambda: scaled(RBFKernel, ARD, ard_num_dims=2), 2, 500, 0.2, "Direct"),
    "2-D iterative": (lambda: scaled(RBFKernel, 0.2), 2, 0, 0.2, "Iterative"),
    "3-D": (lambda: scaled(RBFKernel, 0.8), 3, 500, 0.2, "Direct"),
    "additive": (additive, 2, 500, 0.2, "Direct"),
    "slanted": (lambda: ScaleKernel(Slanted()), 2, 900, 0.2, "Direct"),
    "Matérn, noisy": (lambda: matern(1.5), 2, 0, 1.0, "TwoLevel"),
    "product": (lambda: matern(1.0, 2.5) * RQKernel(), 2, 0, 0.2, "TwoLevel"),
    "Matérn, precise": (lambda: matern(ARD, ard_num_dims=2), 2, 0, 0.01, "ByNeighbours"),
    "Matérn 1-D": (lambda: matern(0.01), 1, 0, 0.01, "ByNeighbours"),
}


def compare(model, x, y, mean, solver):
    d, generator = x.shape[1], torch.Generator().manual_seed(1)
    test = 1.4 * torch.rand(150, d, dtype=x.dtype, generator=generator) - 0.2
    test[:6] = torch.tensor([0.4, 1.001, 1.5, -0.7, 30.1, 0.9])[:, None]
    value, means, stds = dense(model.kernel, model.noise, mean, x, y, test)
    for count, tolerance in [(20, 0.01), (150, 0.05)]:  # a few are solved for, and many simulated
        found, std = model.predict(test[:count], return_std=True)
        assert ((found - means[:count]).abs() < 0.1 * stds[:count]).all()
        assert_close(std, stds[:count], rtol=tolerance, atol=0)
    assert type(model._cache["posterior"]).__name__ == solver
    found = model.log_marginal_likelihood()
    assert_close(found, value, rtol=0, atol=1e-6 if solver == "Exact" else 2)
    gradients = (torch.autograd.grad(v, list(model.parameters())) for v in (found, value))
    assert_close(*gradients, rtol=0.03, atol=0.1 if solver in ("Exact", "Direct") else 2.0)


@pytest.mark.parametrize(
    ("name", "mean"),
    [
        pytest.param(name, mean, marks=[pytest.mark.full] * (i % 3 != j))
        for i, name in enumerate(CASES)
        for j, mean in enumerate(["linear", "constant", "zero"])
    ],
)
def test_it_matches_the_exact_gp_inside_and_beyond_a_chosen_grid(name, mean):
    make, d, max_direct, noise, solver = CASES[name]
    x, y = survey(1000, d, noise)
    model = GridGP(make().double(), mean=mean, noise=noise, max_direct=max_direct)
    model.fit(x, y, steps=0)
    compare(model, x, y, mean, solver)


@pytest.mark.parametrize(
    ("kernel", "size", "max_direct", "solver"),
    [
        (scaled(RBFKernel, 0.05), 5000, 500, "Direct"),
        (matern(0.1, 2.5), 3000, 0, "Iterative"),
        (scaled(PeriodicKernel, 1.0), 3000, 0, "TwoLevel"),
    ],
    ids=["waves", "waves iterative", "no ring"],
)
def test_a_long_axis(kernel, size, max_direct, solver):
    x, y = survey(1000, 1)
    model = GridGP(kernel, size, [(0, 1)], noise=0.2, max_direct=max_direct).fit(x, y, steps=0)
    compare(model, x, y, "constant", solver)


@pytest.mark.parametrize("max_direct", [0, 3000])
def test_turning_the_map_changes_nothing(max_direct):
    (x, y), turn = survey(600, 2, 0.01), torch.tensor([[0.6, 0.8], [-0.8, 0.6]]).double()
    model = GridGP(matern(0.3), noise=0.01, max_direct=max_direct)
    (mean, std), turned = (
        model.fit(t, y, steps=0).predict(t[:30] * 1.1, True) for t in (x, x @ turn)
    )
    assert ((turned[0] - mean).abs() < 0.05 * std).all()
    assert_close(turned[1], std, rtol=0.01, atol=0)


@pytest.mark.parametrize(
    ("kind", "max_direct"), [(MaternKernel, 3000), (RBFKernel, 300), (MaternKernel, 0)]
)
@pytest.mark.parametrize(
    ("unit", "shift", "scale", "offset"),
    [(1e4, 5e6, 30, 1500), pytest.param(1e-7, 1, 1e-12, 1e-6, marks=pytest.mark.full)],
)
def test_units_rescale_the_answer(kind, max_direct, unit, shift, scale, offset):
    x, y = (part.numpy() for part in survey(600, 2, 0.01))

    def fitted(x, y, test):
        model = GridGP(ScaleKernel(kind()), max_direct=max_direct).fit(x, y, progress=False)
        return *model.predict(test, return_std=True), model.kernel.base_kernel.lengthscale.item()

    mean, std, length = fitted(x, y, 1.2 * x[:40])
    found = fitted(unit * x + shift, scale * y + offset, 1.2 * unit * x[:40] + shift)
    assert numpy.abs(((found[0] - offset) / scale - mean) / std).max() < 0.01
    assert_close((found[1] / scale, found[2] / unit), (std, length), rtol=2e-3, atol=0)


@pytest.mark.parametrize(
    ("name", "max_direct"),
    [
        ("Matérn, precise", 0),
        ("2-D iterative", 0),
        pytest.param("Matérn, noisy", 0, marks=pytest.mark.full),
        pytest.param("additive", 500, marks=pytest.mark.full),
    ],
)
def test_a_fit_on_the_grid_reaches_the_exact_maximum(name, max_direct):
    make, d, _, noise, _ = CASES[name]
    x, y = survey(900, d, noise)
    models = [GridGP(make(), max_direct=m).fit(x, y, progress=False) for m in (max_direct, 3000)]
    found, best = (dense(m.kernel, m.noise, "constant", x, y, x[:1])[0] for m in models)
    assert best - 1 < found < best + 0.01


@pytest.mark.full
def test_a_smooth_raster_of_integers_converges_despite_rounding():
    x = torch.cartesian_prod(*[torch.linspace(0, 1, 80, dtype=torch.float64)] * 2)
    heights = 1500 + 300 * ((6 * x).sin().sum(1) + (11 * x.prod(1)).cos())
    model = GridGP(ScaleKernel(MaternKernel(1.5))).fit(x, heights.round().short(), progress=False)
    assert (model.predict(x) - heights).std() < 0.3


def wiggles(count):
    x = torch.rand(count, dtype=torch.float64, generator=torch.Generator().manual_seed(count))
    return x, (6 * x).sin() + 0.5 * (250 * x).sin()


def test_the_grid_is_refined_until_intervals_cover():
    (x, f), (test, truth) = wiggles(20_000), wiggles(2000)
    y = f + 0.05 * torch.randn(20_000, generator=torch.Generator().manual_seed(0))
    mean, std = GridGP(ScaleKernel(RBFKernel())).fit(x, y, progress=False).predict(test, True)
    assert 0.9 < ((mean - truth).abs() < 1.96 * std).double().mean() < 0.99 and std.median() < 0.006


@pytest.mark.parametrize("count", [300, 20_000])
def test_a_coarse_grid_is_named_with_a_size_that_mends_it(count):
    def fit(size):
        return GridGP(scaled(RBFKernel, 0.006), size, noise=0.0025).fit(*wiggles(count), steps=0)

    with pytest.warns(RuntimeWarning, match=r"grid_size=\[100\] is too coarse") as seen:
        fit(100)
    advised = int(str(seen[0].message).partition("Use grid_size=[")[2].partition("]")[0])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert 300 < advised < 3000 and fit(advised).grid_size == [advised]


@pytest.mark.parametrize(("apart", "warns"), [(4, False), (3000, True)])
def test_two_sites_are_mapped_even_if_no_grid_fits_in_memory(apart, warns):
    x, y = survey(800, 2, 0.01)
    x[::2] += apart
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        model = GridGP(matern(0.5), noise=0.01, max_direct=100).fit(x, y, steps=0)
        mean, std = model.predict(test := x[:20] + 0.02, return_std=True)
    assert bool(seen) == warns and all("fits in memory" in str(each.message) for each in seen)
    assert math.prod(model.grid_size) * 7**2 <= resolution.MOST_NUMBERS
    _, means, stds = dense(model.kernel, model.noise, "constant", x, y, test)
    assert ((mean - means).abs() < 0.1 * stds).all()
    assert_close(std, stds, rtol=0.01, atol=0)


@pytest.mark.full
@pytest.mark.parametrize(
    ("kernel", "noise", "solver"),
    [
        (scaled(RBFKernel, 0.04), 0.05, "Iterative"),
        (matern(0.5), 1.0, "TwoLevel"),
        (matern(0.2), 0.01, "ByNeighbours"),
        (matern(0.2, 0.5), 0.01, "ByNeighbours"),
    ],
)
def test_each_of_ten_thousand_deviations_is_within_5_percent(kernel, noise, solver):
    (x, y), side = survey(6000, 2, noise), torch.linspace(-0.05, 1.05, 100, dtype=torch.float64)
    models = [GridGP(kernel, noise=noise, max_direct=m).fit(x, y, steps=0) for m in (0, 6000)]
    stds = [model.predict(torch.cartesian_prod(side, side), True)[1] for model in models]
    assert [type(model._cache["posterior"]).__name__ for model in models] == [solver, "Exact"]
    assert_close(*stds, rtol=0.05, atol=0)
