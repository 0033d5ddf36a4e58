// The butterfly kernels as operators in torch.ops.structops_cpu or structops_cuda. The parts are
// headers, so that torch's are compiled once.
#include "butterfly/chain_binding.h"
#include "butterfly/factor_binding.h"
#include "butterfly/hadamard_binding.h"
#include "butterfly/ks_multiply_binding.h"
