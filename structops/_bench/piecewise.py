"""The piecewise family's benchmarks.

`gelu` is what a learned activation replaces, and `clone` is the cost of reading the input and
writing an output. The inputs are Gaussian, with a standard deviation of a quarter of the knots'
range.
"""

import math
from functools import partial

import torch
from torch.nn.functional import gelu

import structops
from structops._bench.case import FORWARD, TRAINING, Case, Contenders, work
from structops._testing.rows import Source
from structops.piecewise.nonlin import nonlin


def _contenders(
    mode: str, device: str, shape: tuple[int, ...], dim: int, N: int, peers: tuple[str, ...]
) -> Contenders:
    source = Source(device=device)
    x, params = source.randn(*shape, scale=N / 8), source.randn(shape[dim], N + 1)
    params[:, 0] = math.log(0.5)
    if len(shape) == 4:
        x = x.contiguous(memory_format=torch.channels_last)
    contenders = {"structops": work(mode, structops.learned_nonlin, x, params, dim)}
    if "gelu" in peers:
        contenders["gelu"] = work(mode, gelu, x)
    if "derivation" in peers:
        contenders["derivation"] = work(mode, nonlin, x, params, dim)
    if "compiled" in peers:
        torch.compiler.reset()  # or it would stop compiling after a few shapes
        contenders["compiled"] = work(mode, torch.compile(nonlin, dynamic=False), x, params, dim)
    return contenders | ({"clone": x.clone} if mode == FORWARD else {})


_USUAL = (8, 256, 512)
_SIZES = {  # shape, dim and pieces
    "(8, 256, 512)": (_USUAL, 1, 16),
    "(32, 256, 4096)": ((32, 256, 4096), 1, 16),
    "(4096, 768), last": ((4096, 768), -1, 16),
    "(16, 64, 56, 56), last": ((16, 64, 56, 56), 1, 16),
    **{f"(8, 256, 512), N = {N}": (_USUAL, 1, N) for N in (4, 64, 256)},
}


def _peer_case(mode: str, device: str, label: str) -> Case:
    peers, headline = ("gelu", "derivation", "compiled"), device == "cpu" and "N =" not in label
    contenders = partial(_contenders, mode, device, *_SIZES[label], peers)
    return Case(f"learned_nonlin, {mode}", label, contenders, peers[1:], headline, device=device)


def _growth_case(device: str, shape: tuple[int, ...]) -> Case:
    return Case(
        "learned_nonlin, growth and memory",
        str(shape),
        partial(_contenders, TRAINING, device, shape, 1, 16, ("gelu",)),
        input_bytes=4 * (math.prod(shape) + 17 * shape[1]),
        device=device,
    )


def cases(device: str) -> list[Case]:
    """The family's cases on this kind of device."""
    growth = _USUAL, (80, 256, 512), (8, 2560, 512), (16, 64, 56, 56)
    return [
        *(_peer_case(mode, device, label) for mode in (FORWARD, TRAINING) for label in _SIZES),
        *(_growth_case(device, shape) for shape in growth),
    ]
