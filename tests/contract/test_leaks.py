"""Memory stays level over 10,000 steps, whether they succeed or are refused."""

import ctypes
import gc
import sys
from contextlib import suppress

import pytest
import torch
from support import each_row_on, sample

from structops._testing.check import differentiate
from structops._testing.rows import Source


class Heap(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in names.split())


def growth(step, steps):
    """The bytes that a warm step keeps. A block of Python's own allocator counts as 16."""
    statistics = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    statistics.restype = Heap

    def after(count):
        for _ in range(count):
            step()
        gc.collect()
        heap = statistics()
        return heap.uordblks + heap.hblkhd + 16 * sys.getallocatedblocks()

    before = after(200)
    return (after(steps) - before) / steps


def test_the_smallest_leak_would_show():
    kept = []
    assert growth(lambda: kept.append(torch.empty(0)), 1000) > 100


@pytest.mark.full
@each_row_on("cpu")
def test_ten_thousand_steps_keep_nothing(row):
    args, refused = sample(row, torch.float32), row.bad_calls(Source())[-1:]
    grads = differentiate(row.function, args)[1]

    def step():
        differentiate(row.function, args, grads)
        for bad in refused:
            with suppress(bad.error):
                row.function(*bad.args)

    assert growth(step, 10_000) < 8
