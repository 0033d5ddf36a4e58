"""Measuring in a fresh process: peak memory, and the time to import, build and load."""

import ctypes
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import structops
from structops._bench.table import cases_of
from structops._testing.check import differentiate
from structops._testing.rows import Source
from structops._testing.table import rows_of
from structops.runtime.backends import backend


def _in_new_process(code: str, **environment: str) -> Any:
    here = Path(structops.__file__).parent.parent  # this copy, even if it is not installed
    command = [sys.executable, "-c", f"import sys; sys.path.append({str(here)!r})\n{code}"]
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        raise RuntimeError(f"a measuring process failed:\n{result.stderr}")
    return json.loads(result.stdout)


def _resident(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s+(\d+) kB", status)[0])


def peak_of(work: Callable[[], Any]) -> int | None:
    """The most that `work()` adds to this process's resident memory, if Linux will say."""
    if not os.access("/proc/self/clear_refs", os.W_OK):
        return None
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # or freed memory would be used unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident("VmRSS")
    results = work()
    peak = max(_resident("VmHWM"), _resident("VmRSS"))
    del results
    return peak - before


def _peak_here(family: str, index: int, name: str, threads: int) -> int | None:
    torch.set_num_threads(threads)
    with backend("native"):
        work = cases_of(family)[index].contenders()[name]
        for row in rows_of(family):
            differentiate(row.function, row.sample(Source()))
        torch.ones(1 << 20).add_(1)  # starts the threads
        return peak_of(work)


def _peak_on_gpu(family: str, index: int, name: str) -> int:
    with backend("native"):
        work = cases_of(family, "cuda")[index].contenders()[name]
        work()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
    return torch.cuda.max_memory_allocated() - before


def peak_bytes(family: str, index: int, device: str = "cpu", name: str = "structops") -> int | None:
    """A contender's extra memory in one of a family's cases, or `None` if it cannot be measured.

    It is how far one call raises the resident size, results and scratch included. Tiny calls go
    first, so that loading code does not count. malloc is told to return freed blocks at once, so
    that reusing them does not hide any. This needs Linux. On a GPU, torch's allocator keeps the
    peak itself, and no new process is needed.
    """
    if device == "cuda":
        return _peak_on_gpu(family, index, name)
    if not os.access("/proc/self/clear_refs", os.W_OK):
        return None
    call = f"_peak_here({family!r}, {index}, {name!r}, {torch.get_num_threads()})"
    code = f"from structops._bench.fresh import _peak_here; print({call})"
    return int(_in_new_process(code, MALLOC_MMAP_THRESHOLD_="65536"))


_START_UP = """
import time, torch
torch.zeros(1, device={device!r})
start = time.perf_counter()
import structops
imported = time.perf_counter()
structops.runtime.loader.load({family!r}, {device!r})
print([imported - start, time.perf_counter() - imported])
"""


def start_up_seconds(family: str, device: str = "cpu") -> dict[str, float]:
    """One cold build; and the median of five imports (after torch's) and of five warm loads."""
    with tempfile.TemporaryDirectory() as empty:
        folders = {"STRUCTOPS_CACHE_DIR": empty, "STRUCTOPS_PREBUILT_DIR": empty}
        code = _START_UP.format(family=family, device=device)
        cold, *warm = [_in_new_process(code, **folders) for _ in range(6)]
    imports, loads = zip(*warm, strict=True)
    return {
        "import": statistics.median(imports),
        "cold build": cold[1],
        "warm load": statistics.median(loads),
    }
