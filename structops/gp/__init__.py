"""Gaussian process regression. The classes that work on a grid need the extra `gp`."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..vecchia.ordering import vecchia_neighbors
from .vecchia_gp import VecchiaGP

if TYPE_CHECKING:
    from .grid_gp import GridGP
    from .kernel import GridInterpolationKernel
    from .operator import InterpolatedLinearOperator

__all__ = [
    "GridGP",
    "GridInterpolationKernel",
    "InterpolatedLinearOperator",
    "VecchiaGP",
    "vecchia_neighbors",
]

_ON_GPYTORCH = {
    "GridGP": "grid_gp",
    "GridInterpolationKernel": "kernel",
    "InterpolatedLinearOperator": "operator",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _ON_GPYTORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not find_spec("gpytorch"):
        raise ModuleNotFoundError(
            f"structops.gp.{name} needs GPyTorch: install structops with its extra `gp`, or pip "
            "install gpytorch",
            name="gpytorch",
        )
    try:
        import_module("gpytorch")
    except AttributeError as error:
        raise ImportError(
            f"structops.gp.{name} needs a GPyTorch that works with this torch, but importing it "
            f"gave: {error}. linear_operator 0.6.1 does not work with torch 2.16: upgrade it, or "
            "use an earlier torch.",
            name="gpytorch",
        ) from error
    return getattr(import_module(f"{__name__}.{_ON_GPYTORCH[name]}"), name)
