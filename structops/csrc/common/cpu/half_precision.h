// bfloat16 and float16 to float32 and back, a vector at a time. Both round to nearest, ties to
// even.
#pragma once

#include "common/cpu/vec.h"

namespace structops {

using Halves = Vec<uint16_t, kLanes<float>>;

struct BFloat16 {
  using Bits = Vec<uint32_t>;

  STRUCTOPS_INLINE static Vec<float> widen(Halves value) {
    return Vec<float>(__builtin_convertvector(value, Bits) << 16);
  }

  STRUCTOPS_INLINE static Halves narrow(Vec<float> value) {
    const Bits bits = Bits(value), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(value == value ? rounded : Bits{} + 0x7fc0, Halves);
  }
};

struct Float16 {
  using Bits = Vec<uint32_t>;
  static constexpr uint32_t kBias = (127 - 15) << 23;  // between the two exponents

  STRUCTOPS_INLINE static Vec<float> widen(Halves value) {
    const Bits bits = __builtin_convertvector(value, Bits);
    const Vec<int32_t> size = Vec<int32_t>(bits & 0x7fff);
    const Bits moved = Bits(size) << 13;
    const Bits tiny = Bits(__builtin_convertvector(size, Vec<float>) * 0x1p-24f);
    const Bits result = size >= 0x7c00 ? moved | 0x7f800000 : size >= 0x400 ? moved + kBias : tiny;
    return Vec<float>(result | (bits & 0x8000) << 16);
  }

  STRUCTOPS_INLINE static Halves narrow(Vec<float> value) {
    const Bits bits = Bits(value) & 0x7fffffff;
    const Vec<float> size = Vec<float>(bits);
    // Near 0.5 a float32 is spaced as the subnormal float16 are, so this sum does their rounding.
    const Bits tiny = Bits(size + 0.5f) & 0x7ff;
    const Bits normal = (bits - kBias + 0xfff + (bits >> 13 & 1)) >> 13;
    const Bits huge = size == size ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
    const Bits result = size < 0x1p-14f ? tiny : size < 0x1p16f ? normal : huge;
    return __builtin_convertvector(result | (Bits(value) >> 16 & 0x8000), Halves);
  }
};

}  // namespace structops
