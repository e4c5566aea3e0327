// Convolution: the problem, and the launchers of its two families of kernels.
#pragma once

#include "common/window.h"
#include "jax_ops/errors.h"
#include "jax_ops/floats.h"

namespace jax_ops::conv {

// The image is (images, *input, channels), the kernel (*size, channels / groups, outputs) and the
// features (images, *output, outputs). Each has fewer than 2**31 elements, except in mend.cu.
//
// A pass goes from a source to a target: from the image to the features, or if `transposed` back.
struct Problem {
  Window window;
  int64_t images;
  int channels, outputs, groups;
  bool transposed;
  // If pixels along x were folded into channels, the kernel has zeros that stand for no tap: so
  // many first channels of its first tap along x, and so many last channels of its last.
  int filler[2];

  JAX_OPS_INLINE int source_channels() const { return transposed ? outputs : channels; }
  JAX_OPS_INLINE int target_channels() const { return transposed ? channels : outputs; }
  JAX_OPS_INLINE int64_t kernel_size() const {
    return int64_t{window.taps()} * (channels / groups) * outputs;
  }
  int64_t source_size() const {
    return images * (transposed ? window.output_plane() : window.input_plane()) * source_channels();
  }

  bool strided() const {
    return window.stride[0] > 1 || window.stride[1] > 1 || window.stride[2] > 1;
  }

  Problem reversed() const {
    Problem other = *this;
    other.transposed = !transposed;
    return other;
  }
};

// A call makes the target, the kernel's gradient, or both. What it does not need is null.
template <typename T>
struct Arrays {
  const T* source;
  const T* kernel;
  const Compute<T>* bias;  // Optional, for each channel of the target.
  T* target;
  const T* opposite;  // Has the target's shape. With the source it gives the kernel's gradient.
  T* gradient;
  void* scratch;
  int64_t scratch_bytes;

  Arrays for_target() const {
    return {source, kernel, bias, target, {}, {}, scratch, scratch_bytes};
  }
  Arrays for_gradient() const {
    return {source, {}, {}, {}, opposite, gradient, scratch, scratch_bytes};
  }
  // The same gradient, for the reversed problem.
  Arrays reversed() const {
    return {opposite, {}, {}, {}, source, gradient, scratch, scratch_bytes};
  }

  // How many partial sums of the gradient the scratch space has room for.
  int64_t capacity(const Problem& p) const {
    const int64_t count = scratch_bytes / (p.kernel_size() * sizeof(Compute<T>));
    require(count > 0, "the scratch buffer is too small");
    return count;
  }
};

// For one channel in each group, on tiles if it finds any that fit.
template <typename T>
void depthwise(const Problem& problem, const Arrays<T>& arrays, cudaStream_t stream);

// The same without tiles.
template <typename T>
void depthwise_untiled(const Problem& problem, const Arrays<T>& arrays, cudaStream_t stream);

// On tensor cores, for few channels in a group, on one side or both. Products take `bundle` groups
// at once, and a warp makes `columns` columns of the target at once. Not for double.
template <typename T>
void narrow(const Problem& problem, int bundle, int columns, const Arrays<T>& arrays,
            cudaStream_t stream);

// Computes again those elements of the target that are not finite: see exact.cuh. The cause may lie
// in the kernel, and if `by_source` also in the source. Scratch space can spare it reading the
// target.
template <typename T>
void mend_target(const Problem& problem, bool by_source, const Arrays<T>& arrays,
                 cudaStream_t stream);

// The same for the gradient. The launchers above mend their targets, and leave this to their
// caller.
template <typename T>
void mend_gradient(const Problem& problem, const Arrays<T>& arrays, cudaStream_t stream);

// Adds up `parts` partial sums of the gradient in a fixed order, so that it is reproducible.
template <typename T>
void add_parts(const Problem& problem, int parts, const Arrays<T>& arrays, cudaStream_t stream);

}  // namespace jax_ops::conv
