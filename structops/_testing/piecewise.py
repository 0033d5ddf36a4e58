"""The piecewise family's rows: samples, an oracle and bad calls."""

import math
from functools import partial

import torch
from torch import Tensor

import structops
from structops._testing.rows import REAL, Arguments, BadCall, ModuleRow, Row, Source, with_backward


def _oracle(x: Tensor, params: Tensor, dim: int) -> Tensor:
    """Integrates the slope from 0 to x, piece by piece, with no index and no table."""
    K = params.shape[1] // 2
    knots = params[:, :1].exp() * torch.arange(-K + 1, K, device=x.device)
    far = torch.full_like(params[:, :1], math.inf)
    low, high = torch.cat([-far, knots], 1), torch.cat([knots, far], 1)
    points = x.movedim(dim, -1).unsqueeze(-1)
    covered = points.maximum(low).minimum(high) - torch.cat([knots[:, :K], knots[:, K - 1 :]], 1)
    return (covered * params[:, 1:]).sum(-1).movedim(-1, dim)


_LOG_SPACINGS = (-1.0, -0.5, 0.0, 0.25)


def draw(source: Source, shape: tuple[int, ...], channels: int, N: int) -> tuple[Tensor, Tensor]:
    """An input that reaches every piece and touches no knot, and parameters for it.

    At a knot the gradient jumps, and rounding decides the side. So the spacings come from a few
    values, and the points keep off the knots of all of those. The spacings are in the input's unit,
    and follow its scale.
    """
    x, params = source.data(*shape, scale=N / 5), source.randn(channels, N + 1)
    log_spacings = params.new_tensor([value + math.log(source.scale) for value in _LOG_SPACINGS])
    params[:, 0] = log_spacings[(params[:, 0].abs() * 8).long() % 4]
    for log_spacing in log_spacings.tolist():
        t = x.double() / math.exp(log_spacing)
        x = x.masked_fill((t - t.round()).abs() < 1e-4, 0.3 * source.scale)
    return x, params


def _sample(source: Source) -> Arguments:
    largest = source.largest
    channels = source.pick([min(largest, count) for count in (1, 3, 19, 150)])
    inner = source.pick([(), (2, 1), (max(2, min(largest, 2400 // channels) - 1),)])
    N = source.pick([n for n in (2, 34, 256, 6, 64, 16, 4) if n <= max(4, largest)])
    shape = (*source.batch, channels, *inner)
    return *draw(source, shape, source.pick([1, channels]), N), -1 - len(inner)


def _bad(source: Source) -> list[BadCall]:
    x, params = source.randn(5, 3, 4), source.randn(3, 5)
    wrong = params[0], params[None], params[:2], params[:0], params[:, :4], params[:, :1]
    return [
        *(BadCall((x, bad, 1), ValueError, "params") for bad in wrong),
        *(BadCall((bad, params, 0), ValueError, "params") for bad in (x, x[0, 0, 0])),
        *(BadCall((x, params, dim), ValueError, "dim") for dim in (3, -4)),
        BadCall((x.to(torch.complex64), params, 1), TypeError, "input"),
        BadCall((x, params.to(torch.complex64), 1), TypeError, "params"),
    ]


OPERATORS = [
    Row(
        "learned_nonlin",
        "piecewise",
        structops.learned_nonlin,
        _sample,
        _oracle,
        _bad,
        batch_dims=lambda *_: (0, None, None),
        huge=lambda source: (*draw(source, (*source.batch, 4, 256), 4, 16), -2),
        dtypes=REAL,
        autocast=None,
        multiply_adds={"learned_nonlin": lambda input: with_backward(2 * input.numel())},
        exceptions={
            "Dtypes": "The arguments may mix float16, bfloat16 and float32.",
            "Layout": "A channels-last input gives a channels-last result.",
        },
    )
]
MODULES = [
    ModuleRow(
        "LearnedNonlin",
        partial(structops.nn.LearnedNonlin, 6, dim=-2, init="gelu"),
        (6, 5),
        random=False,
    )
]
