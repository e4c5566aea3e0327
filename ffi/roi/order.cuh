// An order of an image's boxes in which those of one size are neighbours.
//
// A warp is as slow as its largest box. Without this, half of its lanes idle.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "roi/pool.cuh"

namespace jax_ops::roi {

// A block's counting sort of the first boxes. The order within a size is arbitrary.
class Order {
 public:
  static int capacity(int boxes, int free_bytes) {
    return std::clamp(std::min(boxes, (free_bytes - bytes(0)) / 2), 0, kMostBoxes);
  }
  static int bytes(int capacity) { return sizeof(Counters) + capacity * sizeof(uint16_t); }

  Order() = default;  // Leaves the boxes as they are.

  // All threads of the block call it. The order holds after the next barrier.
  template <typename T>
  __device__ __forceinline__ Order(const Problem<T>& p, int image, int capacity, void* shared) {
    if (capacity == 0) return;
    const int2 range = range_of(p, image);
    auto* counters = static_cast<Counters*>(shared);
    int* starts = counters->starts;
    places_ = reinterpret_cast<uint16_t*>(counters + 1);
    count_ = min(max(range.y, range.x) - range.x, capacity);
    const auto start_of = [&](int i) {
      const auto spans = spans_of(p, range.x + i, p.rows / 2, p.columns / 2);
      return starts + digit(spans.across.count) * kDigits + digit(spans.down.count);
    };
    if (threadIdx.x < kSizes) starts[threadIdx.x] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < count_; i += blockDim.x) atomicAdd(start_of(i), 1);
    __syncthreads();
    if (threadIdx.x < kWarp) counts_to_starts(*counters);
    __syncthreads();
    for (int i = threadIdx.x; i < count_; i += blockDim.x) places_[atomicAdd(start_of(i), 1)] = i;
  }

  __device__ __forceinline__ unsigned operator[](unsigned i) const {
    return i < count_ ? places_[i] : i;
  }

 private:
  static constexpr int kDigits = 8, kSizes = kDigits * kDigits, kMostBoxes = 2048;

  struct Counters {
    int starts[kSizes];
    cub::WarpScan<int>::TempStorage scan;
  };

  // Large boxes come first.
  static __device__ int digit(float samples) {
    return fminf(fmaxf(kDigits - samples, 0), kDigits - 1);
  }

  // Each lane of a warp holds a pair of sizes.
  static __device__ __forceinline__ void counts_to_starts(Counters& counters) {
    int* pair = counters.starts + 2 * threadIdx.x;
    const int first = pair[0];
    cub::WarpScan<int>(counters.scan).ExclusiveSum(first + pair[1], pair[0]);
    pair[1] = pair[0] + first;
  }

  uint16_t* places_ = nullptr;
  int count_ = 0;
};

}  // namespace jax_ops::roi
