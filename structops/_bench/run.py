"""Running a case: it is checked, timed against its peers, and set beside its bound.

Our operators run on the `native` back end. On a GPU a `dense` peer may use TF32, as the strongest
does. That keeps three digits, so that peer is checked more loosely.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch

from structops._bench.case import Case
from structops._bench.roofline import roofline
from structops._bench.timing import race
from structops._testing.check import relative_error
from structops.runtime.backends import backend
from structops.runtime.rules import as_tuple
from structops.runtime.toolchain import BuildError, find_compiler


@contextmanager
def _tf32() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _has_compiler() -> bool:
    """Whether `torch.compile` can work. On a GPU, too, it builds a launcher in C."""
    with suppress(BuildError):
        return bool(find_compiler())
    return False


def run_case(case: Case, quick: bool = False) -> dict[str, Any]:
    """Checks and times one case. `quick` takes fewer rounds, and leaves out `torch.compile`."""
    in_tf32 = case.device == "cuda" and "dense" in case.agree
    with backend("native"), _tf32() if in_tf32 else nullcontext():
        contenders = case.contenders()
        if quick or not _has_compiler():
            contenders.pop("compiled", None)
        ours = as_tuple(contenders["structops"]())[0].detach()
        for name in filter(contenders.__contains__, case.agree):
            error = relative_error(ours, as_tuple(contenders[name]())[0].detach())
            if error > (2e-3 if in_tf32 and name == "dense" else 1e-4):
                raise RuntimeError(
                    f"{case.table}, {case.label}: {name} differs from us by {error:.1e}"
                )
        times = race(contenders, rounds=3 if quick else case.rounds)
        errors = {name: float(work()) for name, work in contenders.items() if case.scored}
    with backend("native"):
        bounds = roofline(contenders["structops"], case.device)
    result = {
        "chapter": case.chapter,
        "table": case.table,
        "label": case.label,
        "times": times,
        "headline": case.headline,
        "roofline": bounds,
    }
    return result | ({"errors": errors} if errors else {})
