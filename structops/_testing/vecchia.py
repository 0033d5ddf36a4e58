"""The Vecchia family's row: samples, an oracle and bad calls."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot

import structops
from structops._testing.rows import REAL, Arguments, BadCall, Row, Source
from structops.vecchia.arguments import KERNELS


def dense_covariance(kernel: str, a: Tensor, b: Tensor, lengthscale: Tensor | float) -> Tensor:
    """The kernel between all of `a` (..., n, d) and all of `b`, with an output scale of 1."""
    squares = ((a[..., :, None, :] - b[..., None, :, :]) / lengthscale).square().sum(-1)
    if kernel == "rbf":
        return torch.exp(-squares / 2)
    p = KERNELS.index(kernel)  # the general formula for the order p + 1/2
    z = squares.masked_fill(squares == 0, 1).sqrt() * (squares != 0) * math.sqrt(2 * p + 1)
    terms = [math.comb(p, i) / math.perm(2 * p, i) * (2 * z) ** i for i in range(1, p + 1)]
    return sum(terms, torch.ones_like(z)) * torch.exp(-z)


def _dense(
    x: Tensor,
    points: Tensor,
    values: Tensor,
    neighbors: Tensor,
    lengthscale: Tensor,
    outputscale: Tensor,
    noise: Tensor,
    kernel: str,
) -> tuple[Tensor, Tensor]:
    """Kriging with all the points, of which those that are no neighbours are cut loose."""
    used = one_hot(neighbors.long() + 1, len(points) + 1).sum(-2)[..., 1:].to(x.dtype)
    whole = outputscale * dense_covariance(kernel, points, points, lengthscale)
    whole = whole + noise.expand(len(points)).diag()
    matrix = whole * used[..., None] * used[..., None, :] + (outputscale * (1 - used)).diag_embed()
    cross = dense_covariance(kernel, x[..., None, :], points, lengthscale)[..., 0, :]
    cross = outputscale * cross * used
    weights = (torch.linalg.inv(matrix) @ cross[..., None])[..., 0]
    return weights @ values, outputscale[0] - (weights * cross).sum(-1)


def _sample(source: Source) -> Arguments:
    count, d = source.size(1, 130, 23), source.size(1, 7, 3, 2)
    m = min(source.size(1, 2, 37, 20, 7, 10), count)
    generator = torch.Generator().manual_seed(source.seed)
    order = torch.rand(*source.batch, count, generator=generator).argsort()[..., :m]
    absent = torch.rand(order.shape, generator=generator) < source.pick([0, 0.1])
    absent[..., 0] = False
    neighbors = order.masked_fill(absent, -1).to(
        source.device, source.pick([torch.int32, torch.int64])
    )
    lengthscale = (1 + source.randn(d).sigmoid()) * (source.scale * d**0.5)
    outputscale = 1 + source.randn(1).sigmoid()
    noise = 0.2 + source.randn(source.pick([1, count])).sigmoid()
    values = source.data(count, source.size(1, 5, 2))
    places = source.data(*source.batch, d), source.data(count, d)
    kernel = source.pick(["matern12", "rbf", "matern52", "matern32"])
    return *places, values, neighbors, lengthscale, outputscale, noise, kernel


def _bad_calls(source: Source) -> list[BadCall]:
    good = _sample(replace(source, batch=(3,), largest=16, choose=lambda options: options[-1]))
    x, points, values, j, lengthscale, outputscale, noise, _ = good
    on_host = source.device == "cpu"  # a GPU would assert, or not look
    wrong: list[tuple[int, object, type[Exception], str]] = [
        (0, x[:, :1], ValueError, "x"),
        (1, points[0], ValueError, "points"),
        (2, values[1:], ValueError, "values"),
        (2, values[None], ValueError, "values"),
        (3, j[:2], ValueError, "neighbors"),
        (3, j[0, 0], ValueError, "neighbors"),
        (3, j.repeat(1, 52), ValueError, "neighbors"),
        (3, j.float(), TypeError, "neighbors"),
        (3, j.to("meta"), ValueError, "neighbors"),
        (4, lengthscale.repeat(2), ValueError, "lengthscale"),
        (5, outputscale.repeat(2), ValueError, "outputscale"),
        (6, noise[1:], ValueError, "noise"),
        (7, "matern", ValueError, "kernel"),
        *[(3, j * 0 + index, IndexError, "neighbors") for index in (-2, 16, 2**32)] * on_host,
        *[(4, -lengthscale, ValueError, "lengthscale"), (6, -noise, ValueError, "noise")] * on_host,
        (5, 0.0, ValueError, "outputscale"),
    ]
    return [BadCall((*good[:i], bad, *good[i + 1 :]), *rest) for i, bad, *rest in wrong]  # type: ignore[arg-type]


def _work(neighbors: Tensor) -> tuple[float, float]:
    """An entry of the covariance takes about 24, for its distance, root and exponential."""
    m = neighbors.shape[-1]
    forward = neighbors.numel() * (12 * m + m * m / 6)
    return forward, forward + 6 * m * neighbors.numel()


OPERATORS = [
    Row(
        "vecchia_conditional",
        "vecchia",
        structops.vecchia_conditional,
        _sample,
        _dense,
        _bad_calls,
        batch_dims=lambda *_: (0, None, None, 0, None, None, None, None),
        output_batch_dims=(0, 0),
        dtypes=REAL,
        autocast="float32",
        multiply_adds={"vecchia_conditional": _work},
        exceptions={"ONNX": "It has no Cholesky factorisation."},
    )
]
