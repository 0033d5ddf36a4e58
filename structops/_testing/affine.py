"""The affine family's rows: samples, oracles and bad calls.

The suite passes arguments by position, so options that are keyword-only get a wrapper.
"""

import math
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

import structops
from structops._testing.rows import REAL, Arguments, BadCall, ModuleRow, Row, Source, with_backward
from structops._testing.warp import WARPS


def _baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, beta: float, alpha: float) -> Tensor:
    return structops.baddbmm(input, batch1, batch2, beta=beta, alpha=alpha)


def _matrices(source: Source) -> Arguments:
    m, k, n = source.size(1, 16, 2, 7), source.size(1, 16, 4, 3), source.size(1, 16, 9, 2, 5)
    sides = (source.data, m, n), (source.data, m, k), (source.randn, k, n)
    tensors = (draw(*source.batch, *side, scale=k**-0.25) for draw, *side in sides)
    return *tensors, source.pick([0.0, 1.0, 0.5]), source.pick([1.0, -1.5])


def _bad_matrices(source: Source) -> list[BadCall]:
    C, A, B = source.randn(3, 4, 6), source.randn(3, 4, 5), source.randn(3, 5, 6)
    wrong = [((bad, A, B), "input") for bad in (C[:2], C[:, :2], C[..., :2], C[0, 0, :2])]
    wrong += [((C, A, bad), "batch2") for bad in (B[:2], B[:, :4], B[0, :, 0])]
    wrong += [((C, A[0, 0], B), "batch1")]
    return [BadCall((*tensors, 1.0, 1.0), ValueError, name) for tensors, name in wrong]


def _affine_grid(theta: Tensor, size: Any, align_corners: bool | None, grad_scale: float) -> Tensor:
    """Takes the last sizes alone, so that the suite may change the batch."""
    known = isinstance(theta, Tensor) and not theta.is_nested and isinstance(size, tuple)
    size = (*theta.shape[:-2], 1, *size) if known else size
    return structops.affine_grid(theta, size, align_corners, grad_scale=grad_scale)


def _on_base_grid(theta: Tensor, axes: list[list[float]], scale: float, xy: bool) -> Any:
    """Writes the base grid out. For a scaled gradient, a share of `theta` is held still."""
    mesh = torch.meshgrid([theta.new_tensor(axis) for axis in axes], indexing="ij")
    base = torch.stack([*(mesh[::-1] if xy else mesh), torch.ones_like(mesh[0])], -1)
    theta = theta if scale == 1 else scale * theta + (1 - scale) * theta.detach()
    return (base.flatten(0, -2) @ theta.mT).unflatten(-2, base.shape[:-1])


def _dense_grid(theta: Tensor, size: tuple[int, ...], corners: bool, scale: float) -> Any:
    def place(j: int, n: int) -> float:
        return -1 + 2 * j / (n - 1) if corners and n > 1 else -1 + 2 * (j + 0.5) / n

    return _on_base_grid(theta, [[place(j, n) for j in range(n)] for n in size], scale, xy=True)


def _thetas(source: Source) -> Arguments:
    plane = (source.size(1, 40, 5), source.size(1, 2, 70, 16, 11))
    size = (*[source.size(1, 3)] * source.pick([1, 0]), *plane)
    theta = source.data(*source.batch, len(size), len(size) + 1)
    return theta, size, source.pick([True, False]), 1.0


def _bad_thetas(source: Source) -> list[BadCall]:
    theta = source.randn(3, 2, 3)
    return [
        *(BadCall((x, (4, 4), False, 1.0), ValueError, "theta") for x in (theta.mT, theta[0, 0])),
        *(BadCall((theta, n, False, 1.0), ValueError, "size") for n in ((4,), (4, 0), (-1, 4))),
    ]


def _legacy(theta: Tensor) -> Any:
    return _LEGACY(theta)


_LEGACY = structops.nn.LegacyAffineGrid(3, 7, lr=0.25)
_LEGACY_AXES = [[-1 + 2 * j / n for j in range(n)] for n in (3, 7)]


def _picks(source: Source) -> Arguments:
    """There are few words, so that most are picked several times."""
    V, E, K = source.size(1, 300, 9), source.size(1, 130, 32, 19), source.size(1, 40, 2, 7)
    generator = torch.Generator().manual_seed(source.seed)
    indices = torch.randint(V, (*source.batch, K), generator=generator)
    return (
        source.data(*source.batch, E),
        source.randn(V, E, scale=E**-0.5),
        source.data(V) if source.pick([False, True]) else None,
        indices.to(source.device, source.pick([torch.int32, torch.int64])),
    )


def _bad_picks(source: Source) -> list[BadCall]:
    x, W, b = source.randn(3, 4), source.randn(5, 4), source.randn(5)
    j = torch.ones(3, 2, dtype=torch.long, device=source.device)
    return [
        *(BadCall((bad, W, b, j), ValueError, "input") for bad in (x[:, 1:], x[0, 0])),
        BadCall((x, W[0], b, j), ValueError, "weight"),
        *(BadCall((x, W, bad, j), ValueError, "bias") for bad in (b[1:], b[None])),
        *(BadCall((x, W, b, bad), ValueError, "indices") for bad in (j[1:], j[0, 0], j.to("meta"))),
        *(BadCall((x, W, b, bad), TypeError, "indices") for bad in (j.float(), j.bool())),
        *(BadCall((x, W, b, j * k), IndexError, "indices") for k in (-1, 5, 2**32) if j.is_cpu),
    ]


def _all_scores(x: Tensor, W: Tensor, b: Tensor | None, j: Tensor) -> Tensor:
    return (x @ W.T + (0 if b is None else b)).gather(-1, j.long())


def _nce(scores: Tensor, log_noise: Tensor) -> Tensor:
    return structops.nce_loss(scores, log_noise, log_norm=0.5, reduction="none")


def _softmax(scores: Tensor, log_noise: Tensor) -> Tensor:
    return structops.sampled_softmax_loss(scores, log_noise, reduction="none")


def _by_probabilities(nce: bool, scores: Tensor, log_noise: Tensor) -> Tensor:
    """In logarithms, as a probability leaves the range at a score of 710."""
    p, q = scores - 0.5, math.log(scores.shape[-1] - 1) + log_noise
    if nce:
        against = torch.cat([(q - p)[..., :1], (p - q)[..., 1:]], -1)
        return against.logaddexp(torch.zeros_like(against)).sum(-1)
    return reduce(torch.logaddexp, (p - q).unbind(-1)) - (p - q)[..., 0]


def _scores(source: Source) -> Arguments:
    shape = *source.batch, source.size(2, 101, 6)
    return source.data(*shape), source.randn(*shape) - math.log(shape[-1])


def _bad_scores(source: Source) -> list[BadCall]:
    s = source.randn(3, 4)
    return [
        *(BadCall((bad, bad), ValueError, "scores") for bad in (s[0, 0], s[:, :1])),
        *(BadCall((s, bad), ValueError, "log_noise") for bad in (s[:, 1:], s[1:], s[None])),
    ]


_row = partial(Row, family="affine", dtypes=REAL)
_loss = partial(
    _row,
    sample=_scores,
    bad_calls=_bad_scores,
    batch_dims=lambda *_: (0, 0),
    autocast="float32",
    plain=True,
    exceptions={
        "Devices": "It has no kernel, and runs in torch's operators on all of them.",
        "Threads": "Those may use several at any size.",
    },
)
OPERATORS = [
    _row(
        "baddbmm",
        function=_baddbmm,
        sample=_matrices,
        oracle=lambda C, A, B, beta, alpha: (
            beta * C + alpha * (A[..., None] * B.unsqueeze(-3)).sum(-2)
        ),
        bad_calls=_bad_matrices,
        batch_dims=lambda *_: (0, 0, 0, None, None),
        sample_dims=2,
        multiply_adds={
            "baddbmm": lambda input, batch1: with_backward(input.numel() * batch1.shape[-1])
        },
        peer=lambda C, A, B, beta, alpha: torch.baddbmm(C, A, B, beta=beta, alpha=alpha),
        exceptions={
            "Dtypes": "Complex ones work too, in torch's product.",
            "Inputs": "`inplace=True` writes to `input`.",
        },
    ),
    _row(
        "affine_grid",
        function=_affine_grid,
        sample=_thetas,
        oracle=_dense_grid,
        bad_calls=_bad_thetas,
        multiply_adds={
            "affine_grid": lambda theta, sizes: with_backward(
                theta.shape[:-1].numel() * math.prod(sizes), 1
            )
        },
        peer=lambda theta, size, corners, _: torch.nn.functional.affine_grid(
            theta, [len(theta), 1, *size], corners
        ),
        batch_dims=lambda *_: (0, None, None, None),
        sample_dims=2,
        autocast="float32",
    ),
    _row(
        "affine_grid",
        variant="legacy, with a scaled gradient",
        function=_legacy,
        sample=lambda source: (source.data(*source.batch, 2, 3),),
        oracle=lambda theta: _on_base_grid(theta, _LEGACY_AXES, 0.25, xy=False),
        bad_calls=lambda source: [BadCall((source.randn(3, 3, 4),), ValueError, "theta")],
        batch_dims=lambda _: (0,),
        sample_dims=2,
        autocast="float32",
        approximate=True,
        exceptions={"Gradients": "`grad_scale` and `lr` multiply them, in forward mode too."},
    ),
    *WARPS,
    _row(
        "index_linear",
        function=structops.index_linear,
        sample=_picks,
        oracle=_all_scores,
        bad_calls=_bad_picks,
        multiply_adds={
            "index_linear": lambda input, indices: with_backward(input.shape[-1] * indices.numel())
        },
        peer=_all_scores,
        batch_dims=lambda *_: (0, None, None, 0),
        autocast="result",
        exceptions={
            "Transforms": "`sparse=True` is for plain autograd. `func.grad` keeps the gather."
        },
    ),
    _loss("nce_loss", function=_nce, oracle=partial(_by_probabilities, True)),
    _loss("sampled_softmax_loss", function=_softmax, oracle=partial(_by_probabilities, False)),
]
MODULES = [ModuleRow("IndexLinear", partial(structops.nn.IndexLinear, 6, 9), (6,))]
