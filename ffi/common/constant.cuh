// A copy of a loop for each value of a small number.
#pragma once

#include <type_traits>

namespace jax_ops {

// Calls body(constant) for the constant from 1 to N that equals `n`.
template <int N, typename Body>
__device__ __forceinline__ void with_constant(int n, Body body) {
  if constexpr (N > 1) {
    if (n < N) return with_constant<N - 1>(n, body);
  }
  body(std::integral_constant<int, N>{});
}

}  // namespace jax_ops
