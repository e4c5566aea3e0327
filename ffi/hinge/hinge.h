// Hinge tree and fern convolution: the problem and its two launchers.
//
// A forest is the convolution whose window covers the feature axis. Walking trees is bound by
// on-chip traffic and not by bytes, so the kernels take one format: planar `x`, and every array in
// the type `Real` that margins are computed in.
#pragma once

#include "common/accumulator.h"
#include "common/window.h"
#include "jax_ops/errors.h"

namespace jax_ops::hinge {

constexpr int kMaxDepth = 24;

// A node as the kernels read it. One with a bad ordinal has a NaN threshold and tap 0.
template <typename Real>
struct alignas(2 * sizeof(Real)) Node {
  Real threshold;
  int tap;
};

template <typename Real>
struct Problem {
  int64_t vmap_size;  // The length of every array's vmap axis, unless it is shared.
  int64_t images;     // N
  int channels;       // C
  int outputs;        // O
  int fan_in;         // The input channels of one group of the convolution.
  int fan_out;        // Its output channels.
  int extra;          // Values in a leaf.
  int depth;
  bool fern;
  bool channels_last;  // The layout of the result and its cotangent.
  Window window;

  Mapped<const Real> x;           // (N, C, *input)
  Mapped<const Real> thresholds;  // (O, fan_in, nodes)
  Mapped<const int> ordinals;     // (O, fan_in, nodes)
  Mapped<const Real> weights;     // (O, fan_in, leaves, extra)
  Mapped<Node<Real>> table;       // (O, fan_in, slots): scratch space for the packed nodes.

  bool empty() const { return vmap_size == 0 || images == 0 || outputs == 0 || extra == 0; }
  JAX_OPS_INLINE int leaves() const { return 1 << depth; }
  JAX_OPS_INLINE int nodes() const { return fern ? depth : leaves() - 1; }
  // Always even, so that a tree's slots can be copied 16 bytes at a time.
  JAX_OPS_INLINE int slots() const { return (nodes() + 1) & ~1; }
  JAX_OPS_INLINE int64_t trees() const { return int64_t{outputs} * fan_in; }
  JAX_OPS_INLINE int64_t pixels() const { return images * window.output_plane(); }
};

template <typename Real>
struct Gradients {
  Mapped<const Real> cotangent;
  Accumulator<Real> x, thresholds, weights;
};

template <typename Real>
void forward(const Problem<Real>& problem, Mapped<Real> y, cudaStream_t stream);

template <typename Real>
void backward(const Problem<Real>& problem, Gradients<Real> gradients, bool deterministic,
              cudaStream_t stream);

}  // namespace jax_ops::hinge
