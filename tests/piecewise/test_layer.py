import math
import pickle

import pytest
import torch
from support import assert_agree
from torch.nn import functional

from structops.nn import LearnedNonlin

X = torch.linspace(-30, 30, 1001)
FUNCTIONS = {"gelu": functional.gelu, "silu": functional.silu, "tanh": torch.tanh}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("spacing", [0.5, 0.37])
def test_piecewise_linear_starts_are_exact(spacing, dtype, each_backend):
    exact = {"relu": torch.relu, "leaky_relu": functional.leaky_relu, "identity": torch.clone}
    for name, function in exact.items():
        x = X.to(dtype)
        assert LearnedNonlin(1, init=name, spacing=spacing, dtype=dtype)(x).equal(function(x))


@pytest.mark.parametrize(
    ("init", "function"),
    [
        *FUNCTIONS.items(),
        (torch.sin, torch.sin),
        (math.atan, torch.atan),
        (lambda x: x.mul_(x), torch.square),
        (torch.nn.PReLU(), lambda x: functional.leaky_relu(x, 0.25)),
    ],
    ids=[*FUNCTIONS, "sin", "on numbers", "in place", "a float32 module"],
)
@pytest.mark.parametrize(("pieces", "spacing"), [(2, 1), (16, 0.5), (10, 0.25)])
def test_others_match_at_the_knots(init, function, pieces, spacing):
    layer = LearnedNonlin(3, pieces, -1, init, spacing, dtype=torch.float64)
    knots = spacing * torch.arange(1 - pieces // 2, pieces // 2).double()[:, None].expand(-1, 3)
    assert_agree(pickle.loads(pickle.dumps(layer))(knots), function(knots))
    assert list(layer.state_dict()) == ["params"] and layer.params.shape == (3, pieces + 1)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_error_stays_bounded_far_from_the_knots(name):
    for x in (X, 1000 * X):
        assert (LearnedNonlin(1, init=name)(x) - FUNCTIONS[name](x)).abs().max() < 0.11


def test_one_channel_is_shared_by_any_number():
    layer = LearnedNonlin(1, init="tanh")
    for shape in [(), (7,), (2, 5), (2, 3, 4)]:
        x = torch.randn(shape)
        assert layer(x).equal(layer(x.flatten()).view(shape))


def test_total_variation():
    layer = LearnedNonlin(2, 4)
    assert layer.total_variation() == 2
    layer.load_state_dict({"params": torch.tensor([[9.0, 1, -1, 2, 2], [-9, 0, 1, 2, 3]])})
    layer.total_variation().backward()
    assert layer.total_variation() == 8 and layer.params.grad[1].tolist() == [0, -1, 0, 0, 1]


def test_plot_draws_the_chosen_channels():
    figures = pytest.importorskip("matplotlib.figure")
    layer = LearnedNonlin(12, 4, dim=-1).bfloat16()
    torch.nn.init.normal_(layer.params)
    for channels, expected in [
        (None, range(8)),
        (3, [3]),
        ([11, -2], [11, 10]),
        (torch.tensor([1]), [1]),
    ]:
        ax = layer.plot(channels, ax=figures.Figure().subplots())
        for line, channel in zip(ax.lines, expected, strict=True):
            x, y = map(torch.tensor, line.get_data())
            assert_agree(layer(x.float()[:, None].expand(-1, 12))[:, channel], y.float(), 1e-6)
    for channels, error in [(12, IndexError), ([0, -13], IndexError), (0.5, TypeError)]:
        with pytest.raises(error, match=r"^channels .* got "):
            layer.plot(channels)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"num_channels": 0}, ValueError),
        ({"num_pieces": 0}, ValueError),
        ({"num_pieces": 7}, ValueError),
        ({"num_pieces": 8.0}, TypeError),
        ({"dim": None}, TypeError),
        ({"spacing": 0}, ValueError),
        ({"spacing": math.nan}, ValueError),
        ({"spacing": "wide"}, TypeError),
        ({"init": "sigmoid"}, ValueError),
        ({"init": torch.sigmoid}, ValueError),
        ({"init": torch.sqrt}, ValueError),
        ({"init": torch.sum}, ValueError),
        ({"init": torch.nn.ReLU}, TypeError),
        ({"init": 3}, TypeError),
        ({"dtype": torch.complex64}, TypeError),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value.__name__,
)
def test_bad_arguments(options, error):
    with pytest.raises(error, match=f"^{next(iter(options))}.* got "):
        LearnedNonlin(**{"num_channels": 3} | options)


def test_an_init_that_misses_zero_is_refused_at_any_scale():
    with pytest.raises(ValueError, match=r"^init must have f\(0\) = 0"):
        LearnedNonlin(1, init=lambda x: 1e-8 * x.sigmoid())
