// The threads that a binding lends to a kernel.
#pragma once

#include <algorithm>
#include <cstdint>

namespace structops {

// Where share `index` of `shares` equal shares of [0, total) starts.
constexpr int64_t share_start(int64_t total, int64_t shares, int64_t index) {
  return total / shares * index + std::min(index, total % shares);
}

struct Threads {
  using Body = void (*)(const void* context, int64_t job);

  int count = 1;
  void (*launch)(int64_t jobs, Body body, const void* context) = nullptr;

  // As many as `work` vector multiply-adds can keep busy for longer than it takes to wake one.
  Threads for_work(double work) const {
    constexpr double kWorkPerThread = 16000;
    return {static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, count)), launch};
  }

  // Calls body(job) for each job in [0, jobs), and waits for all.
  template <class F>
  void run(int64_t jobs, const F& body) const {
    if (count == 1 || jobs == 1) {
      for (int64_t job = 0; job < jobs; ++job) body(job);
    } else {
      launch(jobs, [](const void* f, int64_t job) { (*static_cast<const F*>(f))(job); }, &body);
    }
  }

  // Calls body(worker, begin, end) on an equal share of [0, total) for each thread.
  template <class F>
  void split(int64_t total, const F& body) const {
    if (count == 1) return body(0, 0, total);
    run(count, [&](int64_t i) {
      body(i, share_start(total, count, i), share_start(total, count, i + 1));
    });
  }
};

}  // namespace structops
