"""Gaussian processes on interpolated kernels. It needs the extra `gp`."""

from importlib.util import find_spec

if not find_spec("gpytorch"):
    raise ModuleNotFoundError(
        "structops.gp needs GPyTorch: install structops with its extra `gp`, or pip install gpytorch",
        name="gpytorch",
    )

from .grid_gp import GridGP
from .kernel import GridInterpolationKernel
from .operator import InterpolatedLinearOperator

__all__ = ["GridGP", "GridInterpolationKernel", "InterpolatedLinearOperator"]
