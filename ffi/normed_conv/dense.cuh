// The engine of a dense layer, on the tensor cores. The kernel stays in shared memory, and its
// gradient in registers.
//
// A warpgroup leaves the tensor cores idle between taps, and while it stores. So a window gets
// two: forwards each takes half of a tile, and backwards the second sums the gradient.
//
// On an H200, a product of 64 columns takes 32 cycles and one of 32 takes 24, which is the time to
// read its operands from shared memory. Alignment and swizzling change neither. So products compete
// with the other roles for shared memory, and a 3 x 3 layer takes about twice their bare time.
#pragma once

#include "common/constant.cuh"
#include "normed_conv/pipeline.cuh"
#include "normed_conv/wgmma.cuh"

namespace jax_ops::normed_conv {

template <typename T, bool kIsBackward>
class Dense {
 public:
  static constexpr bool kBackward = kIsBackward, kDepthwise = false;
  static constexpr int kGradientRegisters = 224, kOthersRegisters = kBackward ? 96 : 0;

  __device__ __forceinline__ Dense(const Problem<T>& p, const Plan& g, const Tour& tour)
      : p_(p), g_(g), tour_(tour) {}

  __device__ __forceinline__ static void show_tile() { show_to_products(); }

  __device__ __forceinline__ void load_kernel() const {
    const Side &source = g_.source, &outputs = kBackward ? source : g_.target;
    const int rows = g_.tap_count * g_.inputs, step = outputs.by_packs.quotient(blockDim.x);
    const int first = outputs.by_packs.quotient(threadIdx.x),
              pack = threadIdx.x - first * outputs.packs;
    const int output = pack * N + (kBackward ? 0 : tour_.first);
    Pack* const plane = shared_at<Pack>(g_.weights_at + pack * g_.weights_pitch);
    with_flag(aligned_to(16, p_.kernel), [&](auto aligned) {
      constexpr int kBatch =
          aligned ? 4 : 1;  // All are loaded first, so that the thread waits once.
#pragma unroll 1
      for (int start = first; start < rows && first < step && output < p_.outputs;
           start += kBatch * step) {
        using Loaded = std::conditional_t<aligned, Numbers, Unaligned>;
        Loaded loaded[kBatch];
        bool there[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int row = start + i * step, tap = g_.by_inputs.quotient(row);
          const int input = row - tap * g_.inputs + (kBackward ? tour_.first : 0);
          there[i] = row < rows && input < p_.channels;
          const int index = there[i] ? (tap * p_.channels + input) * p_.outputs + output : 0;
          loaded[i] = *reinterpret_cast<const Loaded*>(p_.kernel + index);
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const Pack weights = packed<T>(loaded[i].at);
          if (start + i * step < rows) plane[start + i * step] = there[i] ? weights : Pack{};
        }
      }
    });
    // A sum over an odd number of packs takes one more, of zeros.
    if (source.packs % 2) {
#pragma unroll 1
      for (int tile = 1; tile <= g_.source_tiles; ++tile) {
        clear(source.tiles_at + tile * source.tile_size - source.pitch, source.pixels);
      }
      if (kBackward) clear(g_.weights_at + source.packs * g_.weights_pitch, rows);
    }
  }

  __device__ __forceinline__ void run() const {
    const int crew = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
    const bool two = g_.engine_warps * kWarp > kWarpgroup;
    const int cells = two && !kBackward ? g_.cells / 2 : g_.cells,
              first = kBackward ? 0 : crew * cells;
    const auto result = [&](int source, int target) {
      source += first, target += first;
      if (cells % kRows) return make_result<kColumns, false>(source, target, cells);
      if (is_turned(g_.slice, cells)) return make_result<kColumns, true>(source, target, cells);
      make_result<2 * kColumns, false>(source, target, cells);
    };
    if constexpr (kBackward) {
      if (crew == two) {
        set_registers<kGradientRegisters, true>();
        Product<T, kColumns> sums[kMostBlocks];
        drive<true>(
            g_, tour_, result, [&](int source, int target) { sum_gradient(source, target, sums); },
            !two);
        return store_gradient(sums);
      }
      set_registers<kOthersRegisters, false>();
    }
    drive<kBackward, false>(g_, tour_, result, [](int, int) {});
  }

  // The kernel's indices of the four numbers at an index of a part, or -1.
  __device__ static Vector<int, 4> locate(const Layer& layer, const Plan& g, int index) {
    const int thread = index % kWarpgroup, quad = index / kWarpgroup % kQuads;
    const int count = index / (kWarpgroup * kQuads), first = count / g.block_count * g.slice;
    const Block block = g.blocks[count % g.block_count];
    Vector<int, 4> found;
    for (int i = 0; i < 4; ++i) {
      const int output = block.output + product_row(thread, 4 * quad + i);
      const int input = block.input + product_column(thread, 4 * quad + i);
      const bool there = output < layer.outputs && input < min(g.slice, layer.channels - first);
      found.at[i] =
          there ? (block.tap * layer.channels + first + input) * layer.outputs + output : -1;
    }
    return found;
  }

 private:
  static constexpr int kQuads = kColumns / 8;
  // Those of a 3 x 3 window. The tensor cores wait while a loop finds its next run, so a turn takes
  // three. With all nine, their descriptors would overflow the uniform registers.
  static constexpr int kUsualRuns = 9;

  struct Unaligned {
    Values at;
  };

  __device__ __forceinline__ static void clear(int place, int count) {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) shared_at<Pack>(place)[i] = {};
  }

  template <int kWidth, bool kTurned>
  __device__ __forceinline__ void make_result(int source, int target, int cells) const {
    const bool usual = g_.run_ends[0] == kUsualRuns && g_.target.phases == 1;
    with_constant<kLongestRun>(g_.run_length, [&](auto length) {
      usual ? make_result<kWidth, kTurned, length, true>(source, target, cells)
            : make_result<kWidth, kTurned, length, false>(source, target, cells);
    });
  }

  template <int kWidth, bool kTurned, int kRun, bool kUsual>
  __device__ __forceinline__ void make_result(int source, int target, int cells) const {
    const int pitch = g_.target.pitch;
#pragma unroll 1
    for (int phase = 0, start = 0; phase < g_.target.phases; start = g_.run_ends[phase++]) {
      const int end = g_.run_ends[phase];
#pragma unroll 1
      for (int pack = 0; pack < g_.target.packs; pack += kRows / N) {
        const int first = g_.weights_at + pack * (kBackward ? N : g_.weights_pitch);
        const Matrix<!kBackward> weights(first, g_.weights_pitch);
#pragma unroll 1
        for (int cell = 0; cell < cells; cell += kTurned ? kRows : kWidth) {
          const Matrix<false> pixels(source + cell, g_.source.pitch);
          Product<T, kWidth> product;
          product.pin();
#pragma unroll(kUsual ? 3 : 1)
          for (int i = kUsual ? 0 : start; i < (kUsual ? kUsualRuns : end); ++i) {
            auto of_tap = weights + g_.runs[i].weights;
            auto under_tap = pixels + g_.runs[i].source;
            if constexpr (kTurned) {
              product.template add<kRun>(under_tap, of_tap);
            } else {
              product.template add<kRun>(of_tap, under_tap);
            }
          }
          await_products(), product.pin();
#pragma unroll
          for (float& sum : product.sums) sum *= kBackward ? g_.undo : 1;
          product.template store<kTurned>(target + pack * pitch + phase * g_.cells + cell, pitch,
                                          g_.target.packs - pack);
        }
      }
    }
  }

  __device__ __forceinline__ void sum_gradient(int source, int target,
                                               Product<T, kColumns> (&sums)[kMostBlocks]) const {
    const Matrix<true> outputs(source, g_.source.pitch), inputs(target, g_.target.pitch);
#pragma unroll
    for (auto& product : sums) product.pin();
#pragma unroll
    for (int b = 0; b < kMostBlocks; ++b) {
      if (b >= g_.block_count) break;
      auto of_outputs = outputs + g_.blocks[b].source, of_inputs = inputs + g_.blocks[b].target;
      int left = g_.cells;
#pragma unroll 1
      do sums[b].template add<kColumns / kDepth>(of_outputs, of_inputs);
      while (left -= kColumns);
    }
    await_products();
#pragma unroll
    for (auto& product : sums) product.pin();
    meet(kEngineMeets, kWarpgroup);  // The next result goes where this `a` is.
  }

  // As they lie in the registers. `locate` sorts that out, once for all parts.
  __device__ __forceinline__ void store_gradient(
      const Product<T, kColumns> (&sums)[kMostBlocks]) const {
    const int thread = threadIdx.x % kWarpgroup;
    float* const part = p_.scratch + int64_t{tour_.part} * g_.part_size;
    float4* const to = reinterpret_cast<float4*>(part) + thread +
                       tour_.slice * g_.block_count * kQuads * kWarpgroup;
#pragma unroll
    for (int b = 0; b < kMostBlocks; ++b) {
      if (b >= g_.block_count) break;
      if (g_.blocks[b].output + product_row(thread, 0) >= p_.outputs) continue;
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const float* const own = sums[b].sums + 4 * quad;
        to[(b * kQuads + quad) * kWarpgroup] = {own[0], own[1], own[2], own[3]};
      }
    }
  }

  const Problem<T>& p_;
  const Plan& g_;
  const Tour& tour_;
};

}  // namespace jax_ops::normed_conv
