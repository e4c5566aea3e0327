// The four floating types, and the type that arithmetic on each runs in.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

// Expands `apply(T)` for each type, to instantiate a launcher.
#define JAX_OPS_EACH_FLOAT(apply) apply(float) apply(double) apply(__half) apply(__nv_bfloat16)

namespace jax_ops {

template <typename T>
using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;

// How many values one access of 16 bytes moves.
template <typename T>
constexpr int kPack = 16 / sizeof(T);

}  // namespace jax_ops
