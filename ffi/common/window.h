// The geometry of a sliding window over one zero-padded, row-major plane.
#pragma once

#include "jax_ops/numbers.h"

namespace jax_ops {

// Where a window's first tap lies. Coordinates in the padding are negative or past the end.
struct Corner {
  int z, y, x;
};

// Always three axes: a window of lower rank has leading axes of size 1. A padded axis is shorter
// than 2**31, so coordinates are 32-bit, and offsets into the plane are 64-bit.
struct Window {
  int input[3], output[3], size[3], stride[3], dilation[3], low[3];
  Divisor by_height, by_width;  // size[1] and size[2]

  JAX_OPS_INLINE int taps() const { return size[0] * size[1] * size[2]; }
  JAX_OPS_INLINE int64_t input_plane() const { return int64_t{input[0]} * input[1] * input[2]; }
  JAX_OPS_INLINE int64_t output_plane() const { return int64_t{output[0]} * output[1] * output[2]; }

  // The most windows that can cover one input element.
  int64_t overlap() const {
    int64_t windows = 1;
    for (int a = 0; a < 3; ++a) windows *= size[a] < output[a] ? size[a] : output[a];
    return windows;
  }

  // Whether each input element lies in exactly one window.
  bool tiles() const {
    for (int a = 0; a < 3; ++a) {
      const bool abutting = size[a] == stride[a] && (dilation[a] == 1 || size[a] == 1);
      if (!abutting || int64_t{output[a]} * size[a] < low[a] + input[a]) return false;
    }
    return true;
  }

  // The window behind a position of the output plane.
  JAX_OPS_INLINE Corner corner(int z, int y, int x) const {
    return {z * stride[0] - low[0], y * stride[1] - low[1], x * stride[2] - low[2]};
  }
  JAX_OPS_INLINE Corner corner(int64_t position) const {
    const int64_t row = position / output[2];
    const int z = row / output[1];
    const int y = row - int64_t{z} * output[1];
    return corner(z, y, position - row * output[2]);
  }

  // How far a tap lies from its window's corner.
  JAX_OPS_INLINE Corner shift(int tap) const {
    const int row = by_width.quotient(tap), slab = by_height.quotient(row);
    return {slab * dilation[0], (row - slab * size[1]) * dilation[1],
            (tap - row * size[2]) * dilation[2]};
  }

  JAX_OPS_INLINE bool within(int axis, int coordinate) const {
    return static_cast<unsigned>(coordinate) < static_cast<unsigned>(input[axis]);
  }

  JAX_OPS_INLINE int64_t flat(Corner at) const {
    return (int64_t{at.z} * input[1] + at.y) * input[2] + at.x;
  }

  // The offset of one tap in the input plane, or -1 in the padding.
  JAX_OPS_INLINE int64_t offset(Corner corner, int tap) const {
    const Corner by = shift(tap);
    const int z = corner.z + by.z, y = corner.y + by.y, x = corner.x + by.x;
    const bool inside = within(0, z) && within(1, y) && within(2, x);
    return inside ? flat({z, y, x}) : -1;
  }
};

}  // namespace jax_ops
