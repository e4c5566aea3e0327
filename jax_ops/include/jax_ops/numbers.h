// Integer helpers for host and device code.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define JAX_OPS_INLINE __host__ __device__ __forceinline__
#else
#define JAX_OPS_INLINE inline
#endif

namespace jax_ops {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

JAX_OPS_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

JAX_OPS_INLINE constexpr int ceil_log2(int64_t n) {
  int bits = 0;
  while ((int64_t{1} << bits) < n) ++bits;
  return bits;
}

// Whether all the pointers are multiples of `bytes`, a power of two. A null one is.
//
// XLA passes a slice to a custom call in place, so a buffer is aligned to its element and no more.
template <typename... Pointers>
JAX_OPS_INLINE bool aligned_to(int bytes, Pointers... pointers) {
  return ((reinterpret_cast<uintptr_t>(pointers) | ...) & (bytes - 1)) == 0;
}

// Divides numbers in [0, 2**31) by a positive constant, with a product and a shift.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int divisor)
      : shift_(31 + ceil_log2(divisor)),
        factor_(static_cast<uint32_t>((uint64_t{1} << shift_) / divisor + 1)) {}

  JAX_OPS_INLINE int quotient(int n) const {
    return static_cast<int>(uint64_t{factor_} * static_cast<uint32_t>(n) >> shift_);
  }

 private:
  int shift_;
  uint32_t factor_;
};

// One place of a mixed-radix index. Indices below 2**31 take no division.
struct Radix {
  int base;
  Divisor divisor;

  Radix() = default;
  explicit Radix(int base) : base(base), divisor(base) {}

  // Splits the fastest-running digit off a nonnegative index.
  JAX_OPS_INLINE int take(int64_t& index) const {
    const int64_t rest = index >> 31 ? index / base : divisor.quotient(index);
    const int digit = static_cast<unsigned>(index) - static_cast<unsigned>(rest) * base;
    index = rest;
    return digit;
  }
};

// An array whose first axis is the vmap axis, which stands for all of the caller's `vmap`s. With a
// stride of 0 all its indices share one array: an input is broadcast, and an output is summed.
template <typename T>
struct Mapped {
  T* data;
  int64_t stride;

  JAX_OPS_INLINE T* operator[](int64_t vmap_index) const { return data + vmap_index * stride; }
};

}  // namespace jax_ops
