// The launchers of Snake. They know nothing of XLA.
#pragma once

#include <jax_ops/errors.h>
#include <jax_ops/floats.h>

#include <cstdint>

namespace snake {

// `x` is (vmap_size, rows, channels), and `alpha` is (vmap_size, channels).
template <typename T>
struct Problem {
  int64_t vmap_size, rows, channels;
  jax_ops::Compute<T> epsilon;
  const T* x;
  const jax_ops::Compute<T>* alpha;
};

template <typename T>
void forward(const Problem<T>& problem, T* y, cudaStream_t stream);

// `d_alpha` is (vmap_size, bands, channels): each band of rows has a partial sum.
template <typename T>
void backward(const Problem<T>& problem, const T* cotangent, T* d_x, jax_ops::Compute<T>* d_alpha,
              int64_t bands, cudaStream_t stream);

}  // namespace snake
