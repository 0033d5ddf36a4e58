"""Fast, differentiable structured operators for PyTorch."""

__version__ = "0.1.0"

from . import nn, transforms
from .affine.baddbmm import baddbmm
from .affine.grid import affine_grid
from .affine.indexed import index_linear
from .affine.losses import nce_loss, sampled_softmax_loss
from .butterfly.block_diag import twiddle_list_concat
from .butterfly.factor import butterfly_factor_mult
from .butterfly.hadamard import hadamard_transform
from .butterfly.intermediates import (
    butterfly_multiply_intermediate,
    butterfly_multiply_intermediate_backward,
)
from .butterfly.kronecker_sparse import ks_multiply
from .butterfly.multiply import butterfly_multiply
from .butterfly.permutation import bit_reversal
from .butterfly.tied import butterfly_multiply_tied
from .interpolation.cubic import cubic_interpolation
from .interpolation.interpolated import interpolated_matmul
from .interpolation.products import interp_matmul, interp_t_matmul
from .models.activations import replace_activations
from .models.adapters import add_butterfly_adapters, merge_adapters
from .models.linear import replace_linear
from .models.pretrained import from_pretrained
from .models.saving import adapter_state_dict, load_adapter_state_dict, load_adapters, save_adapters
from .piecewise.nonlin import learned_nonlin
from .recurrent.cells import skip_gru_cell, skip_lstm_cell, var_gru_cell, var_lstm_cell
from .runtime.backends import backend
from .spectral.any_function import matrix_function
from .spectral.eigh import eigh, top_eigh
from .spectral.functions import eigenprojector, inv_sqrtm, logm, sqrtm
from .spectral.power import power_iteration_unstable
from .spectral.series import power_iteration, power_iteration_once

__all__ = [
    "adapter_state_dict",
    "add_butterfly_adapters",
    "affine_grid",
    "backend",
    "baddbmm",
    "bit_reversal",
    "butterfly_factor_mult",
    "butterfly_multiply",
    "butterfly_multiply_intermediate",
    "butterfly_multiply_intermediate_backward",
    "butterfly_multiply_tied",
    "cubic_interpolation",
    "eigenprojector",
    "eigh",
    "from_pretrained",
    "hadamard_transform",
    "index_linear",
    "interp_matmul",
    "interp_t_matmul",
    "interpolated_matmul",
    "inv_sqrtm",
    "ks_multiply",
    "learned_nonlin",
    "load_adapter_state_dict",
    "load_adapters",
    "logm",
    "matrix_function",
    "merge_adapters",
    "nce_loss",
    "nn",
    "power_iteration",
    "power_iteration_once",
    "power_iteration_unstable",
    "replace_activations",
    "replace_linear",
    "sampled_softmax_loss",
    "save_adapters",
    "skip_gru_cell",
    "skip_lstm_cell",
    "sqrtm",
    "top_eigh",
    "transforms",
    "twiddle_list_concat",
    "var_gru_cell",
    "var_lstm_cell",
]
