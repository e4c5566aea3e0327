// Any pass of a convolution as a correlation of stride 1, cut into tiles that fit shared memory.
//
// Three rewrites get there, each along one axis:
//
// - A transposed pass is a correlation with the taps reversed. With a stride, each of its positions
//   gives `stride` target pixels, its *phases*, and each phase takes every stride-th tap.
// - With a dilation, a tile takes positions that are that far apart, so the window spans few of
// them.
// - With a stride, the tile's sources are stored as several *runs* of every stride-th pixel.
//
// So in shared memory, the source of a position and a tap lies at the sum of an offset for each.
// `has_tiles` in jax_ops/_src/conv/kernels.py decides which windows come here.
#pragma once

#include <algorithm>
#include <array>
#include <climits>
#include <cmath>
#include <map>
#include <mutex>
#include <vector>

#include "conv/conv.h"

namespace jax_ops::conv {

constexpr int kAxes = 4;  // The batch, whose window is one image, and then z, y and x.

struct Point {
  int at[kAxes];
};

enum Role { kSource, kTarget };

// One axis of the source or the target. For the tile that begins at position q, coordinate c is
// the pixel `q * scale - low + c * gap`. The pitch counts elements.
struct Line {
  int size, scale = 1, low = 0;
  unsigned pitch;
  int range, bit, guard;  // A tile's coordinates, and their field in a `Place`.
};

// The source's scale is the stride, and the target's the number of phases.
struct Axis {
  Line line[2];
  int positions, taps = 1, gap = 1, runs = 1;
  int size = 1, first_tap = 0, tap_step = 1, tap_pitch;  // Of the kernel array.

  int length, run_length, extent;  // A tile's positions, and its sources in a run and in all.
  int interleaved, tiles;
  Divisor by_length, by_run_length, by_extent, by_interleaved, by_tiles;
  Divisor by_taps, by_gap, by_runs, by_phases;

  JAX_OPS_INLINE int phases() const { return line[kTarget].scale; }

  // The kernel's own index of a tap. From `size` on there is none.
  JAX_OPS_INLINE int kernel_tap(int tap, int phase) const {
    return first_tap + tap * tap_step + phase;
  }

  // Where a tap's source is stored, for the tile's first position.
  JAX_OPS_INLINE int shift(int tap) const {
    const int along = by_runs.quotient(tap);
    return (tap - along * runs) * run_length + along;
  }

  // The positions that could share a tile.
  int longest() const { return ceil_div(positions, gap); }
};

// A pixel, relative to any tile: its offset in the array, and its coordinates in bit fields.
// Offsets are computed modulo 2**32, which is exact for every pixel that exists.
struct alignas(8) Place {
  unsigned offset, coordinates;

  JAX_OPS_INLINE Place operator+(Place other) const {
    return {offset + other.offset, coordinates + other.coordinates};
  }
};

// One tile in one array. It compares all of a place's coordinates with both of their bounds at
// once: each field has a guard bit, which the two sums leave set only if the coordinate is within
// them.
struct alignas(16) Frame {
  unsigned offset, from, to, guards;

  JAX_OPS_INLINE bool holds(Place place) const {
    return ((from + place.coordinates) & (to - place.coordinates) & guards) == guards;
  }

  // For places that count from `origin`.
  JAX_OPS_INLINE Frame moved(Place origin) const {
    return {offset + origin.offset, from + origin.coordinates, to - origin.coordinates, guards};
  }
};

// Splits the fastest-running digit off an index below 2**31.
JAX_OPS_INLINE int take(int& index, int radix, const Divisor& by_radix) {
  const int rest = by_radix.quotient(index), digit = index - rest * radix;
  return index = rest, digit;
}

struct Tiling {
  Axis axis[kAxes];
  int taps = 1, phases = 1;
  int positions, pixels;  // Of one tile: its positions, and its sources.
  int64_t tiles;
  bool addressable;  // Tiles and coordinates fit their 32 bits.

  Tiling() = default;
  explicit Tiling(const Problem& p) {
    unsigned pitches[] = {unsigned(p.source_channels()), unsigned(p.target_channels())};
    for (int a = 2, tap_pitch = 1; a >= -1; --a) {
      Axis& x = axis[a + 1];
      x.line[kSource].size = x.line[kTarget].size = x.positions = p.images;
      if (a >= 0) set_window(x, p, a);
      for (Role role : {kSource, kTarget}) {
        x.line[role].pitch = pitches[role], pitches[role] *= x.line[role].size;
      }
      x.by_taps = Divisor(x.taps), x.by_gap = Divisor(x.gap);
      x.by_runs = Divisor(x.runs), x.by_phases = Divisor(x.phases());
      x.tap_pitch = tap_pitch, tap_pitch *= x.size, taps *= x.taps, phases *= x.phases();
    }
  }

  // Sets a tile's positions along each axis. `odd_rows` pads its rows to an odd number of pixels.
  void cut(Point lengths, bool odd_rows) {
    positions = pixels = tiles = 1;
    int bits[2] = {};
    for (int a = 0; a < kAxes; ++a) {
      Axis& x = axis[a];
      x.length = lengths.at[a], x.run_length = x.length + (x.taps - 1) / x.runs;
      x.extent = x.runs * x.run_length | (odd_rows && a == kAxes - 1);
      x.interleaved = std::min(x.gap, x.positions);
      x.tiles = x.interleaved * ceil_div(x.longest(), x.length);
      x.by_length = Divisor(x.length), x.by_run_length = Divisor(x.run_length);
      x.by_extent = Divisor(x.extent), x.by_interleaved = Divisor(x.interleaved);
      x.by_tiles = Divisor(x.tiles);
      positions *= x.length, pixels *= x.extent, tiles *= x.tiles;
      for (Role role : {kSource, kTarget}) {
        Line& line = x.line[role];
        line.range = (x.length - 1) * line.scale + (role == kSource ? x.taps : line.scale);
        const int width = ceil_log2(line.range + 1);  // With room for `nowhere`.
        line.bit = bits[role], line.guard = 1 << width, bits[role] += width + 1;
      }
    }
    addressable = tiles <= INT_MAX && std::max(bits[kSource], bits[kTarget]) <= 32;
  }

  // Cuts the tiles for which `cost(*this)` is least, and gives that. A tile has at most `most`
  // positions, and along x a multiple of `strip`.
  template <typename Cost>
  double cut_best(int most, int strip, bool odd_rows, Cost cost) {
    double least = INFINITY;
    Point best{{1, 1, 1, strip}};
    for (int x : lengths(ceil_div(axis[3].longest(), strip), most / strip)) {
      for (int y : lengths(axis[2].longest(), most / (x * strip))) {
        for (int z : lengths(axis[1].longest(), most / (x * strip * y))) {
          for (int n : lengths(axis[0].longest(), most / (x * strip * y * z))) {
            const Point candidate{{n, z, y, x * strip}};
            cut(candidate, odd_rows);
            const double found = addressable ? cost(*this) : INFINITY;
            if (found < least) least = found, best = candidate;
          }
        }
      }
    }
    cut(best, odd_rows);
    return least;
  }

  JAX_OPS_INLINE Frame frame(Role role, int tile) const {
    Frame frame{};
    for (int a = kAxes - 1; a >= 0; --a) {
      const Axis& x = axis[a];
      const Line& line = x.line[role];
      int index = take(tile, x.tiles, x.by_tiles);
      const int start = take(index, x.interleaved, x.by_interleaved);
      const int64_t first = (start + int64_t{index} * x.length * x.gap) * line.scale - line.low;
      const auto steps_to = [&](int end) {
        const int steps = end <= first ? 0 : x.by_gap.quotient(end - first - 1) + 1;
        return unsigned(steps < line.range ? steps : line.range);
      };
      frame.offset += unsigned(first) * line.pitch;
      frame.from += (line.guard - steps_to(0)) << line.bit;
      frame.to += (line.guard + steps_to(line.size) - 1) << line.bit;
      frame.guards += unsigned(line.guard) << line.bit;
    }
    return frame;
  }

  // The coordinates of a position within its tile.
  JAX_OPS_INLINE Point within(int position) const {
    Point point;
#pragma unroll
    for (int a = kAxes - 1; a > 0; --a)
      point.at[a] = take(position, axis[a].length, axis[a].by_length);
    point.at[0] = position;
    return point;
  }

  // The index of a stored pixel, from its coordinates.
  JAX_OPS_INLINE int flat(Point point) const {
    return ((point.at[0] * axis[1].extent + point.at[1]) * axis[2].extent + point.at[2]) *
               axis[3].extent +
           point.at[3];
  }

  // The part of a source's index in the tile that its position gives, and the part for its tap.
  JAX_OPS_INLINE int corner(int position) const {
    return position < positions ? flat(within(position)) : 0;
  }
  JAX_OPS_INLINE int shift(int tap) const {
    Point point{};
#pragma unroll
    for (int a = kAxes - 1; a > 0; --a)
      point.at[a] = axis[a].shift(take(tap, axis[a].taps, axis[a].by_taps));
    return flat(point);
  }

  // The kernel's own flat index of a tap, or -1 if the phase has no such tap.
  JAX_OPS_INLINE int kernel_tap(int tap, int phase) const {
    int index = 0;
    bool exists = tap < taps && phase < phases;
#pragma unroll
    for (int a = kAxes - 1; a > 0; --a) {
      const Axis& x = axis[a];
      const int own =
          x.kernel_tap(take(tap, x.taps, x.by_taps), take(phase, x.phases(), x.by_phases));
      index += own * x.tap_pitch, exists &= own < x.size;
    }
    return exists ? index : -1;
  }

  JAX_OPS_INLINE Place place(Role role, int a, int coordinate) const {
    const Line& line = axis[a].line[role];
    return {unsigned(coordinate) * axis[a].gap * line.pitch, unsigned(coordinate) << line.bit};
  }

  // No frame holds it.
  JAX_OPS_INLINE Place nowhere(Role role) const { return place(role, 0, axis[0].line[role].range); }

  // In the source, of one of the tile's stored pixels.
  JAX_OPS_INLINE Place place_of_pixel(int pixel) const {
    Place sum{};
    bool exists = true;
#pragma unroll
    for (int a = kAxes - 1; a > 0; --a) {
      const Axis& x = axis[a];
      int run = take(pixel, x.extent, x.by_extent);
      const int along = take(run, x.run_length, x.by_run_length);
      const int coordinate = along * x.line[kSource].scale + run;
      sum = sum + place(kSource, a, coordinate);
      exists &= run < x.runs && coordinate < x.line[kSource].range;
    }
    return exists ? sum + place(kSource, 0, pixel) : nowhere(kSource);
  }

  // That of a position's first phase in the target, or of its first tap in the source.
  JAX_OPS_INLINE Place place_of_position(int position, Role role = kTarget) const {
    const Point point = within(position);
    Place sum{};
#pragma unroll
    for (int a = 0; a < kAxes; ++a)
      sum = sum + place(role, a, point.at[a] * axis[a].line[role].scale);
    return position < positions ? sum : nowhere(role);
  }

  // The steps from there to another tap, and to another phase.
  Place place_of_tap(int tap) const {
    Place sum{};
    for (int a = kAxes - 1; a > 0; --a) {
      sum = sum + place(kSource, a, take(tap, axis[a].taps, axis[a].by_taps));
    }
    return sum;
  }
  JAX_OPS_INLINE Place place_of_phase(int phase) const {
    Place sum{};
#pragma unroll
    for (int a = kAxes - 1; a > 0; --a) {
      sum = sum + place(kTarget, a, take(phase, axis[a].phases(), axis[a].by_phases));
    }
    return sum;
  }

 private:
  static void set_window(Axis& x, const Problem& p, int a) {
    const Window& w = p.window;
    const int stride = w.stride[a], low = w.low[a];
    x.size = w.size[a], x.gap = x.size > 1 ? w.dilation[a] : 1;
    require(stride == 1 || x.gap == 1, "tiles cannot have a stride and a dilation on one axis");
    if (p.transposed) {
      x.taps = ceil_div(x.size, stride), x.first_tap = (x.taps - 1) * stride, x.tap_step = -stride;
      x.line[kSource] = {w.output[a], 1, (x.taps - 1) * x.gap - low / stride};
      x.line[kTarget] = {w.input[a], stride, low % stride};
      x.positions = ceil_div(w.input[a] + low % stride, stride);
    } else {
      x.taps = x.size, x.runs = std::min(x.size, stride), x.positions = w.output[a];
      x.line[kSource] = {w.input[a], stride, low};
      x.line[kTarget] = {w.output[a]};
    }
  }

  // Some lengths up to `most`, each of which cuts `whole` into nearly equal pieces.
  static std::vector<int> lengths(int whole, int most) {
    std::vector<int> found;
    for (int wanted = most; wanted > 0; wanted -= std::max(wanted / 4, 1)) {
      for (int length : {wanted, 1 << (ceil_log2(wanted + 1) - 1)}) {
        length = ceil_div(whole, ceil_div(whole, length));
        if (!std::count(found.begin(), found.end(), length)) found.push_back(length);
      }
    }
    return found;
  }
};

// `make()`, which is called once for each problem, device and `variant`. The search for the best
// tile takes longer than a launch may.
template <typename Make>
const auto& remembered(const Problem& p, std::array<int64_t, 3> variant, Make make) {
  static std::mutex mutex;
  static std::map<std::vector<int64_t>, decltype(make())> plans;
  int device;
  check(cudaGetDevice(&device));
  std::vector<int64_t> key{device, p.images, p.channels, p.outputs, p.groups, p.transposed};
  const Window& w = p.window;
  for (const int* field : {w.input, w.output, w.size, w.stride, w.dilation, w.low}) {
    key.insert(key.end(), field, field + 3);
  }
  key.insert(key.end(), variant.begin(), variant.end());
  const std::lock_guard lock(mutex);
  const auto found = plans.find(key);
  return found != plans.end() ? found->second : plans.emplace(key, make()).first->second;
}

}  // namespace jax_ops::conv
