// The forward pass: one loop for the statistics, and one for the result.

#include "activations/formulas.cuh"
#include "norm/merge.cuh"

namespace jax_ops::norm {
namespace {

// Within two units in the last place, for a divisor that is a count.
__device__ __forceinline__ float quotient(float a, float b) { return __fdividef(a, b); }
__device__ __forceinline__ double quotient(double a, double b) { return a / b; }

// Values' mean and their squared distances from it, which merge without cancellation.
template <typename Real>
struct Moments {
  Real count, mean, squares;

  // From sums of distances from a `centre`.
  static __device__ __forceinline__ Moments about(Real centre, Real count, Real sum, Real squares) {
    const Real offset = quotient(sum, max(count, Real(1)));
    return {count, centre + offset, max_or_nan(squares - sum * offset, Real(0))};
  }

  // The update of Chan, Golub and LeVeque. A share of exactly 1 lets equal values keep their mean.
  __device__ __forceinline__ void merge(const Moments& other) {
    const Real total = count + other.count, gap = other.mean - mean;
    const Real share = count == 0 ? 1 : quotient(other.count, total);
    squares += other.squares + gap * (gap * (count * share));
    mean += gap * share, count = total;
  }

  // About the first one's mean. That cancels by no more than the number of terms.
  struct Total {
    Real centre, count, sum, squares;

    __device__ __forceinline__ void add(const Moments& own) {
      centre = count == 0 ? own.mean : centre;
      const Real gap = own.mean - centre, distances = own.count * gap;
      count += own.count, sum += distances, squares += fma(distances, gap, own.squares);
    }
    __device__ __forceinline__ Moments result() const { return about(centre, count, sum, squares); }
  };
};

// How many of a thread's `summed` values had this place in their pack. With channels last only the
// final pack can be partial. A plane's are all of one channel, and count under the first place.
template <int N>
__device__ __forceinline__ int count_of(const Grid& g, int summed, int place) {
  return g.planar ? summed : unsigned(summed + N - 1 - place) / N;
}

// A thread's sums for each value of its packs. They are taken about a centre, which starts at the
// first value, and moves to the mean each time that the count has doubled. So neither a large mean
// nor a first value that lies far from the others cancels the variance.
template <typename T, bool kRegular>
class Sums {
  using Real = Compute<T>;
  static constexpr int N = kPack<T>, kFirstMove = 16;

 public:
  __device__ __forceinline__ explicit Sums(const Grid& g) : g_(g) {}

  __device__ __forceinline__ void add(int step, const Real (&x)[N], int count) {
    if (step == 0) {
#pragma unroll
      for (int i = 0; i < N; ++i) centre_[i] = g_.planar ? x[0] : x[i];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Real distance = i < count ? x[i] - centre_[i] : 0;
      sum_[i] += distance, squares_[i] = fma(distance, distance, squares_[i]);
    }
    summed_ += count;
    if ((step & (step + 1)) == 0 && (step + 1) * N >= kFirstMove * g_.lanes) move_centres();
  }

  // Puts each value's mean and squares into the tables.
  __device__ __forceinline__ void store(const Tables<T>& tables) {
    join_planar();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const auto own = Moments<Real>::about(centre_[i], count(i), sum_[i], squares_[i]);
      if (i < g_.lanes) tables.sums(i, threadIdx.x) = {own.mean, own.squares};
    }
    tables.summed(threadIdx.x) = summed_;
  }

 private:
  __device__ __forceinline__ Real count(int place) const {
    return count_of<N>(g_, summed_, kRegular ? 0 : place);
  }

  __device__ __forceinline__ void join_planar() {
    if (!g_.planar) return;
#pragma unroll
    for (int i = 1; i < N; ++i) {
      sum_[0] += sum_[i], squares_[0] += squares_[i], sum_[i] = squares_[i] = 0;
    }
  }

  __device__ __forceinline__ void move_centres() {
    join_planar();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Real moved = centre_[i] + quotient(sum_[i], count(i));
      const Real offset = moved - centre_[i], rest = sum_[i] - count(i) * offset;
      squares_[i] -= offset * (sum_[i] + rest), sum_[i] = rest;
      centre_[i] = i > 0 && g_.planar ? centre_[0] : moved;
    }
  }

  const Grid& g_;
  Real centre_[N] = {}, sum_[N] = {}, squares_[N] = {};
  int summed_ = 0;
};

template <typename T, bool kRegular>
__global__ void __launch_bounds__(kMostThreads, 1)
    forward_kernel(const __grid_constant__ Forward<T> p, const __grid_constant__ Grid g) {
  using Real = Compute<T>;
  constexpr int N = kPack<T>;
  const Tables<T> tables(g);
  const Stream<T> xs(g, p.x, 0, g.kept), residuals(g, p.residual, g.slots, 0);
  const bool measures = p.new_mean && g.loops != Loops::kSecond;

  for (int round = 0; round < g.rounds; ++round) {
    const Tile tile(g, round);
    if (!tile.exists) return meet(g);
    const Walk<T, kRegular> walk(g, tile);
    const Loop<false> first(g.steps);
    const auto fetch_first = [&](int step) {
      if (const auto place = walk.at(step); place.count) xs.fetch(step, place);
    };
    if (measures) first.start(fetch_first);
    if (round > 0) __syncthreads();  // The tables are free again.
    load_channels(p, g, tile);

    if (measures) {
      Sums<T, kRegular> sums(g);
      first.run(fetch_first, [&](int step) {
        const int count = walk.at(step).count;
        Real x[N];
        if (count) xs.read(step, x), sums.add(step, x, kRegular ? N : count);
      });
      sums.store(tables);
      publish(
          p, g, tile, walk,
          [&](int place, int thread) {
            const auto [mean, squares] = tables.sums(place, thread).at;
            const int count = count_of<N>(g, tables.summed(thread), kRegular ? 0 : place);
            return Moments<Real>{Real(count), mean, squares};
          },
          [](int, Moments<Real> own) { return Part<Real>{own.count, own.mean, own.squares}; });
    }
    if (g.loops == Loops::kFirst) return;

    const Loop<true> second(p.y ? g.steps : 0);
    const auto fetch_second = [&](int step) {
      const bool held = measures && is_held(g, step);
      const auto place = walk.at(step);
      if (place.count && !held) xs.fetch(step, place);
      if (place.count && p.residual) residuals.fetch(step, place);
    };
    second.start(fetch_second);

    if (p.new_mean) {
      meet(g);
      merge_parts</*kGroups=*/true>(
          p, g, tile, true,
          [](Part<Real> part) { return Moments<Real>{part.at[0], part.at[1], part.at[2]}; },
          [&](Merged group, const Moments<Real>& total) {
            const Real variance = quotient(total.squares, total.count);
            const Real rate = rsqrt(variance + p.epsilon);
#pragma unroll 1
            for (int own = group.first; own < group.end; own += group.step) {
              tables.row(tables.kMean)[own] = total.mean, tables.row(tables.kFactor)[own] *= rate;
            }
            if (group.leads) {
              p.new_mean[group.index] = total.mean, p.new_variance[group.index] = variance;
            }
          });
    }
    __syncthreads();

    Real mean[N], factor[N], bias[N];
    tables.read(tables.kMean, walk, mean), tables.read(tables.kFactor, walk, factor);
    tables.read(tables.kBias, walk, bias);
    second.run(fetch_second, [&](int step) {
      const auto place = walk.at(step);
      if (place.count == 0) return;
      Real z[N];
      xs.read(step, z);
#pragma unroll
      for (int i = 0; i < N; ++i) z[i] = fma(z[i] - mean[i], factor[i], bias[i]);
      const auto add_residual = [&] {
        Real residual[N];
        residuals.read(step, residual);
#pragma unroll
        for (int i = 0; i < N; ++i) z[i] += residual[i];
      };
      if (p.residual && !p.add_last) add_residual();
      if (p.signs) {
        unsigned bits = 0;
#pragma unroll
        for (int i = 0; i < N; ++i) bits |= z[i] > 0 ? 1 << i : 0;
        p.signs[place.pack()] = bits;
      }
      typename activations::Formulas<T>::Point points[N];
      activations::evaluate<T>(p.name, z, points, p.alpha);
#pragma unroll
      for (int i = 0; i < N; ++i) z[i] = points[i].value;
      if (p.add_last) add_residual();
      store(p.y, place, z);
    });
  }
}

}  // namespace

template <typename T>
Task task_of(const Forward<T>& p) {
  return {p,
          kPack<T>,
          p.parts,
          p.new_mean != nullptr,
          1,
          p.residual != nullptr,
          p.y != nullptr,
          sizeof(Compute<T>)};
}

template <typename T>
void forward(const Forward<T>& p, cudaStream_t stream, const Plan* plan) {
  const Task task = task_of(p);
  const bool regular = is_regular<T>(task, p.x, p.residual, p.y);
  run(regular ? forward_kernel<T, kHasRegular<T>> : forward_kernel<T, false>, p, task, plan,
      stream);
}

#define INSTANTIATE(T) template void forward(const Forward<T>&, cudaStream_t, const Plan*);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace jax_ops::norm
