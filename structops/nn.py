"""Modules built on structops' operators."""

from .affine.grid import LegacyAffineGrid
from .affine.indexed import IndexLinear
from .affine.sampled import SampledOutput
from .butterfly.block_diag import Block2x2DiagProduct
from .butterfly.layer import Butterfly
from .piecewise.layer import LearnedNonlin
from .recurrent.modules import VarGRU, VarLSTM, VarSkipGRU, VarSkipLSTM
from .spectral.layers import PCADenoise, ZCANorm

__all__ = [
    "Block2x2DiagProduct",
    "Butterfly",
    "IndexLinear",
    "LearnedNonlin",
    "LegacyAffineGrid",
    "PCADenoise",
    "SampledOutput",
    "VarGRU",
    "VarLSTM",
    "VarSkipGRU",
    "VarSkipLSTM",
    "ZCANorm",
]
