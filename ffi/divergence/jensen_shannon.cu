// The Jensen-Shannon divergence, its gradient or both.
//
// Its terms hold the log of a mixture of the two probabilities, which no running sum can follow as
// the normalisers change. So those are given, by an earlier pass of the Kullback-Leibler kernel.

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
    Real own = 0, teachers = 0;  // The sums of q * log(q / m) and of p * log(p / m).
    Real share = 0;              // The sum of q.
  };

  Real beta, one_less_beta;

  __device__ __forceinline__ Row open(int64_t index, int64_t offset) const {
    Row row = Base::open(index, offset);
    const Normaliser<Real> given[] = {this->p.own, this->p.teachers};
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      row.row_max[slot] = fmax(__ldg(given[slot].row_max + index), kLowest<Real>);
      row.log_sum[slot] = __ldg(given[slot].log_sum + index);
    }
    return row;
  }

  __device__ __forceinline__ void add(State& state, const Row& row, Fragment,
                                      Values& values) const {
    Base::apply_caps(row, values);
    State fresh;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Class c = of(row, values[0][i], values[1][i]);
      fresh.own += c.q * c.own_log, fresh.teachers += c.p * c.teachers_log, fresh.share += c.q;
    }
    merge(state, row, fresh);
  }

  __device__ __forceinline__ void merge(State& state, const Row&, const State& other) const {
    state.own += other.own, state.teachers += other.teachers, state.share += other.share;
  }

  __device__ __forceinline__ void close(Row& row, const State& state, bool report) const {
    const Problem<T>& p = this->p;
    const Real pull = one_less_beta * state.own, spoilt = 0 * (row.log_sum[0] + row.log_sum[1]);
    if (report && p.pull) p.pull[row.index] = pull, p.share[row.index] = state.share;
    const Real g = this->finish(row, pull + beta * state.teachers + spoilt, report);
    row.first = g * one_less_beta;
    // A shard's normaliser is an operand, with a gradient of its own.
    row.second = spoilt + (p.d_total ? __ldg(p.d_total + row.index) * row.rate : -g * pull);
  }

  __device__ __forceinline__ void map(const Row& row, Fragment, Values& values) const {
    Base::apply_caps(row, values);
    Real gradient[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Class c = of(row, values[0][i], values[1][i]);
      gradient[i] = c.q * row.second + c.q * c.own_log * row.first;
    }
    Base::template store<0>(row, gradient, values);
  }

 private:
  struct Class {
    Real q, p, own_log, teachers_log;  // The last two are log(q / m) and log(p / m), and finite.
  };

  // All is relative to the larger probability, so equal ones give 0 and small ones stay finite.
  __device__ __forceinline__ Class of(const Row& row, Real x, Real t) const {
    const Real log_q = fmax((x - row.row_max[0]) * row.rate - row.log_sum[0], kLowest<Real>);
    const Real log_p = fmax((t - row.row_max[1]) * row.rate - row.log_sum[1], kLowest<Real>);
    const Real log_high = fmax(log_q, log_p), own = log_q - log_high, teachers = log_p - log_high;
    const Real high = exp_for<T>(log_high), ratio = exp_for<T>(own + teachers);
    const Real q = own < 0 ? ratio : 1, p = own < 0 ? 1 : ratio;
    const Real mixture = one_less_beta * q + beta * p;
    Real log_m;
    if constexpr (sizeof(T) == 2) {
      log_m = __logf(mixture);
    } else {
      log_m = log(mixture);
    }
    return {high * q, high * p, own - log_m, teachers - log_m};
  }
};

}  // namespace

template <typename T>
void jensen_shannon(const Rows& rows, const Problem<T>& p, double beta, cudaStream_t stream) {
  using Real = Compute<T>;
  // The smaller part is rounded first, so that it keeps its digits and the two add up to 1.
  const Real smaller = std::min(beta, 1 - beta), larger = 1 - smaller;
  const Real teachers = beta < 0.5 ? smaller : larger, own = beta < 0.5 ? larger : smaller;
  dispatch_cap<T>(p.caps, [&](auto caps) {
    run_long_rows(Program<T, decltype(caps)::value>{{p, 0}, teachers, own}, rows, stream);
  });
}

#define INSTANTIATE(T) \
  template void jensen_shannon(const Rows&, const Problem<T>&, double, cudaStream_t);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace jax_ops::distil
