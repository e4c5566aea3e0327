// im2col and col2im: the problem and its launchers.
#pragma once

#include "common/window.h"
#include "jax_ops/errors.h"
#include "jax_ops/floats.h"

namespace jax_ops::columns {

// The image is (images, *input, channels), and its columns are (images, *output, taps, channels).
// If planar, they are (images, channels, *input) and (images, channels, taps, *output).
struct Problem {
  Window window;
  int64_t images;
  int channels;
  bool planar;
};

// An equal problem that suits the kernels. A planar one gets one channel, with its planes as
// images. With channels last, pixels that always move together become one with more channels.
Problem simplified(Problem problem);

// It only moves values, so it needs their size and not their type.
void im2col(const Problem& problem, int value_bytes, const void* image, void* columns,
            cudaStream_t stream);

// col2im for a simplified problem with channels last, in which each pixel lies in one window.
void move_back(const Problem& problem, int value_bytes, const void* columns, void* image,
               cudaStream_t stream);

template <typename T>
void col2im(const Problem& problem, const T* columns, T* image, cudaStream_t stream);

}  // namespace jax_ops::columns
