"""Predictions with the grid kernel, against the dense exact GP in float64."""

import copy
import os
import pickle
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from support import assert_agree
from torch.testing import assert_close

gpytorch = pytest.importorskip("gpytorch")
from gpytorch import kernels, likelihoods, settings  # noqa: E402
from gpytorch.kernels import LinearKernel, MaternKernel, RBFKernel, ScaleKernel  # noqa: E402

from structops.gp import GridInterpolationKernel, conditioning, general  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:A not p.d.", "ignore:Sparse invariant", "ignore:Observation NaN"
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Model(gpytorch.models.ExactGP):
    def __init__(self, x, y, likelihood, kernel, network=None):
        super().__init__(x, y, likelihood)
        self.mean = gpytorch.means.ConstantMean().initialize(constant=0.3)
        self.kernel, self.network = kernel, network or torch.nn.Identity()

    def forward(self, x):
        x = self.network(x)
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def rbf(lengthscale=0.25, **options):
    return RBFKernel(**options).initialize(lengthscale=lengthscale)


def matern(lengthscale=0.5, **options):
    return MaternKernel(2.5, **options).initialize(lengthscale=lengthscale)


def scaled(grid, base=rbf):
    return ScaleKernel(grid(base())).initialize(outputscale=2.5)


def data(*shape, noise=0.01):
    x = torch.rand(*shape)
    return x, (5 * x).sin().sum(-1) + noise**0.5 * torch.randn(shape[:-1])


def pair(x, y, build=scaled, noise=0.01, size=60, dims=None, dtype=torch.float64, network=None):
    """The model on a grid, and the exact one in float64."""
    grid = partial(GridInterpolationKernel, grid_size=size, num_dims=dims or x.shape[-1])
    for wrap, own in ((grid, dtype), (lambda kernel: kernel, torch.float64)):
        if isinstance(noise, float):
            likelihood = likelihoods.GaussianLikelihood().initialize(noise=noise)
        else:
            likelihood = likelihoods.FixedNoiseGaussianLikelihood(noise)
        yield Model(x, y, likelihood, build(wrap), copy.deepcopy(network)).to(own).eval()


def densely():
    return settings.max_cholesky_size(10**4)


def assert_near(found, mean, covariance):
    """Variances within 5%, covariances within 5% of the deviations, means within 10% of one."""
    lazy, variance = found.lazy_covariance_matrix, covariance.diagonal(dim1=-1, dim2=-2)
    assert_close(lazy.diagonal().double(), variance, rtol=0.05, atol=0)
    deviation = variance.sqrt()
    assert ((found.mean - mean) / deviation).abs().max() < 0.1
    errors = (lazy.to_dense() - covariance) / deviation[..., None] / deviation[..., None, :]
    assert errors.abs().max() < 0.05


@torch.no_grad()
def assert_same(ours, exact, test):
    with densely(), settings.fast_pred_var(False):
        expected = exact(test.double())
        mean, covariance = expected.mean, expected.covariance_matrix
    assert_near(ours(test.to(ours.train_targets)), mean, covariance)


def around(count, d):
    """Most among the data, some beyond the grid, and one far away."""
    return torch.cat([torch.rand(count, d), 1.6 * torch.rand(12, d) - 0.3, torch.full((1, d), 90)])


ROUTES = {  # the solver: points, the kernel, and how many points or modes may be factored
    "ByPoints": (120, matern, 4096),
    "Direct": (900, rbf, 4096),
    "Iterative": (900, rbf, 20),
    "TwoLevel": (900, matern, 20),
}


@pytest.fixture(params=ROUTES)
def route(request, monkeypatch):
    count, base, most = ROUTES[request.param]
    monkeypatch.setattr(conditioning, "MOST_DENSE", most)
    noise = 0.02 + 0.1 * torch.rand(count)
    ours, exact = pair(*data(count, 2), partial(scaled, base=base), noise, [36, 32])
    assert_same(ours, exact, torch.rand(2, 2))
    assert (
        type(ours.prediction_strategy.process.models.members[()].solver).__name__ == request.param
    )
    return ours, exact


def test_every_solver_with_a_noise_for_each_point(route):
    assert_same(*route, around(130, 2))
    test, found = around(3, 2).double().view(4, 4, 2).requires_grad_(), []
    for model in route:
        with densely():
            posterior = model(test)
            parts = posterior.mean, posterior.variance.log(), posterior.covariance_matrix
            found.append([torch.autograd.grad(p.sum(), test, retain_graph=True)[0] for p in parts])
    assert_agree(*found, 0.05)


def test_samples_of_every_solver_and_of_its_fantasy(route):
    (x, y), noise, test = data(3, 2), torch.full((3,), 0.01).double(), torch.rand(5, 2).double()
    with densely(), torch.no_grad():
        fantasies = [m.get_fantasy_model(x.double(), y.double(), noise=noise) for m in route]
        for ours, exact in (route, fantasies):
            test[0] = x[0]
            with settings.fast_pred_samples():
                draws = ours(test).sample(torch.Size([1000]))
            expected = exact(test)
            white = torch.linalg.solve(expected.scale_tril, (draws - expected.mean).T)
            assert_close(white @ white.T / 1000, torch.eye(5).double(), rtol=0, atol=0.18)


@pytest.mark.parametrize(
    "setting", [nullcontext, settings.fast_pred_var, settings.fast_pred_samples]
)
@pytest.mark.parametrize(("count", "noise"), [(5, 0.1), (200, 2e-4), (1200, 2e-4)])
def test_float32_under_each_setting(count, noise, setting):
    models = pair(*data(count, 1, noise=noise), noise=noise, size=200, dtype=torch.float32)
    with setting():
        assert_same(*models, around(30, 1))


@pytest.mark.parametrize("d", [1, 2])
def test_a_hundred_thousand_points_and_ten_thousand_variances(d):
    """The points repeat, so the exact GP on their averages is the same."""
    x, repeats, noise = torch.rand(500, d), 200, 1e-3
    y = (5 * x).sin().sum(1) + noise**0.5 * torch.randn(repeats, 500)
    build = partial(scaled, base=partial(rbf, 0.4))
    ours, _ = pair(x.repeat(repeats, 1), y.flatten(), build, noise, 120, dtype=torch.float32)
    with settings.min_fixed_noise(0, 0):
        _, exact = pair(x, y.double().mean(0), build, torch.full((500,), noise / repeats))
    assert_same(ours, exact, torch.rand(40, d))
    with torch.no_grad(), settings.min_variance(0):
        posterior = ours(torch.rand(10_000, d))
        assert (ours.likelihood(posterior).variance > posterior.variance).all()
        assert posterior.sample().shape == (10_000,)
    assert "_precise" not in vars(posterior.lazy_covariance_matrix)


def test_batches_of_models_and_of_test_points():
    def build(grid):
        base = matern(torch.tensor([0.5, 0.7, 0.9]).view(3, 1, 1), batch_shape=torch.Size([3]))
        outer = ScaleKernel(grid(base), batch_shape=torch.Size([2, 3]))
        return outer.initialize(outputscale=torch.arange(1.0, 7).view(2, 3))

    x, y = data(2, 3, 30, 2)
    ours, exact = pair(x, y, build, size=36)
    for batch in ((), (3,), (4, 1, 1)):
        assert_same(ours, exact, 1.3 * torch.rand(*batch, 5, 2))
    assert ours.prediction_strategy.process
    with settings.fast_pred_samples():
        assert ours(x[0, 0, :7].double()).sample(torch.Size([4])).shape == (4, 2, 3, 7)


def test_a_network_before_the_kernel():
    network = torch.nn.Sequential(torch.nn.Linear(6, 2), torch.nn.Tanh())
    ours, exact = pair(*data(100, 6), dims=2, size=90, network=network)
    assert_same(ours, exact, around(9, 6))
    assert ours.prediction_strategy.process


def on_axis(grid, a):
    kernel = grid(rbf())
    kernel.active_dims = torch.tensor([a])
    return ScaleKernel(kernel)


COMPOSITES = {
    "first in a sum": lambda grid: on_axis(grid, 0) + LinearKernel(),
    "last in a sum": lambda grid: matern() + on_axis(grid, 1),
    "in a product": lambda grid: ScaleKernel(matern(active_dims=[1]) * on_axis(grid, 0)),
    "twice, nested": lambda grid: on_axis(grid, 0) + on_axis(grid, 1) * kernels.ConstantKernel(),
    "twice in a product": lambda grid: on_axis(grid, 0) * on_axis(grid, 1),
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_in_sums_and_products_the_grid_follows_the_data(name):
    x, y = data(900, 2)
    ours, exact = pair(50 * x[:50], y[:50], COMPOSITES[name], dims=1)
    ours.train()(*ours.train_inputs).covariance_matrix  # noqa: B018
    ours.eval()(x[:3].double())
    for model in (ours, exact):
        model.set_train_data(x.double(), y.double(), strict=False)
    test = around(9, 2).double()
    assert_same(ours, exact, test)
    alone, together = ours(test[:1]), ours(test)
    assert_close(
        [alone.mean, alone.stddev], [together.mean[:1], together.stddev[:1]], rtol=0.01, atol=0
    )
    more = [t.double() for t in data(3, 2)]
    with densely():
        fantasies = [model.get_fantasy_model(*more) for model in (ours, exact)]
    assert_same(*fantasies, test)


@pytest.mark.parametrize("most", [4096, 50], ids=["factored", "iterative"])
def test_the_general_formula_in_float32_and_its_gradients(most, monkeypatch):
    monkeypatch.setattr(general, "MOST_DENSE", most)
    build = COMPOSITES["first in a sum"]
    ours, exact = pair(*data(900, 2, noise=1e-3), build, 1e-3, 150, 1, torch.float32)
    assert_same(ours, exact, torch.rand(3, 5, 2))
    found, points = [], torch.rand(4, 2)
    for model in (ours, exact):
        test = points.to(model.train_targets).requires_grad_()
        with settings.detach_test_caches(False), densely():
            model.prediction_strategy = None
            posterior = model(test)
            total = (posterior.mean + posterior.lazy_covariance_matrix.diagonal().log()).sum()
            leaves = test, model.likelihood.raw_noise, model.kernel.kernels[0].raw_outputscale
            found.append([g.float() for g in torch.autograd.grad(total, leaves)])
    assert_agree(*found, 0.02)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_additive_structure_and_four_dimensions():
    def additive(grid):
        return kernels.AdditiveStructureKernel(scaled(grid), 3)

    assert_same(*pair(*data(900, 3), additive, dims=1, dtype=torch.float32), around(9, 3))
    smooth = partial(scaled, base=partial(rbf, 2.0))
    assert_same(*pair(*data(40, 4, noise=0.1), smooth, 0.1, 12), torch.rand(5, 4))


class Multitask(Model):
    def forward(self, x):
        mean = 0 * x.expand(-1, 2)
        return gpytorch.distributions.MultitaskMultivariateNormal(mean, self.kernel(x))


def test_several_tasks():
    (x, y), test, found = data(450, 1), torch.rand(9, 1).double(), []
    for base in (GridInterpolationKernel(rbf(), 60, 1), rbf()):
        torch.manual_seed(1)
        likelihood = likelihoods.MultitaskGaussianLikelihood(2, has_task_noise=False)
        parts = likelihood.initialize(noise=0.01), kernels.MultitaskKernel(base, 2)
        model = Multitask(x, torch.stack([y, -y], 1), *parts).double().eval()
        with torch.no_grad(), densely() if found else nullcontext():
            found.append([model(test).mean, model(test).variance])
    assert_agree(*found, 0.01)


@pytest.mark.parametrize("build", [scaled, COMPOSITES["last in a sum"]], ids=["alone", "in a sum"])
@pytest.mark.parametrize("count", [40, 600])
def test_missing_targets(count, build):
    (x, y), dims = data(count, 2), 2 if build is scaled else 1
    ours, _ = pair(x, y.index_fill(0, torch.arange(9), torch.nan), build, dims=dims)
    _, exact = pair(x[9:], y[9:], build)
    with pytest.raises(ValueError, match=r"^train_targets must be finite, or NaN under .*got nan"):
        ours(x[:2].double())
    for policy in ("mask", "fill"):
        with settings.observation_nan_policy(policy):
            assert_same(ours.train().eval(), exact, x[:20])


@pytest.mark.parametrize("shared", [True, False], ids=["shared points", "own points"])
def test_batches_of_fantasies_and_their_gradients(shared):
    test, found = around(3, 2).double(), []
    x = (1.3 * torch.rand(*(() if shared else (4,)), 3, 2, 2)).double().requires_grad_()
    y = torch.randn(4, 3, 2).double().requires_grad_()
    for model in pair(*data(50, 2)):
        model(test)
        with settings.detach_test_caches(False):
            posterior = model.get_fantasy_model(x, y / 10)(test)
        parts = posterior.mean, posterior.variance
        found.append([*parts, *torch.autograd.grad(sum(parts).sum(), (x, y))])
    assert_agree(*found, 0.02)


def test_a_long_run_of_fantasies():
    x, y = (t.double() for t in data(400, 1))
    x[-10:] += 1
    (ours, _), (_, exact), test = pair(x[:100], y[:100]), pair(x, y, size=100), around(9, 1)
    ours(test.double())
    for more in zip(x[100:].split(10), y[100:].split(10), strict=True):
        ours = ours.get_fantasy_model(*more)
    assert len(ours.prediction_strategy.process.added.x) < 128
    assert_same(ours, exact, test)
    for _ in range(2):  # the caches hold no graph
        ours(test.double().requires_grad_()).variance.sum().backward()


def test_no_cache_outlives_its_model():
    (ours, exact), test = pair(*data(60, 1)), around(5, 1)
    assert_same(ours, exact, test)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_same(twin, exact, test)
    for model in (ours, exact):
        model.train().kernel.outputscale = 0.2
    assert_same(ours.eval(), exact.eval(), test)
    for model in (ours, exact):
        model.load_state_dict(model.state_dict() | {"mean.raw_constant": torch.tensor(4.0)})
    assert_same(ours, exact, test)


def test_settings_that_skip_work():
    (ours, exact), test = pair(*data(60, 1)), around(5, 1)
    with settings.lazily_evaluate_kernels(False):
        assert_same(ours, exact, test)
    with settings.skip_posterior_variances():
        assert not ours(test.double()).covariance_matrix.any()
    with settings.prior_mode():
        assert_close(
            ours(test.double()).variance, torch.full((18,), 2.5).double(), rtol=1e-3, atol=0
        )
    assert ours(test[:0].double()).variance.shape == (0,)


def test_the_posterior_is_a_whole_distribution():
    test, found = torch.linspace(0, 1.5, 6).double(), []
    for model in pair(*data(60, 1)):
        posterior, white = model(test), torch.linspace(-1, 1, 6).double()
        observed = model.likelihood(posterior)
        found.append([observed.log_prob((5 * test).sin()), posterior.rsample(base_samples=white)])
        found[-1] += [posterior[1:3].variance, (posterior * 2).expand([2]).covariance_matrix]
    assert_agree(*found, 0.01)


def acquisitions():
    from botorch import acquisition, models, sampling

    (x, y), found = (t.double() for t in data(25, 2)), []
    points = torch.rand(6, 9, 2).double().requires_grad_()
    for base in (GridInterpolationKernel(matern(), 50, grid_bounds=[(0, 1)] * 2), matern()):
        model = models.SingleTaskGP(x, y[:, None], covar_module=ScaleKernel(base)).eval()
        sampler = partial(sampling.SobolQMCNormalSampler, torch.Size([8]), seed=0)
        functions = {
            1: acquisition.ExpectedImprovement(model, y.median()),
            2: acquisition.qNoisyExpectedImprovement(
                model, x[y < 0.5], sampler(), prune_baseline=False
            ),
            9: acquisition.qKnowledgeGradient(model, 8, sampler()),
        }
        values = [function(points[:, :q]) for q, function in functions.items()]
        found.append([*values, *(torch.autograd.grad(v.sum(), points)[0] for v in values)])
    for ours, exact in zip(*found, strict=True):
        assert exact.abs().max() > 0.01
        assert_close(ours, exact, rtol=0, atol=0.02 * exact.abs().max().item())


def test_botorch_ei_qnei_and_kg():
    """In a process of its own, since importing BoTorch changes GPyTorch's settings."""
    if not find_spec("botorch"):
        pytest.skip("needs BoTorch")
    path = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, __file__], check=True, env=os.environ | {"PYTHONPATH": path})


if __name__ == "__main__":
    torch.manual_seed(0)
    acquisitions()
