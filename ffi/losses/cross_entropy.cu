// Cross entropy, its gradient or both, as a program for rows.cuh.

#include "common/rows.cuh"
#include "losses/losses.h"

namespace jax_ops::losses {
namespace {

// Sums of t and of t * (top - x). Relative to the top, large logits cost no accuracy.
template <typename Real>
struct Weighted {
  Real mass = 0, gap = 0;

  __device__ __forceinline__ void raise(Real rise) {
    if (mass != 0) gap += mass * rise;
  }
  __device__ __forceinline__ void merge(Real rise, Weighted other, Real other_rise) {
    raise(rise), other.raise(other_rise);
    mass += other.mass, gap += other.gap;
  }
  // A masked class is infinitely far from the top, and its mass takes no part in the gradient.
  __device__ __forceinline__ void add(Real t, Real x, Real top) {
    if (t == 0) return;
    gap += t * (top - x);
    if (x != -kInfinity<Real>) mass += t;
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
template <typename T, bool kRich>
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
    const auto top = fmax(this->powers.top, other.powers.top);
    given.merge(top - this->powers.top, other.given, top - other.powers.top);
    uniform.merge(top - this->powers.top, other.uniform, top - other.powers.top);
    best.merge(other.best);
    unmasked += other.unmasked;
    Sums<T, false>::merge(other);
  }
};

template <typename Element, bool kRich>
struct Program {
  using T = Element;
  using Real = Compute<T>;
  using State = Sums<T, kRich>;
  static constexpr int N = kPack<T>, kInputs = 1, kBlocks = kRich || sizeof(T) == 8 ? 2 : 4;
  static constexpr Real kFiller = -kInfinity<Real>;

  struct Row {
    int64_t index, offset;
    const Real* class_weights;
    int label, limit;
    Real weight, cotangent;
    // After `close`, a class has the gradient exp(x - top) * per_power, less at_label if it is the
    // label, less its weight times (per_given * p + even).
    Real top, per_power, at_label, per_given, even;
    bool dead;
  };

  CrossEntropy<T> p;
  int64_t inner;
  int classes;
  bool one_group;
  bool extras;  // Whether options beyond labels and weights are in use. Short rows feel each test.
  Real per_class;  // Scales the uniform sums, which could otherwise overflow.
  Real per_cap;

  __device__ const T* input(int) const { return p.logits; }
  JAX_OPS_INLINE T* output() const { return p.gradient; }

  __device__ __forceinline__ Row open(int64_t index, int64_t offset) const {
    Row row{index,   offset, nullptr, !kRich || p.labels ? __ldg(p.labels + index) : -1,
            classes, 1,      1};
    if (p.weights) row.weight = __ldg(p.weights + index);
    const Real* cotangent = p.d_loss ? p.d_loss + index : p.scale.data;
    if (kRich || extras) {
      const int64_t group = one_group ? 0 : index / p.group_rows;
      row.class_weights = p.class_weights[group];
      if (p.limit.data) row.limit = __ldg(p.limit[group]);
      if (p.scale.data) cotangent = p.scale[group];
    }
    if (cotangent) row.cotangent = __ldg(cotangent);
    return row;
  }

  __device__ __forceinline__ void pick(State& state, const Row& row, const Tile<T>& tile,
                                       int r) const {
    if (row.label < tile.first_class || row.label - tile.first_class >= tile.classes) return;
    state.picked = row.label < row.limit ? capped(tile.read(r, row.label)) : kFiller;
  }

  __device__ __forceinline__ void add(State& state, const Row& row, Batch batch,
                                      Real (&values)[1][N]) const {
    auto& x = values[0];
    if constexpr (kRich) {
      // Classes come in order, so only a larger one can win.
      for (int i = 0; p.prediction && i < N; ++i) {
        if (!(x[i] <= state.best.value) && !isnan(state.best.value))
          state.best = {x[i], batch.index(i)};
      }
    }
    if (kRich && p.softcap != 0) {
      for (Real& value : x) value = capped(value);
    }
    const Real before = state.powers.top;
    state.powers.add(x);
    if constexpr (kRich) {
      const Real top = state.powers.top;
      if (p.smoothing != 0) {
        state.uniform.raise(top - before);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const bool unmasked = x[i] != kFiller;
          state.unmasked += unmasked;
          state.uniform.add(unmasked ? per_class * class_weight(row, batch.index(i)) : 0, x[i],
                            top);
        }
      }
      if (!p.labels) {
        Real targets[N];
        given(row, batch, targets);
        state.given.raise(top - before);
#pragma unroll
        for (int i = 0; i < N; ++i) state.given.add((1 - p.smoothing) * targets[i], x[i], top);
      }
    }
  }

  __device__ __forceinline__ void close(Row& row, const State& state, bool report) const {
    kRich || extras ? close_with<true>(row, state, report) : close_with<false>(row, state, report);
  }

  template <bool kExtras>
  __device__ __forceinline__ void close_with(Row& row, const State& state, bool report) const {
    const bool shard = kExtras && p.shard, z_loss = kExtras && p.z_loss != 0;
    const bool labelled = 0 <= row.label && row.label < classes;
    const bool judged = (!kRich || p.labels) && !shard;
    const bool silent = row.weight == 0 || (judged && row.label == p.ignore_index);
    const bool bad = judged && !labelled;
    const Real top = state.powers.top, log_sum = state.powers.logarithm();
    const Real peak = state.powers.sum == 0 ? kFiller : top;

    Weighted<Real> total;
    Real at_label = labelled;
    if (kExtras && labelled) at_label = (1 - p.smoothing) * class_weight(row, row.label);
    total.add(at_label, state.picked, top);
    Real even = 0;
    if constexpr (kRich) {
      const Real unmasked = p.unmasked ? p.unmasked[row.index] : state.unmasked;
      if (unmasked != 0) even = p.smoothing / unmasked;
      total.mass += state.given.mass + even / per_class * state.uniform.mass;
      total.gap += state.given.gap + even / per_class * state.uniform.gap;
    }

    const Real weight = shard ? 1 : row.weight, logsumexp = peak + log_sum;
    if (report && p.loss) {
      Real loss = total.gap + total.mass * log_sum;
      if (z_loss) loss += p.z_loss * logsumexp * logsumexp;
      p.loss[row.index] = shard ? loss : silent ? 0 : bad ? kNan<Real> : weight * loss;
    }
    if (kExtras && report && p.top) {
      p.log_sum[row.index] = log_sum, p.mass[row.index] = total.mass, p.top[row.index] = peak;
    }
    if constexpr (kRich) {
      if (report && p.prediction) p.prediction[row.index] = state.best.index;
    }
    if (!p.gradient) return;

    const Real g = row.cotangent * weight;
    Real to_log_sum = g * total.mass;
    if (z_loss) to_log_sum += g * 2 * p.z_loss * logsumexp;
    if (kExtras && p.d_log_sum) to_log_sum += p.d_log_sum[row.index];
    row.top = top, row.per_power = to_log_sum * state.powers.inverse();
    row.at_label = g * at_label, row.per_given = g * (1 - p.smoothing), row.even = g * even;
    row.dead = silent || bad;
  }

  __device__ __forceinline__ void map(const Row& row, Batch batch, Real (&values)[1][N]) const {
    auto& x = values[0];
    if (row.dead) {
      for (Real& value : x) value = 0;
      return;
    }
    if (kRich && p.softcap != 0) {
      for (Real& value : x) value = capped(value);
    }
    Real gradient[N];
#pragma unroll
    for (int i = 0; i < N; ++i) gradient[i] = exp_for<T>(x[i] - row.top) * row.per_power;
    const unsigned label = static_cast<unsigned>(row.label) - batch.first;
    // Without a NaN factor, a masked class has the gradient 0 already.
    if (!kRich && batch.step == 1 && label >= N && isfinite(row.per_power)) {
      for (int i = 0; i < N; ++i) x[i] = gradient[i];
      return;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (label == i * batch.step) gradient[i] -= row.at_label;
    }
    if constexpr (kRich) {
      if (p.smoothing != 0) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          if (x[i] != kFiller) gradient[i] -= row.even * class_weight(row, batch.index(i));
        }
      }
      if (!p.labels) {
        Real targets[N];
        given(row, batch, targets);
#pragma unroll
        for (int i = 0; i < N; ++i) gradient[i] -= row.per_given * targets[i];
      }
    }
    if (kRich && p.softcap != 0) {
#pragma unroll
      for (int i = 0; i < N; ++i)
        gradient[i] *= (p.softcap - x[i]) * per_cap * (1 + x[i] * per_cap);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = x[i] == kFiller ? 0 : gradient[i];
  }

 private:
  __device__ __forceinline__ Real capped(Real x) const {
    return !kRich || p.softcap == 0 || x == kFiller ? x : p.softcap * tanh(x * per_cap);
  }

  __device__ __forceinline__ Real class_weight(const Row& row, int index) const {
    return p.class_weights.data ? __ldg(row.class_weights + index) : 1;
  }

  // The probabilities, times their class weights.
  __device__ __forceinline__ void given(const Row& row, Batch batch, Real (&targets)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int64_t at = row.offset + batch.index(i) * inner;
      targets[i] = !batch.holds(i)   ? 0
                   : p.probabilities ? __ldg(p.probabilities + at)
                                     : Real(__ldg(p.narrow_probabilities + at));
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (batch.holds(i)) targets[i] *= class_weight(row, batch.index(i));
    }
  }
};

template <bool kRich, typename T>
void run(const Tiling& tiling, const CrossEntropy<T>& p, cudaStream_t stream) {
  using Real = Compute<T>;
  const bool one_group = p.group_rows == tiling.outer * tiling.inner;
  const bool extras = !one_group || p.class_weights.data || p.limit.data || p.z_loss != 0 ||
                      p.shard || p.top || p.d_log_sum;
  const Program<T, kRich> program{p,
                                  tiling.inner,
                                  static_cast<int>(tiling.classes),
                                  one_group,
                                  extras,
                                  std::ldexp(Real{1}, -ceil_log2(tiling.classes)),
                                  p.softcap == 0 ? 0 : 1 / p.softcap};
  run_rows(program, tiling, stream);
}

}  // namespace

template <typename T>
void cross_entropy(const Tiling& tiling, const CrossEntropy<T>& p, cudaStream_t stream) {
  if (!p.labels || p.smoothing != 0 || p.softcap != 0 || p.prediction)
    return run<true>(tiling, p, stream);
  run<false>(tiling, p, stream);
}

#define INSTANTIATE(T) \
  template void cross_entropy(const Tiling&, const CrossEntropy<T>&, cudaStream_t);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace jax_ops::losses
