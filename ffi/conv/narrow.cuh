// Narrow convolution: a matrix product whose columns never reach memory.
//
// A block keeps a tile of the source in shared memory, once. A row of the product is a position,
// and its depth runs over the taps and channels. Tensor cores load each row from an address of its
// own, which is the sum of the position's offset and the tap's, so nothing is copied for a tap.
//
// Channels are padded only to 16 bytes, and a product's columns to 8. A few small groups form a
// *bundle*, whose matrix is block-diagonal. The phases of a transposed pass are further columns.
//
// With very few channels on one side, memory and shared memory limit the speed together, since the
// tile is read once for each tap, and a read serves only a few outputs. In the benchmark's
// conv/vae-in on an H100, memory runs at two thirds of its peak, and the L1 cache with shared
// memory at 47 to 64%. Strided layers are the weak case, since a tile then has many pixels for each
// position. narrow_gather.cuh takes some of those.
#pragma once

#include "conv/mma.cuh"
#include "conv/pixel.cuh"
#include "conv/tile.cuh"

namespace jax_ops::conv {

// The channels on one side of the pass, and where the kernel array keeps them.
struct Side {
  int channels, per_bundle, per_group;
  int pitch, group_pitch;
  Divisor by_group, by_bundle;

  struct Entry {
    int offset, group;  // The group is -1 if there is no such channel.
  };

  JAX_OPS_INLINE int count(int bundle) const {
    const int left = channels - bundle * per_bundle;
    return left < per_bundle ? left : per_bundle;
  }

  JAX_OPS_INLINE Entry entry(int bundle, int channel) const {
    if (channel >= count(bundle)) return {0, -1};
    int group = bundle * per_bundle + channel;
    const int own = take(group, per_group, by_group);
    return {group * group_pitch + own * pitch, group};
  }
};

// What the two kernels share. The source's channels are loaded in `chunks` of `units` units.
struct Product {
  Tiling tiling;
  Side source, target;
  int bundles, tap_pitch;
  int units, chunks, pitch;  // The pitch of a stored pixel is an odd number of units, in bytes.
  int column_tiles, tile_parts;
  int stages_at, stage_bytes, shared_bytes;

  template <typename T>
  __device__ __forceinline__ void load_source(char* tile, const Tour& tour, int round,
                                              const T* array, int alignment, int bundle,
                                              int chunk) const {
    const int first = chunk * units * kPack<T>;
    const Slice<T> slice{array + bundle * source.per_bundle + first, source.count(bundle) - first,
                         alignment};
    load_tile(tile, tour.places(kSource), tiling.pixels, tour.frame(kSource, round), units, pitch,
              slice);
  }
};

}  // namespace jax_ops::conv
