// Teams: one source, for both devices, of kernels that work on many small matrices.
//
// Such a kernel is written for one matrix, as a sequence of steps whose iterations are independent.
// On the CPU a team is a thread, and its Number a vector that holds one matrix in each lane; or a
// thread with one large matrix, and vectors along its rows (matrix_per_thread.h). On a
// GPU it is a group of threads, which share out a step's iterations and then meet at a barrier.
// Either way several matrices go through the same steps, so a kernel chooses with `?:` and not with
// `if`, and no matrix's result may depend on another's.
//
//   local(rows, columns)          a LocalMatrix in fresh working memory
//   load(matrix, tensor)          this matrix's part of a contiguous tensor
//   store(tensor, matrix)         the reverse
//   store(tensor, matrix, places) the same, with column j going to column places[j]
//   each(n, f)                    f(i)
//   across(n, f)                  f(j) for columns j of local matrices, which may come as a
//   vector's
//                                 worth at once, and then run into the padding
//   each(m, n, f)                 f(i)(j), so that f can do once what depends on i alone
//   each_above(n, gap, f)         f(i)(j) for j >= i + gap
//   sum(n, f), largest(n, f)      of f(i); `largest` is at least 0, and may pass over NaN
//   largest_across(n, f)          `largest`, with the columns of `across`
//   any(n, f)                     whether f(i) holds for some i, in any of the matrices
//   product<R, C, Upper>(m, n, depth, a, b, f)
//                                 f(i, j, the sum over k of a(i, k) b(k, j)), only for j >= i if
//                                 Upper; a CPU keeps R by C sums in registers
//
// `run_teams<Work>(job, ...)` calls Work::run(team, job) for each of job.count matrices.
// Work::numbers(job) is the most working memory that it takes.
//
// Explained in nbs/spectral/30_kernels.ipynb.
#pragma once

#ifdef STRUCTOPS_CUDA
#include "spectral/matrix_per_thread_group.cuh"
#else
#include "spectral/matrix_per_lane.h"
#endif
