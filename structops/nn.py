"""Modules built on structops' operators."""

from .affine.grid import LegacyAffineGrid
from .affine.indexed import IndexLinear
from .affine.sampled import SampledOutput
from .butterfly.block_diag import Block2x2DiagProduct
from .butterfly.layer import Butterfly
from .butterfly.monarch import Monarch
from .butterfly.orthogonal import OrthogonalButterfly
from .butterfly.permutation import Permutation
from .piecewise.layer import LearnedNonlin
from .recurrent.modules import VarGRU, VarLSTM, VarSkipGRU, VarSkipLSTM
from .spectral.layers import PCADenoise, ZCANorm

__all__ = [
    "Block2x2DiagProduct",
    "Butterfly",
    "IndexLinear",
    "LearnedNonlin",
    "LegacyAffineGrid",
    "Monarch",
    "OrthogonalButterfly",
    "PCADenoise",
    "Permutation",
    "SampledOutput",
    "VarGRU",
    "VarLSTM",
    "VarSkipGRU",
    "VarSkipLSTM",
    "ZCANorm",
]
