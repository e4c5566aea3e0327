// Cross entropy: the problem and its launcher.
#pragma once

#include "common/tiling.h"
#include "jax_ops/errors.h"
#include "jax_ops/floats.h"
#include "jax_ops/numbers.h"

namespace jax_ops::loss {

// Any pointer but `logits` may be null.
template <typename T>
struct Problem {
  using Real = Compute<T>;

  int64_t vmap_rows;  // The rows at one index of the vmap axis.
  const T* logits;
  const int* labels;
  const T* narrow_probabilities;
  const Real* probabilities;
  const Real* weights;
  Mapped<const Real> class_weights;
  Mapped<const int> limit;  // Classes from this one on are masked.
  int64_t ignore_index;
  Real smoothing, z_loss, softcap;  // 0 for none.

  // The classes are one shard of more. Then a label may lie elsewhere, a weight of 0 only stops the
  // gradient, and `unmasked` counts each row's classes in all shards.
  bool shard;
  const Real* unmasked;

  // The gradient is that of the losses times `scale` and `d_loss`, plus `log_sum` times
  // `d_log_sum`.
  Mapped<const Real> scale;
  const Real *d_loss, *d_log_sum;

  Real* loss;
  Real* log_sum;  // logsumexp is `row_max + log_sum`. Added up, the second is lost at large logits.
  Real* target_sum;  // The sum of the weighted targets of the unmasked classes.
  Real* row_max;
  int* prediction;
  T* gradient;
};

template <typename T>
void cross_entropy(const Rows& rows, const Problem<T>& problem, cudaStream_t stream);

}  // namespace jax_ops::loss
