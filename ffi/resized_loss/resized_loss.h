// Cross entropy on logits that are resized linearly as they are read: the problem and its launcher.
#pragma once

#include "jax_ops/errors.h"
#include "jax_ops/floats.h"
#include "jax_ops/numbers.h"

namespace jax_ops::resized_loss {

// An axis of `cells` logits and `pixels` labels. Pixel i lies in cell `cell[i]`: it blends that
// logit and the next by weights[i], of which the second may be 0, and is in the last cell. Cell j
// holds the pixels from starts[j] to starts[j + 1].
template <typename Real>
struct Axis {
  int cells, pixels;
  const int *cell, *starts;
  const Real (*weights)[2];
};

// What the gradient needs of a pixel. Class c has exp(x - row_max) * per_power, less `at_label` if
// it is the label, less its class weight times the pixel's `even`.
template <typename Real>
struct alignas(16) Slope {
  Real row_max, per_power, at_label;
  int label;  // Negative if the pixel passes no gradient.
};

// Any pointer from `weights` on may be null.
template <typename T>
struct Problem {
  using Real = Compute<T>;

  int64_t images;
  int classes;
  Axis<Real> z, y, x;
  int64_t ignore_index;
  // (images, z, y, x, pitch), like their gradient. Past the classes they are -inf.
  const T* logits;
  int pitch;
  const int* labels;  // This and the others of a pixel are (images, z, y, x).
  const Real* weights;
  const Real* class_weights;  // (images, classes).
  const Real* smoothing;      // One for each image.

  Real *loss, *row_max, *log_sum;
  int* prediction;

  // The gradient is that of the losses times `d_loss`, or else times each image's `scale`.
  const Real *d_loss, *scale;
  T* gradient;
  Slope<Real>* slopes;  // Scratch space for each pixel.
  Real* even;           // Likewise, with smoothing.
};

template <typename T>
void cross_entropy(const Problem<T>& problem, cudaStream_t stream);

}  // namespace jax_ops::resized_loss
