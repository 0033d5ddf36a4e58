"""The least time in which this machine could do a case's work.

A program must move its bytes, and do its arithmetic. A case's bound is the longer of the times for
a copy of as many bytes, and for that arithmetic at the processor's peak rate. It is an estimate:
reading is cheaper than copying, so a share of it can pass 100%.

S. Williams, A. Waterman and D. Patterson, "Roofline: an insightful visual performance model for
multicore architectures", Communications of the ACM, 2009.
"""

import ctypes
import inspect
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from structops._bench.timing import race
from structops._testing.table import OPERATORS
from structops.runtime.arguments import items_in
from structops.runtime.internals import argument_names
from structops.runtime.loader import locate
from structops.runtime.toolchain import BuildError, Target

FORMULAS = {name: formula for row in OPERATORS for name, formula in row.multiply_adds.items()}


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in items_in(values) if isinstance(x, Tensor) and x.layout is torch.strided]


def _bytes(x: Tensor) -> int:
    sizes = [size for size, stride in zip(x.shape, x.stride(), strict=True) if stride or not size]
    return math.prod(sizes) * x.element_size()


def _multiply_adds(operator: Any, args: Any, kwargs: Any, result: Any) -> float:
    name = operator.name().partition("::")[2]
    if operator.namespace == "structops":
        formula = FORMULAS[name.removesuffix("_vjp")]
        named = dict(zip(argument_names(operator), args, strict=True))
        both = formula(*(named[key] for key in inspect.signature(formula).parameters))
        return both[name.endswith("_vjp")]
    if name.endswith("linalg_eigh"):
        return FORMULAS["eigh"](args[0])[0]
    count = flop_registry.get(operator.overloadpacket)
    return count(*args, **kwargs, out_val=result) / 2 if count else 0


class _Meter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.multiply_adds = 0.0
        self.made: set[int] = set()  # storages, by address
        self.read: dict[int, int] = {}  # bytes, by the address of the first

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, given = operator(*args, **(kwargs or {})), _tensors(args)
        storages = {x.untyped_storage().data_ptr() for x in given}
        self.made |= {y.untyped_storage().data_ptr() for y in _tensors(result)} - storages
        if operator.is_view or "_like" in operator.name() or "::new_" in operator.name():
            return result
        for x in given:
            if x.untyped_storage().data_ptr() not in self.made:
                self.read[x.data_ptr()] = max(self.read.get(x.data_ptr(), 0), _bytes(x))
        # In float32's: a complex product is four real ones, and float64 has half the lanes.
        weights = {torch.float64: 2, torch.complex64: 4, torch.complex128: 8}
        weight = max((weights.get(x.dtype, 1) for x in given), default=1)
        self.multiply_adds += weight * _multiply_adds(operator, args, kwargs or {}, result)
        return result


def demands(work: Callable[[], Any]) -> tuple[int, float]:
    """The bytes that `work()` must move, and the multiply-adds that it must do.

    The bytes are those of the tensors that it reads but did not make, and of its results: what lies
    between need never reach memory. The multiply-adds come from the formulas in the operator table,
    and from torch's for matrix products. Torch's other operators count as free. A backward is
    charged for all its gradients, and a table for all its rows.
    """
    with _Meter() as meter:
        results = _tensors(work())
    return sum(meter.read.values()) + sum(map(_bytes, results)), meter.multiply_adds


def copy_seconds(moved: int, device: str) -> float:
    """The time to read half as many bytes, and write them elsewhere.

    Bandwidth depends on which cache the data fit in, so each case gets a copy of its own size,
    between tensors that exist already.
    """
    source, target = torch.ones(2, max(1, moved // 8), device=device).unbind()
    return race({"copy": lambda: target.copy_(source)}, rounds=3)["copy"]["seconds"]


def _register_loop(threads: int, count: int = 10**9) -> float:
    loop = ctypes.CDLL(str(locate(Target("probe")))).multiply_adds
    loop.argtypes, loop.restype = (ctypes.c_int64, ctypes.c_float), ctypes.c_float
    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        list(pool.map(loop, [count] * threads, [0.5] * threads))
        return threads * count / (time.perf_counter() - start)


@cache
def peak_rate(device: str, threads: int) -> float:
    """Multiply-adds a second, in float32.

    The peak is that of a loop of multiply-adds in registers, on every thread. On a GPU it is that
    of a large matrix product without TF32.
    """
    n = 8192 if device == "cuda" else 1024
    matrix = torch.ones(n, n, device=device)
    rates = [n**3 / race({"product": lambda: matrix @ matrix}, rounds=3)["product"]["seconds"]]
    with suppress(BuildError):  # kernels may be prebuilt, with no compiler at hand
        rates += [_register_loop(threads) for _ in range(9 * (device == "cpu"))]
    return max(rates)


def roofline(work: Callable[[], Any], device: str) -> dict[str, float]:
    """The `bytes` and `multiply_adds` of `work()`, and the least seconds for each."""
    moved, multiply_adds = demands(work)
    return {
        "bytes": moved,
        "multiply_adds": multiply_adds,
        "memory": copy_seconds(moved, device),
        "arithmetic": multiply_adds / peak_rate(device, torch.get_num_threads()),
    }
