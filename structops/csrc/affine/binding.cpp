// The affine kernels as operators in torch.ops.structops_cpu or structops_cuda. The parts are
// headers, so that torch's are compiled once.
// Derived in nbs/affine/10_baddbmm.ipynb, nbs/affine/11_grid.ipynb, nbs/affine/12_indexed.ipynb
// and nbs/affine/14_warp.ipynb.
#include "affine/baddbmm_binding.h"
#include "affine/grid_binding.h"
#include "affine/indexed_binding.h"
#include "affine/warp_binding.h"
