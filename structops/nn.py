"""Modules built on structops' operators."""

from .butterfly.block_diag import Block2x2DiagProduct
from .butterfly.layer import Butterfly
from .piecewise.layer import LearnedNonlin
from .recurrent.modules import VarGRU, VarLSTM, VarSkipGRU, VarSkipLSTM
from .spectral.layers import PCADenoise, ZCANorm

__all__ = [
    "Block2x2DiagProduct",
    "Butterfly",
    "LearnedNonlin",
    "PCADenoise",
    "VarGRU",
    "VarLSTM",
    "VarSkipGRU",
    "VarSkipLSTM",
    "ZCANorm",
]
