"""Modules built on structops' operators."""

from .butterfly.block_diag import Block2x2DiagProduct
from .butterfly.layer import Butterfly
from .piecewise.layer import LearnedNonlin
from .spectral.layers import PCADenoise, ZCANorm

__all__ = ["Block2x2DiagProduct", "Butterfly", "LearnedNonlin", "PCADenoise", "ZCANorm"]
