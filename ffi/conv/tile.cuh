// How a block goes through its tiles, and copies their pixels to shared memory.
//
// To find a pixel takes many more instructions than to copy it. So a block works out once where
// each pixel lies relative to a tile, and each tile's frame is worked out by one thread.
#pragma once

#include "common/constant.cuh"
#include "common/floats.cuh"
#include "common/shared.cuh"
#include "conv/exact.cuh"
#include "conv/tiling.h"
#include "jax_ops/launch.cuh"

namespace jax_ops::conv {

constexpr int kUnit = 16;  // The bytes that one copy moves, and in which channels are counted.

// How many blocks of so much shared memory should share a multiprocessor, or 0 if one does not fit.
// They leave a seventh of it to the L1 cache, through which the copies pass.
inline int blocks_with(int64_t bytes, int limit) {
  return bytes > limit ? 0 : std::max<int>(limit * 87 / 100 / (bytes + kBlockReserve), 1);
}

// The largest of 16, 8, 4 and 2 bytes that divides the address and every given number of channels.
template <typename T, typename... Counts>
int alignment(const T* array, Counts... channels) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(array) | ((channels * sizeof(T)) | ...);
  return (bits | 16) & -(bits | 16);
}

// The channels to copy of each pixel.
template <typename T>
struct Slice {
  const T* first;
  int count, alignment;
};

// Starts to copy pixels, with zeros for all that does not exist. A stored pixel has `units` units,
// at most 32, and takes `pitch` bytes.
template <typename T>
__device__ __forceinline__ void load_tile(char* tile, const Place* places, int pixels, Frame frame,
                                          int units, int pitch, const Slice<T>& slice) {
  const int bits = 32 - __clz(units - 1), step = blockDim.x >> bits;
  const int unit = threadIdx.x & ((1 << bits) - 1), count = slice.count - unit * kPack<T>;
  if (unit >= units) return;
  if (count <= 0) frame.from = 0;
  const T* first = slice.first + unit * kPack<T>;
  asm("" : "+l"(first));  // Or the compiler would add up its parts again for each pixel.
  __builtin_assume(__isGlobal(first));
  const auto copy_in = [&](auto piece) {
    using Piece = decltype(piece);
    char* to = tile + (threadIdx.x >> bits) * pitch + unit * kUnit;
#pragma unroll 1
    for (int pixel = threadIdx.x >> bits; pixel < pixels; pixel += step, to += step * pitch) {
      const Place place = places[pixel];
      const Piece* const from =
          reinterpret_cast<const Piece*>(first + (frame.offset + place.offset));
#pragma unroll
      for (int i = 0; i < int(kUnit / sizeof piece); ++i) {
        copy_async(reinterpret_cast<Piece*>(to) + i, from + i,
                   frame.holds(place) && (i == 0 || i * int(sizeof piece / sizeof(T)) < count));
      }
    }
  };
  if (slice.alignment == 16) {
    copy_in(uint4{});
  } else if (slice.alignment == 8) {
    copy_in(uint2{});
  } else if (sizeof(T) == 4 || slice.alignment == 4) {
    copy_in(0u);
  } else {
    // These pass through registers. Two pixels at once halve the waits.
    const auto fetch = [&](int pixel) {
      const Place place = places[min(pixel, pixels - 1)];
      const auto* from = reinterpret_cast<const uint16_t*>(first + (frame.offset + place.offset));
      Vector<uint16_t, 8> values;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values.at[i] = frame.holds(place) && i < count ? __ldg(from + i) : 0;
      return values;
    };
#pragma unroll 1
    for (int pixel = threadIdx.x >> bits; pixel < pixels; pixel += 2 * step) {
      const auto one = fetch(pixel), two = fetch(pixel + step);
      uint4* const to = reinterpret_cast<uint4*>(tile + pixel * pitch) + unit;
      *to = bit_cast<uint4>(one);
      if (pixel + step < pixels) to[step * pitch / kUnit] = bit_cast<uint4>(two);
    }
  }
}

// A block's part of each of its target's positions. Column `phase * per_phase + c` is the channel
// `first_channel + c` of that phase, if `c < channels`.
struct Columns {
  int first, count, per_phase, first_channel, channels;
};

// Mends what this block has stored. It is not inlined, to keep it out of the callers' registers.
template <typename T>
__device__ __noinline__ void mend_tiles(const Tiling& tiling, const Problem& problem,
                                        const Arrays<T>& arrays, int first, int step,
                                        Columns columns) {
#pragma unroll 1
  for (int64_t tile = first; tile < tiling.tiles; tile += step) {
    const Frame frame = tiling.frame(kTarget, tile);
#pragma unroll 1
    for (int i = threadIdx.x; i < tiling.positions * columns.count; i += blockDim.x) {
      int position = i, phase = columns.first + take_digit(position, columns.count);
      const int channel = take_digit(phase, columns.per_phase);
      if (phase >= tiling.phases || channel >= columns.channels) continue;
      const Place place = tiling.place_of_position(position) + tiling.place_of_phase(phase);
      const unsigned index = frame.offset + place.offset + columns.first_channel + channel;
      if (frame.holds(place) && !isfinite(float(arrays.target[index]))) {
        arrays.target[index] = T(exact_target(problem, arrays, index));
      }
    }
  }
}

// A block's tables, at the start of shared memory. In round i it takes tile `first + i * step`.
struct Tour {
  static constexpr int kAhead = 16;  // The frames of so many rounds are worked out together.
  static constexpr int kSlots = 4 * kAhead + 1;  // For the frames, and one for `spoiled`.

  const Tiling& tiling;
  int first, step, rounds;

  static JAX_OPS_INLINE int bytes(int pixels, int positions) {
    return kSlots * sizeof(Frame) + (pixels + positions + 1) / 2 * 2 * sizeof(Place);
  }

  // With the target's places of so many positions. The tables hold after the next barrier.
  __device__ __forceinline__ Tour(const Tiling& tiling, int first, int step, int positions)
      : tiling(tiling),
        first(first),
        step(step),
        rounds((int(tiling.tiles) - 1 - first) / step + 1) {
    if (threadIdx.x == 0) spoiled() = false;
#pragma unroll 1
    for (int i = blockDim.x - 1 - threadIdx.x; i < tiling.pixels + positions; i += blockDim.x) {
      places(kSource)[i] = i < tiling.pixels ? tiling.place_of_pixel(i)
                                             : tiling.place_of_position(i - tiling.pixels);
    }
  }

  __device__ __forceinline__ Place* places(Role role) const {
    return reinterpret_cast<Place*>(shared_memory<Frame>() + kSlots) +
           (role == kTarget ? tiling.pixels : 0);
  }

  __device__ __forceinline__ Frame& frame(Role role, int round) const {
    return shared_memory<Frame>()[unsigned(round) % (2 * kAhead) * 2 + role];
  }

  // Any thread sets this if the block's targets may need mending.
  __device__ __forceinline__ bool& spoiled() const {
    return *reinterpret_cast<bool*>(shared_memory<Frame>() + kSlots - 1);
  }

  // To be called by the whole block, after its last round.
  template <typename T>
  __device__ __forceinline__ void mend(const Problem& problem, const Arrays<T>& arrays,
                                       Columns columns) const {
    __syncthreads();
    if (spoiled()) mend_tiles(tiling, problem, arrays, first, step, columns);
  }

  // To be called before a barrier in each round from -1 on. The frames of this round and the next
  // hold after it, and those of the round before stay.
  __device__ __forceinline__ void look_ahead(int round) const {
    if ((round + 1) % kAhead || threadIdx.x >= 2 * kAhead) return;
    const int own = round + 1 + threadIdx.x / 2;
    const Role role = Role(threadIdx.x % 2);
    if (own < rounds) frame(role, own) = tiling.frame(role, first + own * step);
  }
};

}  // namespace jax_ops::conv
