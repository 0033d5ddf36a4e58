// What the spectral kernels of either device offer to the binding.
//
// A job has `count` > 0 matrices of size n, contiguous and row-major, in float or double.
// Eigenvalues ascend, and eigenvectors are columns. A gradient with a null pointer is zero if it
// comes in, and is not computed if it goes out.
//
// Derived in nbs/spectral/10_power.ipynb, nbs/spectral/11_series.ipynb, nbs/spectral/13_eigh.ipynb,
// nbs/spectral/14_functions.ipynb, nbs/spectral/12_dominant.ipynb, nbs/spectral/17_svd.ipynb and
// nbs/spectral/18_polar.ipynb.
#pragma once

#include "common/executor.h"

namespace structops::spectral {

// The largest n of which a team's working memory holds several matrices at once, the largest that
// is decomposed, and the largest that power iteration streams.
constexpr int kLargestHeld = 32, kLargestSolved = 128, kLargestStreamed = 512, kMostSteps = 1 << 16;

struct Batch {
  int64_t count;
  int n;
};

// How far from symmetric a matrix may be, as shares of its largest entry or of a pair's own scale.
template <class T>
struct Skew {
  T of_largest, of_own, noise;
};

// A matrix beyond that is refused: on the CPU the call throws, and on a GPU it fails an assertion.
template <class T>
struct Eigh : Batch {
  Skew<T> skew;
  const T* matrix;
  T *values, *vectors;
};

// A spectrum is indefinite if it goes below -slack times its largest magnitude. Eigenvalues within
// `tolerance` times that magnitude of each other are close.
template <class T>
struct Decomposed : Batch {
  const T *values, *vectors;
  T slack, tolerance;
};

template <class T>
struct EighGradient : Decomposed<T> {
  int64_t terms;  // of the series, or 0 for the exact gradient
  T rounding;     // the machine epsilon of the caller's products
  const T *d_values, *d_vectors;
  T* d_matrix;
};

// In the order of FUNCTIONS in structops.spectral.functions.
enum class Function { kSqrt, kInverseSqrt, kLog, kProjector, kPower, kExp };

// The function of the matrix or, if there is a `grad` for that, the matrix's gradient.
// An eigenvalue is rounding noise up to `noise` times its own scale plus `reach` times the largest.
template <class T>
struct Map : Decomposed<T> {
  Function function;
  T eps, noise, reach;
  T rtol;  // negative if there is none
  double power;
  int rank;
  bool trusted;
  const T* grad;
  T* result;
};

// Matrices of m >= n rows.
struct Tall : Batch {
  int m;
};

// matrix = left diag(values) right^T, with descending values. If `proper`, the matrices are square,
// and the last value has the sign that makes left right^T a rotation.
template <class T>
struct Svd : Tall {
  bool proper;
  const T* matrix;
  T *left, *values, *right;
};

// The matrix's gradient, from those of its factors. If `polar`, it is left right^T instead or,
// with a gradient for that in `d_left`, the matrix's. The bounds are as in structops.spectral.svd.
template <class T>
struct Singular : Tall {
  bool polar;
  T tolerance, near, rounding;
  const T *left, *values, *right, *d_left, *d_values, *d_right;
  T* result;
};

template <class T>
struct Iteration : Batch {
  const T *matrix, *vector;
  int steps;
};

template <class T>
struct Power : Iteration<T> {
  T* result;
};

template <class T>
struct UnrolledGradient : Iteration<T> {
  const T* grad;
  T *d_matrix, *d_vector;
};

// Its `vector` is the eigenvector.
template <class T>
struct SeriesGradient : Iteration<T> {
  const T* grad;
  T* d_matrix;
};

// The dominant eigenvector from the start `vector`. Or, if there is a `grad` for the eigenvector
// `vector`, the matrix's gradient.
template <class T>
struct Dominant : Batch {
  const T *matrix, *vector, *grad;
  T* result;
};

template <template <class> class Job, class T>
void decompose(const Job<T>& job, Executor on);  // any job but those below

template <template <class> class Job, class T>
void iterate(const Job<T>& job, Executor on);  // Power, UnrolledGradient or SeriesGradient

// Defines one of those for a job, in the file that has its body.
#define STRUCTOPS_INSTANTIATE(function, Job)           \
  template void function(const Job<float>&, Executor); \
  template void function(const Job<double>&, Executor)

}  // namespace structops::spectral
