// The short causal convolution of sequence models: the problem and its launcher.
#pragma once

#include <climits>

#include "activations/activations.h"

namespace jax_ops::causal {

// The kernels count steps, taps and channels in 32 bits, and look a little past each end.
constexpr int kMaxSize = INT_MAX / 2;

// Every array starts with an axis of `vmap_size`, which the shapes below leave out. Given a
// cotangent, the launcher runs the backward pass and fills the gradients that are not null.
template <typename T>
struct Problem {
  activations::Name activation;
  int64_t vmap_size, batch;
  int steps, channels, taps;

  const T* x;                // (batch, steps, channels)
  const Compute<T>* kernel;  // (taps, channels)
  const Compute<T>* bias;    // Null or (channels)
  const int32_t* ids;        // Null or (batch, steps)
  const T* state;            // Null or (batch, taps - 1, channels)
  T *y, *next_state;         // The second may be null.

  const T *cotangent, *d_next_state;  // The second may be null.
  const int32_t* lengths;             // Null or (batch): after how many steps that state was taken.
  T *d_x, *d_state;
  Compute<T>*d_kernel, *d_bias;

  // For the backward pass: at least `3 * (taps + 1)` values for each channel and vmap index. More
  // lets more threads share the work.
  Compute<T>* scratch;
  int64_t scratch_size;
};

template <typename T>
void convolve(const Problem<T>& problem, cudaStream_t stream);

}  // namespace jax_ops::causal
