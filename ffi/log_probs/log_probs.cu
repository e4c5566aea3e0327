// Log-probabilities and entropy, or their gradient.
//
// A program for rows.cuh does all that does not depend on the picks, so that its time does not
// grow with their number. A second kernel has a thread for each pick. In the backward pass it
// writes that class's whole gradient anew, since to add to a rounded one would lose a small sum.

#include "common/cap.cuh"
#include "common/long_rows.cuh"
#include "log_probs/log_probs.h"

namespace jax_ops::picks {
namespace {

// The gradient of a row's capped logits, but for the picks' own cotangents.
template <typename T>
struct Slope {
  using Real = Compute<T>;

  Real rate, row_max, at_max, per_distance;
  bool none;

  Slope() = default;
  __device__ __forceinline__ Slope(const Problem<T>& p, int64_t row, Real rate, Real peak,
                                   Real log_sum, Real entropy)
      : rate(rate), row_max(fmax(peak, kLowest<Real>)) {
    const Real d_entropy = __ldg(p.d_entropy + row), factor = rate * exp(-log_sum);
    at_max = factor * (__ldg(p.d_log_sum + row) - d_entropy * (entropy - log_sum));
    per_distance = factor * d_entropy;
    none = __ldg(p.weights + row) == 0 && isnan(log_sum);
  }

  __device__ __forceinline__ Real at(Real x) const {
    const Real power = exp_for<T>(x - row_max, rate);
    return power * at_max - per_distance * (power * fmax((x - row_max) * rate, kLowest<Real>));
  }
};

template <typename Element, bool kCaps>
struct Program {
  using T = Element;
  using Real = Compute<T>;
  static constexpr int N = kPack<T>, kInputs = 1, kBlocks = sizeof(T) == 8 ? 2 : 3;
  static constexpr Real kFiller = -kInfinity<Real>;
  static constexpr bool kNarrows = true;

  struct State {
    ExpSum<T> powers;
    Real distance = 0;  // The sum of each term times its row_max - x.
  };

  struct Row {
    int64_t index;
    int limit;
    Scalars<Real> scalars;
    Slope<T> slope;
  };

  Problem<T> p;

  JAX_OPS_INLINE const T* input(int) const { return p.logits; }
  JAX_OPS_INLINE T* output() const { return p.gradient; }

  __device__ __forceinline__ Row open(int64_t index, int64_t) const {
    Row row{index, p.limit.data ? __ldg(p.limit.of(index)) : INT_MAX, *p.scalars.of(index)};
    if (!kCaps) row.scalars.cap = {};
    return row;
  }

  template <typename Part>
  __device__ void pick(State&, const Row&, const Part&, int) const {}

  __device__ __forceinline__ void add(State& state, const Row& row, Fragment,
                                      Real (&values)[1][N]) const {
    apply_cap<T>(row.scalars.cap, values[0]);
    const State before = state;
    Real fresh = 0;
    state.powers.add(values[0], row.scalars.rate, [&](Real shifted, Real term) {
      fresh -= term * fmax(shifted, kLowest<Real>);
    });
    state.distance = fresh + raised(before, before.powers.rest, state.powers.row_max, row);
  }

  __device__ __forceinline__ void merge(State& state, const Row& row, const State& other) const {
    const Real row_max = fmax(state.powers.row_max, other.powers.row_max);
    state.distance = raised(state, state.powers.total(), row_max, row) +
                     raised(other, other.powers.total(), row_max, row);
    state.powers.merge(other.powers, row.scalars.rate);
  }

  __device__ __forceinline__ void close(Row& row, const State& state, bool report) const {
    const Real rate = row.scalars.rate, peak = state.powers.peak();
    const Real log_sum = state.powers.logarithm();
    const Real entropy = log_sum + state.distance * state.powers.inverse() * rate;
    if (report) {
      p.row_max[row.index] = peak, p.log_sum[row.index] = log_sum, p.entropy[row.index] = entropy;
    }
    if (p.gradient) row.slope = {p, row.index, rate, peak, log_sum, entropy};
  }

  __device__ __forceinline__ void map(const Row& row, Fragment, Real (&values)[1][N]) const {
    auto& x = values[0];
    apply_cap<T>(row.scalars.cap, x);
    Real gradient[N];
#pragma unroll
    for (int i = 0; i < N; ++i) gradient[i] = row.slope.at(x[i]);
    through_cap(row.scalars.cap, x, gradient);
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = x[i] == kFiller || row.slope.none ? 0 : gradient[i];
  }

 private:
  // The distance of terms that add up to `terms`, from a maximum that may be higher.
  static __device__ __forceinline__ Real raised(const State& state, Real terms, Real row_max,
                                                const Row& row) {
    const Real rise = row_max - state.powers.row_max, factor = quick_exp(-rise, row.scalars.rate);
    return factor == 0 ? 0 : factor * state.distance + factor * terms * rise;
  }
};

template <typename T>
__global__ void pick_kernel(const __grid_constant__ Problem<T> p, int64_t rows, int classes,
                            bool narrows) {
  using Real = Compute<T>;
  const int64_t at = thread_index(), row = at / p.count;
  if (row >= rows) return;
  const auto [rate, cap] = *p.scalars.of(row);
  Real x[] = {p.picked[at]};
  apply_cap<T>(cap, x);
  const bool masked = x[0] == -kInfinity<Real>;
  if (!p.gradient) {
    const Real shifted = masked ? x[0] : (x[0] - p.row_max[row]) * rate;
    p.log_probs[at] = shifted - p.log_sum[row];
    return;
  }

  // The first of equal picks adds up their cotangents.
  const int index = p.indices[at];
  if (masked || index < 0 || index >= classes) return;
  if (at > row * p.count && p.indices[at - 1] == index) return;
  const Slope<T> slope(p, row, rate, p.row_max[row], p.log_sum[row], p.entropy[row]);
  Real own = 0;
  for (int64_t same = at; same < (row + 1) * p.count && p.indices[same] == index; ++same) {
    own += p.d_log_probs[same];
  }
  Real gradient[] = {slope.at(x[0]) + own * rate};
  through_cap(cap, x, gradient);
  if (slope.none) return;
  const int64_t place = row * classes + index;
  if (narrows) {
    reinterpret_cast<__nv_bfloat16*>(p.gradient)[place] = __nv_bfloat16(gradient[0]);
  } else {
    p.gradient[place] = T(gradient[0]);
  }
}

}  // namespace

template <typename T>
void log_probs(const Rows& rows, const Problem<T>& p, cudaStream_t stream) {
  dispatch_cap<T>(p.caps, [&](auto caps) {
    run_long_rows(Program<T, decltype(caps)::value>{p}, rows, stream);
  });
  launch_over(pick_kernel<T>, rows.outer * p.count, stream, p, rows.outer,
              static_cast<int>(rows.classes), rows.narrows);
}

#define INSTANTIATE(T) template void log_probs(const Rows&, const Problem<T>&, cudaStream_t);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace jax_ops::picks
