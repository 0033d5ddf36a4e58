"""GridGP against an exact Gaussian process, by each of its solvers."""

import copy
import io
import math
import pickle

import pytest
import torch
from support import assert_agree, kernels_run_by, needs_gpu, python
from torch.testing import assert_close

gpytorch = pytest.importorskip("gpytorch")
from gpytorch.kernels import MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel  # noqa: E402

from structops.gp import GridGP  # noqa: E402


def data(count, d, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.rand(count, d, dtype=torch.float64, generator=generator)
    return x, (6 * x).sin().sum(1) + 0.3 * torch.randn(count, dtype=x.dtype, generator=generator)


def scaled(kind, lengthscale, **options):
    return ScaleKernel(kind(**options).initialize(lengthscale=lengthscale)).initialize(
        outputscale=1.5
    )


def small(**options):
    return GridGP(scaled(RBFKernel, 0.2), [20, 24], [(0, 1), (-0.5, 1)], **options)


@pytest.mark.parametrize(
    ("kernel", "size", "options"),
    [
        (scaled(RBFKernel, 0.05), [401], {}),
        (scaled(MaternKernel, 0.2, nu=1.5), [600], {}),
        (scaled(PeriodicKernel, 1.0), [200], {}),
        (scaled(PeriodicKernel, 1.0), [200], {"max_direct": 0}),
        (scaled(PeriodicKernel, 2.0), [70, 60], {}),
        (scaled(RBFKernel, 0.05), [5000], {}),
        (scaled(MaternKernel, 0.1), [3000], {"max_direct": 0}),
        (scaled(RBFKernel, torch.tensor([0.1, 0.3]), ard_num_dims=2), [90, 50], {}),
        (scaled(RBFKernel, 0.15), [60, 60], {"max_direct": 0}),
        (scaled(RBFKernel, 0.6), [14, 15, 16], {}),
    ],
    ids=[
        "1-D",
        "Matérn",
        "periodic",
        "periodic iterative",
        "periodic 2-D",
        "long",
        "long iterative",
        "2-D",
        "2-D iterative",
        "3-D",
    ],
)
def test_it_matches_an_exact_gp_to_one_percent(kernel, size, options):
    (x, y), (test, _) = data(2000, len(size)), data(30, len(size), seed=1)
    model = GridGP(kernel, size, [(0, 1)] * len(size), noise=0.2, **options).fit(x, y, steps=0)
    factor = torch.linalg.cholesky(kernel(x).to_dense() + model.noise * torch.eye(2000))
    white = torch.linalg.solve_triangular(
        factor, torch.cat([y[:, None], kernel(x, test).to_dense()], 1), upper=False
    )
    exact = (
        -white[:, 0].square().sum() / 2
        - factor.diagonal().log().sum()
        - 1000 * math.log(2 * math.pi)
    )
    found = model.log_marginal_likelihood()
    assert_close(found, exact, rtol=0.01, atol=0)
    mean, std = model.predict(test, return_std=True)
    assert_close(mean, white[:, 0] @ white[:, 1:], rtol=0, atol=0.01)
    assert_close(std, (1.5 - white[:, 1:].square().sum(0)).sqrt(), rtol=0.01, atol=0)
    gradients = (torch.autograd.grad(value, list(model.parameters())) for value in (found, exact))
    assert_close(*gradients, rtol=0.03, atol=2.0 if options else 0.1)


@pytest.mark.parametrize("max_direct", [0, 3000])
def test_chunks_give_the_answer_of_one_call_and_fit_forgets(max_direct):
    x, y = data(500, 2)
    whole, chunked = small(max_direct=max_direct), small(max_direct=max_direct)
    whole.partial_fit(*data(50, 2, seed=3)).fit(x, y, steps=0)
    for chunk in zip(x.split(123), y.split(123), strict=True):
        chunked.partial_fit(*chunk).predict(x[:1])
    assert_close(chunked.state_dict(), whole.state_dict())
    results = [
        (*m.predict(x[:9], return_std=True), m.log_marginal_likelihood()) for m in (whole, chunked)
    ]
    assert_agree(*results, 1e-3 if max_direct == 0 else 1e-9)
    assert_close(list(whole.parameters()), list(small().parameters()))


@pytest.mark.parametrize("max_direct", [0, 3000])
def test_fit_finds_the_noise_and_a_maximum(max_direct, capsys):
    (x, y), kernel = data(5000, 1), ScaleKernel(RBFKernel())
    model = GridGP(kernel, 60, [(0, 1)], max_direct=max_direct).fit(
        x[:, 0].float(), 100 * y.float()
    )
    assert "Fitting" in capsys.readouterr().err
    assert_close(model.noise.item(), 900.0, rtol=0.05, atol=0)
    assert (model.predict(x) / 100 - (6 * x[:, 0]).sin()).abs().max() < 0.1
    model.max_direct, raw = 3000, kernel.base_kernel.raw_lengthscale
    assert torch.autograd.grad(model.log_marginal_likelihood(), raw)[0].abs() < 5


def test_fit_heeds_frozen_parameters_and_priors_and_survives_exact_data():
    x, _ = data(300, 1)
    kernel = ScaleKernel(RBFKernel(lengthscale_prior=gpytorch.priors.NormalPrior(0.1, 1e-3)))
    kernel.raw_outputscale.requires_grad_(False)
    model = GridGP(kernel, 80, [(0, 1)]).fit(x, x[:, 0].sin(), progress=False)
    assert kernel.raw_outputscale == 0 and abs(kernel.base_kernel.lengthscale - 0.1) < 0.01
    assert 0 < model.noise < 1e-5 and (model.predict(x) - x[:, 0].sin()).abs().max() < 1e-2


def test_the_data_are_read_once_by_the_kernel():
    x, y = data(200, 2)
    assert kernels_run_by(lambda: small().partial_fit(x, y)) == ["cubic_statistics"]


def test_without_data_it_is_the_prior():
    mean, std = small().predict(torch.tensor([[[0.3, 0.4]]]), return_std=True)
    assert mean.shape == (1, 1) and mean.dtype == torch.float32 and mean == 0
    assert abs(std**2 - 1.5) < 0.02 and abs(small().log_marginal_likelihood()) < 1e-12


def test_predictions_follow_changed_hyperparameters_and_have_a_gradient():
    x, y = data(200, 2)
    model = small().partial_fit(x, y)
    assert torch.autograd.gradcheck(model.predict, x[:2].clone().requires_grad_())
    model.noise = 0.5
    assert_close(model(x), small(noise=0.5).partial_fit(x, y)(x))


def test_copies_and_checkpoints_hold_the_statistics():
    x, y = data(200, 2)
    model, loaded, file = small(noise=0.3).partial_fit(x, y), small(), io.BytesIO()
    expected = model.predict(x, return_std=True)
    torch.save(model.state_dict(), file)
    loaded.predict(x)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in (loaded, copy.deepcopy(model).float(), pickle.loads(pickle.dumps(model))):
        assert other.statistics.dtype == torch.float64 and "points=200" in repr(other)
        assert_agree(other.predict(x, return_std=True), expected)


def test_it_warns_if_it_does_not_converge():
    x, y = data(200, 2)
    with pytest.warns(RuntimeWarning, match="did not converge in 2 iterations"):
        small(max_direct=0, max_iterations=2).partial_fit(x, y).predict(x)


def test_bad_data_are_refused_and_change_nothing():
    x, y = data(20, 2)
    model = small().partial_fit(x, y)
    before = copy.deepcopy(model.state_dict())
    for bad_x, bad_y, error, message in [
        (x - 1, y, ValueError, "x must be between 0 and 1 on axis 0"),
        (x[:, 0], y, ValueError, r"x must have shape \(N, 2\)"),
        (x.numpy(), y, TypeError, "x must be a Tensor"),
        (x, y[:, None], ValueError, r"y must have shape \(20,\)"),
        (x, y * math.nan, ValueError, "y must be finite"),
        (x, y.long(), TypeError, "y must have one of the dtypes"),
    ]:
        for method in (model.fit, model.partial_fit):
            with pytest.raises(error, match=f"^{message}.* got "):
                method(bad_x, bad_y)
    assert_close(model.state_dict(), before)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("grid_size", size) for size in (3, 2**40)),
        ("max_direct", 2**33),
        ("max_iterations", 2**33),
        ("grid_bounds", [(0, 1)] * 4),
        ("noise", 0.0),
        ("kernel", gpytorch.kernels.LinearKernel()),
    ],
)
def test_bad_arguments(name, value):
    with pytest.raises(ValueError, match=f"^{name} must .* got "):
        GridGP(**{"kernel": RBFKernel(), "grid_size": 9, "grid_bounds": [(0, 1)], name: value})


def test_too_many_nodes_or_steps():
    with pytest.raises(ValueError, match=r"^grid_size must make at most 2\^34 numbers, got"):
        GridGP(RBFKernel(), 1000, [(0, 1)] * 3)
    with pytest.raises(ValueError, match=r"^steps must be at most"):
        small().fit(*data(20, 2), steps=2**40)


def test_gpytorch_is_needed_for_gp_alone():
    code = "import sys; sys.modules['gpytorch'] = None; import structops.tools.cli, structops.gp"
    assert "structops.gp needs GPyTorch" in python("-c", code, status=1).stderr


def test_a_gpytorch_that_does_not_fit_torch_is_named(tmp_path):
    (tmp_path / "gpytorch.py").write_text("import torch\ntorch.jit.gone")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import structops.gp"
    assert "needs a GPyTorch that works with this torch" in python("-c", code, status=1).stderr


@needs_gpu
@pytest.mark.parametrize("max_direct", [0, 3000])
def test_on_a_gpu(max_direct):
    x, y = data(500, 2)
    here = small(max_direct=max_direct).fit(x, y, steps=0)
    there = small(max_direct=max_direct, device="cuda").fit(x.cuda(), y.cuda(), steps=0)
    found = [result.cpu() for result in there.predict(x[:9].cuda(), return_std=True)]
    assert_agree(found, here.predict(x[:9], return_std=True), 1e-3)
    assert there.fit(x.cuda(), y.cuda(), steps=2).noise.isfinite()


def test_fit_learns_in_any_units_and_in_inference_mode():
    x, y = data(2000, 1)
    model = GridGP(ScaleKernel(RBFKernel()), 64, [(0, 3650)])
    with torch.inference_mode():
        model.fit(3650 * x, y, progress=False)
    assert 500 < model.kernel.base_kernel.lengthscale < 2000


def test_predictions_follow_a_new_kernel_with_the_same_parameters():
    x, y = data(200, 2)
    model = small().partial_fit(x, y)
    before, model.kernel = model(x), scaled(MaternKernel, 0.2, nu=0.5)
    assert (model(x) - before).abs().max() > 0.05


def test_the_grid_is_the_same_for_both_precisions():
    x, y = data(200, 1)
    x = (20000.2 + 1.2 * x).float()
    model = GridGP(scaled(RBFKernel, 0.01), 512, [(20000.1, 20001.5)]).partial_fit(x, y)
    assert_close(model(x), model(x.double()).float())
