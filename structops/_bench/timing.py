"""Timing, with contenders that take turns.

Machines differ and are noisy, so a time means little and a ratio more. Contenders take turns, round
after round, and each turn starts with an untimed call, so that nobody inherits another's cold
cache. On a GPU the clock is read only when the device is idle.
"""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds_of(work: Callable[[], Any], calls: int = 1) -> float:
    """The mean time of some calls."""
    start = _clock()
    for _ in range(calls):
        work()
    return (_clock() - start) / calls


def race(
    contenders: Mapping[str, Callable[[], Any]], rounds: int = 15, turn: float = 0.02
) -> dict[str, dict[str, float]]:
    """Each contender's median `seconds` per call, and `spread`: the interquartile range over it."""
    calls, seconds = {}, {}
    for name, work in contenders.items():
        seconds[name] = seconds_of(work)
        if seconds[name] < 5 or rounds > 2:  # or it is slow, and was not only cold
            seconds[name] = seconds_of(work)
        calls[name] = max(1, round(turn / seconds[name]))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            if seconds[name] < 1:  # beyond that, a cold cache does not show
                work()
            samples[name].append(seconds_of(work, calls[name]))
    quartiles = {
        name: statistics.quantiles(times, method="inclusive") for name, times in samples.items()
    }
    return {
        name: {"seconds": mid, "spread": (high - low) / mid}
        for name, (low, mid, high) in quartiles.items()
    }
