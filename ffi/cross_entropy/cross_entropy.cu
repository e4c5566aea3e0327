// Cross entropy, its gradient or both, as a program for rows.cuh.

#include "common/cap.cuh"
#include "common/long_rows.cuh"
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

  // Classes come in order, so only a larger one can win.
  template <int N>
  __device__ __forceinline__ void add(Fragment fragment, const Real (&x)[N]) {
    Real top = x[0];
#pragma unroll
    for (int i = 1; i < N; ++i) top = max_or_nan(top, x[i]);
    if (top <= value || isnan(value)) return;
    int place = N - 1;
#pragma unroll
    for (int i = N - 2; i >= 0; --i) place = x[i] == top || isnan(x[i]) ? i : place;
    value = top, index = fragment.index(place);
  }

  __device__ __forceinline__ void merge(Best other) {
    const bool tie = other.value == value || (isnan(other.value) && isnan(value));
    if (tie ? other.index < index : !(other.value <= value) && !isnan(value)) *this = other;
  }
};

// Options take registers even while they are off, so there are three kernels, each of which can do
// all that the one before it can. Within one, an option that is off costs a branch for each pack.
enum Level {
  kPlain,    // Labels, weights, class weights, a limit and a z-loss.
  kScalars,  // A temperature, a cap, smoothing and predictions.
  kArrays,   // What reads a further value for each class: probabilities, flags, smoothed weights.
};

template <typename T, Level kLevel>
struct Sums {
  ExpSum<T> powers;
  Compute<T> picked = 0;  // The label's logit.
};

template <typename T>
struct Sums<T, kScalars> : Sums<T, kPlain> {
  Weighted<Compute<T>> uniform;
  Best<Compute<T>> best;
  int unmasked = 0;
};

template <typename T>
struct Sums<T, kArrays> : Sums<T, kScalars> {
  Weighted<Compute<T>> given;
};

template <typename Element, Level kLevel, bool kCaps>
struct Program {
  using T = Element;
  using Real = Compute<T>;
  using State = Sums<T, kLevel>;
  static constexpr bool kGeneral = kLevel != kPlain, kGathers = kLevel == kArrays;
  static constexpr int N = kPack<T>, kInputs = 1, kBlocks = sizeof(T) == 8 ? 2 : kGeneral ? 3 : 4;
  static constexpr Real kFiller = -kInfinity<Real>;
  static constexpr bool kNarrows = true;

  struct Row {
    int64_t index, offset;
    int label, limit;
    Real weight, cotangent;
    Scalars<Real> scalars;
    // After `close`, a class has the gradient exp((x - row_max) * rate) * per_power, less at_label
    // if it is the label, less its weight times (per_given * p + even).
    Real row_max, per_power, at_label, per_given, even;
    bool no_gradient;
    bool uniform;  // Beside the label, that is all: no class needs a test, or a value of its own.
  };

  Problem<T> p;
  int64_t inner;
  int classes;
  bool extras;  // Whether options beyond labels and weights are in use. Short rows feel each test.
  Real per_class;  // Scales the uniform sums, which could otherwise overflow.

  JAX_OPS_INLINE const T* input(int) const { return p.logits; }
  JAX_OPS_INLINE T* output() const { return p.gradient; }

  __device__ __forceinline__ Row open(int64_t index, int64_t offset) const {
    Row row{index, offset, !kGathers || p.labels ? __ldg(p.labels + index) : -1, classes, 1,
            1,     {1}};
    if (p.weights) row.weight = __ldg(p.weights + index);
    const Real* cotangent = p.d_loss ? p.d_loss + index : p.scale.data;
    if (kGeneral || extras) {
      if (p.limit.data) row.limit = __ldg(p.limit.of(index));
      if (p.scale.data) cotangent = p.scale.of(index);
      if (kGeneral && p.scalars.data) row.scalars = *p.scalars.of(index);
      if (!kGeneral && p.scalars.data) row.scalars.z_loss = p.scalars.of(index)->z_loss;
    }
    if (!kCaps) row.scalars.cap = {};
    if (cotangent) row.cotangent = __ldg(cotangent);
    return row;
  }

  template <typename Part>
  __device__ __forceinline__ void pick(State& state, const Row& row, const Part& tile,
                                       int r) const {
    if (row.label < tile.first_class || row.label - tile.first_class >= tile.classes) return;
    Real x[] = {row.label < row.limit ? tile.read(r, row.label) : kFiller};
    if constexpr (kGeneral) {
      mask(row, {row.label, 1, row.label, 1}, x);
      apply_cap<T>(row.scalars.cap, x);
    }
    state.picked = x[0];
  }

  __device__ __forceinline__ void add(State& state, const Row& row, Fragment fragment,
                                      Real (&values)[1][N]) const {
    auto& x = values[0];
    if constexpr (kGeneral) {
      mask(row, fragment, x);
      if (p.prediction) state.best.add(fragment, x);
      apply_cap<T>(row.scalars.cap, x);
    }
    const Real before = state.powers.row_max, smoothing = row.scalars.smoothing;
    state.powers.add(x, row.scalars.rate);
    if constexpr (kGeneral) {
      if (smoothing != 0) {
        state.uniform.raise(state.powers.row_max - before);
        add_uniform(state, row, fragment, x);
      }
    }
    if constexpr (kGathers) {
      if (p.labels) return;
      const Real row_max = state.powers.row_max;
      Real targets[N];
      given(row, fragment, targets);
      state.given.raise(row_max - before);
#pragma unroll
      for (int i = 0; i < N; ++i) state.given.add((1 - smoothing) * targets[i], x[i], row_max);
    }
  }

  __device__ __forceinline__ void merge(State& state, const Row& row, const State& other) const {
    if constexpr (kGeneral) {
      const Real row_max = fmax(state.powers.row_max, other.powers.row_max);
      const Real rise = row_max - state.powers.row_max, other_rise = row_max - other.powers.row_max;
      if constexpr (kGathers) state.given.merge(rise, other.given, other_rise);
      state.uniform.merge(rise, other.uniform, other_rise);
      state.best.merge(other.best);
      state.unmasked += other.unmasked;
    }
    state.powers.merge(other.powers, row.scalars.rate);
    state.picked += other.picked;
  }

  __device__ __forceinline__ void close(Row& row, const State& state, bool report) const {
    kGeneral || extras ? close_with<true>(row, state, report)
                       : close_with<false>(row, state, report);
  }

  template <bool kExtras>
  __device__ __forceinline__ void close_with(Row& row, const State& state, bool report) const {
    const auto [rate, cap, smoothing, z_loss] = row.scalars;
    const bool shard = kExtras && p.shard, has_z_loss = kExtras && z_loss != 0;
    const bool labelled = 0 <= row.label && row.label < classes;
    const bool checks_label = (!kGathers || p.labels) && !shard;
    const bool ignored = row.weight == 0 || (checks_label && row.label == p.ignore_index);
    const bool bad = checks_label && !labelled;
    const Real row_max = state.powers.row_max, log_sum = state.powers.logarithm();
    const Real peak = state.powers.peak();

    Weighted<Real> total;
    Real at_label = labelled;
    if (kExtras && labelled) {
      at_label = 1 - smoothing;
      if (p.class_weights.data) at_label *= __ldg(p.class_weights.of(row.index) + row.label);
    }
    total.add(at_label, state.picked, row_max);
    Real even = 0;
    if constexpr (kGeneral) {
      const Real unmasked = p.unmasked ? p.unmasked[row.index] : state.unmasked;
      if (unmasked != 0) even = smoothing / unmasked;
      total.target_sum += even / per_class * state.uniform.target_sum;
      total.distance += even / per_class * state.uniform.distance;
    }
    if constexpr (kGathers) total.merge(0, state.given, 0);

    const Real weight = shard ? 1 : row.weight, logsumexp = peak * rate + log_sum;
    if (report && p.loss) {
      Real loss = total.distance * rate + total.target_sum * log_sum;
      if (has_z_loss) loss += z_loss * logsumexp * logsumexp;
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

    const Real g = row.cotangent * weight * rate;
    Real to_log_sum = g * total.target_sum;
    if (has_z_loss) to_log_sum += g * 2 * z_loss * logsumexp;
    if (kExtras && p.d_log_sum) to_log_sum += p.d_log_sum[row.index] * rate;
    row.row_max = row_max, row.per_power = to_log_sum * state.powers.inverse();
    row.at_label = g * at_label, row.per_given = g * (1 - smoothing), row.even = g * even;
    row.no_gradient = ignored || bad;
    // Without a NaN factor or smoothing, a masked class has the gradient 0 by itself.
    row.uniform = !kGathers && !row.no_gradient && isfinite(row.per_power);
    if constexpr (kGeneral) {
      row.uniform &= cap.bound == 0 && (row.even == 0 || state.unmasked == classes);
    }
  }

  __device__ __forceinline__ void map(const Row& row, Fragment fragment,
                                      Real (&values)[1][N]) const {
    auto& x = values[0];
    const unsigned label = static_cast<unsigned>(row.label) - fragment.first;
    const bool elsewhere = fragment.step == 1 && label >= N;
    if (row.no_gradient) {
      for (Real& value : x) value = 0;
      return;
    }
    if constexpr (kGeneral) {
      mask(row, fragment, x);
      apply_cap<T>(row.scalars.cap, x);
    }
    const bool varies =
        kGathers && (!p.labels || (p.class_weights.data && row.scalars.smoothing != 0));
    const Real even = kGeneral && !varies ? row.even : 0;
    Real gradient[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      gradient[i] = exp_for<T>(x[i] - row.row_max, row.scalars.rate) * row.per_power - even;
    }
    // Short rows put lanes on both sides of this test, so the exponentials come before it.
    if (row.uniform && elsewhere) {
      for (int i = 0; i < N; ++i) x[i] = gradient[i];
      return;
    }
    if (!kGeneral || !elsewhere) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (label == i * fragment.step) gradient[i] -= row.at_label;
      }
    }
    if (varies) {
      Real targets[N] = {}, weights[N];
      if (!p.labels) given(row, fragment, targets);
      class_weights(row, fragment, weights);
#pragma unroll
      for (int i = 0; i < N; ++i) gradient[i] -= row.per_given * targets[i] + row.even * weights[i];
    }
    if constexpr (kGeneral) through_cap(row.scalars.cap, x, gradient);
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = x[i] == kFiller ? 0 : gradient[i];
  }

 private:
  template <int kCount>
  __device__ __forceinline__ void mask(const Row& row, Fragment fragment, Real (&x)[kCount]) const {
    if (!kGathers || (!p.flags && !p.class_flags.data)) return;
    bool flags[kCount];
    fragment.gather(p.flags ? p.flags + row.offset : p.class_flags.of(row.index),
                    p.flags ? inner : 1, flags);
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] = flags[i] ? x[i] : kFiller;
  }

  __device__ __forceinline__ void class_weights(const Row& row, Fragment fragment,
                                                Real (&weights)[N]) const {
    for (Real& weight : weights) weight = 1;
    if (kGathers && p.class_weights.data)
      fragment.gather(p.class_weights.of(row.index), 1, weights);
  }

  // The probabilities, times their class weights.
  __device__ __forceinline__ void given(const Row& row, Fragment fragment,
                                        Real (&targets)[N]) const {
    if (sizeof(T) > 2 || p.probabilities) {
      fragment.gather(p.probabilities + row.offset, inner, targets);
    } else {
      fragment.gather(p.narrow_probabilities + row.offset, inner, targets);
    }
    if (!p.class_weights.data) return;
    Real weights[N];
    class_weights(row, fragment, weights);
#pragma unroll
    for (int i = 0; i < N; ++i) targets[i] *= weights[i];
  }

  __device__ __forceinline__ void add_uniform(State& state, const Row& row, Fragment fragment,
                                              const Real (&x)[N]) const {
    const Real row_max = state.powers.row_max;
    Real distance = 0;
    for (Real value : x) distance += per_class * (row_max - value);
    if (isfinite(distance) && !(kGathers && p.class_weights.data)) {  // No class is masked.
      state.uniform.target_sum += N * per_class, state.uniform.distance += distance;
      state.unmasked += N;
      return;
    }
    Real weights[N];
    class_weights(row, fragment, weights);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      state.unmasked += x[i] != kFiller;
      state.uniform.add(x[i] != kFiller ? per_class * weights[i] : 0, x[i], row_max);
    }
  }
};

template <Level kLevel, bool kCaps = true, typename T>
void run(const Rows& rows, const Problem<T>& p, cudaStream_t stream) {
  const bool extras = p.scale.rows || p.class_weights.data || p.limit.data || p.scalars.data ||
                      p.shard || p.row_max || p.d_log_sum;
  const Program<T, kLevel, kCaps> program{p, rows.inner, static_cast<int>(rows.classes), extras,
                                          std::ldexp(Compute<T>{1}, -ceil_log2(rows.classes))};
  // The plain gradient has so little arithmetic that memory sets its time. Split rows read the
  // logits only once, where a long row's second pass partly misses the L2 cache.
  if (kLevel == kPlain && p.gradient) return run_rows(program, rows, stream);
  run_long_rows(program, rows, stream);
}

}  // namespace

template <typename T>
void cross_entropy(const Rows& rows, const Problem<T>& p, cudaStream_t stream) {
  const bool gathers =
      !p.labels || p.flags || p.class_flags.data || (p.smooths && p.class_weights.data);
  // Wider types spend their time on memory, so they do with fewer kernels.
  if constexpr (sizeof(T) < 8) {
    if (!gathers && !p.smooths && !p.tempers && !p.caps && !p.prediction) {
      return run<kPlain>(rows, p, stream);
    }
  }
  if constexpr (sizeof(T) < 4) {
    if (!gathers) {
      return dispatch_cap<T>(
          p.caps, [&](auto caps) { run<kScalars, decltype(caps)::value>(rows, p, stream); });
    }
  }
  run<kArrays>(rows, p, stream);
}

#define INSTANTIATE(T) template void cross_entropy(const Rows&, const Problem<T>&, cudaStream_t);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace jax_ops::loss
