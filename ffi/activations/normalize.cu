// Darknet's two normalisations over channels and their gradients, as programs for rows.cuh.
//
// With a second input, a program takes it as the cotangent g and makes the gradient.

#include "activations/activations.h"
#include "common/rows.cuh"

namespace jax_ops::activations {
namespace {

constexpr double kEpsilon = 1e-4;

template <typename T, int kCount, typename Base = RowMap<T, kCount>>
struct ReluShares : Base {
  using Real = Compute<T>;
  using Row = typename Base::Row;
  using Values = typename Base::Values;
  static constexpr Real kFiller = 0;
  static constexpr Real kShrink = 0x1p-32;  // Keeps the sum of any finite row finite.

  struct State {
    Real sum = 0, dot = 0;
    __device__ void merge(const State& other) { sum += other.sum, dot += other.dot; }
  };

  Normalization options;

  __device__ void add(State& state, const Row&, Fragment, Values& values) const {
    State fresh;
    for (int i = 0; i < kPack<T>; ++i) {
      if (values[0][i] <= 0) continue;
      fresh.sum += values[0][i] * kShrink;
      if (kCount == 2) fresh.dot += values[0][i] * kShrink * values[kCount - 1][i];
    }
    state.merge(fresh);
  }
  // The inverse of the divisor is `share * factor`. As one number it could be subnormal.
  __device__ void close(Row& row, const State& state, bool) const {
    const Real inverse = 1 / (state.sum + Real(kEpsilon) * kShrink);
    row.share = inverse < 1 ? kShrink : 1, row.factor = inverse * (inverse < 1 ? 1 : kShrink);
    row.mean = state.dot * inverse;
  }
  __device__ void map(const Row& row, Fragment, Values& values) const {
    for (int i = 0; i < kPack<T>; ++i) {
      const Real x = values[0][i], g = values[kCount - 1][i];
      const Real y = (x <= 0 ? 0 : x) * row.share * row.factor;
      values[0][i] = kCount == 1       ? y
                     : options.darknet ? (y > 0 ? g * y : g)
                     : x > 0           ? (g - row.mean) * row.share * row.factor
                                       : 0;
    }
  }
};

template <typename T, int kCount, typename Base = RowMap<T, kCount>>
struct ExpShares : Base {
  using Real = Compute<T>;
  using Row = typename Base::Row;
  using Values = typename Base::Values;
  static constexpr Real kFiller = -kInfinity<Real>;

  // Relative to the maximum: the sums of the powers and of g times them, and how many reach it.
  struct State {
    Real row_max = kLowest<Real>, sum = 0, dot = 0, ties = 0;

    __device__ void merge(const State& other) {
      const Real ratio = quick_exp(-fabs(row_max - other.row_max));
      const Real own = row_max < other.row_max ? ratio : 1,
                 its = row_max < other.row_max ? 1 : ratio;
      sum = sum * own + other.sum * its, dot = dot * own + other.dot * its;
      ties = (row_max >= other.row_max ? ties : 0) + (row_max <= other.row_max ? other.ties : 0);
      row_max = fmax(row_max, other.row_max);
    }
  };

  Normalization options;

  __device__ void add(State& state, const Row&, Fragment, Values& values) const {
    State fresh;
    for (Real x : values[0]) fresh.row_max = fmax(fresh.row_max, x);
    for (int i = 0; i < kPack<T>; ++i) {
      const Real x = values[0][i], power = quick_exp(x - fresh.row_max);
      fresh.sum += power;
      if (kCount == 2 && x != kFiller) fresh.dot += power * values[kCount - 1][i];
      if (kCount == 2) fresh.ties += x == fresh.row_max;
    }
    state.merge(fresh);
  }
  // Without subtract_max, both sides of the quotient are divided by exp(max(row_max, 0)).
  __device__ void close(Row& row, const State& state, bool) const {
    row.row_max = options.subtract_max ? state.row_max : fmax(state.row_max, Real{0});
    const Real ratio = exp(-fabs(options.subtract_max ? 0 : state.row_max));
    const Real weight = state.row_max < 0 ? ratio : 1,
               epsilon = Real(kEpsilon) * (state.row_max < 0 ? 1 : ratio);
    row.factor = 1 / (epsilon + state.sum * weight);
    row.mean = state.dot * weight * row.factor;
    row.share = options.subtract_max ? row.mean * epsilon * row.factor / state.ties : 0;
  }
  __device__ void map(const Row& row, Fragment, Values& values) const {
    for (int i = 0; i < kPack<T>; ++i) {
      const Real x = values[0][i], g = values[kCount - 1][i];
      const Real y = exp_for<T>(x - row.row_max) * row.factor;
      values[0][i] = kCount == 1       ? y
                     : options.darknet ? g * y * (1 - y)
                                       : y * (g - row.mean) - (x == row.row_max ? row.share : 0);
    }
  }
};

template <typename T, int kCount>
void run(const RowMap<T, kCount>& arrays, Normalization options, const Rows& rows,
         cudaStream_t stream) {
  if (options.softmax) return run_rows(ExpShares<T, kCount>{arrays, options}, rows, stream);
  run_rows(ReluShares<T, kCount>{arrays, options}, rows, stream);
}

}  // namespace

template <typename T>
void normalize(const Rows& rows, Normalization options, const T* x, const T* cotangent, T* result,
               cudaStream_t stream) {
  if (cotangent) return run(RowMap<T, 2>{{x, cotangent}, result}, options, rows, stream);
  run(RowMap<T, 1>{{x}, result}, options, rows, stream);
}

#define INSTANTIATE(T) \
  template void normalize(const Rows&, Normalization, const T*, const T*, T*, cudaStream_t);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace jax_ops::activations
