// An output that many threads add terms to. accumulator.cuh holds the arithmetic.
#pragma once

#include "jax_ops/numbers.h"

namespace jax_ops {

template <typename Real>
struct Accumulator {
  Mapped<Real> values;  // `data` is null when the output is not wanted.
  int64_t count;        // Elements along the whole vmap axis.
  int64_t* sums;        // Scratch space of `count` elements. Only fast, short sums do without.
  int fraction_bits;    // What a 64-bit sum has left beside the headroom for its terms.
  bool in_double;       // A fast sum that is too long for float32 keeps doubles in `sums`.

  JAX_OPS_INLINE bool wanted() const { return values.data != nullptr; }

  // States the most terms that one index of the vmap axis adds to one element.
  void expect_terms(int64_t terms, int64_t vmap_size) {
    const int bits = ceil_log2(terms * (values.stride ? 1 : vmap_size));
    fraction_bits = 62 - bits;
    in_double = sizeof(Real) < sizeof(double) && sums != nullptr && bits > 16;
  }
};

}  // namespace jax_ops
