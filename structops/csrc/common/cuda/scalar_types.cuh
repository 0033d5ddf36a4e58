// The four types that CUDA kernels compute in, behind the same few functions.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <type_traits>

#include "common/host_device.h"
#include "common/strided_rows.h"

namespace structops {

template <class R>
struct alignas(2 * sizeof(R)) Complex {
  R re, im;
};

template <class T>
struct Parts {
  using Real = T;
};

template <class R>
struct Parts<Complex<R>> {
  using Real = R;
};

template <class T>
using Real = typename Parts<T>::Real;

template <class R>
STRUCTOPS_DEVICE R conjugate(R a) {
  return a;
}

template <class R>
STRUCTOPS_DEVICE Complex<R> conjugate(Complex<R> a) {
  return {a.re, -a.im};
}

template <class R>
STRUCTOPS_DEVICE Complex<R> operator+(Complex<R> a, Complex<R> b) {
  return {a.re + b.re, a.im + b.im};
}

template <class R>
STRUCTOPS_DEVICE Complex<R> operator*(Complex<R> a, Complex<R> b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

// a b + c, in an order that the compiler turns into multiply-adds alone.
template <class R>
STRUCTOPS_DEVICE R multiply_add(R a, R b, R c) {
  return a * b + c;
}

template <class R>
STRUCTOPS_DEVICE Complex<R> multiply_add(Complex<R> a, Complex<R> b, Complex<R> c) {
  return {a.re * b.re + (c.re - a.im * b.im), a.re * b.im + (c.im + a.im * b.re)};
}

// Calls body(T{}) with the type that data of this dtype is computed in.
template <class Body>
void with_number(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::kFloat64:
      return body(double{});
    case Dtype::kComplex64:
      return body(Complex<float>{});
    case Dtype::kComplex128:
      return body(Complex<double>{});
    default:
      return body(float{});
  }
}

}  // namespace structops
