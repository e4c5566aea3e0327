// Single results of a pass, as plain sums of just the terms that they depend on.
//
// The fast ways to compute a pass also multiply by zeros: those around the image or a tile, and
// those that pad the kernel array or part its groups. That is harmless unless the other factor is a
// NaN or an infinity, and then the result is a NaN. So a finite result is right, and each of the
// others is *mended*: computed again with these sums. They stop at their first NaN.
#pragma once

#include <cmath>

#include "conv/conv.h"

namespace jax_ops::conv {

// Along axis `a`, the source that a tap gives to a target, or -1 if there is none.
JAX_OPS_INLINE int source_along(const Problem& p, int a, int target, int tap) {
  const Window& w = p.window;
  const int shift = tap * w.dilation[a] - w.low[a];
  if (!p.transposed) {
    const int pixel = target * w.stride[a] + shift;
    return w.within(a, pixel) ? pixel : -1;
  }
  const int corner = target - shift, position = corner / w.stride[a];
  return corner >= 0 && position * w.stride[a] == corner && position < w.output[a] ? position : -1;
}

// The element of the target at `index`.
template <typename T>
JAX_OPS_INLINE Compute<T> exact_target(const Problem& p, const Arrays<T>& arrays, int64_t index) {
  using Real = Compute<T>;
  const Window& w = p.window;
  const int* const sources = p.transposed ? w.output : w.input;
  const int* const targets = p.transposed ? w.input : w.output;
  const auto take = [&](int radix) {
    const int64_t rest = index / radix;
    const int digit = index - rest * radix;
    return index = rest, digit;
  };
  const int channel = take(p.target_channels());
  const int x = take(targets[2]), y = take(targets[1]), z = take(targets[0]);
  const int fan = p.channels / p.groups, terms = p.source_channels() / p.groups;
  const int first = channel / (p.target_channels() / p.groups) * terms;
  const T* const weights =
      arrays.kernel + (p.transposed ? int64_t{channel % fan} * p.outputs + first : channel);
  const int64_t weight_step = p.transposed ? 1 : p.outputs;

  Real sum = arrays.bias ? arrays.bias[channel] : 0;
#pragma unroll 1
  for (int i = 0; i < w.size[0]; ++i) {
    const int slab = source_along(p, 0, z, i);
#pragma unroll 1
    for (int j = 0; slab >= 0 && j < w.size[1]; ++j) {
      const int row = source_along(p, 1, y, j);
#pragma unroll 1
      for (int k = 0; row >= 0 && k < w.size[2]; ++k) {
        const int column = source_along(p, 2, x, k);
        if (column < 0) continue;
        const int64_t pixel =
            ((index * sources[0] + slab) * sources[1] + row) * sources[2] + column;
        const int64_t tap = (i * w.size[1] + j) * w.size[2] + k;
        const T* const values = arrays.source + pixel * p.source_channels() + first;
        const int end = k == w.size[2] - 1 ? terms - p.filler[1] : terms;
#pragma unroll 1
        for (int c = k == 0 ? p.filler[0] : 0; c < end; ++c) {
          sum += Real(values[c]) * Real(weights[tap * fan * p.outputs + c * weight_step]);
          if (std::isnan(sum)) return sum;
        }
      }
    }
  }
  return sum;
}

// The positions of the features, in all images.
struct Positions {
  Radix z, y, x;
  int64_t count;

  explicit Positions(const Problem& p)
      : z(p.window.output[0]),
        y(p.window.output[1]),
        x(p.window.output[2]),
        count(p.images * p.window.output_plane()) {}
};

// The element of the kernel's gradient at `index`, over every `step`-th position from `first` on.
template <typename T>
JAX_OPS_INLINE Compute<T> exact_gradient(const Problem& p, const Arrays<T>& arrays, int64_t index,
                                         const Positions& positions, int first, int step) {
  using Real = Compute<T>;
  const Window& w = p.window;
  const int fan = p.channels / p.groups, output = index % p.outputs, tap = index / p.outputs / fan;
  const int channel = output / (p.outputs / p.groups) * fan + index / p.outputs % fan;
  const T* const image = (p.transposed ? arrays.opposite : arrays.source) + channel;
  const T* const features = (p.transposed ? arrays.source : arrays.opposite) + output;
  Real sum = 0;
  for (int64_t position = first; position < positions.count && !std::isnan(sum); position += step) {
    int64_t example = position;
    const int x = positions.x.take(example), y = positions.y.take(example);
    const int z = positions.z.take(example);
    const int64_t pixel = w.offset(w.corner(z, y, x), tap);
    if (pixel < 0) continue;
    sum += Real(image[(example * w.input_plane() + pixel) * p.channels]) *
           Real(features[position * p.outputs]);
  }
  return sum;
}

}  // namespace jax_ops::conv
