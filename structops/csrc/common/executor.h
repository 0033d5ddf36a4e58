// What runs a kernel. A family declares its kernels once, and a library holds one device's.
#pragma once

#include "common/cpu/threads.h"
#include "common/cuda/context.h"

namespace structops {

#ifdef STRUCTOPS_CUDA
using Executor = Gpu;
#else
using Executor = Threads;
#endif

}  // namespace structops
