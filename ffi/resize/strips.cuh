// Cuts an image's rows into strips, for kernels whose threads each walk down one strip.
#pragma once

#include "jax_ops/launch.cuh"

namespace jax_ops::banded {

// Tall strips repeat little of their neighbours' work, and short ones fill the card. This weighs
// the two for `walkers` threads on each strip, of which the card runs `resident` at once.
inline int strip_height(int rows, int64_t walkers, int64_t resident) {
  constexpr double kStart = 1.5;  // What a strip costs before its first row, in rows.
  const auto cost = [&](int height) {
    return ceil_div(walkers * ceil_div(rows, height), resident) * (height + kStart);
  };
  int best = rows;
  for (int waves = 1; waves <= 16; ++waves) {
    const int height = ceil_div(rows, std::clamp<int64_t>(waves * resident / walkers, 1, rows));
    if (cost(height) < cost(best)) best = height;
  }
  return best;
}

}  // namespace jax_ops::banded
