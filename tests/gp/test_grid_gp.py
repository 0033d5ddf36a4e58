"""GridGP as users hold it: its data, its state and its errors."""

import copy
import io
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy
import pandas
import pytest
import torch
from support import assert_agree, kernels_run_by, needs_gpu, python
from torch.testing import assert_close

from structops import cubic_interpolation
from structops.interpolation.statistics import cubic_statistics

gpytorch = pytest.importorskip("gpytorch")
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel  # noqa: E402

from structops.gp import GridGP  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:GridGP.*too coarse")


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


def free(**options):
    return GridGP(scaled(MaternKernel, 0.3), **options)


@pytest.mark.parametrize(("make", "count"), [(small, 500), (small, 3100), (free, 500)])
@pytest.mark.parametrize("max_direct", [0, 3000])
def test_chunks_give_the_answer_of_one_call_and_fit_forgets(make, count, max_direct):
    x, y = data(count, 2)
    x, y = x[y.argsort()], 1e6 + y.sort().values  # so that the average and the range keep moving
    whole, chunked = make(max_direct=max_direct), make(max_direct=max_direct)
    whole.partial_fit(*data(50, 2, seed=3)).fit(x, y, steps=0)
    for chunk in zip(x.split(count // 4), y.split(count // 4), strict=True):
        chunked.partial_fit(*chunk).predict(x[:1])
    assert_close(chunked.state_dict(), whole.state_dict())
    results = [
        (*m.predict(x[:9], return_std=True), m.log_marginal_likelihood()) for m in (whole, chunked)
    ]
    assert_agree(*results, 1e-3 if max_direct == 0 else 1e-9)
    assert_close(results[0][0] - 1e6, results[1][0] - 1e6, rtol=0, atol=1e-3)
    assert_close(list(whole.parameters()), list(make().parameters()))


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


@pytest.mark.parametrize("count", [200, 3100])
@pytest.mark.parametrize("make", [small, free])
def test_copies_and_checkpoints_hold_the_data(make, count):
    x, y = data(count, 2)
    model, loaded, file = make(noise=0.3, mean="linear").partial_fit(x, y), make(), io.BytesIO()
    x = x[:50]
    expected = model.predict(x, return_std=True)
    torch.save(model.state_dict(), file)
    loaded.predict(x)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in (loaded, copy.deepcopy(model).float(), pickle.loads(pickle.dumps(model))):
        assert other.statistics.dtype == torch.float64 and f"points={count}" in repr(other)
        assert_agree(other.predict(x, return_std=True), expected)
        assert other.partial_fit(x, y[:50]).count == count + 50


def test_a_fixed_grid_stops_keeping_points():
    model = small().partial_fit(*data(3000, 2))
    assert len(model.points) == 3000 and not model.partial_fit(*data(1, 2)).points.numel()


@pytest.mark.parametrize("size", [{}, {"grid_size": 24, "grid_bounds": [(0, 1)] * 2}])
def test_format_1_loads_as_a_zero_mean_product_along_the_axes(size):
    (x, y), grids = data(300, 2), [torch.linspace(0, 1, 24, dtype=torch.float64)] * 2
    kernel, y = scaled(MaternKernel, 0.4, nu=1.5), y + 3
    state = {f"gp.kernel.{name}": value for name, value in kernel.state_dict().items()}
    state |= {
        "gp.raw_noise": torch.tensor(0.1).double().expm1().log(),
        "gp.bounds": torch.tensor([[0.0, 1]] * 2).double(),
        "gp.statistics": cubic_statistics(grids, x[:200], y[:200]).view(24, 24, 51),
        "gp.count": torch.tensor(200),
    }
    outer = torch.nn.ModuleDict({"gp": GridGP(ScaleKernel(MaternKernel(1.5)), **size)})
    outer.load_state_dict(state)
    assert "gp.points" not in state
    again = GridGP(ScaleKernel(MaternKernel(1.5)))
    again.load_state_dict(outer.gp.partial_fit(x[200:], y[200:]).state_dict())

    axis = kernel(grids[0]).to_dense().detach()
    W = x.new_zeros(300, 576).scatter_add(1, *cubic_interpolation(grids, x))
    K = W @ torch.kron(axis, axis / 1.5) @ W.T
    gain = torch.linalg.solve(K + 0.1 * torch.eye(300), K)
    for model in (outer.gp, again):
        assert_agree(model.predict(x, True), (y @ gain, (K - K @ gain).diagonal().sqrt()), 1e-5)


@pytest.mark.parametrize("make", [small, free])
def test_threads_lose_nothing(make):
    (x, y), model = data(4000, 2), make()

    def add(i):
        model.partial_fit(x[i::100], y[i::100])
        return i < 10 and model.predict(x[:1])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(100)))
    assert model.count == 4000
    assert_close(model(x[:50]), make().partial_fit(x, y)(x[:50]), rtol=0, atol=2e-3)


def frame(a):
    return pandas.DataFrame(a) if a.ndim == 2 else pandas.Series(a)


@pytest.mark.parametrize(
    "convert",
    [
        lambda a: a,
        lambda a: a.astype(">i2"),
        lambda a: a.astype("uint16"),
        lambda a: a.astype("float32"),
        lambda a: numpy.broadcast_to(a[::-1].copy()[::-1], a.shape),
        numpy.ma.masked_invalid,
        numpy.ndarray.tolist,
        frame,
        lambda a: frame(a).convert_dtypes(),
        lambda a: pandas.DataFrame(a),
        lambda a: torch.tensor(a).short(),
    ],
)
def test_data_of_any_kind_give_the_same(convert):
    x, y = ((1000 * part + 5000).round() for part in data(40, 2))
    expected = GridGP(scaled(RBFKernel, 200.0)).fit(x, y, steps=0).predict(x + 3, True)
    test = convert(x.numpy() + 3)
    model = GridGP(scaled(RBFKernel, 200.0)).fit(convert(x.numpy()), convert(y.numpy()), steps=0)
    found = model.predict(test, return_std=True)
    assert type(found[1]) is (torch.Tensor if torch.is_tensor(test) else numpy.ndarray)
    assert_close([torch.as_tensor(part) for part in found], list(expected))


def test_the_model_keeps_its_own_copy_of_the_data():
    x, y = data(40, 2)
    expected, model = free().partial_fit(x, y)(x), free().partial_fit(x, y.numpy())
    test = x.clone()
    x.zero_(), y.zero_()
    assert_close(model(test), expected)


def test_columns_in_another_order_are_refused():
    x, y = data(40, 2)
    table = pandas.DataFrame(x.numpy(), columns=["east", "north"])
    model = free().fit(table, y, steps=0)
    with pytest.raises(ValueError, match=r"^x must have the columns \['east', 'north'\]"):
        model.predict(table[["north", "east"]])


def test_a_linear_mean_needs_points_that_span():
    x, y = data(40, 1)
    model = free(mean="linear")
    with pytest.raises(ValueError, match=r"^x must span 2 dimensions .* got points that span 1"):
        model.fit(x.expand(40, 2), y)
    assert model.count == 0


def test_the_chosen_grid_can_be_read():
    model = free()
    assert model.grid_size is None and model.grid_bounds is None
    x, y = data(40, 2)
    model.partial_fit(x, y)
    assert model.grid_bounds == list(zip(x.amin(0).tolist(), x.amax(0).tolist(), strict=True))
    coarse = model.grid_size
    model.kernel.base_kernel.lengthscale = 0.1
    assert min(model.grid_size) > max(coarse)


def test_it_prints_on_the_meta_device():
    assert "grid_size=[20, 24]" in repr(small(device="meta"))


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
        (x.numpy().astype(str), y, TypeError, "x must be a tensor, array or data frame"),
        (x.numpy().astype("datetime64[s]"), y, TypeError, "x must be a tensor, array or data"),
        ([[0, 1], [0]], y, ValueError, "x must be a tensor, array or data frame"),
        (x * math.inf, y, ValueError, "x must be finite"),
        (x, numpy.ma.masked_less(y.numpy(), 0), ValueError, "y must have no masked entries"),
        (x, pandas.Series([None] * 20, dtype="Int64"), ValueError, "y must be finite"),
        (x, y[:, None], ValueError, r"y must have shape \(20,\)"),
        (x, y * math.nan, ValueError, "y must be finite"),
        (x, y.cfloat(), TypeError, "y must have one of the dtypes"),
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
        ("mean", "quadratic"),
        ("kernel", RBFKernel(ard_num_dims=2)),
        ("kernel", RBFKernel(active_dims=[1])),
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


def test_gpytorch_is_needed_for_the_grid_alone():
    code = "import sys; sys.modules['gpytorch'] = None; import structops._cli.main, structops.gp"
    code += "; structops.gp.GridGP"
    assert "structops.gp.GridGP needs GPyTorch" in python("-c", code, status=1).stderr


def test_a_gpytorch_that_does_not_fit_torch_is_named(tmp_path):
    (tmp_path / "gpytorch.py").write_text("import torch\ntorch.jit.gone")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from structops.gp import GridGP"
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


@torch.inference_mode()
def test_fit_learns_in_any_units_and_in_inference_mode():
    x, y = data(2000, 1)
    model = GridGP(ScaleKernel(RBFKernel()), 64, [(0, 3650)]).fit(3650 * x, y, progress=False)
    assert (model.predict(3650 * x, True)[0] - (6 * x[:, 0]).sin()).abs().max() < 0.1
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
