// A recurrent layer and its backward, for either device. All arrays are contiguous, and a null
// pointer is an argument that is absent, or a result that nobody asked for.
// Derived in nbs/recurrent/11_through_time.ipynb.
#pragma once

#include <cstdint>

#include "common/executor.h"
#include "common/strided_matrices.h"

namespace structops::recurrent {

constexpr int kLstmGates = 4, kGruGates = 3;

// What a step leaves for the backward, in rows of H. For an LSTM: i, f, g, o and the c that it
// started from. For a GRU: r, z, n and the recurrent product of n. With a norm, both products
// follow as they were before it.
constexpr int kept_rows(int gates, bool norm) { return (norm ? 3 : 1) * gates + 1; }

// The arguments that have gradients: as tensors, or as pointers.
template <class Array>
struct Reals {
  Array input;                   // (T, B, I)
  Array h;                       // (B, P)
  Array w_ih, w_hh;              // (G, I, H) and (G, K, H)
  Array c, hidden_skip;          // (B, H)
  Array b_ih, b_hh;              // (G, H)
  Array noise_in, noise_hidden;  // (G, B, I) and (G, B, K)
  Array w_hr;                    // (P, H)
  Array gain_ih, gain_hh;        // (G, H)
  Array gain_c, b_c;             // (H)
};

template <class T>
struct Layer : Reals<const T*> {
  int64_t steps, batch, inputs, width;  // T, B, I and H
  int64_t outputs, depth;               // P: H, unless it is projected; and K: P, or 2P with skips
  int gates, kept;                      // G, and its kept_rows
  bool transposed;  // whether w_ih and w_hh are (G, H, I) and (G, H, K), as torch has them
  int64_t first, last, ahead;                // times of the first and last step, and +1 or -1
  const uint8_t *mask, *reset, *skip_reset;  // (T, B)
  const int64_t* skip_connect;               // (T, B)
  T *output, *reserve;                       // (T, B, P) and (T, B, kept, H)
};

template <class T>
struct Gradients : Reals<T*> {
  const T *output, *last_c;  // what comes in
};

// c = a @ b, or c += a @ b, for each of `count` gates.
template <class T>
struct Product {
  int64_t count, rows, depth, columns;
  Matrices<T> a, b;
  T* c;
  bool adds = false;
  T* packed = nullptr;  // b, if a CPU has prepared it
};

// What the binding has torch do, on arrays of the call or from allocate().
template <class T>
struct Host {
  virtual T* allocate(int64_t numbers) = 0;              // until the call ends
  virtual void multiply(const Product<T>& product) = 0;  // which does not add
  // From (count, rows, columns) to (count, columns).
  virtual void sum_rows(const T* from, int64_t count, int64_t rows, int64_t columns, T* to) = 0;
};

template <class T>
void forward(const Layer<T>& layer, T* last_c, Host<T>& host, Executor on);

template <class T>
void backward(const Layer<T>& layer, const Gradients<T>& gradients, Host<T>& host, Executor on);

}  // namespace structops::recurrent
