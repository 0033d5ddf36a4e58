"""Modules built on structops' operators."""

from .affine.grid import LegacyAffineGrid as LegacyAffineGrid
from .affine.indexed import IndexLinear as IndexLinear
from .affine.sampled import SampledOutput as SampledOutput
from .butterfly.block_diag import Block2x2DiagProduct as Block2x2DiagProduct
from .butterfly.layer import Butterfly as Butterfly
from .butterfly.monarch import Monarch as Monarch
from .butterfly.orthogonal import OrthogonalButterfly as OrthogonalButterfly
from .butterfly.permutation import Permutation as Permutation
from .butterfly.rotation import HadamardRotation as HadamardRotation
from .piecewise.layer import LearnedNonlin as LearnedNonlin
from .recurrent.drop_in import GRU as GRU
from .recurrent.drop_in import LSTM as LSTM
from .recurrent.modules import VarGRU as VarGRU
from .recurrent.modules import VarLSTM as VarLSTM
from .recurrent.modules import VarSkipGRU as VarSkipGRU
from .recurrent.modules import VarSkipLSTM as VarSkipLSTM
from .spectral.layers import PCADenoise as PCADenoise
from .spectral.layers import ZCANorm as ZCANorm

__all__ = [name for name in dir() if name[0].isupper()]
