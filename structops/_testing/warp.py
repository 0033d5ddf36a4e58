"""The warp's rows, for the affine family: samples, an oracle and bad calls."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import structops
from structops._testing.rows import REAL, Arguments, BadCall, Row, Source, with_backward


def _warp(
    input: Tensor,
    theta: Tensor | None = None,
    displacement: Tensor | None = None,
    size: tuple[int, ...] | None = None,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = False,
) -> Tensor:
    options: dict[str, Any] = {"mode": mode, "padding_mode": padding_mode}
    return structops.warp(
        input, theta, displacement=displacement, size=size, align_corners=align_corners, **options
    )


def _coordinates(theta: Tensor, u: Tensor | None, shape: Any, size: Any, corners: bool) -> Tensor:
    """(..., pixels, d), in pixels, by way of a base grid."""
    d, ends = len(size), [1 - (not corners) / m if m > 1 else 0 for m in size]
    axes = [torch.linspace(-e, e, m, dtype=torch.float64) for e, m in zip(ends, size, strict=True)]
    base = F.pad(torch.cartesian_prod(*axes).flip(1), (0, 1), value=1).to(theta)
    grid = base @ theta.mT + (0 if u is None else u.flatten(-d - 1, -2))
    n = theta.new_tensor(shape[-d:][::-1])
    return (grid + 1) * (n - int(corners)) / 2 - (not corners) / 2


def _weights(x: Tensor, n: int, mode: str, padding: str, corners: bool) -> Tensor:
    """Each pixel's weight (..., n), from a kernel over the image as padding continues it."""
    reach = 3 * n + 40
    j = torch.arange(-reach, n + reach, device=x.device)
    s = (x[..., None] - j).abs()
    if mode == "bicubic":
        near, far = (1.25 * s - 2.25) * s * s + 1, -0.75 * (((s - 5) * s + 8) * s - 4)
        kernel = near.where(s < 1, far.where(s < 2, 0))
    else:
        kernel = (1 - s).relu() if mode == "bilinear" else (s < 0.5) + 0 * s
    period = max(2 * (n - corners), 1)
    mirrored = torch.minimum(j % period, period - (not corners) - j % period)
    source = {"zeros": j, "border": j.clamp(0, n - 1), "reflection": mirrored}[padding]
    return kernel @ (source[:, None] == torch.arange(n, device=x.device)).to(x.dtype)


def _dense(input: Tensor, theta: Tensor, u: Tensor | None, size: Any, *rule: Any) -> Tensor:
    d, x = len(size), _coordinates(theta, u, input.shape, size, rule[-1])
    weights = x.new_ones(*x.shape[:-1], 1)
    for a in reversed(range(d)):
        own = _weights(x[..., a], input.shape[-1 - a], *rule)
        weights = (weights[..., None] * own[..., None, :]).flatten(-2)
    return (input.flatten(-d) @ weights.mT).unflatten(-1, size)  # type: ignore[no-any-return]


def _sample(d: int, source: Source) -> Arguments:
    """No coordinate is near a kink, where rounding would choose between two slopes.

    That cannot be had at the larger sizes of a sweep, which only times them.
    """
    shape = (*[source.size(1, 2, 3)] * (d - 2), source.size(1, 2, 5), source.size(1, 11, 6))
    size = (*[source.size(1, 3, 2)] * (d - 2), source.size(1, 4, 2), source.size(1, 35, 16, 19))
    corners, moves = source.pick([True, False]), source.pick([False, True])
    theta = u = source.randn(1)[0]
    redraw = torch.ones(source.batch, dtype=torch.bool, device=source.device)
    while theta.dim() == 0 or redraw.any():
        fresh = source.randn(*source.batch, d, d + 1, scale=0.3) + torch.eye(d, d + 1).to(theta)
        theta = fresh.where(redraw[..., None, None], theta)
        u = source.randn(*source.batch, *size, d, scale=0.2).where(
            redraw[(..., *[None] * (d + 1))], u
        )
        twice = 2 * _coordinates(
            theta.double(), u.double() if moves else None, shape, size, corners
        )
        long = (twice.new_tensor(shape[::-1]) > corners) & (math.prod(size) < 500)
        redraw = ((twice - twice.round()).abs() < 1e-4).logical_and(long).flatten(-2).any(-1)
    mode = source.pick(
        ["nearest", "bicubic", "bilinear"] if d == 2 else ["nearest", "bilinear", "bicubic"]
    )
    padding = source.pick(
        ["border", "reflection", "zeros"] if d == 2 else ["border", "zeros", "reflection"]
    )
    image = source.data(*source.batch, source.size(1, 3, 2), *shape)
    return image, theta, u if moves else None, size, mode, padding, corners


def _bad_calls(d: int, source: Source) -> list[BadCall]:
    sides = (4, 5, 6)[-d:]
    image, theta, u = (
        source.randn(3, 2, *sides),
        source.randn(3, d, d + 1),
        source.randn(3, *sides, d),
    )
    thetas = theta[:2], theta[..., 1:], theta[None], source.randn(3, 5 - d, 6 - d)
    sizes = sides[1:], (3, 2, *sides), (0, *sides[1:]), (2**20,) * d
    return [
        *(BadCall((image, bad), ValueError, "theta") for bad in thetas),
        BadCall((image[0, 0], theta[0]), ValueError, "input"),
        BadCall((image[..., :0], theta, None, sides), ValueError, "input"),
        *(
            BadCall((image, theta, bad), ValueError, "displacement")
            for bad in (u[:2], u[..., 1:], u[None])
        ),
        BadCall((image, theta, u, (7,) * d), ValueError, "displacement"),
        *(BadCall((image, theta, None, bad), ValueError, "size") for bad in sizes),
        BadCall((image, theta, None, None, "linear"), ValueError, "mode"),
        BadCall((image, theta, None, None, "label"), TypeError, "input"),
        BadCall((image > 0, theta), TypeError, "input"),
        BadCall((image, theta, None, None, "nearest", "wrap"), ValueError, "padding_mode"),
    ]


def in_torch(input: Tensor, theta: Tensor, u: Tensor | None, size: Any, *rule: Any) -> Tensor:
    """The usual way, for one batch dimension. torch has no cubic in 3-D."""
    grid = F.affine_grid(theta, [len(theta), 1, *size], rule[-1])
    return F.grid_sample(input, grid if u is None else grid + u, *rule)


def _work(input: Tensor, theta: Tensor, size: list[int], mode: int) -> tuple[float, float]:
    taps = (1, 2, 4, 2)[mode] ** len(size)
    return with_backward(len(theta) * math.prod(size) * (input.shape[1] * taps + len(size)))


def _row(d: int, **fields: Any) -> Row:
    return Row(
        "warp",
        "affine",
        _warp,
        partial(_sample, d),
        _dense,
        partial(_bad_calls, d),
        batch_dims=lambda *args: tuple(0 if isinstance(arg, Tensor) else None for arg in args),
        sample_dims=d + 1,
        dtypes=REAL,
        autocast="float32",
        mixes_dtypes=True,
        structured=True,
        exceptions={"Dtypes": "The three tensors may differ, and the image may hold integers."},
        **fields,
    )


WARPS = [_row(2, multiply_adds={"warp": _work}, peer=in_torch), _row(3, variant="3-D")]
