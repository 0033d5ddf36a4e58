// The jobs of jobs.h: a stack's factors, the threads that run its tiles, and their gradient sums.
// Derived in nbs/butterfly/11_multiply.ipynb, and explained in nbs/butterfly/30_kernel.ipynb.
#include "butterfly/jobs.h"

#include "common/cpu/scratch.h"

namespace structops::butterfly {
namespace {

// The factors of one stack: where their twiddles are, and where their gradients are summed.
class Stack {
 public:
  Stack(const Chain& chain, Numbers numbers, const char* twiddle)
      : numbers_(numbers), matrix_(4 * numbers.parts) {
    const int64_t count = chain.nblocks * chain.log_n, pairs = int64_t{1} << (chain.log_n - 1);
    const int64_t lanes = numbers.lanes, matrix_bytes = matrix_ * numbers.scalar_bytes;
    factors_.resize(count);
    places_.resize(count);
    if (chain.tied || pairs < lanes) repeated_.resize(count * lanes * matrix_bytes);
    for (int64_t k = 0; k < count; ++k) {
      const bool increasing = chain.increasing_stride == (k / chain.log_n % 2 == 0);
      const int log_stride = increasing ? k % chain.log_n : chain.log_n - 1 - k % chain.log_n;
      const int64_t stride = int64_t{1} << log_stride, period = chain.tied ? stride : pairs;
      places_[k] = {(chain.tied ? stride - 1 : k * pairs) * matrix_bytes, period};
      factors_[k] = {log_stride, twiddle + places_[k].offset, std::max(period, lanes) - 1};
      if (period >= lanes) continue;
      // Too few matrices to fill a vector: repeat them.
      char* copies = repeated_.data() + k * lanes * matrix_bytes;
      for (int64_t lane = 0; lane < lanes; lane += period) {
        std::memcpy(copies + lane * matrix_bytes, factors_[k].twiddle, period * matrix_bytes);
      }
      factors_[k].twiddle = copies;
    }
  }

  const Factor* factors() const { return factors_.data(); }

  // Points the factors at a zeroed `gradient`, laid out as the twiddles. Each will be swept over
  // `pairs` pairs in all. One that adds to the same entry many times gets sums of its own in
  // double, so that the rounding error does not grow with the batch.
  void start_gradient(char* gradient, int64_t pairs) {
    constexpr int64_t kNarrowAdditions = 32;
    const auto wide_size = [&](size_t k) {
      const int64_t period = factors_[k].mask + 1;
      const bool many = numbers_.scalar_bytes == sizeof(float) && pairs / period > kNarrowAdditions;
      return many || period > places_[k].period ? period * matrix_ : 0;
    };
    int64_t total = 0;
    for (size_t k = 0; k < factors_.size(); ++k) total += wide_size(k);
    wide_.resize(total);
    for (size_t k = 0; k < factors_.size(); ++k) {
      factors_[k].sum = gradient + places_[k].offset;
      if (wide_size(k) > 0) factors_[k].wide_sum = wide_.data() + (total -= wide_size(k));
    }
  }

  // Moves the sums in double to the gradient. Lanes from `live_pairs` on held padding, not data.
  void flush_gradient(int64_t live_pairs = INT64_MAX) {
    for (size_t k = 0; k < factors_.size(); ++k) {
      double* wide = factors_[k].wide_sum;
      if (!wide) continue;
      const int64_t own = places_[k].period * matrix_, lanes = factors_[k].mask + 1;
      for (int64_t i = own; i < std::min(lanes, live_pairs) * matrix_; ++i) {
        wide[i & (own - 1)] += wide[i];
      }
      if (numbers_.scalar_bytes == sizeof(double)) {
        add_scalars(numbers_, factors_[k].sum, wide, own);
      } else {
        float* sum = static_cast<float*>(factors_[k].sum);
        for (int64_t i = 0; i < own; ++i) sum[i] += static_cast<float>(wide[i]);
      }
      std::fill_n(wide, lanes * matrix_, 0.0);
    }
  }

 private:
  struct Place {
    int64_t offset, period;  // in bytes, and in matrices
  };

  Numbers numbers_;
  int64_t matrix_;  // scalars in a 2x2 matrix
  std::vector<Factor> factors_;
  std::vector<Place> places_;
  std::vector<char> repeated_;
  std::vector<double> wide_;
};

}  // namespace

void for_each_tile(const Chain& chain, const Plan& plan, int64_t scratch_bytes, void* d_twiddle,
                   TileBody body, const void* context) {
  const Numbers numbers = plan.numbers;
  const int64_t matrices =
      chain.tied ? plan.width - 1 : chain.nblocks * chain.log_n * (plan.width / 2);
  const int64_t stack_bytes = matrices * 4 * numbers.parts * numbers.scalar_bytes;
  const int64_t all_bytes = stack_bytes * chain.nstack, tile_rows = plan.lines * plan.fold;
  const Scratch others(d_twiddle ? (plan.shares - 1) * all_bytes : 0);
  const auto gradient_of = [&](int64_t share) {
    return share == 0 ? static_cast<char*>(d_twiddle) : others.as<char>() + (share - 1) * all_bytes;
  };

  plan.job_threads.run(chain.nstack * plan.shares, [&](int64_t job) {
    const int64_t plane = job / plan.shares, share = job % plan.shares;
    const int64_t begin = plan.first_row(share), end = plan.first_row(share + 1);
    const Scratch scratch(scratch_bytes);
    Stack stack(chain, numbers, static_cast<const char*>(chain.twiddle) + plane * stack_bytes);
    if (d_twiddle) {
      char* gradient = gradient_of(share) + plane * stack_bytes;
      plan.panel_threads.split(stack_bytes, [&](int64_t, int64_t first, int64_t last) {
        std::memset(gradient + first, 0, last - first);
      });
      stack.start_gradient(gradient, ceil_div(end - begin, tile_rows) * plan.fold * plan.width / 2);
    }
    const auto visit = [&](int64_t first, int64_t last) {
      const Window window{plane,      first,    last, ceil_div(last - first, plan.fold),
                          plan.width, plan.fold};
      body(context, stack.factors(), window, scratch.as<char>());
    };
    // A line that is partly padding is summed apart: 0 * inf there must not reach the gradient.
    const int64_t loose = d_twiddle ? (end - begin) % plan.fold : 0, whole = end - loose;
    for (int64_t row = begin; row < whole; row += tile_rows)
      visit(row, std::min(whole, row + tile_rows));
    if (whole > begin) stack.flush_gradient();
    if (loose > 0) {
      visit(whole, end);
      stack.flush_gradient(loose * plan.width / 2);
    }
  });

  if (!d_twiddle || plan.shares == 1) return;
  const Threads adders = plan.job_threads.for_work(4.0 * all_bytes * plan.shares / kVectorBytes);
  adders.split(all_bytes / numbers.scalar_bytes, [&](int64_t, int64_t first, int64_t last) {
    const int64_t offset = first * numbers.scalar_bytes;
    for (int64_t share = 1; share < plan.shares; ++share) {
      add_scalars(numbers, gradient_of(0) + offset, gradient_of(share) + offset, last - first);
    }
  });
}

}  // namespace structops::butterfly
