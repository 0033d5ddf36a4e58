"""Helpers that tests in several folders share."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from structops._testing.check import differentiate, relative_error
from structops._testing.machine import devices
from structops._testing.rows import Source
from structops._testing.table import OPERATORS

ROOT = Path(__file__).parent.parent
ROWS = {row.title: row for row in OPERATORS}
FIRST_OF_KERNELS = list({(r.kernels, r.dtypes): r for r in reversed(OPERATORS)}.values())
needs_gpu = pytest.mark.skipif("cuda" not in devices(), reason="needs a GPU")
needs_jit = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace"
)
exports_a_jvp = pytest.mark.xfail(
    torch.__version__ < "2.12", reason="this torch cannot export torch.func.jvp", strict=True
)
GPU = ("cuda",) * ("cuda" in devices())
HARDWARE, EVERYWHERE = ("cpu", *GPU), ("cpu", "emulated", *GPU)


def case(row, device, *dtype, quick):
    """Parameters for the `row` fixture, and for `dtype` if there is one."""
    name = "-".join([row.title, device, *(str(d).removeprefix("torch.") for d in dtype)])
    marks = [needs_gpu] if device == "cuda" else []
    if row not in quick or (device == "emulated" and row not in FIRST_OF_KERNELS):
        marks.append(pytest.mark.full)
    return pytest.param((row, device), *dtype, id=name, marks=marks)


def _useful(row, devices):
    present = [device for device in devices if device in EVERYWHERE]
    return [device for device in present if not (row.plain and device == "emulated")]


def each_row_on(*devices, rows=OPERATORS, quick=OPERATORS):
    """These rows on each device. CI runs the `quick` ones."""
    params = [case(row, device, quick=quick) for row in rows for device in _useful(row, devices)]
    return pytest.mark.parametrize("row", params, indirect=True)


each_row = each_row_on(*EVERYWHERE)


def each_row_in(*dtypes, on=EVERYWHERE, quick=OPERATORS):
    """Every row, on each device, with each of these dtypes that it supports."""
    params = [
        case(row, device, dtype, quick=quick)
        for row in OPERATORS
        for device in _useful(row, on)
        for dtype in dtypes or row.dtypes
        if dtype in row.dtypes
    ]
    return pytest.mark.parametrize(("row", "dtype"), params, indirect=["row"])


def sample(row, dtype=torch.float64, **options):
    """A sample that takes the last of every choice, and so has the largest sizes."""
    return row.sample(replace(Source(dtype, choose=lambda options: options[-1]), **options))


def positions(args, integers=False):
    """Where the tensors are that can have a gradient; or where all are."""
    tensors = [(i, arg) for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
    return [i for i, x in tensors if integers or x.is_floating_point() or x.is_complex()]


def substitute(args, changes):
    return tuple(changes.get(i, arg) for i, arg in enumerate(args))


def of_tensors(function, args, integers=False):
    """`function` with its other arguments bound, and the tensors to call it with."""
    places = positions(args, integers)

    def bound(*tensors):
        return function(*substitute(args, dict(zip(places, tensors, strict=True))))

    return bound, tuple(args[i] for i in places)


def assert_agree(found, expected, tolerance=1e-12, scale=None):
    """Each result's RMS error and worst element are within `tolerance` of its own size.

    A result that cancels has no size of its own: give that of its terms as `scale`.
    """
    found, expected = ([x] if isinstance(x, torch.Tensor) else x for x in (found, expected))
    for i, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert a.dtype == b.dtype and a.shape == b.shape, f"result {i}"
        error = relative_error(a.detach(), b.detach())
        if scale is not None and error > tolerance:
            error = float((a.detach() - b.detach()).abs().max() / scale)
        assert error <= tolerance, f"result {i} is off by {error:.1e}"


class PrivateCalls(TorchDispatchMode):
    """Records calls to torch.ops.structops, each as (operator, arguments, result)."""

    def __init__(self):
        super().__init__()
        self.forward, self.backward = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.namespace == "structops":
            calls = self.backward if function.name().endswith("_vjp") else self.forward
            calls.append((function, args, result))
        return result


def private_calls(row, args):
    with PrivateCalls() as calls:
        differentiate(row.function, args)
    return calls


def kernels_run_by(work):
    """The names of the native kernels that `work()` calls."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    matches = (re.fullmatch(r"structops_\w+::(\w+)", event.name) for event in profile.events())
    return [match[1] for match in matches if match]


@contextmanager
def deterministic(mode=True):
    torch.use_deterministic_algorithms(mode)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def environment(device="cpu", **changes):
    """This process's environment with the default back end, GPUs only for `"cuda"`, and changes."""
    folders = str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")
    path = os.pathsep.join(filter(None, folders))
    merged = os.environ | {"STRUCTOPS_BACKEND": None, "PYTHONPATH": path}
    if device != "cuda":
        merged |= {"CUDA_VISIBLE_DEVICES": "", "TORCH_CUDA_ARCH_LIST": None}
    merged |= changes
    return {key: str(value) for key, value in merged.items() if value is not None}


def python(*args, env=None, cwd=None, executable=sys.executable, prefix=(), status=0):
    """Runs Python in a new process, and requires it to exit with `status`."""
    command = [*prefix, str(executable), *map(str, args)]
    result = subprocess.run(
        command, env=env or environment(), cwd=cwd, capture_output=True, text=True, timeout=3000
    )
    assert result.returncode == status, f"{result.stdout[-4000:]}\n{result.stderr[-4000:]}"
    return result
