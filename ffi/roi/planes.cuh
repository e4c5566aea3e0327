// Both passes of position-sensitive pooling, for maps whose planes fit in shared memory.
//
// There each channel serves one bin of every box, so neighbouring channels are read at different
// pixels, and reading them from the array wastes most of each access. A block instead owns a few
// planes of one image, and a thread one of those channels for one box at a time.
//
// With channels last, loading those planes limits the speed: they come in short unaligned runs
// through the L2 cache, and the block pools only then. But to read the map in place is two to three
// times slower.
#pragma once

#include "common/accumulator.cuh"
#include "common/shared.cuh"
#include "roi/order.cuh"
#include "roi/pool.cuh"

namespace jax_ops::roi::planes {

constexpr int kMaxThreads = 1024;
constexpr int kMaxPlaneBits = 4;

// Whether two of the largest blocks fit a multiprocessor. Only data centre cards hold 2048 threads.
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000 || __CUDA_ARCH__ == 1030
constexpr bool kTwoBlocks = true;
#else
constexpr bool kTwoBlocks = false;
#endif

// Neighbouring threads hold one pixel of different planes, which the 4 puts in other banks.
template <typename T>
int64_t pitch_of(const Problem<T>& p) {
  return ceil_div(int64_t{p.level[0].height} * p.level[0].width, kWarp) * kWarp + 4;
}

// Whether the device's shared memory holds 2**plane_bits planes with so many bytes for a pixel.
inline bool fit(int64_t pitch, int cell_bytes, int plane_bits = 0) {
  return pitch * cell_bytes << plane_bits <= shared_limit();
}

struct Plan {
  int plane_bits;  // A block owns two to this power planes,
  int pitch;       // which lie this far apart in shared memory.
  int band;        // How many of their cells have a sum at a time: all, unless they do not fit.
  int threads, fraction_bits;
  int sorted, order_at;  // How many boxes an `Order` holds, and its byte in shared memory.
  int64_t blocks;
  size_t bytes;

  template <typename T>
  Plan(const Problem<T>& p, int pitch, int feature_bytes, int sum_bytes, int thread_limit,
       bool sort)
      : pitch(pitch) {
    // More planes make longer runs in a map with channels last.
    plane_bits = kMaxPlaneBits - p.planar_maps;
    while (plane_bits > 0 && !fit(pitch, feature_bytes + sum_bytes, plane_bits)) --plane_bits;
    band = pitch << plane_bits;
    bytes = int64_t{band} * feature_bytes;
    if (!fit(pitch, feature_bytes + sum_bytes)) {
      require(fit(pitch, feature_bytes + 1) && sum_bytes > 0,
              "a plane does not fit in shared memory");
      band = (shared_limit() - bytes) / (sum_bytes * 4) * 4;
    }
    bytes += int64_t{band} * sum_bytes;
    // Sorting pays where sample counts differ, and a warp holds more than two boxes.
    sort = sort && p.sample_limit > 2 && plane_bits < kMaxPlaneBits;
    order_at = bytes;
    sorted = sort ? Order::capacity(p.boxes, shared_limit() - order_at) : 0;
    if (sorted) bytes += Order::bytes(sorted);
    // As many blocks as fit share the threads that the registers allow.
    const int fitting = (shared_limit() + kBlockReserve) / (bytes + kBlockReserve);
    threads = std::clamp(thread_limit >> ceil_log2(fitting), kMaxThreads / 4, kMaxThreads);
    blocks = p.images * ceil_div(p.channels, 1 << plane_bits);
    fraction_bits = 60 - ceil_log2(p.boxes);
  }
};

// The bin that a channel serves, and its offset in a box's result.
struct Place {
  int row, column, in_box;
};

template <typename T>
class Block {
 public:
  __device__ __forceinline__ Block(const Problem<T>& p, const Plan& plan) : p_(p), plan_(plan) {
    unsigned block = blockIdx.x;
    first_ = take_digit(block, ceil_div(p.channels, 1 << plan.plane_bits)) << plan.plane_bits;
    image_ = block;
  }

  __device__ int image() const { return image_; }
  __device__ int channel() const { return first_ + own_plane(); }  // Of the thread's bins.

  __device__ __forceinline__ Place place() const {
    const bool inside = p_.mapping == Channels::kBinsInside;
    const int bin = inside ? channel() % p_.bins() : channel() / p_.outputs;
    const int output = inside ? channel() / p_.bins() : channel() % p_.outputs;
    const int row = bin / p_.columns, column = bin - row * p_.columns;
    return {row, column, p_.planar_result ? output * p_.bins() + bin : bin * p_.outputs + output};
  }

  // Calls move(offset in the map, offset in shared memory) for each of the block's cells.
  template <typename Move>
  __device__ __forceinline__ void for_each_cell(Move move) const {
    const int pixels = p_.level[0].height * p_.level[0].width;
    const int plane_threads = blockDim.x >> plan_.plane_bits;
    const int plane = p_.planar_maps ? threadIdx.x / plane_threads : own_plane();
    const int first =
        p_.planar_maps ? threadIdx.x % plane_threads : threadIdx.x >> plan_.plane_bits;
    if (plane >= p_.channels - first_) return;
    const int64_t apart = p_.planar_maps ? 1 : p_.channels;
    int64_t at = int64_t{image_} * pixels * p_.channels + first * apart +
                 int64_t{first_ + plane} * (p_.planar_maps ? pixels : 1);
#pragma unroll 4
    for (int pixel = first; pixel < pixels; pixel += plane_threads, at += plane_threads * apart) {
      move(at, plane * plan_.pitch + pixel);
    }
  }

  __device__ __forceinline__ void fetch(T* cells) const {
    const T* map = p_.level[0].map;
    for_each_cell([&](int64_t at, int cell) {
      if constexpr (sizeof(T) >= 4) {
        copy_async(cells + cell, map + at);
      } else {
        cells[cell] = __ldg(map + at);
      }
    });
    await_copies();
  }

  __device__ __forceinline__ Order sort_boxes() const {
    return Order(p_, image_, plan_.sorted, shared_memory<char>() + plan_.order_at);
  }

  // Calls visit(bin, offset of its plane in shared memory, offset in the result) for its boxes.
  template <typename Visit>
  __device__ __forceinline__ void for_each_bin(Order order, Visit visit) const {
    if (own_plane() >= p_.channels - first_) return;
    const auto [row, column, in_box] = place();
    const int2 range = range_of(p_, image_);
    const unsigned step = blockDim.x >> plan_.plane_bits, stop = max(range.y, 0);
    for (unsigned i = threadIdx.x >> plan_.plane_bits; range.x + i < stop; i += step) {
      const int box = range.x + order[i];
      const Bin<Compute<T>> own(p_, p_.level[0], spans_of(p_, box, row, column));
      if (p_.sources && __ldg(&p_.sources[box].x) != image_) continue;
      visit(own, own_plane() * plan_.pitch, int64_t{box} * p_.channels + in_box);
    }
  }

 private:
  __device__ int own_plane() const { return threadIdx.x & ((1 << plan_.plane_bits) - 1); }

  const Problem<T>& p_;
  const Plan& plan_;
  int first_, image_;
};

template <typename T>
__device__ __forceinline__ auto reader(T* plane) {
  return [cells = SharedPointer<T>(plane)](int pixel) { return Vector<T, 1>{cells[pixel]}; };
}

template <typename T, bool kMax>
__global__ void __launch_bounds__(kMaxThreads, sizeof(T) < 8 && kTwoBlocks ? 2 : 1)
    forward_kernel(const __grid_constant__ Problem<T> p, const __grid_constant__ Plan plan,
                   T* result) {
  const Block<T> block(p, plan);
  T* cells = shared_memory<T>();
  block.fetch(cells);
  __syncthreads();
  block.for_each_bin(Order(), [&](const auto& bin, int plane, int64_t at) {
    result[at] = bin.template pool<kMax, T, 1>(reader(cells + plane)).at[0];
  });
}

// The top 16 bits of a peak, which hold its exponent. They leave room for more planes.
template <typename T>
struct ShortPeak {
  using Real = Compute<T>;
  using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  static constexpr int kDropped = 8 * sizeof(Real) - 16;
  uint16_t top;

  __device__ explicit ShortPeak(Real peak) : top(bit_cast<Bits>(peak) >> kDropped) {}

  __device__ Real rounded_up() const { return bit_cast<Real>(((Bits{top} + 1) << kDropped) - 1); }
};

template <typename T, bool kMax, bool kExact>
__global__ void __launch_bounds__(kMaxThreads)
    backward_kernel(const __grid_constant__ Problem<T> p, const __grid_constant__ Plan plan,
                    const T* cotangent, T* gradient) {
  using Real = Compute<T>;
  const Block<T> block(p, plan);
  const int count = plan.band, cells = plan.pitch << plan.plane_bits;
  auto* sums = shared_memory<std::conditional_t<kExact, int64_t, Real>>();
  auto* features = reinterpret_cast<T*>(sums + count);
  for (int i = threadIdx.x; i < count; i += blockDim.x) sums[i] = 0;
  if (kMax) block.fetch(features);
  const Order order = block.sort_boxes();

  // Calls add(cell, cotangent, term) for every term, between two barriers.
  const auto scatter = [&](auto add) {
    __syncthreads();
    block.for_each_bin(order, [&](const auto& bin, int plane, int64_t at) {
      const Real g = __ldg(cotangent + at);
      bin.template scatter_gradient<kMax>(
          g, reader(features + plane), [&](int pixel, Real term) { add(plane + pixel, g, term); });
    });
    __syncthreads();
  };
  if constexpr (kExact) {
    auto* peaks = reinterpret_cast<ShortPeak<T>*>(features + (kMax ? cells : 0));
    const auto whole_peak = [&](int i) { return reinterpret_cast<Real*>(sums + i); };
#pragma unroll 1
    for (int first = 0;;) {
      scatter([&](int cell, Real g, Real) {
        if (const unsigned i = cell - first; i < count) raise_peak(whole_peak(i), g);
      });
      for (int i = threadIdx.x; i < count; i += blockDim.x) {
        peaks[i] = ShortPeak<T>(*whole_peak(i));
        *whole_peak(i) = 0;
      }
      scatter([&](int cell, Real, Real term) {
        if (const unsigned i = cell - first; i < count) {
          add_exactly<true>(peaks[i].rounded_up(), sums + i, plan.fraction_bits, term);
        }
      });
      block.for_each_cell([&](int64_t at, int cell) {
        if (const unsigned i = cell - first; i < count) {
          gradient[at] = T(exact_sum(peaks[i].rounded_up(), sums[i], plan.fraction_bits));
        }
      });
      if ((first += count) >= cells) return;
      __syncthreads();
      for (int i = threadIdx.x; i < count; i += blockDim.x) sums[i] = 0;
    }
  } else {
    scatter([&](int cell, Real, Real term) { atomicAdd(sums + cell, term); });
    block.for_each_cell([&](int64_t at, int cell) { gradient[at] = T(sums[cell]); });
  }
}

template <typename T>
void forward(const Problem<T>& p, T* result, cudaStream_t stream) {
  const Plan plan(p, pitch_of(p), sizeof(T), 0, 2 * kMaxThreads, false);
  launch(p.max ? forward_kernel<T, true> : forward_kernel<T, false>, plan.blocks, plan.threads,
         plan.bytes, stream, p, plan, result);
}

template <typename T>
void backward(const Problem<T>& p, const Gradients<T>& d, cudaStream_t stream) {
  const int feature_bytes = p.max * sizeof(T);
  // Only the reproducible kernel can go through a plane in bands.
  const bool exact = d.deterministic || !fit(pitch_of(p), feature_bytes + sizeof(Compute<T>));
  const int sum_bytes = exact ? sizeof(int64_t) + sizeof(ShortPeak<T>) : sizeof(Compute<T>);
  const Plan plan(p, pitch_of(p), feature_bytes, sum_bytes, kMaxThreads, true);
  const auto kernel =
      p.max ? (exact ? backward_kernel<T, true, true> : backward_kernel<T, true, false>)
            : (exact ? backward_kernel<T, false, true> : backward_kernel<T, false, false>);
  launch(kernel, plan.blocks, plan.threads, plan.bytes, stream, p, plan, d.cotangent, d.maps[0]);
}

}  // namespace jax_ops::roi::planes
