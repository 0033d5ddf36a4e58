// The Hadamard rotation on a CPU.
//
// A block of K 2^m numbers is read once, with its signs, into K lines of working memory, and each
// line is transformed as it arrives. Hartley's matrix then mixes the lines on their way out. Where
// a line would be shorter than two vectors, several blocks lie side by side in it.
//
// Derived in nbs/butterfly/16_rotation.ipynb.
#include <vector>

#include "butterfly/hadamard_passes.h"
#include "common/cpu/load_store.h"
#include "common/cpu/scratch.h"

namespace structops::butterfly {
namespace {

template <class T, class Memory>
class Rotator {
  using V = Vec<T>;
  using Stored = typename Memory::Stored;
  static constexpr int kW = kLanes<T>, kTile = kMasks ? 4 : 2;

 public:
  explicit Rotator(const Rotation& job)
      : job_(job),
        length_(int64_t{1} << job.bits),
        width_(std::max<int64_t>(length_, 2 * kW)),
        stride_(width_ + kW),  // or the lines would share a few sets of the cache
        transform_(0, job.bits, 1 / std::sqrt(double(job.block()))),
        waves_((job.order / 2 + 1) * (job.order / 2) * 2) {
    const int K = job.order;
    T cosines[kLargestOrder], sines[kLargestOrder], *to = waves_.data();
    for (int i = 0; i < K; ++i)
      cosines[i] = std::cos(job.angle(i)), sines[i] = std::sin(job.angle(i));
    for (int k = 0; k <= K / 2; ++k) {
      for (int j = 1, i = k; j <= K / 2; ++j, i += i + k < K ? k : k - K)
        *to++ = cosines[i], *to++ = sines[i];
    }
  }

  int64_t together() const { return width_ / length_; }
  size_t bytes() const { return 2 * job_.order * stride_ * sizeof(T); }

  // `count` blocks, at most together(), from block `first` on.
  void operator()(int64_t first, int64_t count, T* lines) const {
    const int64_t offset = first * job_.block();
    const Stored* const from = static_cast<const Stored*>(job_.input) + offset;
    Stored* const to = static_cast<Stored*>(job_.output) + offset;
    if (together() > 1) return side_by_side(first, count, from, to, lines);
    const Stored *const before = signs_of(first, !job_.inverse), *const after =
                                                                     signs_of(first, job_.inverse);
    const int64_t length = length_;
    for (int k = 0; k < job_.order; ++k) {
      T* const line = lines + k * stride_;
      for (int64_t j = 0, i = k * length; j < length; j += kW, i += kW) {
        store(line + j, with_sign(Memory::whole(from + i), before, i));
      }
      transform_(line, line, length);
    }
    mix(lines, [=](int k, int64_t j, V y) {
      Memory::put(to + k * length + j, with_sign(y, after, k * length + j));
    });
  }

 private:
  const Stored* signs_of(int64_t block, bool wanted) const {
    const auto signs = static_cast<const Stored*>(job_.signs);
    return signs && wanted ? signs + block * job_.block() % job_.width : nullptr;
  }

  STRUCTOPS_INLINE static V with_sign(V x, const Stored* signs, int64_t i) {
    using Bits = Vec<BitsOf<T>>;
    return signs ? V(Bits(x) ^
                     (Bits(Memory::whole(signs + i)) & std::numeric_limits<BitsOf<T>>::min()))
                 : x;
  }

  // The second half of the working memory holds the blocks as they lie in the tensor.
  void side_by_side(int64_t first, int64_t count, const Stored* from, Stored* to, T* lines) const {
    const int64_t block = job_.block(), length = length_, stride = stride_;
    T* const staged = lines + job_.order * stride;
    const auto each_vector = [&](bool signs, auto body) {
      for (int64_t b = 0; b < count; ++b) {
        const Stored* const own = signs_of(first + b, signs);
        for (int64_t i = 0; i < block; i += kW) {
          const int live = std::min<int64_t>(kW, block - i);
          body(b * block + i, live,
               own ? Memory::first(own + i, live) < 0 ? V{} - 1 : V{} + 1 : V{} + 1);
        }
      }
    };
    const auto place = [=, bits = job_.bits](int k, int64_t j) {
      return (j >> bits) * block + k * length + (j & (length - 1));
    };
    each_vector(!job_.inverse, [=](int64_t i, int live, V sign) {
      store(staged + i, sign * Memory::first(from + i, live));
    });
    for (int k = 0; k < job_.order; ++k) {
      T* const line = lines + k * stride;
      std::fill_n(line, 2 * kW, T{});
      for (int64_t j = 0; j < count * length; ++j) line[j] = staged[place(k, j)];
      transform_(line, line, 2 * kW);
    }
    mix(lines, [&](int k, int64_t j, V y) {
      for (int lane = 0; lane < kW; ++lane) staged[place(k, j + lane)] = y[lane];
    });
    each_vector(job_.inverse, [=](int64_t i, int live, V sign) {
      Memory::put_first(to + i, sign * load<V>(staged + i), live);
    });
  }

  // Lines k and K - k of the result are C + S and C - S, where C sums the cosines and S the sines.
  // Lines j and K - j share those, up to a sign. So K / 2 multiply-adds make each number.
  template <int Tile = kTile, class Put>
  void mix(const T* lines, Put put, int k = 0) const {
    const int K = job_.order, half = K / 2;
    const int64_t stride = stride_, width = width_;
    for (; k + Tile <= half + 1; k += Tile) {
      const T* const waves = waves_.data() + 2 * k * half;
      for (int64_t column = 0; column < width; column += 2 * kW) {
        V c[2 * Tile], s[2 * Tile] = {};
#pragma GCC unroll 8
        for (int t = 0; t < 2 * Tile; ++t) c[t] = load<V>(lines + column + t % 2 * kW);
        const T *low = lines + column + stride, *high = lines + column + (K - 1) * stride;
        for (int j = 0; j < half; ++j, low += stride, high -= stride) {
#pragma GCC unroll 8
          for (int t = 0; t < 2 * Tile; ++t) {
            const V x = load<V>(low + t % 2 * kW), y = load<V>(high + t % 2 * kW);
            const T* const wave = waves + 2 * (t / 2 * half + j);
            c[t] += wave[0] * (x + y), s[t] += wave[1] * (x - y);
          }
        }
#pragma GCC unroll 8
        for (int t = 0; t < 2 * Tile; ++t) {
          const int own = k + t / 2;
          put(own, column + t % 2 * kW, own ? c[t] + s[t] : c[t]);
          if (own) put(K - own, column + t % 2 * kW, c[t] - s[t]);
        }
      }
    }
    if constexpr (Tile > 1) mix<Tile / 2>(lines, put, k);
  }

  const Rotation& job_;
  int64_t length_, width_, stride_;
  WalshHadamard<T> transform_;
  std::vector<T> waves_;  // (K / 2 + 1, K / 2, 2): the cosine and the sine for k and j + 1
};

template <class T>
void run(const Rotation& job, Threads threads) {
  with_storage<T>(job.dtype, [&](auto memory) {
    const Rotator<T, decltype(memory)> rotate(job);
    const int64_t together = rotate.together();
    threads =
        threads.for_work(0.5 * job.blocks * job.block() * (job.bits + job.order + 2) / kLanes<T>);
    threads.split(ceil_div(job.blocks, together), [&](int64_t, int64_t begin, int64_t end) {
      const Scratch lines(rotate.bytes());
      for (int64_t first = begin * together; first < end * together; first += together) {
        rotate(first, std::min(together, job.blocks - first), lines.as<T>());
      }
    });
  });
}

}  // namespace

void rotate(const Rotation& job, Threads threads) {
  (job.dtype == Dtype::kFloat64 ? run<double> : run<float>)(job, threads);
}

}  // namespace structops::butterfly
