"""What `learned_nonlin` promises beyond the contract, on every back end."""

import math

import pytest
import torch
from support import EVERYWHERE, ROWS, assert_agree, each_row_on

import structops
from structops import learned_nonlin
from structops._testing.check import differentiate
from structops._testing.piecewise import draw
from structops._testing.rows import Source

pytestmark = [
    each_row_on(*EVERYWHERE, rows=[ROWS["learned_nonlin"]]),
    pytest.mark.usefixtures("each_backend"),
]
INF = math.inf
# The same values as one long channel, as many short ones, and alone.
LAYOUTS = pytest.mark.parametrize("shape", [(1, 3, 70), (70, 3, 1), (1, 3, 1)], ids=str)


def at(points, params, shape, row, dtype=torch.float32):
    """The function and its slope at each point, which fills a tensor of this shape."""
    params = torch.tensor([params] * 3, dtype=dtype, device=row.device)
    values, slopes = [], []
    for point in points:
        x = torch.full(shape, point, dtype=dtype, device=row.device)
        (y, d_x, _), _ = differentiate(learned_nonlin, (x, params, 1), [torch.ones_like(x)])
        torch.testing.assert_close(y, y[0, 0, 0].expand(shape), rtol=0, atol=0, equal_nan=True)
        values.append(y[0, 0, 0].item())
        slopes.append(d_x[-1, -1, -1].item())
    return values, slopes


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_the_example_and_the_slope_right_of_each_knot(row, shape, dtype):
    values, slopes = at([-9, -2, -1, 0, 1, 2, 9], [0, 1, 2, 1, 2, 1, 1], shape, row, dtype)
    assert values == [-10, -3, -1, 0, 2, 3, 10] and slopes == [1, 2, 1, 2, 1, 1, 1]


@LAYOUTS
def test_a_knot_is_found_exactly_whatever_the_spacing(row, shape):
    for log_spacing in (torch.arange(-20, 20) / 8).tolist():
        L = torch.tensor(math.exp(log_spacing)).item()
        assert at([-L, L], [log_spacing, 1, 2, 3, 4], shape, row)[1] == [2, 4]


@LAYOUTS
def test_relu_is_exact_from_tiny_to_infinite(row, shape):
    points = torch.tensor([-INF, -1e30, -3.3, -1e-8, 1e-8, 3.3, 1e30, INF])
    values, _ = at(points.tolist(), [-0.3] + [0] * 8 + [1] * 8, shape, row)
    assert values == points.relu().tolist()


@LAYOUTS
@pytest.mark.parametrize("last", [0, -2])
def test_nan_stays_nan_and_nothing_becomes_an_index(row, shape, last):
    values, slopes = at([math.nan, INF, -INF, 3e38, -1e30], [0, 0.5, 1, 3, last], shape, row)
    assert math.isnan(values[0]) and values[1:3] == [-INF if last else 3, -INF]
    assert values[4] == pytest.approx(-0.5e30) and slopes[1:] == [last, 0.5, last, 0.5]
    for log_spacing in (math.nan, INF, -INF, 200, -200):
        assert set(at([0, 1, -INF], [log_spacing, 0.5, 1, 3, 7], shape, row)[1]) <= {0.5, 1, 3, 7}


def test_a_slopes_gradient_keeps_tiny_inputs(row):
    x = torch.tensor([-1e-8, 1e-8], device=row.device)
    (_, _, d_params), _ = differentiate(learned_nonlin, (x, x.new_zeros(1, 5), 0), [x * 0 + 1])
    assert d_params[0, 2:4].equal(x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_input_with_float32_params(row, dtype):
    x, params = draw(Source(dtype, device=row.device), (50, 3, 77), 3, 16)
    params = params.float() + 1e-4 * (torch.arange(17, device=row.device) > 0)
    (y, d_x, d_params), grads = differentiate(learned_nonlin, (x, params, 1))
    exact, _ = differentiate(row.oracle, (x.double(), params.double(), 1), [grads[0].double()])
    assert_agree([y, d_x], [exact[0].to(dtype), exact[1].to(dtype)], torch.finfo(dtype).eps / 8)
    assert_agree(d_params, exact[2].float(), 1e-6)
    with torch.autocast(row.device, dtype=dtype):
        assert learned_nonlin(x, params, 1).equal(y)
    assert learned_nonlin(x.float(), params.to(dtype), 1).dtype == torch.float32


def test_every_dim_of_every_dense_layout(row):
    source = Source(torch.float64, device=row.device)
    for dim in range(-4, 4):
        x, params = draw(source, (2, 3, 4, 5), dim % 4 + 2, 6)
        expected, grads = differentiate(row.oracle, (x, params, dim))
        for last in range(4):
            laid_out = x.movedim(last, -1).contiguous().movedim(-1, last)
            found, _ = differentiate(learned_nonlin, (laid_out, params, dim), grads)
            assert_agree(found, expected)
            if last in (1, dim % 4):
                assert found[0].stride() == found[1].stride() == laid_out.stride()


def test_channels_last_is_not_copied(row):
    x, params = draw(Source(device=row.device), (2, 3, 4, 5), 3, 4)
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    grad = torch.ones_like(x)
    with structops.backend("native"), torch.profiler.profile() as profile:
        torch.autograd.grad(learned_nonlin(x, params.requires_grad_(), 1), (x, params), grad)
    names = {event.name for event in profile.events()}
    assert "aten::movedim" in names and "aten::copy_" not in names


def test_a_channels_last_result_is_a_tensor_of_its_own(row):
    x, params = draw(Source(device=row.device), (2, 6, 4, 5), 3, 4)
    x = x.contiguous(memory_format=torch.channels_last).chunk(2, 1)[1]
    with torch.no_grad():
        y = learned_nonlin(x, params, 1)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert y.equal(learned_nonlin(x.contiguous(), params, 1))
    y += torch.ones_like(y, requires_grad=True)  # which a view made without gradients refuses
    assert not y.detach_().requires_grad


def test_channels_last_under_the_compiler_and_vmap(row):
    x, params = draw(Source(torch.float64, device=row.device), (2, 3, 4, 5), 3, 4)
    args = x.contiguous(memory_format=torch.channels_last), params, 1
    expected, grads = differentiate(learned_nonlin, args)
    torch.compiler.reset()
    compiled = torch.compile(learned_nonlin, backend="aot_eager", fullgraph=True, dynamic=True)
    found, _ = differentiate(compiled, args, grads)
    assert_agree(found, expected)
    assert found[0].stride() == args[0].stride()
    assert_agree(torch.func.vmap(lambda x: learned_nonlin(x, params, 0))(args[0]), expected[0])


def test_scalars_and_empty_tensors(row):
    params = torch.tensor([[0.0, 2, 3]], device=row.device)
    assert learned_nonlin(params.new_tensor(-1.5), params, 0).item() == -3
    for shape, rows in [((0, 2, 5), 2), ((4, 2, 0), 2), ((4, 0, 5), 0), ((4, 0, 5), 1)]:
        args = params.new_ones(shape), params.expand(rows, 3), 1
        (y, _, d_params), _ = differentiate(learned_nonlin, args)
        assert y.shape == shape and d_params.shape == (rows, 3) and not d_params.any()


def test_only_the_input_and_params_are_saved(row):
    x, params = draw(Source(device=row.device), (2, 3, 4, 5), 3, 4)
    x, saved = x.contiguous(memory_format=torch.channels_last), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        learned_nonlin(x.requires_grad_(), params.requires_grad_(), 1)
    assert [tensor.data_ptr() for tensor in saved] == [x.data_ptr(), params.data_ptr()]
