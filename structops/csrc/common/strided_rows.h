// A strided tensor seen as a list of rows, with no torch in sight.
#pragma once

#include <cstdint>
#include <vector>

namespace structops {

enum class Dtype { kFloat16, kBFloat16, kFloat32, kFloat64, kComplex64, kComplex128 };

constexpr int64_t bytes_of(Dtype dtype) {
  constexpr int64_t kBytes[] = {2, 2, 4, 8, 8, 16};
  return kBytes[static_cast<int>(dtype)];
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

constexpr int ceil_log2(int64_t n) { return n <= 1 ? 0 : 64 - __builtin_clzll(n - 1); }

// A (..., planes, length) tensor. All strides are in bytes.
struct Rows {
  struct Dim {
    int64_t size, stride;
  };

  char* data = nullptr;  // null for a result that nobody asked for
  Dtype dtype = Dtype::kFloat32;
  int64_t count = 1;  // rows in one plane
  int64_t length = 0, step = 0, plane_stride = 0;
  int64_t outer_stride = 0;
  std::vector<Dim> inner;  // batch dimensions that do not merge into the outer one, innermost first

  // Adds a batch dimension outside those that are there.
  void add_dim(int64_t size, int64_t stride) {
    if (size == 1) return;
    int64_t outer_size = count;
    for (const Dim& dim : inner) outer_size /= dim.size;
    if (count <= 1) {
      outer_stride = stride;
    } else if (stride != outer_size * outer_stride) {
      inner.push_back({outer_size, outer_stride});
      outer_stride = stride;
    }
    count *= size;
  }

  char* row(int64_t plane, int64_t index) const {
    char* start = data + plane * plane_stride;
    for (const Dim& dim : inner) {
      start += index % dim.size * dim.stride;
      index /= dim.size;
    }
    return start + index * outer_stride;
  }
};

}  // namespace structops
