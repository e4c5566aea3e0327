// A few channels of a pixel, in registers.
#pragma once

#include "common/floats.cuh"

namespace jax_ops::conv {

// V channels of a pixel, as whole words. The compiler would give each half type its own register.
template <typename T, int V>
struct Pixel {
  using Word = std::conditional_t<sizeof(T) * V == 2, uint16_t, uint32_t>;
  Vector<Word, sizeof(T) * V / sizeof(Word)> words{};

  __device__ __forceinline__ void load(const T* from) {
    words = *reinterpret_cast<const decltype(words)*>(from);
  }

  __device__ __forceinline__ Vector<Compute<T>, V> widened() const {
    Vector<Compute<T>, V> wide;
    widen(bit_cast<Vector<T, V>>(words), wide.at);
    return wide;
  }

  static __device__ __forceinline__ void store(T* to, const Compute<T>* values,
                                               bool wanted = true) {
    Compute<T> own[V];
    for (int v = 0; v < V; ++v) own[v] = values[v];
    const auto stored = narrowed<T>(own);
    if (wanted) *reinterpret_cast<Vector<T, V>*>(to) = stored;
  }
};

}  // namespace jax_ops::conv
