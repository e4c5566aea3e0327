// Hinge tree and fern convolution: the problems and their launchers.
//
// A forest is the convolution whose window covers the feature axis. Walking trees is bound by
// on-chip traffic and not by bytes, so every array has the type `Real` that margins are computed
// in. `x` is planar, except for the kernels of depthwise.cuh.
#pragma once

#include "common/accumulator.h"
#include "common/window.h"
#include "jax_ops/errors.h"

namespace jax_ops::hinge {

// The most trees that a block walks in one round. An int numbers all of their leaves.
constexpr int kMostTreesInRound = 128;
constexpr int kMaxDepth = 31 - ceil_log2(kMostTreesInRound);

// A node as the kernels read it. One with a bad ordinal has a NaN threshold and tap 0.
template <typename Real>
struct alignas(2 * sizeof(Real)) Node {
  Real threshold;
  int tap;
};

template <typename Real>
struct Trees {
  int64_t vmap_size;  // The length of every array's vmap axis, unless it is shared.
  int outputs;        // O
  int fan_in;         // The input channels of one group of the convolution.
  int extra;          // Values in a leaf.
  int depth;
  bool fern;

  Mapped<const Real> thresholds;  // (O, fan_in, nodes)
  Mapped<const int> ordinals;     // (O, fan_in, nodes)
  Mapped<const Real> weights;     // (O, fan_in, leaves, extra)
  Mapped<Node<Real>> table;       // (O, fan_in, slots): scratch space for the packed nodes.

  JAX_OPS_INLINE int leaves() const { return 1 << depth; }
  JAX_OPS_INLINE int nodes() const { return fern ? depth : leaves() - 1; }
  // Always even, so that a tree's slots can be copied 16 bytes at a time.
  JAX_OPS_INLINE int slots() const { return (nodes() + 1) & ~1; }
  // Of a tree's sums in shared memory, where a tree is small: its leaves' values, then its slots.
  JAX_OPS_INLINE int weight_rows() const { return leaves() * extra; }
  JAX_OPS_INLINE int rows() const { return weight_rows() + slots(); }
  JAX_OPS_INLINE int64_t trees() const { return int64_t{outputs} * fan_in; }
};

template <typename Real>
struct Problem : Trees<Real> {
  int64_t images;      // N
  int channels;        // C
  int fan_out;         // The output channels of one group of the convolution.
  bool channels_last;  // The layout of the result and its cotangent.
  bool planar;         // The layout of `x` and its gradient. If false, `channels_last` is true.
  Window window;
  Radix output_axes[3];  // Those of `window.output`.
  Mapped<const Real> x;  // (N, C, *input) or (N, *input, C)

  bool empty() const {
    return this->vmap_size == 0 || images == 0 || this->outputs == 0 || this->extra == 0;
  }
  JAX_OPS_INLINE int64_t pixels() const { return images * window.output_plane(); }
  // How far apart two channels of `x` lie, and two positions of its plane.
  JAX_OPS_INLINE int64_t channel_pitch() const { return planar ? window.input_plane() : 1; }
  JAX_OPS_INLINE int position_pitch() const { return planar ? 1 : channels; }
};

template <typename Real>
struct Gradients {
  Mapped<const Real> cotangent;
  Accumulator<Real> x, thresholds, weights;
};

// Scratch space for partial sums. In the backward pass it is that of the accumulators' sums, for a
// pass that does without those.
template <typename Real>
struct Workspace {
  Real* data;
  int64_t count;
};

template <typename Real>
void forward(const Problem<Real>& problem, Mapped<Real> y, Workspace<Real> workspace,
             cudaStream_t stream);

template <typename Real>
void backward(const Problem<Real>& problem, Gradients<Real> gradients, bool deterministic,
              Workspace<Real> workspace, cudaStream_t stream);

// Weighted sums of a forest's trees. `fan_in` is 1, and no size is 0.
template <typename Real>
struct MixedForest : Trees<Real> {
  int64_t pixels;
  int channels;            // C
  int mixes;               // M
  Mapped<const Real> x;    // (C, pixels)
  Mapped<const Real> mix;  // (O, M)
};

// Its cotangent is (M, extra, pixels).
template <typename Real>
struct MixedGradients : Gradients<Real> {
  Accumulator<Real> mix;
};

// `y` is (parts, pixels, M, extra): the trees are split into so many parts, for the caller to add.
template <typename Real>
void forward(const MixedForest<Real>& forest, Mapped<Real> y, int parts, cudaStream_t stream);

template <typename Real>
void backward(const MixedForest<Real>& forest, MixedGradients<Real> gradients, bool deterministic,
              cudaStream_t stream);

}  // namespace jax_ops::hinge
