// The processor's peak rate of multiply-adds, for the roofline. There is no binding, so this is no
// family. Twelve independent chains hide the instruction's latency, and touch no memory.
#include "common/cpu/vec.h"

// Does about `count` multiply-adds in float32, and returns a number that depends on them all.
extern "C" __attribute__((visibility("default"))) float multiply_adds(int64_t count, float factor) {
  using namespace structops;
  constexpr int kChains = 12;
  Vec<float> chains[kChains];
  for (int i = 0; i < kChains; ++i) chains[i] = Vec<float>{} + float(i);
  for (; count > 0; count -= kChains * kLanes<float>) {
#pragma GCC unroll 12
    for (Vec<float>& chain : chains) chain = chain * factor + 1.0f;
  }
  Vec<float> total{};
  for (const Vec<float>& chain : chains) total += chain;
  float sum = 0;
  for (int lane = 0; lane < kLanes<float>; ++lane) sum += total[lane];
  return sum;
}
