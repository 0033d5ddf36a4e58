// The butterfly kernels as operators in torch.ops.structops_cpu or structops_cuda. The parts are
// headers, so that torch's are compiled once.
// Derived in nbs/butterfly/10_factor.ipynb, nbs/butterfly/11_multiply.ipynb,
// nbs/butterfly/14_hadamard.ipynb and nbs/butterfly/15_kronecker_sparse.ipynb.
#include "butterfly/chain_binding.h"
#include "butterfly/factor_binding.h"
#include "butterfly/hadamard_binding.h"
#include "butterfly/ks_multiply_binding.h"
