// Cross entropy, its gradient or both, as a program for rows.cuh.

#include "common/rows.cuh"
#include "cross_entropy/cross_entropy.h"

namespace jax_ops::loss {
namespace {

// Sums of t and of t * (row_max - x). Relative to the maximum, large logits cost no accuracy.
template <typename Real>
struct Weighted {
  Real target_sum = 0, distance = 0;

  __device__ __forceinline__ void raise(Real rise) {
    if (target_sum != 0) distance += target_sum * rise;
  }
  __device__ __forceinline__ void merge(Real rise, Weighted other, Real other_rise) {
    raise(rise), other.raise(other_rise);
    target_sum += other.target_sum, distance += other.distance;
  }
  // A masked class is infinitely far from the maximum, and its target takes no part in the
  // gradient.
  __device__ __forceinline__ void add(Real t, Real x, Real row_max) {
    if (t == 0) return;
    distance += t * (row_max - x);
    if (x != -kInfinity<Real>) target_sum += t;
  }
};

// The first largest class, where NaN is the largest of all.
template <typename Real>
struct Best {
  Real value = -kInfinity<Real>;
  int index = 0;

  __device__ __forceinline__ void merge(Best other) {
    const bool tie = other.value == value || (isnan(other.value) && isnan(value));
    if (tie ? other.index < index : !(other.value <= value) && !isnan(value)) *this = other;
  }
};

// Probabilities, smoothing, a cap and predictions take more registers, and so their own kernel.
template <typename T, bool kGeneral>
struct Sums {
  ExpSum<T> powers;
  Compute<T> picked = 0;  // The label's logit.

  __device__ __forceinline__ void merge(const Sums& other) {
    powers.merge(other.powers);
    picked += other.picked;
  }
};

template <typename T>
struct Sums<T, true> : Sums<T, false> {
  Weighted<Compute<T>> given, uniform;
  Best<Compute<T>> best;
  int unmasked = 0;

  __device__ __forceinline__ void merge(const Sums& other) {
    const auto row_max = fmax(this->powers.row_max, other.powers.row_max);
    given.merge(row_max - this->powers.row_max, other.given, row_max - other.powers.row_max);
    uniform.merge(row_max - this->powers.row_max, other.uniform, row_max - other.powers.row_max);
    best.merge(other.best);
    unmasked += other.unmasked;
    Sums<T, false>::merge(other);
  }
};

template <typename Element, bool kGeneral>
struct Program {
  using T = Element;
  using Real = Compute<T>;
  using State = Sums<T, kGeneral>;
  static constexpr int N = kPack<T>, kInputs = 1, kBlocks = kGeneral || sizeof(T) == 8 ? 2 : 4;
  static constexpr Real kFiller = -kInfinity<Real>;

  struct Row {
    int64_t index, offset;
    const Real* class_weights;
    int label, limit;
    Real weight, cotangent;
    // After `close`, a class has the gradient exp(x - row_max) * per_power, less at_label if it is
    // the label, less its weight times (per_given * p + even).
    Real row_max, per_power, at_label, per_given, even;
    bool no_gradient;
  };

  Problem<T> p;
  int64_t inner;
  int classes;
  bool unmapped;
  bool extras;  // Whether options beyond labels and weights are in use. Short rows feel each test.
  Real per_class;  // Scales the uniform sums, which could otherwise overflow.
  Real per_cap;

  __device__ const T* input(int) const { return p.logits; }
  JAX_OPS_INLINE T* output() const { return p.gradient; }

  __device__ __forceinline__ Row open(int64_t index, int64_t offset) const {
    Row row{index,   offset, nullptr, !kGeneral || p.labels ? __ldg(p.labels + index) : -1,
            classes, 1,      1};
    if (p.weights) row.weight = __ldg(p.weights + index);
    const Real* cotangent = p.d_loss ? p.d_loss + index : p.scale.data;
    if (kGeneral || extras) {
      const int64_t vmap_index = unmapped ? 0 : index / p.vmap_rows;
      row.class_weights = p.class_weights[vmap_index];
      if (p.limit.data) row.limit = __ldg(p.limit[vmap_index]);
      if (p.scale.data) cotangent = p.scale[vmap_index];
    }
    if (cotangent) row.cotangent = __ldg(cotangent);
    return row;
  }

  __device__ __forceinline__ void pick(State& state, const Row& row, const Tile<T>& tile,
                                       int r) const {
    if (row.label < tile.first_class || row.label - tile.first_class >= tile.classes) return;
    state.picked = row.label < row.limit ? capped(tile.read(r, row.label)) : kFiller;
  }

  __device__ __forceinline__ void add(State& state, const Row& row, Fragment fragment,
                                      Real (&values)[1][N]) const {
    auto& x = values[0];
    if constexpr (kGeneral) {
      // Classes come in order, so only a larger one can win.
      for (int i = 0; p.prediction && i < N; ++i) {
        if (!(x[i] <= state.best.value) && !isnan(state.best.value))
          state.best = {x[i], fragment.index(i)};
      }
    }
    if (kGeneral && p.softcap != 0) {
      for (Real& value : x) value = capped(value);
    }
    const Real before = state.powers.row_max;
    state.powers.add(x);
    if constexpr (kGeneral) {
      const Real row_max = state.powers.row_max;
      if (p.smoothing != 0) {
        state.uniform.raise(row_max - before);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const bool unmasked = x[i] != kFiller;
          state.unmasked += unmasked;
          state.uniform.add(unmasked ? per_class * class_weight(row, fragment.index(i)) : 0, x[i],
                            row_max);
        }
      }
      if (!p.labels) {
        Real targets[N];
        given(row, fragment, targets);
        state.given.raise(row_max - before);
#pragma unroll
        for (int i = 0; i < N; ++i) state.given.add((1 - p.smoothing) * targets[i], x[i], row_max);
      }
    }
  }

  __device__ __forceinline__ void close(Row& row, const State& state, bool report) const {
    kGeneral || extras ? close_with<true>(row, state, report)
                       : close_with<false>(row, state, report);
  }

  template <bool kExtras>
  __device__ __forceinline__ void close_with(Row& row, const State& state, bool report) const {
    const bool shard = kExtras && p.shard, z_loss = kExtras && p.z_loss != 0;
    const bool labelled = 0 <= row.label && row.label < classes;
    const bool checks_label = (!kGeneral || p.labels) && !shard;
    const bool ignored = row.weight == 0 || (checks_label && row.label == p.ignore_index);
    const bool bad = checks_label && !labelled;
    const Real row_max = state.powers.row_max, log_sum = state.powers.logarithm();
    const Real peak = state.powers.empty() ? kFiller : row_max;

    Weighted<Real> total;
    Real at_label = labelled;
    if (kExtras && labelled) at_label = (1 - p.smoothing) * class_weight(row, row.label);
    total.add(at_label, state.picked, row_max);
    Real even = 0;
    if constexpr (kGeneral) {
      const Real unmasked = p.unmasked ? p.unmasked[row.index] : state.unmasked;
      if (unmasked != 0) even = p.smoothing / unmasked;
      total.target_sum += state.given.target_sum + even / per_class * state.uniform.target_sum;
      total.distance += state.given.distance + even / per_class * state.uniform.distance;
    }

    const Real weight = shard ? 1 : row.weight, logsumexp = peak + log_sum;
    if (report && p.loss) {
      Real loss = total.distance + total.target_sum * log_sum;
      if (z_loss) loss += p.z_loss * logsumexp * logsumexp;
      p.loss[row.index] = shard ? loss : ignored ? 0 : bad ? kNan<Real> : weight * loss;
    }
    if (kExtras && report && p.row_max) {
      p.log_sum[row.index] = log_sum, p.target_sum[row.index] = total.target_sum,
      p.row_max[row.index] = peak;
    }
    if constexpr (kGeneral) {
      if (report && p.prediction) p.prediction[row.index] = state.best.index;
    }
    if (!p.gradient) return;

    const Real g = row.cotangent * weight;
    Real to_log_sum = g * total.target_sum;
    if (z_loss) to_log_sum += g * 2 * p.z_loss * logsumexp;
    if (kExtras && p.d_log_sum) to_log_sum += p.d_log_sum[row.index];
    row.row_max = row_max, row.per_power = to_log_sum * state.powers.inverse();
    row.at_label = g * at_label, row.per_given = g * (1 - p.smoothing), row.even = g * even;
    row.no_gradient = ignored || bad;
  }

  __device__ __forceinline__ void map(const Row& row, Fragment fragment,
                                      Real (&values)[1][N]) const {
    auto& x = values[0];
    if (row.no_gradient) {
      for (Real& value : x) value = 0;
      return;
    }
    if (kGeneral && p.softcap != 0) {
      for (Real& value : x) value = capped(value);
    }
    Real gradient[N];
#pragma unroll
    for (int i = 0; i < N; ++i) gradient[i] = exp_for<T>(x[i] - row.row_max) * row.per_power;
    const unsigned label = static_cast<unsigned>(row.label) - fragment.first;
    // Without a NaN factor, a masked class has the gradient 0 already.
    if (!kGeneral && fragment.step == 1 && label >= N && isfinite(row.per_power)) {
      for (int i = 0; i < N; ++i) x[i] = gradient[i];
      return;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (label == i * fragment.step) gradient[i] -= row.at_label;
    }
    if constexpr (kGeneral) {
      if (p.smoothing != 0) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          if (x[i] != kFiller) gradient[i] -= row.even * class_weight(row, fragment.index(i));
        }
      }
      if (!p.labels) {
        Real targets[N];
        given(row, fragment, targets);
#pragma unroll
        for (int i = 0; i < N; ++i) gradient[i] -= row.per_given * targets[i];
      }
    }
    if (kGeneral && p.softcap != 0) {
#pragma unroll
      for (int i = 0; i < N; ++i)
        gradient[i] *= (p.softcap - x[i]) * per_cap * (1 + x[i] * per_cap);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = x[i] == kFiller ? 0 : gradient[i];
  }

 private:
  __device__ __forceinline__ Real capped(Real x) const {
    return !kGeneral || p.softcap == 0 || x == kFiller ? x : p.softcap * tanh(x * per_cap);
  }

  __device__ __forceinline__ Real class_weight(const Row& row, int index) const {
    return p.class_weights.data ? __ldg(row.class_weights + index) : 1;
  }

  // The probabilities, times their class weights.
  __device__ __forceinline__ void given(const Row& row, Fragment fragment,
                                        Real (&targets)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int64_t at = row.offset + fragment.index(i) * inner;
      targets[i] = !fragment.holds(i) ? 0
                   : p.probabilities  ? __ldg(p.probabilities + at)
                                      : Real(__ldg(p.narrow_probabilities + at));
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (fragment.holds(i)) targets[i] *= class_weight(row, fragment.index(i));
    }
  }
};

template <bool kGeneral, typename T>
void run(const Rows& rows, const Problem<T>& p, cudaStream_t stream) {
  using Real = Compute<T>;
  const bool unmapped = p.vmap_rows == rows.outer * rows.inner;
  const bool extras = !unmapped || p.class_weights.data || p.limit.data || p.z_loss != 0 ||
                      p.shard || p.row_max || p.d_log_sum;
  const Program<T, kGeneral> program{p,
                                     rows.inner,
                                     static_cast<int>(rows.classes),
                                     unmapped,
                                     extras,
                                     std::ldexp(Real{1}, -ceil_log2(rows.classes)),
                                     p.softcap == 0 ? 0 : 1 / p.softcap};
  run_rows(program, rows, stream);
}

}  // namespace

template <typename T>
void cross_entropy(const Rows& rows, const Problem<T>& p, cudaStream_t stream) {
  if (!p.labels || p.smoothing != 0 || p.softcap != 0 || p.prediction)
    return run<true>(rows, p, stream);
  run<false>(rows, p, stream);
}

#define INSTANTIATE(T) template void cross_entropy(const Rows&, const Problem<T>&, cudaStream_t);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace jax_ops::loss
