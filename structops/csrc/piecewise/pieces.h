// The work that is done once for each channel, on either device, in float64: from its parameters to
// a line for each piece, and from its histograms to the parameters' gradient.
// Derived in nbs/piecewise/10_nonlin.ipynb, and explained in nbs/piecewise/30_kernel.ipynb.
#pragma once

#include <cmath>

#include "common/host_device.h"

namespace structops::piecewise {

template <class T>
struct alignas(2 * sizeof(T)) Line {
  T slope, intercept;
};

// A piece's sums: of the incoming gradient g, and of g times the distance from the piece's inner
// end, which is the one nearer to zero.
template <class T>
struct alignas(2 * sizeof(T)) Bin {
  T mass, moment;
};

template <class T>
class Channel {
 public:
  STRUCTOPS_HOST_DEVICE Channel(const T* row, int pieces)
      : slopes_(row + 1), half_(pieces / 2), spacing_(exp(static_cast<double>(row[0]))) {}

  STRUCTOPS_HOST_DEVICE T spacing() const { return static_cast<T>(spacing_); }

  STRUCTOPS_HOST_DEVICE void write_lines(Line<T>* lines) const {
    outwards([&](int k, double intercept) { lines[k] = {slopes_[k], static_cast<T>(intercept)}; });
  }

  STRUCTOPS_HOST_DEVICE void write_gradient(const Bin<double>* bins, T* d_row,
                                            double d_log_spacing = 0) const {
    double left = 0, right = 0;
    outwards([&](int k, double intercept) { d_log_spacing += intercept * bins[k].mass; });
    d_row[0] = static_cast<T>(d_log_spacing);
    for (int k = 0, mirror = 2 * half_ - 1; k < half_; ++k, --mirror) {
      d_row[1 + k] = static_cast<T>(bins[k].moment - spacing_ * left);
      d_row[1 + mirror] = static_cast<T>(bins[mirror].moment + spacing_ * right);
      left += bins[k].mass;
      right += bins[mirror].mass;
    }
  }

 private:
  // Calls visit(piece, intercept) from the middle outwards. An intercept changes only where the
  // slope does, so a straight stretch through zero stays exact.
  template <class Visit>
  STRUCTOPS_HOST_DEVICE void outwards(Visit visit) const {
    double left = 0, right = 0;
    for (int knot = 0; knot < half_; ++knot) {
      const int k = half_ - 1 - knot, mirror = half_ + knot;
      if (knot > 0) {
        left += (static_cast<double>(slopes_[k]) - slopes_[k + 1]) * knot;
        right += (static_cast<double>(slopes_[mirror - 1]) - slopes_[mirror]) * knot;
      }
      visit(k, spacing_ * left);
      visit(mirror, spacing_ * right);
    }
  }

  const T* slopes_;
  int half_;
  double spacing_;
};

}  // namespace structops::piecewise
