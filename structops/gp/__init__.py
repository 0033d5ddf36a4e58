"""Gaussian processes on interpolated kernels. It needs the extra `gp`."""

import importlib
from importlib.util import find_spec

if not find_spec("gpytorch"):
    raise ModuleNotFoundError(
        "structops.gp needs GPyTorch: install structops with its extra `gp`, or pip install gpytorch",
        name="gpytorch",
    )

try:
    importlib.import_module("gpytorch")
except AttributeError as error:
    raise ImportError(
        f"structops.gp needs a GPyTorch that works with this torch, but importing it gave: {error}. "
        "linear_operator 0.6.1 does not work with torch 2.16: upgrade it, or use an earlier torch.",
        name="gpytorch",
    ) from error

from .grid_gp import GridGP
from .kernel import GridInterpolationKernel
from .operator import InterpolatedLinearOperator

__all__ = ["GridGP", "GridInterpolationKernel", "InterpolatedLinearOperator"]
