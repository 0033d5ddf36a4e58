"""The grid kernel, against its base kernel and against exact predictions."""

import copy

import pytest
import torch
from support import assert_agree
from torch.testing import assert_close

from structops._testing.gp import exact_gp

gpytorch = pytest.importorskip("gpytorch")
from gpytorch import kernels  # noqa: E402
from gpytorch.kernels import LinearKernel, MaternKernel, RBFKernel, ScaleKernel  # noqa: E402

from structops.gp import GridInterpolationKernel  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:A not p.d.")
SQUARE = [(0, 1), (0, 1)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rbf(*lengthscales):
    return RBFKernel(ard_num_dims=len(lengthscales)).initialize(
        lengthscale=torch.tensor(lengthscales)
    )


@pytest.mark.parametrize(
    ("lengthscales", "size", "bounds"),
    [
        ((0.1, 0.5), 64, SQUARE),
        ((0.2, 0.2), [64, 48], SQUARE),
        ((0.3, 0.3), 64, [(0, 1), (-1, 2)]),
        ((0.01,), 1024, [(0, 1)]),
        ((0.5, 0.4, 0.9), [20, 24, 12], [(0, 1)] * 3),
        ((0.1, 0.5), [70, 30], None),
    ],
    ids=str,
)
def test_entries_and_their_gradients(lengthscales, size, bounds):
    base = ScaleKernel(rbf(*lengthscales)).initialize(outputscale=3.0)
    kernel = GridInterpolationKernel(base, size, len(lengthscales), bounds)
    x1, x2 = (torch.rand(count, len(lengthscales), requires_grad=True) for count in (40, 30))
    found, expected = kernel(x1, x2).to_dense(), base(x1, x2).to_dense()
    assert_close(found / 3, expected / 3, rtol=0, atol=1e-3)
    assert_close(kernel(x1, diag=True), torch.full((40,), 3.0), rtol=1e-3, atol=0)
    leaves = [x1, x2, *base.parameters()]
    assert_agree(*(torch.autograd.grad(K.square().sum(), leaves) for K in (found, expected)), 0.02)


def matern(lengthscale=0.6, **options):
    return MaternKernel(2.5, **options).initialize(lengthscale=lengthscale)


class Slanted(MaternKernel):
    def forward(self, x1, x2, **params):
        shear = x1.new_tensor([[1, 0.8], [0, 1]])
        return super().forward(x1 @ shear, x2 @ shear, **params)


STATIONARY = {
    "Matérn": (2, matern),
    "in 3-D, with ARD": (3, lambda: matern(torch.tensor([0.9, 1.5, 1.1]), ard_num_dims=3)),
    "a sum along the axes": (2, lambda: matern(active_dims=[0]) + matern(active_dims=[1])),
    "a product along the axes": (2, lambda: matern(active_dims=[0]) * matern(active_dims=[1])),
    "a product": (2, lambda: ScaleKernel(matern()) * kernels.RQKernel()),
    "one axis": (2, lambda: ScaleKernel(matern(active_dims=[1]))),
    "with a constant": (2, lambda: kernels.ConstantKernel() + matern()),
    "a batch": (2, lambda: matern(0.6 + torch.rand(3, 1, 1), batch_shape=torch.Size([3]))),
    "slanted": (2, lambda: Slanted(2.5).initialize(lengthscale=0.8)),
}


@pytest.mark.parametrize("far", [False, True])
@pytest.mark.parametrize("name", STATIONARY)
def test_any_stationary_kernel_is_itself(name, far):
    d, base = STATIONARY[name][0], STATIONARY[name][1]().double()
    kernel = GridInterpolationKernel(base, [40, 34] if d == 2 else 20, d).double()
    x1, x2 = (torch.rand(count, d, dtype=torch.float64) for count in (14, 11))
    kernel(x2).evaluate_kernel()
    if far:
        x1[:4] += torch.tensor([[300.0], [300], [-2], [0.5]])
        x1[4, 0], x2[0] = 40, x2[0] + 300
    leaves = [x1.requires_grad_(), x2.requires_grad_(), *base.parameters()]
    found, expected = kernel.eval()(x1, x2).to_dense(), base(x1, x2).to_dense()
    assert_close(found, expected, rtol=0, atol=1e-3)
    assert_agree(*(torch.autograd.grad(K.square().sum(), leaves) for K in (found, expected)), 0.02)
    assert_close(kernel(x1[5:], x2[1:]).to_dense(), found[..., 5:, 1:])
    assert_close(kernel(x1, diag=True), kernel(x1).to_dense().diagonal(dim1=-1, dim2=-2))


def test_batches_and_active_dims():
    base = RBFKernel(batch_shape=torch.Size([3])).initialize(lengthscale=0.3 + torch.rand(3, 1, 1))
    kernel, x = GridInterpolationKernel(base, 40, 2, active_dims=(2, 0)), torch.rand(2, 1, 9, 3)
    assert_close(kernel(x).to_dense(), base(x[..., [2, 0]]).to_dense(), rtol=0, atol=1e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_last_dimension_as_a_batch():
    base, x = rbf(0.3), torch.rand(9, 3)
    found = GridInterpolationKernel(base, 50, 1)(x, last_dim_is_batch=True).to_dense()
    assert_close(found, base(x.T[..., None]).to_dense(), rtol=0, atol=1e-3)


def models(count, d, base=None):
    x = torch.rand(count, d, dtype=torch.float64)
    y = (5 * x).sin().sum(1) + 0.2 * torch.randn_like(x[:, 0])
    base = base or rbf(*[0.3] * d)
    inner = GridInterpolationKernel(copy.deepcopy(base), 50, d)
    return [exact_gp(ScaleKernel(k), x, y, noise=0.04) for k in (inner, base)]


@pytest.mark.parametrize("d", [1, 2])
def test_predictions_near_and_far_are_exact_ones_whatever_their_company(d):
    ours, exact = (model.eval() for model in models(300, d))
    test = torch.tensor([0.5, 0.999, 1.05, -0.08, 1.5, -30.0, 1e6]).double()[:, None].repeat(1, d)
    together, expected = ours(test), exact(test)
    assert_close(
        [together.mean, together.stddev], [expected.mean, expected.stddev], rtol=0, atol=0.01
    )
    for i in range(len(test)):
        alone = ours(test[i, None])
        assert_close([alone.mean[0], alone.stddev[0]], [together.mean[i], together.stddev[i]])


@pytest.mark.parametrize("base", [None, matern], ids=["RBF", "Matérn"])
def test_a_training_step_with_the_preconditioner_follows_the_exact_one(base):
    results = []
    for model, direct in zip(models(1000, 2, base and base()), (0, 1000), strict=True):
        objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        with (
            gpytorch.settings.max_cholesky_size(direct),
            gpytorch.settings.min_preconditioning_size(0),
            gpytorch.settings.num_trace_samples(50),
            gpytorch.settings.cg_tolerance(1e-3),
        ):
            value = objective(model(*model.train_inputs), model.train_targets)
            gradients = torch.autograd.grad(value, list(model.parameters()))
        results.append(torch.cat([x.flatten() for x in (value, *gradients)]))
    assert_close(*results, rtol=0.02, atol=5e-3)


@pytest.mark.parametrize("fast", [False, True])
def test_variances_are_never_negative(fast):
    x = torch.rand(700, 1)
    kernel = ScaleKernel(GridInterpolationKernel(rbf(0.5), 30, 1)).initialize(outputscale=10.0)
    model = exact_gp(kernel, x, x[:, 0], noise=1e-3).eval()
    with torch.no_grad(), gpytorch.settings.fast_pred_var(fast):
        posterior = model(torch.linspace(0, 1, 300))
    assert (posterior.lazy_covariance_matrix.diagonal() > 0).all()
    # A prior that is too small stands in for rounding, which differs between machines.
    test = torch.rand(9, 1)
    prior, cross = 0.99 * kernel(test).to_dense(), kernel(test, x).evaluate_kernel()
    with torch.no_grad(), gpytorch.settings.fast_pred_var(fast):
        _, covariance = model.prediction_strategy.exact_prediction(test[:, 0], prior, cross)
    assert (covariance.diagonal() > 0).all()


def test_checkpoints_fantasies_and_new_data():
    ours, exact = (model.eval() for model in models(100, 1))
    test, x, y = (torch.tensor(v).double() for v in ([0.2, 1.3], [[1.2], [1.4]], [1.0, 2]))
    before, _ = ours(test).mean, exact(test)
    loaded = copy.deepcopy(ours)
    loaded.load_state_dict(ours.state_dict())
    assert_close(loaded(test).mean, before)
    fantasies = [model.get_fantasy_model(x, y)(test).mean for model in (ours, exact)]
    assert_close(*fantasies, rtol=0, atol=0.01)
    for model in (ours, exact):
        model.set_train_data(x, y, strict=False)
    assert_close(ours(test).mean, exact(test).mean, rtol=0, atol=0.01)


def test_a_stock_checkpoint_loads():
    stock = gpytorch.kernels.GridInterpolationKernel(rbf(0.2), 40, grid_bounds=[(0, 1)])
    ours, x = GridInterpolationKernel(rbf(0.9), 40, grid_bounds=[(5, 6)]), torch.rand(9)
    ours.load_state_dict(stock.state_dict())
    assert_close(ours(x).to_dense(), rbf(0.2)(x).to_dense(), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid_size": 3}, "grid_size must be at least 4 for cubic interpolation, got 3"),
        ({"grid_size": 2**40}, "grid_size must be at most"),
        ({"grid_size": 2**26, "grid_bounds": SQUARE * 2}, "grid_size must give at most"),
        ({"grid_bounds": SQUARE * 8}, "grid_bounds must have at most 10 dimensions"),
        ({"grid_bounds": None, "num_dims": 10**12}, "num_dims must be at most 10"),
        ({"grid_size": [9]}, "grid_size must be one number, or 2"),
        ({"grid_bounds": [(1, 0), (0, 1)]}, "grid_bounds must be"),
        ({"grid_bounds": (0, 1)}, "grid_bounds must be"),
        ({"grid_bounds": None}, "num_dims must be given"),
        ({"num_dims": 3}, "num_dims must be the number"),
        ({"base_kernel": rbf(1.0, 1, 1)}, "base_kernel must have ard_num_dims=2"),
        ({"base_kernel": LinearKernel()}, "base_kernel must be stationary"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        GridInterpolationKernel(
            **{"base_kernel": RBFKernel(), "grid_size": 9, "grid_bounds": SQUARE} | options
        )


def test_bad_inputs():
    bounded, free = (GridInterpolationKernel(RBFKernel(), 12, 2, b) for b in (SQUARE, None))
    for kernel, x, message in [
        (bounded, [[0.5, 2.0]], "between -0.1 and 1.1 on axis 1, got 2"),
        (free, [[torch.nan, 0]], "on axis 0, got nan"),
        (free, [[0.0, 0, 0]], r"shape \(..., count, 2\)"),
    ]:
        with pytest.raises(ValueError, match=f"^inputs must .*{message}"):
            kernel(torch.tensor(x)).to_dense()


def test_an_untrained_sum_of_kernels_takes_its_grid_from_the_training_inputs():
    x, test, means = torch.rand(200, 1).double(), torch.tensor([0.2, 0.5, 3.5]).double(), []
    for count in (2, 3):
        kernel = GridInterpolationKernel(rbf(0.1), 30, 1) + LinearKernel()
        means.append(exact_gp(kernel, x, (9 * x[:, 0]).sin()).eval()(test[:count]).mean[:2])
    assert_close(*means)


def test_the_mean_has_a_gradient_for_the_test_points_alone():
    ours, exact = (model.eval() for model in models(100, 1))
    test = torch.tensor([0.3, 0.6], dtype=torch.float64)
    assert not ours(test).mean.requires_grad
    test.requires_grad_()
    assert_agree(*(torch.autograd.grad(m(test).mean.sum(), test) for m in (ours, exact)), 0.01)
