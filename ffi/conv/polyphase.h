// Any pass of a depthwise convolution, as correlations of stride 1 on evenly spaced pixels.
//
// A thread slides a window along one axis, so that each pixel it loads serves several taps. For
// that, a step to the thread's next target and a step to its next tap must move the source equally
// far. With g the common factor of stride and dilation, that holds for targets dilation / g apart
// and taps stride / g apart. The taps in between are further phases of the same form.
#pragma once

#include <algorithm>
#include <climits>
#include <numeric>

#include "conv/conv.h"

namespace jax_ops::conv::untiled {

// Tap `tap + j * tap_step` reads the source at `source + j * source_step`, for `j < count`.
struct Taps {
  int source, tap, count;
};

// One axis of a pass from a source array to a target array. Pitches count elements, and an offset
// is computed modulo 2**32, which is exact for every pixel that exists.
struct Axis {
  int sources, targets, size, stride, dilation, low;
  unsigned source_pitch, target_pitch;
  int tap_pitch, first_tap = 0;
  int phases = 1, source_step, tap_step = 1, target_step = 1;
  bool upsamples;  // The pass is transposed and strided, so each target takes only some taps.
  Divisor by_stride, by_source_step, by_tap_step;

  Axis() = default;
  Axis(const Problem& p, int a, bool transposed, bool slides)
      : sources(p.window.input[a]),
        targets(p.window.output[a]),
        size(p.window.size[a]),
        stride(p.window.stride[a]),
        dilation(size > 1 ? p.window.dilation[a] : 1),
        low(p.window.low[a]),
        source_pitch(p.channels),
        target_pitch(p.outputs),
        tap_pitch(p.outputs),
        source_step(dilation),
        upsamples(transposed && stride > 1) {
    for (int later = a + 1; later < 3; ++later) {
      source_pitch *= p.window.input[later], target_pitch *= p.window.output[later];
      tap_pitch *= p.window.size[later];
    }
    if (transposed) std::swap(sources, targets), std::swap(source_pitch, target_pitch);
    if (transposed && !upsamples) {  // Then it is a convolution with the taps reversed.
      low = (size - 1) * dilation - low, first_tap = (size - 1) * tap_pitch, tap_pitch *= -1;
    }
    // A step that leaves the axis is never taken, so any other that does will do.
    const auto bounded = [](int64_t step, int most) { return std::min<int64_t>(step, most); };
    const int common = std::gcd(stride, dilation);
    const int64_t period = int64_t{stride} * (dilation / common);
    if (upsamples) {
      tap_step = -bounded(stride / common, size), source_step = dilation / common;
      target_step = slides ? bounded(period, targets) : 1;
    } else if (slides) {
      phases = tap_step = bounded(stride / common, size), source_step = bounded(period, INT_MAX);
      target_step = bounded(dilation / common, targets);
    }
    by_stride = Divisor(stride), by_source_step = Divisor(source_step);
    by_tap_step = Divisor(std::abs(tap_step));
  }

  // Those of one phase, unless the axis upsamples.
  JAX_OPS_INLINE Taps strided_taps(int target, int phase) const {
    const int count = by_tap_step.quotient(size - 1 - phase) + 1;
    return {target * stride - low + phase * dilation, phase, count};
  }

  // Those of the first phase.
  JAX_OPS_INLINE Taps taps(int target) const {
    if (!upsamples) return strided_taps(target, 0);
    // The first tap that reaches the target from a window, and that window.
    int window = by_stride.quotient(target + low), tap = target + low - window * stride;
    if (dilation > 1) {
      const int rest = tap;
      for (tap = 0; tap < -tap_step && (tap * dilation - rest) % stride != 0;) ++tap;
      if (tap == -tap_step) return {0, 0, 0};
      window -= (tap * dilation - rest) / stride;
    }
    if (tap >= size) return {0, 0, 0};
    const int more = by_tap_step.quotient(size - 1 - tap);
    return {window - more * source_step, tap - more * tap_step, more + 1};
  }

  JAX_OPS_INLINE bool holds(int source) const {
    return static_cast<unsigned>(source) < static_cast<unsigned>(sources);
  }

  // The range of the `i < count` for which `first + i * source_step` lies on the axis.
  JAX_OPS_INLINE int2 inside(int first, int count) const {
    const auto steps_to = [&](int end) {
      const int steps = end <= first ? 0 : by_source_step.quotient(end - first - 1) + 1;
      return steps < count ? steps : count;
    };
    return {steps_to(0), steps_to(sources)};
  }

  // The most taps in a phase.
  int longest_run() const { return ceil_div(size, std::abs(tap_step)); }
};

// A thread's targets: strips of up to `length` along x, in `rows` rows, from (z, y, x) on.
struct Tile {
  int image, z, y, x, rows, length;
};

// A whole pass. Its axes are renamed so that x is the one that slides.
struct Pass {
  Axis z, y, x;
  unsigned source_pitch, target_pitch;  // From one image to the next.
  int images, strip_length, tile_rows, tiles;
  Radix x_phases, along_x, along_y, along_z;

  Pass(const Problem& p, bool transposed, int strip_length)
      : images(p.images), strip_length(strip_length) {
    // Sliding saves the most loads along the axis with the most taps, unless that is very short.
    const auto reuse = [&](int a) {
      const Axis axis(p, a, transposed, true);
      const int64_t run = axis.longest_run(), length = ceil_div(axis.targets, axis.target_step);
      return double(length * run) / (ceil_div(length, strip_length) * (strip_length + run - 1));
    };
    int order[] = {0, 1, 2};
    for (int a : {1, 0}) {
      if (reuse(order[a]) > 1.2 * reuse(order[2])) std::swap(order[a], order[2]);
    }
    z = Axis(p, order[0], transposed, false), y = Axis(p, order[1], transposed, false);
    x = Axis(p, order[2], transposed, true);
    source_pitch = p.window.input_plane() * p.channels;
    target_pitch = p.window.output_plane() * p.outputs;
    if (transposed) std::swap(source_pitch, target_pitch);
    x_phases = Radix(x.target_step), along_z = Radix(z.targets);
    along_x = Radix(ceil_div(x.targets, int64_t{x.target_step} * strip_length));
    set_rows(1);
  }

  // Makes tiles of up to so many rows, and all about equally tall.
  void set_rows(int most) {
    along_y = Radix(ceil_div(y.targets, most));
    tile_rows = ceil_div(y.targets, along_y.base);
    const int64_t count = int64_t{images} * x_phases.base * along_x.base * along_y.base * z.targets;
    require(count <= INT_MAX, "the arrays are too large");
    tiles = count;
  }

  // Neighbouring tiles lie side by side, and so share their sources in the L1 cache.
  JAX_OPS_INLINE Tile tile(int index) const {
    const auto take = [&](const Radix& radix) {
      const int rest = radix.divisor.quotient(index), digit = index - rest * radix.base;
      return index = rest, digit;
    };
    Tile t;
    const unsigned phase = take(x_phases);
    const unsigned first = take(along_x) * unsigned(strip_length) * x.target_step + phase;
    t.y = take(along_y) * tile_rows, t.z = take(along_z), t.image = index, t.x = first;
    t.rows = y.targets - t.y < tile_rows ? y.targets - t.y : tile_rows;
    t.length = first < x.targets ? x_phases.divisor.quotient(x.targets - 1 - first) + 1 : 0;
    if (t.length > strip_length) t.length = strip_length;
    return t;
  }

  JAX_OPS_INLINE unsigned target_of(const Tile& t) const {
    return t.image * target_pitch + t.z * z.target_pitch + t.y * y.target_pitch +
           t.x * x.target_pitch;
  }
};

}  // namespace jax_ops::conv::untiled
