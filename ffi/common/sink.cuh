// Sums of scattered terms: fast, or independent of the order in which the terms arrive.
//
// Float atomics round in arrival order. A reproducible sum therefore runs its kernel twice. The
// first pass finds each element's largest term, and the second adds 64-bit integers scaled to it.
// The scale is per element, so an outlier or an infinity costs the other elements no accuracy.
#pragma once

#include <cuda/std/limits>
#include <initializer_list>

#include "common/launch.cuh"
#include "common/sink.h"

namespace jax_ops {

enum class Pass { kFloat, kPeak, kFixed };

namespace sink_detail {

// When an element has a term that is not finite, its sum holds these flags instead.
constexpr unsigned long long kPlusInfinity = 1, kMinusInfinity = 2, kNan = 3;

// Magnitudes order as their bits do, with NaN above infinity.
__device__ inline void raise_peak(float* peak, float term) {
  atomicMax(reinterpret_cast<int*>(peak), __float_as_int(term) & INT_MAX);
}
__device__ inline void raise_peak(double* peak, double term) {
  atomicMax(reinterpret_cast<long long*>(peak), __double_as_longlong(term) & LLONG_MAX);
}

template <typename Real>
__device__ int shift_for(Real peak, int fraction_bits) {
  int exponent;
  frexp(peak, &exponent);
  return fraction_bits - exponent;
}

template <typename Real>
__device__ __noinline__ void add_fixed(int64_t* sum, Real term, Real peak, int fraction_bits) {
  auto* bits = reinterpret_cast<unsigned long long*>(sum);
  if (isfinite(peak)) {
    atomicAdd(bits, llrint(scalbn(term, shift_for(peak, fraction_bits))));
  } else if (!isfinite(term)) {
    atomicOr(bits, isnan(term) ? kNan : term > 0 ? kPlusInfinity : kMinusInfinity);
  }
}

template <typename Real>
__global__ void finish(Sink<Real> sink, bool reproducible) {
  using Limits = cuda::std::numeric_limits<Real>;
  const int64_t i = thread_index();
  if (i >= sink.count) return;
  const int64_t sum = sink.sums[i];
  Real& value = sink.values.data[i];
  if (!reproducible) {
    value = __longlong_as_double(sum);
  } else if (isfinite(value)) {
    value = scalbn(static_cast<Real>(sum), -shift_for(value, sink.fraction_bits));
  } else {
    value = sum == kPlusInfinity    ? Limits::infinity()
            : sum == kMinusInfinity ? -Limits::infinity()
                                    : Limits::quiet_NaN();
  }
}

}  // namespace sink_detail

template <typename Real>
__device__ __forceinline__ void add(const Sink<Real>& sink, Pass pass, int64_t group, int64_t index,
                                    Real term) {
  if (term == 0) return;
  index += group * sink.values.stride;
  Real* value = sink.values.data + index;
  if (pass == Pass::kFloat && sink.in_double) {
    atomicAdd(reinterpret_cast<double*>(sink.sums + index), double{term});
  } else if (pass == Pass::kFloat) {
    atomicAdd(value, term);
  } else if (pass == Pass::kPeak) {
    sink_detail::raise_peak(value, term);
  } else {
    sink_detail::add_fixed(sink.sums + index, term, *value, sink.fraction_bits);
  }
}

// Fills the sinks with the terms that `run(pass)` adds. Each run must make the same terms.
template <typename Real, typename Run>
void accumulate(std::initializer_list<Sink<Real>> sinks, bool reproducible, cudaStream_t stream,
                Run run) {
  for (const auto& sink : sinks) {
    if (!sink.wanted()) continue;
    check(cudaMemsetAsync(sink.values.data, 0, sink.count * sizeof(Real), stream));
    if (reproducible || sink.in_double) {
      check(cudaMemsetAsync(sink.sums, 0, sink.count * sizeof(int64_t), stream));
    }
  }
  if (reproducible) run(Pass::kPeak);
  run(reproducible ? Pass::kFixed : Pass::kFloat);
  for (const auto& sink : sinks) {
    if (reproducible || sink.in_double) {
      launch_over(sink_detail::finish<Real>, sink.count, stream, sink, reproducible);
    }
  }
}

}  // namespace jax_ops
