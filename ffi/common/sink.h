// An output that many threads add terms to. sink.cuh holds the arithmetic.
#pragma once

#include "common/numbers.h"

namespace jax_ops {

template <typename Real>
struct Sink {
  Grouped<Real> values;  // `data` is null when the output is not wanted.
  int64_t count;         // Elements in all groups together.
  int64_t* sums;         // Scratch space of `count` elements, for reproducible sums alone.
  int fraction_bits;     // What a 64-bit sum has left beside the headroom for its terms.

  JAX_OPS_INLINE bool wanted() const { return values.data != nullptr; }

  // States the most terms that one group adds to one element.
  void expect_terms(int64_t terms, int64_t groups) {
    fraction_bits = 62 - ceil_log2(terms * (values.stride ? 1 : groups));
  }
};

}  // namespace jax_ops
