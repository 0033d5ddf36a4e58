// The spectral kernels as operators in torch.ops.structops_cpu or structops_cuda.
// Derived in nbs/spectral/10_power.ipynb, nbs/spectral/11_series.ipynb, nbs/spectral/13_eigh.ipynb,
// nbs/spectral/14_functions.ipynb and nbs/spectral/12_dominant.ipynb.
#include "common/binding/operator.h"

#include <cmath>
#include <limits>

#include "spectral/kernels.h"
#include "spectral/svd_binding.h"

namespace structops::spectral {
namespace {

// One call: checks its tensors against the matrix, and keeps contiguous copies of them alive.
class Call {
 public:
  Call(const Tensor& matrix, int largest) : matrix_(checked(matrix, largest)), device_(matrix) {
    squares = rows = shape_of(matrix);
    rows.pop_back();
    batch = {matrix.numel() / (rows.back() * rows.back()), static_cast<int>(rows.back())};
  }

  void require(const Tensor& tensor, const Shape& shape) const {
    require_alike(tensor, matrix_, shape);
  }

  Tensor result(const Shape& shape) const { return empty(shape, matrix_.scalar_type(), matrix_); }

  // Calls body(T{}, executor) unless the batch is empty.
  template <class Body>
  void run(Body body) const {
    if (batch.count > 0) with_real(matrix_, [&](auto zero) { body(zero, device_.executor()); });
  }

  template <class T>
  const T* read(const std::optional<Tensor>& tensor) {
    if (!tensor) return nullptr;
    return structops::read<T>(copies_.emplace_back(dense(*tensor)));
  }

  template <class T>
  Iteration<T> iteration(const Tensor& vector, int64_t steps) {
    return {batch, read<T>(matrix_), read<T>(vector), static_cast<int>(steps)};
  }

  // The tolerance is that of `tolerance` in structops.spectral.solver.
  template <class T>
  Decomposed<T> decomposed(const Tensor& values, const Tensor& vectors, double slack) {
    const T tolerance = 8 * std::log2(2.0 * batch.n) * std::numeric_limits<T>::epsilon();
    return {batch, read<T>(values), read<T>(vectors), static_cast<T>(slack), tolerance};
  }

  Shape squares, rows;  // (..., n, n) and (..., n)
  Batch batch;

 private:
  static const Tensor& checked(const Tensor& matrix, int largest) {
    require_real(matrix);
    STRUCTOPS_REQUIRE(on_this_device_type(matrix) && matrix.dim() >= 2);
    const int64_t n = matrix.size(matrix.dim() - 1);
    STRUCTOPS_REQUIRE(n >= 1 && n <= largest && matrix.size(matrix.dim() - 2) == n);
    return matrix;
  }

  const Tensor matrix_;
  Device device_;
  std::vector<Tensor> copies_;
};

// `matrix` with the batch of `vector`: a copy for each vector, if they share it.
Tensor repeated(const Tensor& matrix, const Tensor& vector) {
  require_alike(vector, matrix);
  STRUCTOPS_REQUIRE(matrix.dim() >= 2 && vector.dim() + 1 >= matrix.dim());
  const Shape own = shape_of(matrix), shape = ending(shape_of(vector), 0, {own.back()});
  if (own == shape) return matrix;
  for (size_t back = 1; back <= own.size(); ++back) {
    const int64_t size = own[own.size() - back];
    STRUCTOPS_REQUIRE(size == shape[shape.size() - back] || (size == 1 && back > 2));
  }
  Tensor copies = empty(shape, matrix.scalar_type(), matrix);
  return torch::stable::copy_(copies, matrix);
}

// The gradient for `matrix`, from the one for those copies.
Gradient summed(const Gradient& d_copies, const Tensor& matrix) {
  if (!d_copies || shape_of(*d_copies) == shape_of(matrix)) return d_copies;
  const int64_t added = d_copies->dim() - matrix.dim();
  Shape dims;
  for (int64_t dim = 0; dim < d_copies->dim(); ++dim) {
    if (dim < added || matrix.size(dim - added) == 1) dims.push_back(dim);
  }
  Tensor sum = torch::stable::sum(*d_copies, dims, true);
  for (int64_t dim = 0; dim < added; ++dim) sum = torch::stable::squeeze(sum, 0);
  return copy_as(sum, sum.scalar_type());
}

void require_steps(int64_t steps) { STRUCTOPS_REQUIRE(steps >= 1 && steps <= kMostSteps); }

#define STRUCTOPS_POWER "Tensor matrix, Tensor vector, int num_iter"

Tensor power(Tensor matrix, Tensor vector, int64_t steps) {
  Call call(repeated(matrix, vector), kLargestStreamed);
  require_steps(steps);
  const Tensor result = call.result(call.rows);
  call.run([&](auto zero, Executor on) {
    using T = decltype(zero);
    iterate(Power<T>{call.iteration<T>(vector, steps), written<T>(result)}, on);
  });
  return result;
}
STRUCTOPS_BIND(power, "power_iteration", "(" STRUCTOPS_POWER ") -> Tensor");

std::tuple<Gradient, Gradient> power_backward(Tensor grad, Tensor matrix, Tensor vector,
                                              int64_t steps, int64_t needs) {
  Call call(repeated(matrix, vector), kLargestStreamed);
  require_steps(steps);
  call.require(grad, call.rows);
  Gradient d_matrix, d_vector;
  if (needs & 1) d_matrix = call.result(call.squares);
  if (needs & 2) d_vector = call.result(call.rows);
  call.run([&](auto zero, Executor on) {
    using T = decltype(zero);
    iterate(UnrolledGradient<T>{call.iteration<T>(vector, steps), call.read<T>(grad),
                                written<T>(d_matrix), written<T>(d_vector)},
            on);
  });
  return {summed(d_matrix, matrix), d_vector};
}
STRUCTOPS_BIND(power_backward, "power_iteration_vjp",
               "(Tensor grad, " STRUCTOPS_POWER ", int needs) -> (Tensor?, Tensor?)");

Tensor series(Tensor matrix, Tensor vector, int64_t steps, bool iterates) {
  if (iterates) return power(matrix, vector, steps);
  const Call call(repeated(matrix, vector), kLargestStreamed);
  require_steps(steps);
  return copy_as(vector, vector.scalar_type());
}
STRUCTOPS_BIND(series, "power_series", "(" STRUCTOPS_POWER ", bool iterates) -> Tensor");

std::tuple<Gradient, Gradient> series_backward(Tensor grad, Tensor matrix, Tensor vector,
                                               int64_t steps, bool, Tensor output, int64_t needs) {
  Call call(repeated(matrix, vector), kLargestStreamed);
  require_steps(steps);
  for (const Tensor& tensor : {grad, output}) call.require(tensor, call.rows);
  Gradient d_matrix, d_vector;
  if (needs & 1) {
    d_matrix = call.result(call.squares);
    call.run([&](auto zero, Executor on) {
      using T = decltype(zero);
      iterate(SeriesGradient<T>{call.iteration<T>(output, steps), call.read<T>(grad),
                                written<T>(d_matrix)},
              on);
    });
  }
  if (needs & 2) torch::stable::zero_(d_vector.emplace(call.result(call.rows)));
  return {summed(d_matrix, matrix), d_vector};
}
STRUCTOPS_BIND(series_backward, "power_series_vjp",
               "(Tensor grad, " STRUCTOPS_POWER
               ", bool iterates, Tensor output, int needs) -> (Tensor?, Tensor?)");

Tensor dominant(Tensor matrix, Tensor vector) {
  const Tensor copies = repeated(matrix, vector);
  Call call(copies, kLargestHeld);
  const Tensor result = call.result(call.rows);
  call.run([&](auto zero, Executor on) {
    using T = decltype(zero);
    decompose(Dominant<T>{call.batch, call.read<T>(copies), call.read<T>(vector), nullptr,
                          written<T>(result)},
              on);
  });
  return result;
}
STRUCTOPS_BIND(dominant, "dominant", "(Tensor matrix, Tensor vector) -> Tensor");

std::tuple<Gradient, Gradient> dominant_backward(Tensor grad, Tensor matrix, Tensor vector,
                                                 Tensor output, int64_t needs) {
  const Tensor copies = repeated(matrix, vector);
  Call call(copies, kLargestHeld);
  for (const Tensor& tensor : {grad, output}) call.require(tensor, call.rows);
  Gradient d_matrix, d_vector;
  if (needs & 1) {
    d_matrix = call.result(call.squares);
    call.run([&](auto zero, Executor on) {
      using T = decltype(zero);
      decompose(Dominant<T>{call.batch, call.read<T>(copies), call.read<T>(output),
                            call.read<T>(grad), written<T>(d_matrix)},
                on);
    });
  }
  if (needs & 2) torch::stable::zero_(d_vector.emplace(call.result(call.rows)));
  return {summed(d_matrix, matrix), d_vector};
}
STRUCTOPS_BIND(dominant_backward, "dominant_vjp",
               "(Tensor grad, Tensor matrix, Tensor vector, Tensor output, int needs)"
               " -> (Tensor?, Tensor?)");

// `eps` tells LAPACK how small an eigenvalue matters. Jacobi's method gets them all.
#define STRUCTOPS_EIGH "Tensor matrix, int num_terms, float slack, float rounding, float? eps"

std::tuple<Tensor, Tensor> eigh(Tensor matrix, int64_t terms, double, double rounding,
                                std::optional<double>) {
  Call call(matrix, kLargestSolved);
  STRUCTOPS_REQUIRE(terms >= 0 && rounding >= 0 && rounding <= 1);
  const Tensor values = call.result(call.rows), vectors = call.result(call.squares);
  call.run([&](auto zero, Executor on) {
    using T = decltype(zero);
    const double share = std::max(0x1p-9, 2 * rounding);
    const Skew<T> skew{T(share), T(std::sqrt(share)), T(16 * rounding)};
    decompose(
        Eigh<T>{call.batch, skew, call.read<T>(matrix), written<T>(values), written<T>(vectors)},
        on);
  });
  return {values, vectors};
}
STRUCTOPS_BIND(eigh, "eigh", "(" STRUCTOPS_EIGH ") -> (Tensor, Tensor)");

Gradient eigh_backward(Gradient d_values, Gradient d_vectors, Tensor matrix, int64_t terms,
                       double slack, double rounding, std::optional<double>, Tensor values,
                       Tensor vectors, int64_t needs) {
  Call call(matrix, kLargestSolved);
  STRUCTOPS_REQUIRE(terms >= 0 && (d_values || d_vectors));
  for (const Tensor& tensor : {values, d_values.value_or(values)}) call.require(tensor, call.rows);
  for (const Tensor& tensor : {vectors, d_vectors.value_or(vectors)}) {
    call.require(tensor, call.squares);
  }
  if (!(needs & 1)) return std::nullopt;
  const Tensor d_matrix = call.result(call.squares);
  call.run([&](auto zero, Executor on) {
    using T = decltype(zero);
    decompose(
        EighGradient<T>{call.decomposed<T>(values, vectors, slack), terms, static_cast<T>(rounding),
                        call.read<T>(d_values), call.read<T>(d_vectors), written<T>(d_matrix)},
        on);
  });
  return d_matrix;
}
STRUCTOPS_BIND(eigh_backward, "eigh_vjp",
               "(Tensor? d_values, Tensor? d_vectors, " STRUCTOPS_EIGH
               ", Tensor values, Tensor vectors, int needs) -> Tensor?");

Tensor map_or_gradient(const Gradient& grad, const Tensor& matrix, const Tensor& values,
                       const Tensor& vectors, int64_t function, double eps, int64_t rank,
                       double slack, bool trusted, double power, std::optional<double> rtol) {
  Call call(matrix, kLargestSolved);
  call.require(values, call.rows);
  for (const Tensor& tensor : {vectors, grad.value_or(vectors)}) call.require(tensor, call.squares);
  STRUCTOPS_REQUIRE(function >= 0 && function <= static_cast<int>(Function::kExp));
  STRUCTOPS_REQUIRE(!rtol || (*rtol >= 0 && function != int(Function::kProjector) &&
                              function != int(Function::kExp)));
  STRUCTOPS_REQUIRE(rank >= 1 && rank <= call.batch.n);
  const Tensor result = call.result(call.squares);
  call.run([&](auto zero, Executor on) {
    using T = decltype(zero);
    // As in `arguments_of`, in structops.spectral.functions.
    using Limits = std::numeric_limits<T>;
    const T noise = (sizeof(T) == 4 ? 1 : 8) * std::log2(8.0 * call.batch.n) * Limits::epsilon();
    const T reach = std::pow(double{Limits::min()}, 0.8);
    decompose(Map<T>{call.decomposed<T>(values, vectors, slack), static_cast<Function>(function),
                     static_cast<T>(eps), noise, reach, static_cast<T>(rtol.value_or(-1)), power,
                     static_cast<int>(rank), trusted, call.read<T>(grad), written<T>(result)},
              on);
  });
  return result;
}

#define STRUCTOPS_MAP                                                              \
  "Tensor matrix, Tensor values, Tensor vectors, int function, float eps, int k, " \
  "float slack, bool trusted, float power, float? rtol"

Tensor map(Tensor matrix, Tensor values, Tensor vectors, int64_t function, double eps, int64_t rank,
           double slack, bool trusted, double power, std::optional<double> rtol) {
  return map_or_gradient(std::nullopt, matrix, values, vectors, function, eps, rank, slack, trusted,
                         power, rtol);
}
STRUCTOPS_BIND(map, "spectral_map", "(" STRUCTOPS_MAP ") -> Tensor");

// The decomposition gets no gradient: the matrix's has it all.
std::tuple<Gradient, Gradient, Gradient> map_backward(Tensor grad, Tensor matrix, Tensor values,
                                                      Tensor vectors, int64_t function, double eps,
                                                      int64_t rank, double slack, bool trusted,
                                                      double power, std::optional<double> rtol,
                                                      int64_t needs) {
  if (!(needs & 1)) return {};
  return {map_or_gradient(grad, matrix, values, vectors, function, eps, rank, slack, trusted, power,
                          rtol),
          {},
          {}};
}
STRUCTOPS_BIND(map_backward, "spectral_map_vjp",
               "(Tensor grad, " STRUCTOPS_MAP ", int needs) -> (Tensor?, Tensor?, Tensor?)");

}  // namespace
}  // namespace structops::spectral
