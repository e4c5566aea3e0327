// A warp's strip of neighbouring channels, and how one step of it moves to and from memory.
#pragma once

#include "common/floats.cuh"
#include "common/shared.cuh"
#include "jax_ops/numbers.h"

namespace jax_ops::causal {

// Closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the latest `kPending`.
template <int kPending>
__device__ __forceinline__ void await_groups() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

template <typename Real, int V>
__device__ __forceinline__ void add_products(Real (&sums)[V], const Real (&a)[V],
                                             const Real (&b)[V]) {
#pragma unroll
  for (int i = 0; i < V; ++i) sums[i] = fma(a[i], b[i], sums[i]);
}

// Each lane has V channels. If every step of every array is aligned to V values, the strip is
// `packed`, and they are neighbours that move in one access. Otherwise they lie a warp apart, so
// that accesses of single values coalesce. Pointers are to the lane's first channel.
template <typename T, int V>
struct Strip {
  using Real = Compute<T>;
  using Pack = Vector<T, V>;
  // The values of a step in shared memory. One that is not aligned straddles one more pack.
  static constexpr int kSlot = (kWarp + 1) * V;

  bool packed;
  int lane, channel;
  int left;               // The channels from the lane's first to the strip's end.
  SharedPointer<T> ring;  // The lane's first channel in the first slot.

  __device__ __forceinline__ Strip(int column, int channels, bool packed)
      : packed(packed), lane(threadIdx.x) {
    const int first = column * kWarp * V, own = packed ? lane * V : lane;
    channel = first + own, left = min(channels - first, kWarp * V) - own;
    ring = SharedPointer<T>(shared_memory<T>() + own);
  }

  template <typename U>
  __device__ __forceinline__ void load(const U* from, Real (&values)[V]) const {
    if (packed) {
      widen(left > 0 ? *reinterpret_cast<const Vector<U, V>*>(from) : Vector<U, V>{}, values);
    } else {
#pragma unroll
      for (int i = 0; i < V; ++i) values[i] = i * kWarp < left ? Real(from[i * kWarp]) : 0;
    }
  }

  template <typename U>
  __device__ __forceinline__ void store(U* to, const Real (&values)[V]) const {
    if (packed) {
      const Vector<U, V> pack = narrowed<U>(values);
      if (left > 0) *reinterpret_cast<Vector<U, V>*>(to) = pack;
    } else if ((V - 1) * kWarp < left) {
#pragma unroll
      for (int i = 0; i < V; ++i) to[i * kWarp] = U(values[i]);
    } else {
#pragma unroll
      for (int i = 0; i < V - 1; ++i) {
        if (i * kWarp < left) to[i * kWarp] = U(values[i]);
      }
    }
  }

  // Starts to copy the step at offset `at` of each array into the slots from `slot` on. Whole packs
  // move even if the step is not aligned, and it then keeps its place within a pack. `inside` says
  // that those packs lie within the arrays.
  template <int N>
  __device__ __forceinline__ void fetch(int slot, const T* const (&arrays)[N], int64_t at,
                                        bool inside) const {
    T* const to = &ring[slot * kSlot];
    if (packed) {
#pragma unroll
      for (int a = 0; a < N; ++a) copy_pack(to + a * kSlot, arrays[a] + at, left > 0);
    } else if (inside) {
      const int spread = lane * (V - 1);  // From the lane's first channel to its pack.
#pragma unroll
      for (int a = 0; a < N; ++a) {
        const int skip = spread - shift_of(arrays[a] + at);
        const T* from = arrays[a] + at + skip;
        copy_pack(to + a * kSlot + spread, from, skip < left);
        copy_pack(to + a * kSlot + spread + kWarp * V, from + kWarp * V, skip + kWarp * V < left);
      }
    } else {
#pragma unroll
      for (int a = 0; a < N; ++a) {
        const T* from = arrays[a] + at;
#pragma unroll 1
        for (int i = 0; i < left; i += kWarp) to[a * kSlot + shift_of(from) + i] = from[i];
      }
    }
  }

  // The steps that were fetched from there. Channels past the strip's end hold anything.
  template <int N>
  __device__ __forceinline__ void read(int slot, const T* const (&arrays)[N], int64_t at,
                                       Real (&values)[N][V]) const {
    const T* const from = &ring[slot * kSlot];
    if (packed) {
#pragma unroll
      for (int a = 0; a < N; ++a) {
        widen(*reinterpret_cast<const Pack*>(from + a * kSlot), values[a]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < N * V; ++i) {
        values[i / V][i % V] = (from + shift_of(arrays[i / V] + at))[i / V * kSlot + i % V * kWarp];
      }
    }
  }

 private:
  // How far into a pack the strip starts.
  __device__ __forceinline__ int shift_of(const T* pointer) const {
    return (static_cast<unsigned>(reinterpret_cast<uintptr_t>(pointer)) / sizeof(T) - lane) % V;
  }

  static __device__ __forceinline__ void copy_pack(T* to, const T* from, bool wanted) {
    if (wanted) copy_async(reinterpret_cast<Pack*>(to), reinterpret_cast<const Pack*>(from));
  }
};

}  // namespace jax_ops::causal
