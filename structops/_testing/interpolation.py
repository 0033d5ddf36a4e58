"""The interpolation family's rows: samples, oracles and bad calls."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import one_hot

import structops
from structops._testing.rows import REAL, Arguments, BadCall, Row, Source, with_backward


def dense(indices: Tensor, values: Tensor, size: int) -> Tensor:
    """W, written out."""
    return (one_hot(indices.long(), size) * values[..., None]).sum(-2)


def sparse(source: Source, rows: int, taps: int, size: int) -> tuple[Tensor, Tensor]:
    """The indices and values of a random W. Its rows repeat some indices."""
    generator = torch.Generator().manual_seed(source.seed + rows)
    indices = torch.randint(size, (*source.batch, rows, taps), generator=generator)
    indices = indices.to(source.device, source.pick([torch.int32, torch.int64]))
    return indices, source.randn(*indices.shape, scale=taps**-0.5)


def _product(source: Source, transposed: bool = False) -> Arguments:
    rows, size, columns = (
        source.size(1, 130, 21),
        source.size(1, 40, 9),
        source.size(1, 2, 7, 37, 11),
    )
    W = sparse(source, rows, source.size(1, 16, 4, 3), size)
    rhs = source.data(*source.batch, rows if transposed else size, columns)
    return (*W, rhs, size) if transposed else (*W, rhs)


def _sandwich(source: Source) -> Arguments:
    rows, m, n = source.size(1, 21), source.size(1, 9), source.size(12, 3)
    left, right = sparse(source, source.size(30, 10), 4, m), sparse(source, rows, 2, n)
    base = source.randn(*source.batch, m, n, scale=n**-0.5)
    return base, *left, *right, source.data(*source.batch, rows, source.size(1, 11))


def _dense_sandwich(
    base: Tensor, i: Tensor, v: Tensor, j: Tensor, w: Tensor, rhs: Tensor
) -> Tensor:
    return dense(i, v, base.shape[-2]) @ base @ dense(j, w, base.shape[-1]).mT @ rhs


def _bad_sparse(
    source: Source, side: str = ""
) -> list[tuple[Tensor, Tensor, type[Exception], str]]:
    """Wrong forms of a W of three 5 × 5 matrices."""
    i, v = sparse(replace(source, batch=(3,)), 5, 2, 5)
    wrong: list[tuple[Tensor, Tensor, type[Exception], str]] = [
        (i.float(), v, TypeError, "indices"),
        (i.short(), v, TypeError, "indices"),
        (i.to("meta"), v, ValueError, "indices"),
        (i[0, 0], v[0, 0], ValueError, "indices"),
        (i, v[..., :1], ValueError, "values"),
        (i, v[:2], ValueError, "values"),
        (i, v.to(torch.complex64), TypeError, "values"),
    ]
    for index in (-1, 5, 2**32) if source.device == "cpu" else ():  # a GPU would assert
        wrong.append((i.long().index_fill(1, torch.tensor(4), index), v, IndexError, "indices"))
    return [(i, v, error, side + name) for i, v, error, name in wrong]


def _bad_product(source: Source, *size: int) -> list[BadCall]:
    W, rhs = sparse(replace(source, batch=(3,)), 5, 2, 5), source.randn(3, 5, 4)
    shapes = [rhs[:2], rhs[0, 0, 0], *[rhs[:, :4], rhs[0, 0]] * len(size)]
    return [
        *(BadCall((i, v, rhs, *size), error, name) for i, v, error, name in _bad_sparse(source)),
        *(BadCall((*W, bad, *size), ValueError, "rhs") for bad in shapes),
        *[BadCall((*W, rhs, -1), ValueError, "size")] * len(size),
    ]


def _bad_sandwich(source: Source) -> list[BadCall]:
    W, x = sparse(replace(source, batch=(3,)), 5, 2, 5), source.randn(3, 5, 5)
    return [
        *(BadCall((x, i, v, *W, x), *rest) for i, v, *rest in _bad_sparse(source, "left_")),  # type: ignore[arg-type]
        *(BadCall((x, *W, i, v, x), *rest) for i, v, *rest in _bad_sparse(source, "right_")),  # type: ignore[arg-type]
        *(BadCall((x, *W, *W, bad), ValueError, "rhs") for bad in (x[:2], x[:, :4], x[0, 0, 0])),
        BadCall((x[0, 0], *W, *W, x), ValueError, "base"),
    ]


def keys_matrix(grid: Tensor, x: Tensor) -> Tensor:
    """The weight of every node of one axis, (..., size).

    Keys' kernel is evaluated at every node and at two imagined ones, which the boundary rule then
    folds back.
    """
    low, high, size = grid[0].to(x), grid[-1].to(x), len(grid)
    s = ((x[..., None] - low) / (high - low) * (size - 1) - torch.arange(-1, size + 1).to(x)).abs()
    near, far = 1.5 * s**3 - 2.5 * s**2 + 1, -0.5 * s**3 + 2.5 * s**2 - 4 * s + 2
    rule = torch.nn.functional.pad(x.new_tensor([3, -3, 1]), (0, size - 3))
    fold = torch.cat([rule[None], torch.eye(size).to(x), rule.flip(0)[None]])
    return near.where(s < 1, far * (s < 2)) @ fold


def _marked(indices: Tensor, values: Tensor) -> Tensor:
    """The values with the indices folded in, as the suite compares floating-point results."""
    return values * (1 << indices % 3)


def _cubic(grids: list[Tensor], points: Tensor) -> Tensor:
    return _marked(*structops.cubic_interpolation(grids, points))


def _dense_cubic(grids: list[Tensor], points: Tensor) -> Tensor:
    indices, values = torch.zeros_like(points[..., :1]).long(), torch.ones_like(points[..., :1])
    for grid, x in zip(grids, points.unbind(-1), strict=True):
        own = (x[..., None] >= grid[2:-2]).sum(-1, keepdim=True) + torch.arange(4, device=x.device)
        indices = (len(grid) * indices[..., None] + own[..., None, :]).flatten(-2)
        values = (values[..., None] * keys_matrix(grid, x).gather(-1, own)[..., None, :]).flatten(
            -2
        )
    return _marked(indices, values)


def _points(source: Source) -> Arguments:
    """Points that are still on the grid if doubled. At scale 1, the grids are exact."""
    d = source.pick([4, 3, 1, 2])
    grids = [torch.arange(-2.0 - a, 4 + 2 * a, device=source.device) / 2 for a in range(d)]
    points = source.randn(*source.batch, source.size(1, 40, 5), d).tanh() * 0.6 + 0.125
    if source.scale != 1:  # then rounding decides which of two stencils a point on a node gets
        points = points.masked_fill((2 * points - (2 * points).round()).abs() < 1e-4, 0.3)
    return [grid * source.scale for grid in grids], points * source.scale


def _bad_points(source: Source) -> list[BadCall]:
    grid, x = torch.linspace(0, 1, 9, device=source.device), source.randn(5, 1).sigmoid()
    on_host = source.device == "cpu"
    grids = [
        [],
        [grid[:3]],
        [grid[None]],
        [grid.to("meta")],
        *[[grid**2], [grid.flip(0)]] * on_host,
    ]
    points = [x[:, 0], x[0, 0], *[x + 1, x - 1, x * math.nan, x * math.inf] * on_host]
    return [
        *(BadCall((bad, x), ValueError, "grids") for bad in grids),
        *(BadCall((bad, x), TypeError, "grids") for bad in (grid, [grid.long()])),
        *(BadCall(([grid], bad), ValueError, "points") for bad in points),
    ]


_row = partial(
    Row,
    family="interpolation",
    batch_dims=lambda *args: tuple(0 if isinstance(arg, Tensor) else None for arg in args),
    sample_dims=2,
    dtypes=REAL,
    autocast="float32",
)


def _product_work(values: Tensor, rhs: Tensor) -> tuple[float, float]:
    return with_backward(values.numel() * rhs.shape[-1])


def _stencil_work(side: int, points: Tensor) -> tuple[float, float]:
    return with_backward(points.shape[:-1].numel() * side ** points.shape[-1])


OPERATORS = [
    _row(
        "interp_matmul",
        function=structops.interp_matmul,
        sample=_product,
        oracle=lambda indices, values, rhs: (
            dense(indices, values, rhs.shape[-min(2, rhs.dim())]) @ rhs
        ),
        bad_calls=_bad_product,
        multiply_adds=dict.fromkeys(["interp_matmul", "interp_t_matmul"], _product_work),
    ),
    _row(
        "interp_t_matmul",
        function=structops.interp_t_matmul,
        sample=partial(_product, transposed=True),
        oracle=lambda indices, values, rhs, size: dense(indices, values, size).mT @ rhs,
        bad_calls=lambda source: _bad_product(source, 5),
    ),
    _row(
        "interpolated_matmul",
        function=structops.interpolated_matmul,
        sample=_sandwich,
        oracle=_dense_sandwich,
        bad_calls=_bad_sandwich,
        kernels=("interp_t_matmul", "interp_matmul", "interp_matmul_vjp", "interp_t_matmul_vjp"),
    ),
    _row(
        "cubic_interpolation",
        function=_cubic,
        timed=lambda grids, points: structops.cubic_interpolation(grids, points)[1],
        sample=_points,
        oracle=_dense_cubic,
        bad_calls=_bad_points,
        multiply_adds={
            "cubic_interpolation": partial(_stencil_work, 4),
            "cubic_statistics": partial(_stencil_work, 16),
        },
        structured=True,
        exceptions={
            "Dtypes": "The grids may have any of these, whatever the points have.",
            "Non-finite": "Such a point is an error.",
        },
    ),
]
