// Depthwise convolution: the problem and the launchers of its three passes.
#pragma once

#include "common/window.h"
#include "jax_ops/errors.h"
#include "jax_ops/floats.h"

namespace jax_ops::depthwise {

// The image is (images, *input, channels). With O = channels * multiplier, the kernel is
// (*size, O) and the features are (images, *output, O). Feature o reads channel o / multiplier.
// Each has fewer than 2**31 elements.
struct Problem {
  Window window;
  int64_t images;
  int channels, multiplier;

  int outputs() const { return channels * multiplier; }
};

// The convolution.
template <typename T>
void features(const Problem& problem, const T* image, const Compute<T>* kernel, T* features,
              cudaStream_t stream);

// Its gradient in the image, which is the transposed convolution.
template <typename T>
void image(const Problem& problem, const T* features, const Compute<T>* kernel, T* image,
           cudaStream_t stream);

// Its gradient in the kernel. `partial_sums` has room for `capacity` such gradients.
template <typename T>
void kernel(const Problem& problem, const T* image, const T* features, Compute<T>* kernel,
            Compute<T>* partial_sums, int64_t capacity, cudaStream_t stream);

}  // namespace jax_ops::depthwise
