// What all pooling kernels share: a thread finds its targets, and gathers from their taps.
#pragma once

#include "common/floats.cuh"
#include "jax_ops/launch.cuh"
#include "pool/pool.h"

namespace jax_ops::pool {

// The taps along one axis that link a target to the source: the first, its place there, and their
// number. Padding is left out, so loops over taps check no bounds.
struct Reach {
  int tap, source, count;
};

// The pixels in the window of one result.
__device__ __forceinline__ Reach pixels_of(const PlannedAxis& a, int output) {
  const int start = output * a.stride - a.low;
  const int first = start < 0 ? a.by_dilation.quotient(-start - 1) + 1 : 0;
  const int end = start < a.input ? a.by_dilation.quotient(a.input - start - 1) + 1 : 0;
  return {first, static_cast<int>(start + 1u * first * a.dilation), min(end, a.size) - first};
}

// The results whose windows hold one pixel.
__device__ __forceinline__ Reach windows_of(const PlannedAxis& a, int input) {
  const int place = input + a.low, beyond = place - (a.output - 1) * a.stride;
  const int last = min(a.by_dilation.quotient(place), a.size - 1);
  int tap = beyond > 0 ? a.by_dilation.quotient(beyond - 1) + 1 : 0;
  while (tap <= last) {
    const int start = place - tap * a.dilation, output = a.by_stride.quotient(start);
    const int rest = start - output * a.stride;
    if (rest == 0 || a.dilation == 1) {
      tap += rest;
      return {tap, output, tap <= last ? a.by_tap_step.quotient(last - tap) + 1 : 0};
    }
    ++tap;
  }
  return {};
}

// `base + offset` in one instruction. Left alone, the compiler finds `base` anew for each access.
template <typename T, typename Offset>
__device__ __forceinline__ T* advanced(T* base, Offset offset) {
  if constexpr (sizeof(Offset) == 8) {
    return base + offset;
  } else {
    asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(base) : "r"(offset), "n"(sizeof(T)));
    __builtin_assume(__isGlobal(base));
    return base;
  }
}

// One thread's share of a pass. It works on V lanes at once, which have the same windows: if
// `kPacked` neighbouring channels, which move in one access, and otherwise V images.
//
// If windows along z have a size K and a stride S that are known here, the thread takes a run of
// targets along z. It reads each of the source's slices behind them, its slots, once for the whole
// run, and their loads are in flight together. With K = 0 it has one target and one slot, and z is
// a loop like the other axes.
//
// `Offset` holds the thread's index, and offsets from the start of its first image. It is unsigned,
// since sums on the way to them may wrap around.
template <bool kBackward, int K, int S, int V, bool kPacked, typename Offset = unsigned>
class Walk {
  static constexpr int kEarlier = K && kBackward ? (K - 1) / S : 0;  // Windows that reach a run.
  // A long run pays where its targets share slots, as far as the registers go.
  static constexpr bool kLongRun = K > S && (S == 1 ? kPacked : kBackward);
  template <typename T>
  using Bits =
      std::conditional_t<sizeof(T) * V == 2, uint16_t, Vector<unsigned, (sizeof(T) * V + 3) / 4>>;

 public:
  static constexpr bool kIsBackward = kBackward, kIsPacked = kPacked, kHasRun = K > 0;
  static constexpr int kLanes = V;
  static constexpr int kRun = !K ? 1 : kLongRun ? 8 : kBackward ? 4 : 4 / S;
  static constexpr int kSlots = !K ? 1 : kBackward ? kEarlier + kRun / S : (kRun - 1) * S + K;

  // The tap along z that links a target of the run to a slot, or -1.
  __device__ static constexpr int link(int target, int slot) {
    const int tap = kBackward ? target - (slot - kEarlier) * S : slot - target * S;
    return !K ? 0 : 0 <= tap && tap < K ? tap : -1;
  }

  int z, y, x;  // Of the first target.
  Reach along_z, along_y, along_x;
  int64_t image;           // That of the first lane.
  Offset channel, target;  // The offsets in it of that lane's channel, and of its first target.
  int last_lane;           // Lanes past the last image repeat it.
  bool idle;

  __device__ __forceinline__ explicit Walk(const Plan& plan) : p_(plan) {
    Offset index = Offset{blockIdx.x} * blockDim.x + threadIdx.x;
    idle = index >= Offset(p_.threads);
    unsigned pack = take(p_.in_chunk, index), row = take(p_.in_band, index);
    x = take(p_.columns, index);
    y = row += take(p_.bands, index) * p_.in_band.base;
    pack += take(p_.chunks, index) * p_.in_chunk.base;
    z = take(p_.runs, index) * kRun;
    channel = kPacked ? pack * V : pack;
    idle |= channel >= p_.channels || row >= (kBackward ? p_.y.input : p_.y.output);
    if (idle) return;

    along_x = reach(p_.x, x);
    along_y = reach(p_.y, y);
    if constexpr (!K) {
      along_z = reach(p_.z, z);
    } else if constexpr (kBackward) {
      z -= p_.z.low % S;
      along_z = {0, (z + p_.z.low) / S - kEarlier, 1};
    } else {
      along_z = {0, z * S - p_.z.low, 1};
    }
    image = kPacked ? index : index * V;
    last_lane = kPacked ? V - 1 : min(Offset(p_.images - 1 - image), Offset{V - 1});
    target = channel + z * Offset(p_.z.target_pitch) + y * Offset(p_.y.target_pitch) +
             x * Offset(p_.channels);
  }

  // Calls visit(tap, offset, z, y, x) in row-major order, with the tap's row-major index and the
  // place in the source. With a run, z is 0.
  template <typename Visit>
  __device__ __forceinline__ void each_tap(Visit visit) const {
    each_tap<K ? 1 : kPacked || V == 1 ? 4 : 2>(K ? Reach{0, 0, 1} : along_z, visit);
  }

  // The same for these taps along z.
  template <int kUnroll, typename Visit>
  __device__ __forceinline__ void each_tap(Reach outer, Visit visit) const {
    const Offset step = p_.x.source_step * Offset(p_.channels);
#pragma unroll 1
    for (int i = 0; i < outer.count; ++i) {
      const int at_z = outer.source + i * p_.z.source_step;
      const int tap_z = outer.tap + i * p_.z.tap_step;
#pragma unroll 1
      for (int j = 0; j < along_y.count; ++j) {
        const int at_y = along_y.source + j * p_.y.source_step;
        const int tap = (tap_z * p_.y.size + along_y.tap + j * p_.y.tap_step) * p_.x.size;
        Offset offset = channel + at_z * Offset(p_.z.source_pitch) +
                        at_y * Offset(p_.y.source_pitch) + along_x.source * Offset(p_.channels);
#pragma unroll kUnroll
        for (int k = 0; k < along_x.count; ++k, offset += step) {
          visit(tap + along_x.tap + k * p_.x.tap_step, offset, at_z, at_y,
                along_x.source + k * p_.x.source_step);
        }
      }
    }
  }

  __device__ __forceinline__ bool has_slot(int slot) const {
    return !K || static_cast<unsigned>(along_z.source) + slot < slices();
  }

  // The lanes of one slot of a tap. A slot outside the source reads the nearest one inside, for the
  // caller to ignore: under conditions, the compiler would let each load wait for the one before.
  // Lanes that come one by one become `Lane`s, which spares packing them into words.
  template <typename Lane, typename T>
  __device__ __forceinline__ auto load(const T* array, Offset offset, int slot) const {
    offset += slot_start(slot);
    if constexpr (kPacked) {
      const T* from = advanced(array + lane_start(0), offset);
      return bit_cast<Vector<T, V>>(Bits<T>(*reinterpret_cast<const Bits<T>*>(from)));
    } else {
      Vector<Lane, V> values;
#pragma unroll
      for (int v = 0; v < V; ++v) values.at[v] = *advanced(array + lane_start(v), offset);
      return values;
    }
  }

  // Asks for the last tap of each slot. With the first taps, a block's threads then cover nearly
  // all that they will read, and wait for memory once and not for each row of taps.
  template <typename T>
  __device__ __forceinline__ void prefetch(const T* array) const {
    if (!kHasRun || !kPacked || along_y.count <= 0 || along_x.count <= 0) return;
    const auto last = [](Reach reach, const PlannedAxis& axis) {
      return (reach.source + (reach.count - 1) * axis.source_step) * Offset(axis.source_pitch);
    };
    const Offset offset = channel + last(along_y, p_.y) + last(along_x, p_.x);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const T* from = advanced(array + lane_start(0), offset + slot_start(slot));
      asm volatile("prefetch.global.L1 [%0];" ::"l"(from));
    }
  }

  __device__ __forceinline__ bool has_target(int r) const {
    return !K || static_cast<unsigned>(z) + r < (kBackward ? p_.z.input : p_.z.output);
  }

  // Writes one target of the run, if it exists.
  template <typename T>
  __device__ __forceinline__ void store(T* array, int r, Vector<T, V> values) const {
    if (!has_target(r)) return;
    array += Offset(image) * uint64_t{Offset(p_.target_image)};
    const Offset offset = target + r * Offset(p_.z.target_pitch);
    if constexpr (kPacked) {
      *reinterpret_cast<Bits<T>*>(advanced(array, offset)) = bit_cast<Bits<T>>(values);
    } else {
#pragma unroll
      for (int v = 0; v < V; ++v) {
        if (v <= last_lane) *advanced(array, offset + v * Offset(p_.target_image)) = values.at[v];
      }
    }
  }

 private:
  __device__ __forceinline__ int slices() const { return kBackward ? p_.z.output : p_.z.input; }

  __device__ __forceinline__ Offset slot_start(int slot) const {
    if constexpr (!K) return 0;
    const int slice = along_z.source + min(slot, slices() - 1 - along_z.source);
    return max(slice, 0) * Offset(p_.z.source_pitch);
  }

  __device__ __forceinline__ uint64_t lane_start(int v) const {
    return Offset(image + min(v, last_lane)) * uint64_t{Offset(p_.source_image)};
  }

  __device__ __forceinline__ static unsigned take(const Radix& radix, Offset& index) {
    if constexpr (sizeof(Offset) == 8) return take_digit(index, radix.base);
    const Offset whole = index;
    index = radix.divisor.quotient(whole);
    return whole - index * radix.base;
  }

  __device__ __forceinline__ static Reach reach(const PlannedAxis& axis, int target) {
    return kBackward ? windows_of(axis, target) : pixels_of(axis, target);
  }

  const Plan& p_;
};

template <typename T>
struct Tag {
  using Type = T;
};

// Launches `kernel_for(Tag<W>{})`, which takes the plan and `arrays`, for the Walk that suits the
// problem. To keep the build short, rare types get no runs, and one plain kernel serves huge images
// and windows of more taps than a byte counts.
template <bool kBackward, typename From, typename To, typename Winner, typename KernelFor,
          typename... Arrays>
void launch_walk(const Problem& problem, cudaStream_t stream, KernelFor kernel_for,
                 Arrays... arrays) {
  constexpr bool kHasRuns = std::is_same_v<From, To> && sizeof(To) < 8;
  const Problem simple = simplified(problem);
  // Launches the kernel, unless 32-bit offsets would not do.
  const auto start = [&](const Problem& p, auto tag, bool any_size = false) {
    using W = typename decltype(tag)::Type;
    const Plan plan = make_plan(p, kBackward, W::kRun, W::kLanes, W::kIsPacked);
    const int64_t reach = std::max(plan.source_image, plan.target_image) *
                          (W::kIsPacked ? 1 : std::min<int64_t>(W::kLanes, p.images));
    if (!any_size && std::max({plan.threads, plan.images, reach}) > INT_MAX) return false;
    launch(kernel_for(tag), ceil_div(plan.threads, kThreads), kThreads, 0, stream, plan, arrays...);
    return true;
  };
  const auto with_lanes = [&](auto packed) {
    constexpr bool kPacked = decltype(packed)::value;
    constexpr int kChannels = kPack<std::conditional_t<sizeof(From) < sizeof(To), From, To>>;
    if (kPacked && (simple.channels % kChannels || !aligned_to(16, arrays...))) return false;
    if constexpr (kHasRuns) {
      constexpr int V = kPacked ? kChannels : 4;
      Problem p = simple;
      if (arrange_for_runs(p, 3, 1)) return start(p, Tag<Walk<kBackward, 3, 1, V, kPacked>>{});
      if (arrange_for_runs(p, 3, 2)) return start(p, Tag<Walk<kBackward, 3, 2, V, kPacked>>{});
      if (arrange_for_runs(p, 2, 2)) return start(p, Tag<Walk<kBackward, 2, 2, V, kPacked>>{});
    }
    return start(simple, Tag<Walk<kBackward, 0, 1, kPacked ? kChannels : 8, kPacked>>{});
  };
  if constexpr (sizeof(Winner) == 1) {
    if (with_lanes(std::true_type{}) || with_lanes(std::false_type{})) return;
  }
  start(simple, Tag<Walk<kBackward, 0, 1, 1, false, uint64_t>>{}, true);
}

}  // namespace jax_ops::pool
