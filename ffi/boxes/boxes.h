// Non-maximum suppression: the problem and its launchers.
#pragma once

#include "jax_ops/errors.h"
#include "jax_ops/numbers.h"

namespace jax_ops::boxes {

// Bytes for a launcher's own records. jax_ops/_src/boxes/cuda.py decides how many.
struct Scratch {
  void* data;
  size_t bytes;

  void* take(size_t needed) const {
    require(needed <= bytes, "the scratch buffer is too small");
    return data;
  }
};

// Writes each image's boxes to `order` by falling score, with the lower index first in a tie. One
// whose score is -inf is written as -1. No score is NaN. Both arrays are (images, boxes).
template <typename Score>
void sort(const Score* scores, int64_t images, int boxes, Scratch scratch, int* order,
          cudaStream_t stream);

template <typename Real>
struct Problem {
  int64_t images;
  int boxes, max_output;
  int class_words;         // 0 without classes, and 2 for those of 64 bits.
  const Real* corners;     // (images, boxes, 4). Those that `order` names are finite.
  const int* classes;      // (images, boxes, class_words)
  const Real* thresholds;  // (images)
  int* order;              // From `sort`. It is overwritten.
  void* scratch;  // `suppress` sets it: `groups()` for each image, and then the progress of each.
  int* indices;   // (images, max_output)

  JAX_OPS_INLINE int most_kept() const { return boxes < max_output ? boxes : max_output; }
  JAX_OPS_INLINE int64_t groups() const { return ceil_div(most_kept(), kWarp); }
};

template <typename Real>
void suppress(Problem<Real> problem, Scratch scratch, cudaStream_t stream);

}  // namespace jax_ops::boxes
