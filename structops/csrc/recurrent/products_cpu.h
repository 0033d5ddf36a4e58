// Shares out a layer's matrix products among the CPU's threads.
// Explained in nbs/recurrent/30_kernels.ipynb.
#pragma once

#include "common/cpu/scratch.h"
#include "recurrent/kernels.h"
#include "recurrent/packed_gemm.h"

namespace structops::recurrent {

// A product as its panels, those of one gate after those of another.
template <class T>
class Panels {
  static constexpr int kWidth = Panel<T>::kWidth;
  static constexpr int64_t kDeepest =
      1280 / sizeof(T);  // of a panel that is packed as it is needed

 public:
  explicit Panels(const Product<T>& product) : p_(product), each_(ceil_div(p_.columns, kWidth)) {}

  int64_t count() const { return p_.count * each_; }
  int64_t numbers() const { return count() * p_.depth * kWidth; }

  // In vector multiply-adds.
  double work() const {
    return 1.0 * p_.count * p_.rows * p_.depth * ceil_div(p_.columns, kLanes<T>);
  }

  void pack(T* memory, Threads threads) const {
    threads.for_work(4.0 * numbers() / kLanes<T>)
        .split(count(), [&](int, int64_t begin, int64_t end) {
          for (int64_t k = begin; k < end; ++k)
            pack(k, 0, panel(k, memory + k * p_.depth * kWidth, p_.depth));
        });
  }

  // Some rows of a product whose right factor is packed.
  void multiply_rows(int64_t begin, int64_t end) const {
    for (int64_t k = 0; k < count(); ++k) apply(k, 0, packed(k), begin, end);
  }

  // Threads take whole panels, unless there are too few.
  void multiply(Threads threads) const {
    threads = threads.for_work(work());
    const bool even = count() % threads.count == 0 || count() >= 8 * threads.count;
    const int64_t shares =
        even ? 1 : std::min<int64_t>(threads.count, ceil_div(p_.rows, Panel<T>::kRows));
    const int64_t slices = ceil_div(p_.depth, kDeepest);
    threads.split(count() * shares, [&](int, int64_t first, int64_t last) {
      const Scratch memory(kDeepest * kWidth * sizeof(T));
      for (int64_t task = first; task < last; ++task) {
        const int64_t k = task % count(), share = task / count();
        const int64_t begin = share_start(p_.rows, shares, share),
                      end = share_start(p_.rows, shares, share + 1);
        if (p_.packed) apply(k, 0, packed(k), begin, end);
        for (int64_t slice = 0; slice < slices && !p_.packed; ++slice) {
          const int64_t top = share_start(p_.depth, slices, slice);
          const Panel<T> own =
              panel(k, memory.as<T>(), share_start(p_.depth, slices, slice + 1) - top);
          pack(k, top, own), apply(k, top, own, begin, end);
        }
      }
    });
  }

 private:
  int64_t gate(int64_t k) const { return k / each_; }
  int64_t column(int64_t k) const { return k % each_ * kWidth; }

  Panel<T> panel(int64_t k, T* memory, int64_t depth) const {
    return {memory, depth, static_cast<int>(std::min<int64_t>(+kWidth, p_.columns - column(k)))};
  }

  Panel<T> packed(int64_t k) const { return panel(k, p_.packed + k * p_.depth * kWidth, p_.depth); }

  // `top` is the right factor's row at which the panel starts.
  void pack(int64_t k, int64_t top, Panel<T> own) const {
    const Matrices<T>& b = p_.b;
    own.pack(b.data + gate(k) * b.apart + top * b.down + column(k) * b.across, b.down, b.across);
  }

  void apply(int64_t k, int64_t top, Panel<T> own, int64_t begin, int64_t end) const {
    const Matrices<T>& a = p_.a;
    own.multiply(a.data + gate(k) * a.apart + begin * a.down + top * a.across, a.down, a.across,
                 end - begin, p_.c + (gate(k) * p_.rows + begin) * p_.columns + column(k),
                 p_.columns, top > 0 || p_.adds);
  }

  const Product<T>& p_;
  int64_t each_;
};

}  // namespace structops::recurrent
