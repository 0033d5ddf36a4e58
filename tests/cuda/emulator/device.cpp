// Runs a grid on one CPU thread, with a fibre for each CUDA thread.
//
// Blocks run one after another. A warp runs alone, lane by lane, up to its next barrier, and so is
// as far ahead of the others as CUDA allows. With both orders, every warp is both ahead of and
// behind every other.
#include <cuda_runtime.h>
#include <ucontext.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>

#include "state.h"

emulator::State emulator_state;
dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace structops {
alignas(16) unsigned char shared_memory[256 << 10];
}

namespace emulator {

Running running;

namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024;
constexpr unsigned kStackBytes = (128 << 10) + 320;  // so that the tops share no cache set
constexpr size_t kSharedWithoutAsking = 48 << 10;

enum class Stop { kShuffle, kBarrier, kDone, kFailed };

// swapcontext makes a system call, so a context is used only to start a fibre.
struct Context {
  ucontext_t context;
  void* jump[5];
  bool started = false;

  __attribute__((noipa, no_sanitize_address)) void enter() {
    if (started) __builtin_longjmp(jump, 1);
    setcontext(&context);
  }

  __attribute__((noipa)) void switch_to(Context& other) {
    started = true;
    if (!__builtin_setjmp(jump)) other.enter();
  }
};

struct Fibre : Context {
  bool alive = false;  // it waits in `serve` or in a kernel
  Stop stop;
  unsigned shuffles;
  uint64_t sent[2];  // by the parity of the shuffle, as a lane may be one ahead of its partner
};

std::recursive_mutex device;
Context scheduler;
Fibre fibres[kMostThreads];
char* const stacks = static_cast<char*>(std::malloc(size_t{kMostThreads} * kStackBytes));
std::map<const void*, size_t> allowed_shared;
void (*kernel_body)(const void*);
const void* kernel_context;
std::string failure;
bool votes, voted;  // at the next barrier, and at the last
thread_local std::string last_error;

void pause(Stop stop) {
  Fibre& fibre = fibres[running.thread];
  fibre.stop = stop;
  fibre.switch_to(scheduler);
}

void serve() {
  for (;;) {
    kernel_body(kernel_context);
    pause(Stop::kDone);
  }
}

Stop resume(unsigned thread) {
  Fibre& fibre = fibres[thread];
  if (!fibre.alive) {
    getcontext(&fibre.context);
    fibre.context.uc_stack = {stacks + size_t{thread} * kStackBytes, 0, kStackBytes};
    makecontext(&fibre.context, serve, 0);
    fibre.started = false;
    fibre.alive = true;
  }
  threadIdx.x = running.thread = thread;
  scheduler.switch_to(fibre);
  return fibre.stop;
}

// Takes `count` things, in the chosen order, to their next stop, which must be the same for all.
template <class Run>
Stop all_alike(unsigned count, const char* what, Run run) {
  Stop first = Stop::kDone;
  for (unsigned i = 0; i < count; ++i) {
    const Stop stop = run(emulator_state.reversed ? count - 1 - i : i);
    if (stop == Stop::kFailed) return stop;
    if (i == 0) first = stop;
    if (stop != first) {
      failure = std::string(what) + " diverge at a barrier or a shuffle";
      return Stop::kFailed;
    }
  }
  return first;
}

Stop run_warp(unsigned warp) {
  for (;;) {
    const Stop stop =
        all_alike(kWarp, "lanes", [&](unsigned lane) { return resume(warp * kWarp + lane); });
    if (stop != Stop::kShuffle) return stop;
  }
}

Stop run_block(unsigned block) {
  blockIdx.x = running.block = block;
  std::memset(structops::shared_memory, 0xff, running.shared_bytes);  // NaN in every format
  for (unsigned thread = 0; thread < blockDim.x; ++thread) fibres[thread].shuffles = 0;
  for (running.barriers = 0;; ++running.barriers) {
    voted = std::exchange(votes, false);
    const Stop stop = all_alike(blockDim.x / kWarp, "warps", run_warp);
    if (stop != Stop::kBarrier) return stop;
  }
}

cudaError_t error(const std::string& message) {
  last_error = message;
  return cudaErrorLaunchFailure;
}

cudaError_t check_queue(cudaStream_t stream) {
  if (!guarded()) return error("no device guard is held");
  return stream == current_stream() ? cudaSuccess : error("this is not the current stream");
}

template <class T>
void add(T* total, T value) {
  note_access(total, sizeof(T), Access::kAtomic);
  *total += value;
}

}  // namespace

void fail(const std::string& message) {
  failure = message;
  pause(Stop::kFailed);
  std::abort();
}

void barrier() { pause(Stop::kBarrier); }

bool barrier_or(bool found) {
  votes |= found;
  barrier();
  return voted;
}

uint64_t shuffle_xor(unsigned mask, uint64_t value, int lanes) {
  if (mask != 0xffffffff || lanes <= 0 || lanes >= int{kWarp}) fail("unsupported shuffle");
  const unsigned thread = running.thread, parity = fibres[thread].shuffles++ & 1;
  fibres[thread].sent[parity] = value;
  pause(Stop::kShuffle);
  return fibres[thread ^ lanes].sent[parity];
}

void atomic_add(float* total, float value) { add(total, value); }
void atomic_add(double* total, double value) { add(total, value); }

cudaError_t allow_shared(const void* kernel, int bytes) {
  const std::lock_guard lock(device);
  if (bytes > emulator_state.attributes[cudaDevAttrMaxSharedMemoryPerBlockOptin]) {
    return error("the device has less shared memory than was asked for");
  }
  allowed_shared[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t check_shared(const void* kernel, size_t bytes) {
  const std::lock_guard lock(device);
  const size_t most = emulator_state.attributes[cudaDevAttrMaxSharedMemoryPerBlockOptin];
  const bool fits = bytes <= std::min(most, std::max(kSharedWithoutAsking, allowed_shared[kernel]));
  return fits ? cudaSuccess : error("too much shared memory");
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, void (*body)(const void*),
                   const void* context) {
  const std::lock_guard lock(device);
  const dim3 grid = config.gridDim, block = config.blockDim;
  const int64_t* const limits = emulator_state.attributes;
  const size_t shared = config.dynamicSmemBytes;
  if (const cudaError_t status = check_queue(config.stream)) return status;
  if (grid.x == 0 || grid.x > limits[cudaDevAttrMaxGridDimX] || grid.y * grid.z != 1) {
    return error("invalid grid");
  }
  if (block.x == 0 || block.x > kMostThreads || block.x % kWarp || block.y * block.z != 1) {
    return error("invalid block");
  }
  if (const cudaError_t status = check_shared(kernel, shared)) return status;
  ++emulator_state.launches;
  gridDim = grid, blockDim = block, kernel_body = body, kernel_context = context;
  running.stack = reinterpret_cast<uintptr_t>(stacks);
  running.stack_bytes = size_t{kMostThreads} * kStackBytes;
  running.shared = reinterpret_cast<uintptr_t>(structops::shared_memory);
  running.shared_bytes = shared;
  running.shared_capacity = sizeof(structops::shared_memory);
  const Stop stop = all_alike(grid.x, "blocks", run_block);
  forget_accesses();
  if (stop == Stop::kDone) return cudaSuccess;
  for (Fibre& fibre : fibres) fibre.alive = false;
  return error(failure);
}

}  // namespace emulator

extern "C" void emulated_assert_fail(const char* condition, const char*, unsigned,
                                     const char*) noexcept {
  emulator::fail(std::string("device-side assert: ") + condition);
}

const char* cudaGetErrorString(cudaError_t) { return emulator::last_error.c_str(); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = emulator_state.attributes[which];
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int byte, size_t bytes, cudaStream_t stream) {
  std::memset(data, byte, bytes);
  return emulator::check_queue(stream);
}
