// Hopper's matrix product of a warpgroup, on tiles in shared memory.
//
// Tiles are not swizzled. Eight neighbouring pixels of a plane are then one of the instruction's
// 8 x 8 matrices, at any pixel, and the product may sum over either channels or pixels.
#pragma once

#include "normed_conv/tile.cuh"

namespace jax_ops::normed_conv {

// The descriptor of an operand that starts at a place in shared memory, and sums over pixels or
// over channels.
template <bool kOverPixels>
class Matrix {
 public:
  __device__ __forceinline__ Matrix(int place, int pitch)
      : high_(kOverPixels ? pitch : 8), step_(kOverPixels ? kDepth : kDepth / N * pitch) {
    const unsigned start = SharedPointer<Pack>(shared_at<Pack>(place)).address / 16 % (1 << 14);
    low_ = start + ((kOverPixels ? 8 : pitch) << 16);
  }

  // So many packs further on.
  __device__ __forceinline__ Matrix operator+(int packs) const {
    Matrix moved = *this;
    moved.low_ += packs;
    return moved;
  }

  // That of the next `kDepth` terms of the sum.
  __device__ __forceinline__ uint64_t next() {
    low_ += step_;
    return uint64_t{high_} << 32 | (low_ - step_);
  }

 private:
  unsigned low_, high_, step_;
};

// Comes before each run of products. With one before a loop, the compiler would wait in each turn.
__device__ __forceinline__ void fence_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Where a thread's sums lie in a product. Each warp has 16 rows, and a thread two of each 8
// columns.
__device__ __forceinline__ int product_row(int thread, int i) {
  return thread / kWarp * 16 + thread % kWarp / 4 + i / 2 % 2 * 8;
}
__device__ __forceinline__ int product_column(int thread, int i) {
  return i / 4 * 8 + thread % 4 * 2 + i % 2;
}

// `kRows` x `kWidth` sums of a warpgroup.
template <typename T, int kWidth>
struct Product {
  float sums[kWidth / 2] = {};

  // Starts to add `kRun` times `kDepth` terms, and moves the operands on. `await_products` must
  // come before any other use of the sums.
  template <int kRun, bool kA, bool kB>
  __device__ __forceinline__ void add(Matrix<kA>& a, Matrix<kB>& b) {
    fence_products();
#pragma unroll
    for (int i = 0; i < kRun; ++i) multiply<kA, kB>(a.next(), b.next());
  }

  // Keeps the compiler from moving other uses of the sums past this point.
  __device__ __forceinline__ void pin() {
#pragma unroll
    for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
  }

  // Rounds them into a tile of `planes` planes, whose channels are the rows, or if `kTurned` the
  // columns. An instruction stores 16 pixels of two planes.
  template <bool kTurned>
  __device__ __forceinline__ void store(int place, int pitch, int planes) const {
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x % kWarpgroup / kWarp;
    const int lower = lane / 8 % 2, right = lane / 16;
    Pack* const to = shared_at<Pack>(place) +
                     (kTurned ? right * pitch + lower * 8 : lower * pitch + right * 8) + lane % 8;
#pragma unroll
    for (int i = 0; i < kWidth / 16; ++i) {
      const int plane = 2 * (kTurned ? i : warp), pixel = 16 * (kTurned ? warp : i);
      store_matrices<!kTurned>(to + plane * pitch + pixel,
                               packed<T>(reinterpret_cast<const Values&>(sums[N * i])),
                               plane < planes);
    }
  }

 private:
  template <bool kA, bool kB>
  __device__ __forceinline__ void multiply(uint64_t a, uint64_t b);
  template <bool kTransposed>
  __device__ static void store_matrices(Pack* to, Pack words, bool wanted);
};

// clang-format off
#define JAX_OPS_8(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
                     "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define JAX_OPS_FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define JAX_OPS_MULTIPLY(type)                                                                   \
  if constexpr (kWidth == 32) {                                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32." type "." type                \
                      " {" JAX_OPS_FIRST_16 "}, %16, %17, 1, 1, 1, %18, %19;"                    \
                      : JAX_OPS_8(0), JAX_OPS_8(8) : "l"(a), "l"(b), "n"(+kA), "n"(+kB));        \
  } else {                                                                                       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                \
                      " {" JAX_OPS_FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,"  \
                      "%28,%29,%30,%31}, %32, %33, 1, 1, 1, %34, %35;"                           \
                      : JAX_OPS_8(0), JAX_OPS_8(8), JAX_OPS_8(16), JAX_OPS_8(24)                 \
                      : "l"(a), "l"(b), "n"(+kA), "n"(+kB));                                     \
  }
// clang-format on

template <typename T, int kWidth>
template <bool kA, bool kB>
__device__ __forceinline__ void Product<T, kWidth>::multiply(uint64_t a, uint64_t b) {
  if constexpr (std::is_same_v<T, __half>) {
    JAX_OPS_MULTIPLY("f16")
  } else {
    JAX_OPS_MULTIPLY("bf16")
  }
}

// After a branch, the compiler would keep the loops' descriptors out of the uniform registers.
// clang-format off
#define JAX_OPS_STORE(order)                                                                     \
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %5, 0; @wanted "                        \
               "stmatrix.sync.aligned.m8n8.x4" order ".shared.b16 [%0], {%1, %2, %3, %4}; }"     \
               :: "r"(unsigned(__cvta_generic_to_shared(to))), "r"(words.x), "r"(words.y),       \
               "r"(words.z), "r"(words.w), "r"(unsigned{wanted}) : "memory")
// clang-format on

template <typename T, int kWidth>
template <bool kTransposed>
__device__ __forceinline__ void Product<T, kWidth>::store_matrices(Pack* to, Pack words,
                                                                   bool wanted) {
  if constexpr (kTransposed) {
    JAX_OPS_STORE(".trans");
  } else {
    JAX_OPS_STORE("");
  }
}

// Lets products read what this thread has put into shared memory, once they have its signal.
__device__ __forceinline__ void show_to_products() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void await_products() {
  fence_products();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

#undef JAX_OPS_STORE
#undef JAX_OPS_MULTIPLY
#undef JAX_OPS_FIRST_16
#undef JAX_OPS_8

}  // namespace jax_ops::normed_conv
