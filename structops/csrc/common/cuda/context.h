// What a binding lends to a CUDA kernel, with neither torch nor CUDA in sight.
#pragma once

#include <cstdint>
#include <memory>

namespace structops {

struct Gpu {
  // Working memory from torch's caching allocator. It may be dropped as soon as its last kernel is
  // queued, since the allocator hands it on only to later work on the same stream.
  struct Memory {
    virtual ~Memory() = default;
    char* data = nullptr;
  };

  int device;  // already the current one
  void* stream;
  bool deterministic;
  std::unique_ptr<Memory> (*allocate)(int device, int64_t bytes);
};

}  // namespace structops
