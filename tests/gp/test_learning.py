"""The hyperparameter search, against scikit-learn and against its own promises."""

import copy
import math
import warnings
from functools import cache

import numpy as np
import pytest
import torch
from torch.testing import assert_close

gpytorch = pytest.importorskip("gpytorch")

from gpytorch.constraints import GreaterThan, Interval, LessThan  # noqa: E402
from gpytorch.kernels import (  # noqa: E402
    ConstantKernel,
    CosineKernel,
    MaternKernel,
    PeriodicKernel,
    RBFKernel,
    RQKernel,
    ScaleKernel,
    SpectralMixtureKernel,
)
from linear_operator.utils.warnings import NumericalWarning  # noqa: E402

from structops.gp import GridGP  # noqa: E402
from structops.gp.learning import Search, pilot  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::linear_operator.utils.warnings.NumericalWarning")


def fit(kernel, x, y, **options):
    return GridGP(kernel, mean="zero", **options).fit(x, y, progress=False)


def reference_optimum(kernel, x, y, restarts=0):
    process = pytest.importorskip("sklearn.gaussian_process")
    model = process.GaussianProcessRegressor(
        kernel, alpha=0, n_restarts_optimizer=restarts, random_state=0
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return model.fit(x, y).log_marginal_likelihood_value_


def seeded_problem(seed):
    """Our kernel with nothing set, scikit-learn's at the truth, and a draw in arbitrary units."""
    sk = pytest.importorskip("sklearn.gaussian_process.kernels")
    random = np.random.default_rng(seed)
    kind = ["rbf", "matern", "rq", "sum", "periodic", "ard", "rough"][seed % 7]
    dims = 1 if kind == "periodic" else max(1 + seed % 3, 2 * (kind == "ard"))
    extent, unit = 10 ** random.uniform(-3, 4, 2)
    length = extent * random.uniform(0.1, 0.3)
    sides = 10 ** random.uniform(-2, 2, dims) if kind == "ard" else np.ones(dims)
    lengths, wide = length * sides * random.uniform(1, 3, dims), (1e-12, 1e12)

    def scale(share):
        return sk.ConstantKernel(share * unit**2, (1e-8 * unit**2, 1e5 * unit**2))

    ours, theirs = {
        "rbf": (RBFKernel(), sk.RBF(length, wide)),
        "matern": (MaternKernel(1.5), sk.Matern(length, wide, 1.5)),
        "rough": (MaternKernel(0.5), sk.Matern(length, wide, 0.5)),
        "rq": (RQKernel(), sk.RationalQuadratic(length, 0.7, wide)),
        "sum": (RBFKernel(), sk.RBF(2 * length, wide)),
        "periodic": (PeriodicKernel(), sk.ExpSineSquared(1.2, length / 2, wide, wide)),
        "ard": (MaternKernel(2.5, ard_num_dims=dims), sk.Matern(lengths, wide, 2.5)),
    }[kind]
    ours, theirs = ScaleKernel(ours), scale(1) * theirs
    if kind == "sum":
        ours += ScaleKernel(MaternKernel(1.5))
        theirs += scale(0.2) * sk.Matern(length / 3, wide, 1.5)
    noise = unit**2 * 10 ** random.uniform(-3, -0.7)
    theirs += sk.WhiteKernel(noise, (1e-5 * unit**2, 1e3 * unit**2))
    x = extent * sides * random.uniform(size=(120, dims))
    return ours, theirs, x, np.linalg.cholesky(theirs(x)) @ random.normal(size=len(x))


@pytest.mark.parametrize("seed", range(20))
def test_optimum_is_as_high_as_scikit_learns_from_the_truth(seed):
    ours, theirs, x, y = seeded_problem(seed)
    model = fit(ours, torch.tensor(x), torch.tensor(y))
    assert model.log_marginal_likelihood() >= reference_optimum(theirs, x, y) - 0.01


def mauna_loa():
    """Monthly means, with the kernel and the starts of scikit-learn's example."""
    sk = pytest.importorskip("sklearn.gaussian_process.kernels")
    record = pytest.importorskip("statsmodels.datasets.co2").load().data["co2"]
    record = record.resample("MS").mean().dropna()
    x = (record.index.year + record.index.month / 12).to_numpy()[:, None]
    cycle = sk.ExpSineSquared(1.0, 1.0, periodicity_bounds="fixed")
    theirs = (
        50.0**2 * sk.RBF(50.0)
        + 2.0**2 * sk.RBF(100.0) * cycle
        + 0.5**2 * sk.RationalQuadratic(1.0, 1.0)
        + 0.1**2 * sk.RBF(0.1)
        + sk.WhiteKernel(0.1**2, (1e-5, 1e5))
    )

    def rbf(length):
        return RBFKernel().initialize(lengthscale=length)

    season = PeriodicKernel().initialize(lengthscale=1.0, period_length=1.0)
    terms = [rbf(50.0), rbf(100.0) * season, RQKernel().initialize(lengthscale=1.0, alpha=1.0)]
    pairs = zip([*terms, rbf(0.1)], [50.0, 2.0, 0.5, 0.1], strict=True)
    terms = [ScaleKernel(term).initialize(outputscale=size**2) for term, size in pairs]
    ours = gpytorch.kernels.AdditiveKernel(*terms)
    return ours, season, theirs, x, (record - record.mean()).to_numpy()


@pytest.mark.full
@pytest.mark.parametrize("learn_period", [False, True])
def test_mauna_loa(learn_period):
    ours, season, theirs, x, y = mauna_loa()
    season.raw_period_length.requires_grad_(learn_period)
    model = fit(ours, torch.tensor(x), torch.tensor(y), noise=0.1**2)
    assert model.log_marginal_likelihood() >= reference_optimum(theirs, x, y) - 0.01
    assert abs(season.period_length - 1) < 1e-3


def waves(count=100, dims=1, noise=0.1, seed=0):
    source = torch.Generator().manual_seed(seed)
    x = torch.rand(count, dims, generator=source, dtype=torch.float64)
    y = (5 * x.sum(1)).sin() + (40 * x[:, 0]).sin() / 2
    return x, y + noise * torch.randn(count, generator=source, dtype=torch.float64)


def dense(x, y):
    def likelihood(kernel, noise):
        covariance = kernel(x - x[0]).to_dense() + noise * torch.eye(len(x)).to(x)
        factor, failed = torch.linalg.cholesky_ex(covariance)
        if failed:
            raise ValueError("not positive definite")
        return torch.distributions.MultivariateNormal(0 * y, scale_tril=factor).log_prob(y), 0.0

    return likelihood


def searching(kernel, x, y, size=512, progress=False):
    """A search that has not begun, and the likelihood of its pilot."""
    chosen, raw_noise = pilot(x, size), torch.nn.Parameter(x.new_zeros(()))
    summary = x.amax(0) - x.amin(0), y.square().mean().item(), len(x)
    search = Search(kernel, raw_noise, False, x[chosen], y[chosen], *summary, 500, progress)
    return search, dense(x[chosen], y[chosen])


def searched(kernel, x, y, size=512, likelihood=None):
    search, cheap = searching(kernel, x, y, size)
    with search:
        search.explore(cheap)
        search.climb(likelihood or dense(x, y))
    return search.current()


KERNELS = {
    "isotropic": lambda: ScaleKernel(MaternKernel(1.5)),
    "ard": lambda: ScaleKernel(RQKernel(ard_num_dims=2)),
    "nested": lambda: ScaleKernel(
        ScaleKernel(RBFKernel(active_dims=[0])) * ScaleKernel(MaternKernel(active_dims=[1]))
    ),
    "cosine": lambda: (
        ScaleKernel(RBFKernel(ard_num_dims=2))
        + ConstantKernel() * CosineKernel(active_dims=[0])
        + ConstantKernel()
    ),
    "spectral": lambda: SpectralMixtureKernel(2, ard_num_dims=2),
}


def heavy(name, *marks):
    return pytest.param(name, marks=[pytest.mark.full, *marks])


CHAOTIC = pytest.mark.xfail(reason="rounding decides which of many maxima is reached", strict=False)


@pytest.mark.parametrize(
    "name", ["isotropic", "ard", "nested", heavy("cosine"), heavy("spectral", CHAOTIC)]
)
def test_units_rescale_the_answer(name):
    x, y = waves(80, 2)
    kernel, noise = searched(KERNELS[name](), x, y)
    for sides, unit in [([1e4, 1e-3], 1e-6), ([1e-9, 1e7], 1e25), ([7.0, 1e20], 1e-25)]:
        moved = x * x.new_tensor(sides[:1] if name == "isotropic" else sides)
        learned = KERNELS[name]()
        _, other = searched(learned, moved + 100 * moved[0], y * unit)
        found = learned.double()(moved).to_dense() / unit**2
        assert_close(found, kernel(x).to_dense(), rtol=1e-4, atol=1e-4)
        assert_close(other / unit**2, noise, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("unit", "dtype"), [(1e-6, torch.float32), (1e-25, torch.float64), (1e25, torch.float64)]
)
def test_kernel_keeps_its_dtype_if_the_values_survive(unit, dtype):
    x, y = waves(40)
    kernel = fit(ScaleKernel(RBFKernel()), x, y * unit).kernel
    assert {p.dtype for p in kernel.parameters()} == {dtype}
    assert 0.01 < kernel.outputscale.item() / unit**2 < 100


def test_values_left_from_other_units_do_no_harm():
    x, y = waves()
    kernel = ScaleKernel(RBFKernel()) + ScaleKernel(PeriodicKernel())
    first = fit(kernel, x, y).log_marginal_likelihood().item()
    second = fit(kernel, 1e7 * x, 1e-5 * y).log_marginal_likelihood().item()
    assert second + len(y) * math.log(1e-5) > first - 0.01


@cache
def fitted_beside_a_trend(period, free):
    x = torch.linspace(1958, 1995, 200, dtype=torch.float64)[:, None]
    t = x[:, 0] - 1977
    y = 1.3 * t + 0.012 * t**2 + 3 * (2 * math.pi * t).sin()
    y += 0.3 * torch.randn(200, generator=torch.Generator().manual_seed(0))
    cycle = PeriodicKernel().initialize(**{"period_length": period} if period else {})
    cycle.raw_period_length.requires_grad_(free)
    trend = ScaleKernel(RBFKernel().initialize(lengthscale=30.0))
    return cycle, fit(trend + ScaleKernel(cycle), x, y).log_marginal_likelihood()


@pytest.mark.parametrize("start", [1.0, 1.03, None])
def test_period_beside_a_trend(start):
    cycle, likelihood = fitted_beside_a_trend(start, True)
    assert abs(cycle.period_length - 1) < 1e-3
    assert likelihood > fitted_beside_a_trend(1.0, False)[1] - 0.01


@pytest.mark.parametrize(
    ("constraint", "wanted"),
    [
        (Interval(0.3, 2.0), 0.3),
        (GreaterThan(0.3), 0.3),
        (LessThan(0.02), 0.02),
        (GreaterThan(0.3, transform=None, initial_value=1.0), 0.3),
    ],
)
def test_constraint_binds(constraint, wanted):
    x, _ = waves()
    y = (15 * x[:, 0]).sin() + 0.1 * torch.randn(100, generator=torch.Generator().manual_seed(0))
    base = RBFKernel(lengthscale_constraint=constraint)
    model = GridGP(base, mean="zero", noise=0.01)
    model.raw_noise.requires_grad_(False)
    model.fit(x, y, progress=False)
    assert constraint.check(base.lengthscale)
    assert base.lengthscale.item() == pytest.approx(wanted, rel=1e-4)
    assert model.noise.item() == pytest.approx(0.01)


class Custom(gpytorch.kernels.Kernel):
    def __init__(self):
        super().__init__()
        self.log_rate = torch.nn.Parameter(torch.tensor(0.0))
        self.amplitude = torch.nn.Parameter(torch.tensor(-1.0))
        self.unused = torch.nn.Parameter(torch.ones(2))

    def forward(self, x1, x2, **params):
        squares = (x1[:, None] - x2).square().sum(-1)
        return self.amplitude**2 * (-squares * self.log_rate.exp()).exp()


def with_priors():
    base = MaternKernel(lengthscale_prior=gpytorch.priors.LogNormalPrior(0.0, 0.05))
    return ScaleKernel(base, outputscale_prior=gpytorch.priors.GammaPrior(2.0, 0.15))


def with_shared():
    first, second = RBFKernel(), MaternKernel(0.5)
    second.raw_lengthscale = first.raw_lengthscale
    return ScaleKernel(first) + ScaleKernel(second)


def with_frozen():
    return ScaleKernel(RBFKernel().initialize(lengthscale=0.1).requires_grad_(False))


@pytest.mark.parametrize("make", [Custom, with_priors, with_shared, with_frozen])
def test_gradient_vanishes_and_frozen_parameters_stay(make):
    x, y = waves()
    kernel = make().double()
    before = copy.deepcopy(kernel)
    _, noise = searched(kernel, x, y)
    total = dense(x, y)(kernel, noise)[0]
    for _, module, prior, value_of, _ in kernel.named_priors():
        total = total + prior.log_prob(value_of(module)).sum()
    total.backward()
    for now, then in zip(kernel.parameters(), before.parameters(), strict=True):
        assert now.equal(then) if now.grad is None else now.grad.abs().max() < 1e-2


def test_nothing_free():
    model = GridGP(RBFKernel().requires_grad_(False), mean="zero")
    model.raw_noise.requires_grad_(False)
    model.fit(*waves(), progress=False)
    assert model.kernel.raw_lengthscale == 0 and model.noise.item() == pytest.approx(0.1)


@pytest.mark.parametrize("name", ["ard", heavy("cosine"), heavy("spectral")])
@pytest.mark.parametrize("case", ["one", "two", "zero", "constant", "flat", "same", "noiseless"])
def test_degenerate_data_give_finite_values(name, case):
    x, y = waves(30, 2)
    x, y = {
        "one": (x[:1], y[:1]),
        "two": (x[:2], y[:2]),
        "zero": (x, 0 * y),
        "constant": (x, 0 * y + 3),
        "flat": (x * torch.tensor([0, 1]), y),
        "same": (0 * x, y),
        "noiseless": (x, x[:, 0].sin()),
    }[case]
    kernel = KERNELS[name]()
    twin, noise = searched(kernel, x, y)
    assert all(p.isfinite().all() for p in kernel.parameters())
    assert dense(x, y)(twin, noise)[0].isfinite() and noise > 0.99e-6 * y.square().mean()


@pytest.mark.parametrize(
    ("mode", "unit"), [(torch.no_grad, 1), (torch.inference_mode, 1), (torch.inference_mode, 1e25)]
)
def test_modes_gradients_and_random_state(mode, unit):
    x, y = waves(40, 2)
    y = unit * y
    wanted, _ = searched(ScaleKernel(RBFKernel(active_dims=[1])), x, y)
    state = torch.get_rng_state()
    with mode():
        kernel = ScaleKernel(RBFKernel(active_dims=[1]))
        searched(kernel, x, y)
        assert_close(kernel.double()(x).to_dense(), wanted(x).to_dense(), rtol=1e-4, atol=1e-6)
    assert all(p.grad is None for p in kernel.parameters())
    assert state.equal(torch.get_rng_state())


def test_too_few_steps_warn():
    model = GridGP(ScaleKernel(RBFKernel()) + ScaleKernel(RQKernel()), mean="zero")
    with pytest.warns(NumericalWarning, match="more `steps`"):
        model.fit(*waves(noise=0.01), steps=1, progress=False)


def test_interruption_keeps_the_best_point(capsys):
    def interrupt(kernel, noise):
        raise KeyboardInterrupt

    kernel = ScaleKernel(RBFKernel())
    search, cheap = searching(kernel, *waves(), progress=True)
    with pytest.raises(KeyboardInterrupt), search:
        search.explore(cheap)
        search.climb(interrupt)
    assert_close(kernel.outputscale, search.current()[0].outputscale.float())
    assert kernel.raw_outputscale != 0 and "Fitting" in capsys.readouterr().err


@pytest.mark.parametrize("stage", ["explore", "climb"])
def test_likelihood_that_always_fails_changes_nothing(stage):
    def fail(kernel, noise):
        raise ValueError("no factor")

    kernel = ScaleKernel(RBFKernel())
    search, cheap = searching(kernel, *waves())
    with pytest.raises(ValueError, match="no factor"), search:
        search.explore(fail if stage == "explore" else cheap)
        search.climb(fail)
    assert not any(p.any() for p in kernel.parameters())


@pytest.mark.parametrize("raises", [False, True])
def test_bad_steps_are_taken_back(raises):
    x, y = waves(200)
    exact, calls = dense(x, y), []

    def unreliable(kernel, noise):
        calls.append(noise)
        if raises and len(calls) % 3 == 0:
            raise ValueError("no factor")
        return exact(kernel, noise)[0] * (1 if len(calls) % 3 else math.nan), 0.0

    wanted = searched(ScaleKernel(MaternKernel()), x, y)
    found = searched(ScaleKernel(MaternKernel()), x, y, 64, unreliable)
    assert exact(*found)[0] > exact(*wanted)[0] - 0.01


@pytest.mark.parametrize("seed", range(4))
def test_estimated_likelihood_is_climbed_by_its_gradient(seed):
    x, y = waves(400, 2, noise=0.4, seed=seed)
    exact, source, calls = dense(x, y), torch.Generator().manual_seed(seed), []

    def estimate(kernel, noise):
        calls.append(noise)
        jump, tilt = torch.randn(2, generator=source)
        wobble = tilt * math.sqrt(len(x) / 2) / 3 * (noise.log() - noise.log().detach())
        return exact(kernel, noise)[0] + 15 * jump + wobble, 15.0

    wanted = searched(ScaleKernel(MaternKernel(1.5)), x, y, 64)
    found = searched(ScaleKernel(MaternKernel(1.5)), x, y, 64, estimate)
    assert exact(*found)[0] > exact(*wanted)[0] - 1
    assert len(calls) <= 25


@pytest.mark.parametrize("seed", range(3))
def test_signal_that_the_pilot_misses_is_found(seed):
    x, y = waves(500, noise=3.0, seed=seed)
    exact, kernel = dense(x, y), ScaleKernel(RBFKernel())
    known = copy.deepcopy(kernel).initialize(outputscale=0.6, **{"base_kernel.lengthscale": 0.15})
    found = searched(kernel, x, y, 32)
    assert exact(*found)[0] > exact(known.double(), 9.0)[0]


@pytest.mark.parametrize("count", [512, 513, 10_000, 1_000_000])
def test_pilot_of_a_lattice_ignores_units_and_has_neighbours(count):
    x, side = torch.arange(count, dtype=torch.float64), math.isqrt(count)
    x = torch.stack([x // side, x % side, 0 * x], 1)
    chosen = pilot(x)
    assert len(chosen.unique()) == 512
    assert chosen.equal(pilot(5e5 + x * x.new_tensor([0.1, 1e3, 1])))
    assert (chosen.diff() < 4).sum() > 50 and chosen.diff().max() < count / 20
