// KL(a, b) = sum(a * log(a / b)), its gradient or both, in one pass over both rows of logits.
//
// `a` is in slot 0: the teacher, or in the reverse divergence the student. With x and y the two
// logits less their rows' maxima, the divergence is the mean under `a` of the *gap* (x - y) * rate,
// less the log of a's sum, plus the log of b's. The sum of gaps follows the maxima as they rise.

#include "divergence/pair.cuh"

namespace jax_ops::distil {
namespace {

template <typename T, bool kCaps, typename Base = Pair<T, kCaps>>
struct Program : Base {
  using Real = Compute<T>;
  using Row = typename Base::Row;
  using Values = typename Base::Values;
  static constexpr int N = Base::N;

  struct State {
    ExpSum<T> a, b;
    Real gaps = 0;    // The finite ones, each times a's term.
    Real widest = 0;  // Infinite if b masks a class and a does not, however small its term.
  };

  __device__ __forceinline__ void add(State& state, const Row& row, Fragment,
                                      Values& values) const {
    Base::apply_caps(row, values);
    const State before = state;
    state.a.add(values[0], row.rate), state.b.add(values[1], row.rate);
    Real fresh = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Real x = values[0][i] - state.a.row_max, gap = x - (values[1][i] - state.b.row_max);
      const Real term = quick_exp(x, row.rate);
      state.widest = fmax(state.widest, gap);
      if (isfinite(gap)) fresh += term * gap;
    }
    state.gaps = fresh + raised(before, state, row.rate);
  }

  __device__ __forceinline__ void merge(State& state, const Row& row, const State& other) const {
    const State before = state;
    state.a.merge(other.a, row.rate), state.b.merge(other.b, row.rate);
    state.gaps = raised(before, state, row.rate) + raised(other, state, row.rate);
    state.widest = fmax(state.widest, other.widest);
  }

  __device__ __forceinline__ void close(Row& row, const State& state, bool report) const {
    const Problem<T>& p = this->p;
    const bool reverse = this->student == 0;
    const Real log_a = state.a.logarithm(), log_b = state.b.logarithm();
    const Real mean_gap = state.gaps * state.a.inverse();
    Real loss = mean_gap * row.rate + (log_b - log_a);
    if (!isnan(log_a + log_b)) {
      loss = state.a.empty() ? 0 : isinf(state.widest) ? kInfinity<Real> : loss;
    }
    if (report && p.own.row_max) {
      const Normaliser<Real> a = reverse ? p.own : p.teachers, b = reverse ? p.teachers : p.own;
      a.row_max[row.index] = state.a.peak(), a.log_sum[row.index] = log_a;
      b.row_max[row.index] = state.b.peak(), b.log_sum[row.index] = log_b;
    }

    const Real g = this->finish(row, loss, report);
    const Real to_log_sum = p.d_total ? __ldg(p.d_total + row.index) * row.rate : 0;
    const Real of_a = state.a.inverse(), of_b = state.b.inverse();
    row.row_max[0] = state.a.row_max, row.row_max[1] = state.b.row_max;
    if (reverse) {  // a * (g * (gap - mean_gap) * rate + to_log_sum)
      row.first = g * row.rate * of_a;
      row.second = to_log_sum * of_a - (g == 0 ? 0 : row.first * mean_gap);
    } else {  // g * (b - a) + to_log_sum * b
      row.first = g * of_a, row.second = ((state.a.empty() ? 0 : g) + to_log_sum) * of_b;
    }
    if (isnan(loss)) row.second = loss;
  }

  __device__ __forceinline__ void map(const Row& row, Fragment, Values& values) const {
    Base::apply_caps(row, values);
    Real a[N], gradient[N];
#pragma unroll
    for (int i = 0; i < N; ++i) a[i] = exp_for<T>(values[0][i] - row.row_max[0], row.rate);
    if (this->student == 0) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Real gap = (values[0][i] - row.row_max[0]) - (values[1][i] - row.row_max[1]);
        gradient[i] = a[i] * row.second + (isfinite(gap) ? a[i] * gap * row.first : 0);
      }
      Base::template store<0>(row, gradient, values);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Real b = exp_for<T>(values[1][i] - row.row_max[1], row.rate);
        gradient[i] = b * row.second - a[i] * row.first;
      }
      Base::template store<1>(row, gradient, values);
    }
  }

 private:
  // The gaps of `part`, measured from the maxima of `whole`.
  static __device__ __forceinline__ Real raised(const State& part, const State& whole, Real rate) {
    const Real rise = whole.a.row_max - part.a.row_max, factor = quick_exp(-rise, rate);
    const Real terms = factor * part.a.total();
    return terms == 0 ? 0
                      : factor * part.gaps + terms * ((whole.b.row_max - part.b.row_max) - rise);
  }
};

}  // namespace

template <typename T>
void kullback_leibler(const Rows& rows, const Problem<T>& p, bool reverse, cudaStream_t stream) {
  dispatch_cap<T>(p.caps, [&](auto caps) {
    run_long_rows(Program<T, decltype(caps)::value>{{p, reverse ? 0 : 1}}, rows, stream);
  });
}

#define INSTANTIATE(T) \
  template void kullback_leibler(const Rows&, const Problem<T>&, bool, cudaStream_t);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace jax_ops::distil
