// Softmax, log-softmax and their gradients, as programs for rows.cuh.
//
// On short rows, as in attention, memory runs at over 80% of an H100's peak. A compiler's kernel
// gets as far, so there is little left to gain.

#include "common/rows.cuh"
#include "softmax/softmax.h"

namespace jax_ops::softmax {
namespace {

template <typename T, int kCount>
struct Tempered : RowMap<T, kCount> {
  struct Row : RowMap<T, kCount>::Row {
    Compute<T> rate;
  };

  PerVmapIndex<Compute<T>> rate;

  __device__ Row open(int64_t index, int64_t) const {
    return {{}, rate.data ? __ldg(rate.of(index)) : 1};
  }
  template <typename State>
  __device__ void merge(State& state, const Row& row, const State& other) const {
    state.merge(other, row.rate);
  }
};

template <typename T, typename Base = Tempered<T, 1>>
struct Softmax : Base {
  using Row = typename Base::Row;
  using Values = typename Base::Values;
  using State = ExpSum<T>;
  static constexpr Compute<T> kFiller = -kInfinity<Compute<T>>;

  bool log;

  __device__ void add(State& state, const Row& row, Fragment, Values& x) const {
    state.add(x[0], row.rate);
  }
  __device__ void close(Row& row, const State& state, bool) const {
    row.row_max = state.row_max, row.factor = log ? state.logarithm() : state.inverse();
  }
  __device__ void map(const Row& row, Fragment, Values& values) const {
    if (log) {
      for (auto& x : values[0]) x = (x - row.row_max) * row.rate - row.factor;
    } else {
      for (auto& x : values[0]) x = exp_for<T>(x - row.row_max, row.rate) * row.factor;
    }
  }
};

// From the result y and its cotangent g: y * (g - sum(y * g)) * rate. Masked classes ignore their
// g.
template <typename T, typename Base = Tempered<T, 2>>
struct SoftmaxBackward : Base {
  using Row = typename Base::Row;
  using Values = typename Base::Values;
  static constexpr Compute<T> kFiller = 0;

  struct State {
    Compute<T> sum = 0;
    __device__ void merge(const State& other, Compute<T>) { sum += other.sum; }
  };

  __device__ void add(State& state, const Row&, Fragment, Values& values) const {
    const auto &y = values[0], &g = values[1];
    Compute<T> sum = 0;
    for (int i = 0; i < kPack<T>; ++i) {
      if (y[i] != 0) sum += y[i] * g[i];
    }
    state.sum += sum;
  }
  __device__ void close(Row& row, const State& state, bool) const { row.factor = state.sum; }
  __device__ void map(const Row& row, Fragment, Values& values) const {
    auto &y = values[0], &g = values[1];
    for (int i = 0; i < kPack<T>; ++i) {
      if (y[i] != 0) y[i] *= (g[i] - row.factor) * row.rate;
    }
  }
};

// From the input x: (g - softmax(x) * sum(g)) * rate. The exponential of a rounded result is too
// rough.
template <typename T, typename Base = Tempered<T, 2>>
struct LogSoftmaxBackward : Base {
  using Row = typename Base::Row;
  using Values = typename Base::Values;
  static constexpr Compute<T> kFiller = -kInfinity<Compute<T>>;

  struct State {
    ExpSum<T> powers;
    Compute<T> sum = 0;
    __device__ void merge(const State& other, Compute<T> rate) {
      powers.merge(other.powers, rate), sum += other.sum;
    }
  };

  __device__ void add(State& state, const Row& row, Fragment, Values& values) const {
    const auto &x = values[0], &g = values[1];
    state.powers.add(x, row.rate);
    Compute<T> sum = 0;
    for (int i = 0; i < kPack<T>; ++i) {
      if (x[i] != kFiller) sum += g[i];
    }
    state.sum += sum;
  }
  __device__ void close(Row& row, const State& state, bool) const {
    row.row_max = state.powers.row_max, row.factor = state.sum * state.powers.inverse();
  }
  __device__ void map(const Row& row, Fragment, Values& values) const {
    auto &x = values[0], &g = values[1];
    for (int i = 0; i < kPack<T>; ++i) {
      const auto gradient = g[i] - exp_for<T>(x[i] - row.row_max, row.rate) * row.factor;
      x[i] = x[i] == kFiller ? 0 : gradient * row.rate;
    }
  }
};

}  // namespace

template <typename T>
void forward(const Rows& rows, bool log, PerVmapIndex<Compute<T>> rate, const T* x, T* y,
             cudaStream_t stream) {
  run_rows(Softmax<T>{{{{x}, y}, rate}, log}, rows, stream);
}

template <typename T>
void backward(const Rows& rows, bool log, PerVmapIndex<Compute<T>> rate, const T* kept,
              const T* cotangent, T* gradient, cudaStream_t stream) {
  const Tempered<T, 2> arrays{{{kept, cotangent}, gradient}, rate};
  if (log) return run_rows(LogSoftmaxBackward<T>{arrays}, rows, stream);
  run_rows(SoftmaxBackward<T>{arrays}, rows, stream);
}

#define INSTANTIATE(T)                                                                            \
  template void forward(const Rows&, bool, PerVmapIndex<Compute<T>>, const T*, T*, cudaStream_t); \
  template void backward(const Rows&, bool, PerVmapIndex<Compute<T>>, const T*, const T*, T*,     \
                         cudaStream_t);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace jax_ops::softmax
