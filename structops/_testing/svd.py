"""The rows of the SVD and of what is built on it, which are among the spectral family's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import structops
from structops._testing.rows import REAL, Arguments, BadCall, Row, Source, with_backward
from structops.spectral.lu import by_lu


def thin_svd(A: Tensor) -> Any:
    return torch.linalg.svd(A, full_matrices=False)


def polar(A: Tensor) -> tuple[Tensor, Tensor]:
    U, S, Vh = thin_svd(A)
    return U @ Vh, Vh.mT * S[..., None, :] @ Vh


def nearest_rotation(A: Tensor) -> Tensor:
    U, _, Vh = thin_svd(A)
    flip = by_lu(torch.linalg.det, (U @ Vh).detach()).sign()[..., None, None]
    rotation: Tensor = torch.cat([U[..., :-1], U[..., -1:] * flip], -1) @ Vh
    return rotation


def kabsch(source: Tensor, target: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    w = torch.ones_like(source[..., :1]) if weights is None else weights[..., None]
    x, y = ((w * cloud).sum(-2, keepdim=True) / w.sum(-2, True) for cloud in (source, target))
    R = nearest_rotation((target - y).mT @ (w * (source - x)))
    return R, (y - x @ R.mT)[..., 0, :]


def _signed_svd(A: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    U, S, Vh = thin_svd(A)
    square = U if A.shape[-2] < A.shape[-1] else Vh.mT
    signs = torch.where(square.amax(-2, True) > -square.amin(-2, True), 1, -1)
    return U * signs, S, Vh * signs.mT


def _with_singular_values(draw: Source, batch: tuple[int, ...], m: int, n: int) -> Tensor:
    """Tall matrices with singular values about one apart. Hard ones are in `tests/spectral`."""
    U = torch.linalg.qr(draw.randn(*batch, m, n))[0] * draw.randn(*batch, 1, n).sign()
    V = draw.randn(*batch, n, n)
    if n == 2:  # near 45°, a vector's entries tie in half precision, and so does its sign
        V = torch.eye(2) + V.tanh() / 8
    values = torch.arange(1, n + 1) + draw.randn(*batch, 1, n).tanh() / 5
    matrix: Tensor = U * values @ torch.linalg.qr(V)[0].mT
    return matrix


def _matrix(source: Source, square: bool = False) -> Arguments:
    n = source.fitting(1, 32, 12, 2, 7, 3)
    m = n if square else min(n + source.pick([0, 2, 17]), source.largest)
    A = _with_singular_values(Source(torch.float64, seed=source.seed), source.batch, m, n)
    A = A if square or source.pick([True, False]) else A.mT.contiguous()
    return ((A * source.scale).to(source.device, source.dtype),)


def _clouds(source: Source) -> Arguments:
    """A cloud, and a moved and blurred copy of it."""
    d, draw = source.fitting(1, 5, 2, 3), Source(torch.float64, seed=source.seed)
    points, batch = max(source.size(4, 7, 100), d + 1), source.batch
    x = draw.randn(*batch, points, d, scale=0.1) + 2 * torch.eye(points, d)
    turn = draw.randn(*batch, d, d)
    y = x @ (turn - turn.mT).matrix_exp() + draw.randn(*x.shape, scale=0.1) + draw.randn(d)
    weights = [1 + draw.randn(*batch, points).tanh() / 2] * source.pick([1, 0])
    tensors = x * source.scale, y * source.scale, *weights
    return tuple(tensor.to(source.device, source.dtype) for tensor in tensors)


def _bad_matrices(source: Source, square: bool = False) -> list[BadCall]:
    A = source.randn(5, 3, 3)
    shapes = [A[0, 0], A[0, 0, 0], *[A[:, :2], A[..., :2]] * square]
    complex_call = BadCall((A.to(torch.complex64),), TypeError, "matrix")
    return [complex_call, *(BadCall((bad,), ValueError, "matrix") for bad in shapes)]


def _bad_clouds(source: Source) -> list[BadCall]:
    x, w = source.randn(5, 4, 3), source.randn(5, 4).abs()
    return [
        *(BadCall((bad, bad), ValueError, "source") for bad in (x[0, 0], x[:, :0], x[..., :0])),
        *(BadCall((x, bad), ValueError, "target") for bad in (x[:, :1], x.mT, x[:2])),
        *(BadCall((x, x, bad), ValueError, "weights") for bad in (w[:, :1], w[:2], w[..., None])),
    ]


def _products(forward: float, backward: float) -> Callable[[Tensor], tuple[float, float]]:
    return lambda matrix: with_backward(
        forward * matrix.numel() * matrix.shape[-1], backward / forward
    )


_NOT_IN_ONNX = {"ONNX": "Refused, as it has no singular value decomposition."}
_row = partial(
    Row,
    family="spectral",
    sample=_matrix,
    bad_calls=_bad_matrices,
    batch_dims=lambda *args: (0,) * len(args),
    output_batch_dims=(0, 0),
    sample_dims=2,
    dtypes=REAL,
    autocast="float32",
    kernels=("svd", "polar_factor", "polar_factor_vjp"),
    structured=True,
    exceptions=_NOT_IN_ONNX,
)
SVD_ROWS = [
    _row(
        "svd",
        function=structops.svd,
        oracle=_signed_svd,
        peer=thin_svd,
        output_batch_dims=(0, 0, 0),
        kernels=("svd", "svd_vjp"),
        # Golub and Reinsch's 21n³ operations; Jacobi's method takes more.
        multiply_adds={
            "svd": _products(10.5, 4),
            "polar_factor": _products(1, 4),
            "polar_kink": _products(1, 2),
            "full_matmul": lambda a, b: with_backward(a.numel() * b.shape[-1]),
        },
        exceptions=_NOT_IN_ONNX
        | {
            "Gradients": "Second order is NaN at repeated singular values.",
            "Layout": "`Vh` is a transposed view.",
        },
    ),
    _row(
        "nearest_rotation",
        function=structops.nearest_rotation,
        sample=partial(_matrix, square=True),
        bad_calls=partial(_bad_matrices, square=True),
        oracle=nearest_rotation,
        peer=nearest_rotation,
        output_batch_dims=(0,),
    ),
    _row("polar", function=structops.polar, oracle=polar, peer=polar),
    _row(
        "kabsch",
        variant="summed in float64",
        function=structops.kabsch,
        sample=_clouds,
        bad_calls=_bad_clouds,
        oracle=kabsch,
        peer=kabsch,
    ),
]
