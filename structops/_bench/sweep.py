"""`structops sweep`: looking for sizes at which plain torch is faster.

The benchmarks have the shapes that the kernels are tuned for. The sweep draws others from each
operator's row: batches from 1 to 100,000, odd and round sizes, every dtype, contiguous and
transposed tensors, one and two threads, with and without a backward. The contenders are the
derivation and the row's `peer`. On a CPU our calls have the default back end, as a user's do.
"""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from structops._bench.case import FORWARD, TRAINING, Contenders, work
from structops._bench.fresh import peak_of
from structops._bench.roofline import copy_seconds, demands
from structops._bench.timing import race, seconds_of
from structops._testing.check import map_tensors
from structops._testing.rows import Arguments, Row, Source
from structops.runtime.backends import backend

BATCHES = 1, 1000, 100_000, 7, 100, 10_000  # a short sweep takes the first few
SIZES = 2, 3, 4, 8, 13, 16, 24, 31, 32, 48, 64, 100, 128, 255, 512
MOST_BYTES, MOST_MULTIPLY_ADDS = 2**25, 10**8


class _TooLarge(Exception):
    pass


class _Anywhere(Source):
    """A source with sizes of its own, as a row's are small to test quickly."""

    def size(self, *options: int) -> int:
        return int(self.pick([size for size in SIZES if size <= self.largest]))

    fitting = size

    def randn(self, *shape: int, scale: float = 1.0) -> Tensor:
        if 4 * math.prod(shape) > MOST_BYTES / 2:
            raise _TooLarge
        return super().randn(*shape, scale=scale)


def _sample(row: Row, source: Source) -> Arguments:
    """Arguments with this batch, if one sample says that they are not too much work."""
    moved, multiply_adds = demands(partial(row.function, *row.sample(replace(source, batch=(1,)))))
    twice = demands(partial(row.function, *row.sample(replace(source, batch=(2,)))))[0]
    batch = source.batch[0]
    if moved + (twice - moved) * batch > MOST_BYTES or multiply_adds * batch > MOST_MULTIPLY_ADDS:
        raise _TooLarge
    return row.sample(source)


def _transposed(x: Tensor) -> Tensor:
    return x.mT.contiguous().mT if x.dim() > 1 else x


def draw(row: Row, index: int, device: str) -> tuple[dict[str, Any], Arguments]:
    """A point's settings and its arguments, the same every time.

    A point that would take the derivation seconds is drawn again.
    """
    batch, choose = BATCHES[index % len(BATCHES)], random.Random(f"{row.title} {index}").choice
    for seed in count():
        dtype = choose([torch.float32, *(d for d in row.dtypes if d != torch.float16)])
        largest = choose([4, 16, 64, 512, 4096])
        with suppress(_TooLarge):
            args = _sample(
                row, _Anywhere(dtype, (batch,), largest, 1000 * index + seed, None, device)
            )
            break
        batch = batch if seed % 20 < 19 else batch // 2
    layout = choose(["contiguous", "contiguous", "transposed"])
    point = {
        "operator": row.title,
        "shapes": [list(x.shape) for x in args if isinstance(x, Tensor)],
        "dtype": str(dtype).removeprefix("torch."),
        "layout": layout,
        "threads": choose([1, 2]),
        "mode": choose([FORWARD, TRAINING]) if row.has_backward else FORWARD,
    }
    return point, map_tensors(_transposed, args) if layout == "transposed" else args


def _on(name: str, step: Callable[[], Any]) -> Any:
    with backend(name):
        return step()


def _contenders(row: Row, mode: str, args: Arguments, device: str, compiled: bool) -> Contenders:
    def step(function: Callable[..., Any]) -> Callable[[], Any]:
        return work(mode, torch.compile(function, dynamic=False) if compiled else function, *args)

    if compiled:
        torch.compiler.reset()
    ours = step(row.timed or row.function)
    _on("native", ours)  # which raises if there are no kernels
    chosen = "auto" if device == "cpu" else "native"
    found = {"structops": partial(_on, chosen, ours), "derivation": partial(_on, "torch", ours)}
    with suppress(RuntimeError):  # torch lacks the dtype
        if row.peer:
            work(mode, row.peer, *args)()
            found["torch"] = partial(_on, "torch", step(row.peer))
    return dict(found)


def is_slower(seconds: dict[str, float]) -> bool:
    """Whether we take over 25% and 25 µs longer than another contender."""
    return seconds["structops"] > 1.25 * min(seconds.values()) + 25e-6


def _timed(contenders: Contenders) -> dict[str, float]:
    """Each contender's seconds.

    Most points are settled by one call. A close one is raced. If we then look slower it is raced
    again for longer, so that noise does not decide.
    """
    seconds = {name: min(seconds_of(step) for _ in range(2)) for name, step in contenders.items()}
    for rounds, turn in (3, 0.002), (9, 0.01):
        close = {k: v for k, v in contenders.items() if seconds[k] < 3 * seconds["structops"]}
        if len(close) > 1 and (rounds == 3 or is_slower(seconds)):
            seconds |= {k: times["seconds"] for k, times in race(close, rounds, turn).items()}
    return seconds


def timed_points(
    row: Row, points: int, device: str = "cpu", compiled: bool = False
) -> Iterator[Any]:
    """Each point's settings, with every contender's `seconds`."""
    threads = torch.get_num_threads()
    try:
        for index in range(points):
            point, args = draw(row, index, device)
            torch.set_num_threads(point["threads"])
            yield point | {
                "seconds": _timed(_contenders(row, point["mode"], args, device, compiled))
            }
    finally:
        torch.set_num_threads(threads)


def growth(row: Row, usual: int = 2**22) -> dict[str, Any]:
    """A training step at a batch that moves `usual` bytes, and at ten times that.

    It gives the `seconds`, and the peak `memory` as a multiple of the bytes moved. Both should
    grow tenfold, and time by more for leaving the cache: `copy` has that of a copy of those bytes.
    """

    def step(batch: int) -> Callable[[], Any]:
        args = row.sample(Source(batch=(batch,), largest=256, choose=lambda options: options[-1]))
        mode = TRAINING if row.has_backward else FORWARD
        return partial(_on, "native", work(mode, row.timed or row.function, *args))

    batch = max(1, usual // (demands(step(3))[0] - demands(step(2))[0]))
    steps = {str(size): step(size) for size in (batch, 10 * batch)}
    moved = {step: demands(step)[0] for step in steps.values()}
    return {
        "operator": row.title,
        "batch": batch,
        "seconds": [times["seconds"] for times in race(steps, rounds=3).values()],
        "copy": [copy_seconds(size, "cpu") for size in moved.values()],
        "memory": [(peak_of(step) or math.nan) / size for step, size in moved.items()],
    }
