// Batch and group norm with their activation: the problems and their launchers.
//
//   y = activation((x - mean) / sqrt(variance + epsilon) * scale + bias + residual)
//
// With a `shift`, x stands for x + shift throughout. That moves each channel's mean alone, so the
// loops over the values never see it.
#pragma once

#include "activations/activations.h"

namespace jax_ops::norm {

// An array of shape (instances, outer, channels, inner). Statistics belong to one instance and to
// `group` consecutive channels. With channels last, `inner` is 1.
struct Layout {
  int64_t instances, outer;
  int channels, inner, group;

  JAX_OPS_INLINE int groups() const { return channels / group; }
};

// A value for each channel, which some number of consecutive instances share. It may be null.
template <typename Real>
struct Parameter {
  const Real* data;
  Divisor by_sharing{1};
};

// What both passes take. A null array is not given, or not wanted.
template <typename T>
struct Problem : Layout {
  using Real = Compute<T>;

  activations::Name name;
  Real alpha, epsilon;
  const T *x, *residual;
  Parameter<Real> scale, bias, shift;
  // (instances, groups). Without them, x is taken as it is.
  const Real *mean, *variance;
  // One byte for each pack of 16 bytes, whose bits say where the activation's input is positive.
  // It stands in for the residual in the backward pass, and needs an innermost axis of whole packs.
  uint8_t* signs;
  // Room for `parts` partial results of four numbers, for each channel of each instance.
  Real* scratch;
  int parts;
};

template <typename T>
struct Forward : Problem<T> {
  T* y;
  bool add_last;  // The residual is added after the activation. The backward pass then has none.
  // If they are wanted, the kernel makes the statistics, and uses those.
  Compute<T>*new_mean, *new_variance;
  Compute<T>* channel_means;  // (instances, channels), which the shift's gradient needs.
};

template <typename T>
struct Backward : Problem<T> {
  const T* cotangent;
  const Compute<T>*d_mean, *d_variance;  // Further cotangents, of the statistics.
  // The gradient of x lacks the part that goes from y through the statistics.
  bool fixed;
  T *d_x, *d_residual;
  // (instances, channels). Only a `fixed` problem can do without them. One that has them takes
  // a single pass, and no cotangents of the statistics.
  Compute<T>*d_scale, *d_bias;
};

struct Plan;

// Without a plan, they take the one that is estimated to be fastest.
template <typename T>
void forward(const Forward<T>& problem, cudaStream_t stream, const Plan* plan = nullptr);
template <typename T>
void backward(const Backward<T>& problem, cudaStream_t stream, const Plan* plan = nullptr);

}  // namespace jax_ops::norm
