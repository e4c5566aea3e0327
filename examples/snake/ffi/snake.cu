// Snake, `x + sin(alpha * x)**2 / (alpha + epsilon)` with one alpha for each channel.
//
// Neighbouring threads own neighbouring channels, so a warp's accesses are consecutive. They are
// of single elements, which suits any buffer: XLA passes a slice in place, however it is aligned.

#include <jax_ops/launch.cuh>

#include "snake.h"

namespace snake {
namespace {

using jax_ops::Compute;

template <typename T>
__global__ void forward_kernel(Problem<T> p, T* y) {
  const int64_t i = jax_ops::thread_index(), size = p.rows * p.channels;
  if (i >= p.vmap_size * size) return;
  const Compute<T> x = p.x[i], alpha = p.alpha[i / size * p.channels + i % p.channels];
  const Compute<T> sine = sin(alpha * x);
  y[i] = T(x + sine * sine / (alpha + p.epsilon));
}

// A thread goes down one channel, through every `bands`-th row. Its share of alpha's gradient is a
// result of its own, where an atomic sum would depend on the order in which threads arrive.
template <typename T>
__global__ void backward_kernel(Problem<T> p, const T* cotangent, T* d_x, Compute<T>* d_alpha,
                                int64_t bands) {
  const int64_t i = jax_ops::thread_index();
  if (i >= p.vmap_size * bands * p.channels) return;
  const int64_t channel = i % p.channels, band = i / p.channels % bands;
  const int64_t vmap_index = i / p.channels / bands;
  const Compute<T> alpha = p.alpha[vmap_index * p.channels + channel];
  const Compute<T> inverse = 1 / (alpha + p.epsilon);
  Compute<T> sum = 0;
  for (int64_t row = band; row < p.rows; row += bands) {
    const int64_t at = (vmap_index * p.rows + row) * p.channels + channel;
    const Compute<T> x = p.x[at], g = cotangent[at];
    const Compute<T> ratio = sin(alpha * x) * inverse, slope = sin(2 * alpha * x) * inverse;
    d_x[at] = T(g * (1 + alpha * slope));
    sum += g * (x * slope - ratio * ratio);
  }
  d_alpha[i] = sum;
}

}  // namespace

template <typename T>
void forward(const Problem<T>& p, T* y, cudaStream_t stream) {
  jax_ops::launch_over(forward_kernel<T>, p.vmap_size * p.rows * p.channels, stream, p, y);
}

template <typename T>
void backward(const Problem<T>& p, const T* cotangent, T* d_x, Compute<T>* d_alpha, int64_t bands,
              cudaStream_t stream) {
  jax_ops::launch_over(backward_kernel<T>, p.vmap_size * bands * p.channels, stream, p, cotangent,
                       d_x, d_alpha, bands);
}

#define INSTANTIATE(T)                                        \
  template void forward(const Problem<T>&, T*, cudaStream_t); \
  template void backward(const Problem<T>&, const T*, T*, Compute<T>*, int64_t, cudaStream_t);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace snake
