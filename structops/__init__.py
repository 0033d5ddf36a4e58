"""Fast, differentiable structured operators for PyTorch."""

__version__ = "0.2.0"

from . import nn as nn
from . import transforms as transforms
from .affine.baddbmm import baddbmm as baddbmm
from .affine.grid import affine_grid as affine_grid
from .affine.indexed import index_linear as index_linear
from .affine.losses import nce_loss as nce_loss
from .affine.losses import sampled_softmax_loss as sampled_softmax_loss
from .affine.pixels import theta_from_pixels as theta_from_pixels
from .affine.warp import warp as warp
from .butterfly.block_diag import twiddle_list_concat as twiddle_list_concat
from .butterfly.factor import butterfly_factor_mult as butterfly_factor_mult
from .butterfly.hadamard import hadamard_transform as hadamard_transform
from .butterfly.intermediates import (
    butterfly_multiply_intermediate as butterfly_multiply_intermediate,
)
from .butterfly.intermediates import (
    butterfly_multiply_intermediate_backward as butterfly_multiply_intermediate_backward,
)
from .butterfly.kronecker_sparse import ks_multiply as ks_multiply
from .butterfly.multiply import butterfly_multiply as butterfly_multiply
from .butterfly.permutation import bit_reversal as bit_reversal
from .butterfly.tied import butterfly_multiply_tied as butterfly_multiply_tied
from .interpolation.cubic import cubic_interpolation as cubic_interpolation
from .interpolation.interpolated import interpolated_matmul as interpolated_matmul
from .interpolation.products import interp_matmul as interp_matmul
from .interpolation.products import interp_t_matmul as interp_t_matmul
from .models.activations import replace_activations as replace_activations
from .models.adapters import add_butterfly_adapters as add_butterfly_adapters
from .models.adapters import merge_adapters as merge_adapters
from .models.linear import replace_linear as replace_linear
from .models.pretrained import from_pretrained as from_pretrained
from .models.rotations import add_hadamard_rotations as add_hadamard_rotations
from .models.saving import adapter_state_dict as adapter_state_dict
from .models.saving import load_adapter_state_dict as load_adapter_state_dict
from .models.saving import load_adapters as load_adapters
from .models.saving import save_adapters as save_adapters
from .piecewise.nonlin import learned_nonlin as learned_nonlin
from .recurrent.cells import skip_gru_cell as skip_gru_cell
from .recurrent.cells import skip_lstm_cell as skip_lstm_cell
from .recurrent.cells import var_gru_cell as var_gru_cell
from .recurrent.cells import var_lstm_cell as var_lstm_cell
from .runtime.backends import backend as backend
from .spectral.any_function import matrix_function as matrix_function
from .spectral.eigh import eigh as eigh
from .spectral.eigh import top_eigh as top_eigh
from .spectral.functions import eigenprojector as eigenprojector
from .spectral.functions import expm as expm
from .spectral.functions import inv_sqrtm as inv_sqrtm
from .spectral.functions import logm as logm
from .spectral.functions import powm as powm
from .spectral.functions import sqrtm as sqrtm
from .spectral.kabsch import kabsch as kabsch
from .spectral.polar import nearest_rotation as nearest_rotation
from .spectral.polar import polar as polar
from .spectral.power import power_iteration_unstable as power_iteration_unstable
from .spectral.series import power_iteration as power_iteration
from .spectral.series import power_iteration_once as power_iteration_once
from .spectral.svd import svd as svd
from .vecchia.conditional import vecchia_conditional as vecchia_conditional

# Importing from a subpackage binds its name here too, and those are not public.
__all__ = sorted(["nn", "transforms", *(name for name in dir() if callable(globals()[name]))])
