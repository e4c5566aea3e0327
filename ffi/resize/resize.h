// Resizing and its adjoint: a product with a banded matrix along each of three axes. The matrices
// come from jax_ops/_src/resize/geometry.py, so nothing here knows a method or a convention.
#pragma once

#include "jax_ops/errors.h"
#include "jax_ops/floats.h"
#include "jax_ops/numbers.h"

namespace jax_ops::banded {

// Row i of the matrix has `taps` weights from column first[i] on, and `first` never falls. A weight
// of 0 stands for no entry.
template <typename Real>
struct Band {
  const int* first;  // Null in the identity, whose rows share one weight.
  const Real* weights;
  int taps, pitch;
};

// Both arrays are (images, z, y, x, channels). A row, which is the last two, has under 2**31
// values.
template <typename T>
struct Problem {
  const T* source;
  T* target;
  Compute<T>* wide_target;  // In place of `target`, for a result that a further call reads.
  int64_t images;
  int from[3], to[3], channels;
  Band<Compute<T>> z, y, x;
  Band<Compute<T>> y_transposed;  // It or `y` has at most four taps.
};

template <typename T>
void resample(const Problem<T>& problem, cudaStream_t stream);

}  // namespace jax_ops::banded
