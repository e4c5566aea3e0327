// The choice of row tiles, for test_tiling.py.

#include "common/tiling.h"

extern "C" void choose(const int64_t* given, int64_t* found) {
  const jax_ops::Rows rows{given[0], given[1], given[2], 0, nullptr, given[3]};
  const jax_ops::Footprint program{int(given[4]), int(given[5]), int(given[6]), bool(given[7])};
  const jax_ops::Layout l(rows, program, given[8]);
  found[0] = l.shared_bytes, found[1] = l.parts, found[2] = l.threads;
  found[3] = l.width * l.row_threads;
}
