"""The spectral family's benchmarks: many small matrices, one large one, and growth.

Matrices are covariances of 4n Gaussian samples, plus one strong direction for power iteration to
find. The peer is plain torch under autograd. For the series it is the loop too, started at the
eigenvector, which is how the series is defined. For the converged vector it is `torch.linalg.eigh`.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import structops
from structops._bench.case import FORWARD, TRAINING, Case, Contenders, work
from structops._testing import spectral as peers
from structops._testing.rows import Arguments, Source


def _pair(
    name: str, M: Tensor, v: Tensor
) -> tuple[Callable[..., Any], Callable[..., Any], Arguments]:
    """Our function, its peer, and their arguments."""
    ours = getattr(structops, name.split()[0])
    ours = partial(ours, grad="series") if name.endswith("series") else ours
    if name == "power_iteration_once":
        top = torch.linalg.eigh(M)[1][..., -1:]
        return ours, peers.power_iteration, (M, top.contiguous())
    if name.endswith("converged"):
        return ours, peers.dominant, (M, v)
    if name.startswith("power"):
        return partial(ours, num_iter=19), peers.power_iteration, (M, v)
    if name.startswith("eigh"):
        return ours, torch.linalg.eigh, (M,)
    extra = {"top_eigh": (1,), "eigenprojector": (1,), "matrix_function": (torch.tanh,)}
    return ours, getattr(peers, name), (M, *extra.get(name, ()))


def _contenders(
    name: str, mode: str, shape: tuple[int, ...], device: str, compiled: bool
) -> Contenders:
    source, n = Source(device=device), shape[-1]
    X, strong = source.randn(*shape[:-1], 4 * n), source.randn(*shape[:-1], 1)
    M = X @ X.mT / (4 * n) + 4 * strong @ strong.mT / n
    ours, peer, args = _pair(name, M, source.randn(*shape[:-1], 1))
    contenders = {"structops": work(mode, ours, *args), "torch": work(mode, peer, *args)}
    if compiled:
        torch.compiler.reset()
        contenders["compiled"] = work(mode, torch.compile(peer, dynamic=False), *args)
    return contenders


_USUAL, _LARGE = (256, 16, 16), (512, 512)
_EIGH = (4096, 3, 3), (1024, 8, 8), _USUAL, (64, 32, 32), (1, 32, 32)
_GROWTH = _USUAL, (2560, 16, 16), (256, 32, 32)
_NAMES = (  # a function, and perhaps its variant
    "inv_sqrtm",
    "sqrtm",
    "logm",
    "eigenprojector",
    "eigh",
    "eigh series",
    "top_eigh",
    "matrix_function",
    "power_iteration",
    "power_iteration converged",
    "power_iteration series",
    "power_iteration_once",
)


def _cases(name: str, device: str) -> Iterator[Case]:
    def case(table: str, label: str, mode: str, shape: tuple[int, ...], headline: bool) -> Case:
        compiled = table.startswith("power_iteration")
        return Case(
            table,
            label,
            partial(_contenders, name, mode, shape, device, compiled),
            agree=("torch", "compiled"),
            headline=headline and device == "cpu",
            input_bytes=4 * math.prod(shape) * ("growth" in table),
            device=device,
        )

    if name == "eigh":
        for shape in _EIGH:
            yield case(f"eigh, {FORWARD}", str(shape), FORWARD, shape, shape[0] > 1)
    if name == "power_iteration":
        for shape in (_USUAL, (4096, 3, 3), (16, 128, 128)):
            yield case(f"{name}, {TRAINING}", str(shape), TRAINING, shape, shape == _USUAL)
    else:
        yield case(f"Spectral, {_USUAL}, {TRAINING}", name, TRAINING, _USUAL, name == "inv_sqrtm")
    for mode in (FORWARD, TRAINING):
        yield case(f"Spectral, one 512×512 matrix, {mode}", name, mode, _LARGE, True)
    if name in ("eigh", "inv_sqrtm", "power_iteration"):
        for shape in _GROWTH:
            yield case("Spectral, growth and memory", f"{name} {shape}", TRAINING, shape, False)


def cases(device: str) -> list[Case]:
    """The family's cases on this kind of device."""
    return [case for name in _NAMES for case in _cases(name, device)]
