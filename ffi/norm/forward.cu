// The forward pass: one loop for the statistics, and one for the result.

#include "activations/formulas.cuh"
#include "norm/merge.cuh"

namespace jax_ops::norm {
namespace {

// How many of a thread's `summed` values had this place in their pack. With channels last only the
// final pack can be partial. A plane's are all of one channel, and count under the first place.
template <int N>
__device__ __forceinline__ int count_of(const Grid& g, int summed, int place) {
  return g.planar ? summed : unsigned(summed + N - 1 - place) / N;
}

// A thread's sums for each value of its packs. Their centres start at the first values.
template <typename T, bool kRegular>
class Sums {
  using Real = Compute<T>;
  static constexpr int N = kPack<T>, kFirstMove = 16;

 public:
  __device__ __forceinline__ explicit Sums(const Grid& g) : g_(g) {}

  __device__ __forceinline__ void add(int step, const Real (&x)[N], int count) {
    if (step == 0) {
#pragma unroll
      for (int i = 0; i < N; ++i) own_[i].centre = g_.planar ? x[0] : x[i];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) own_[i].add(i < count ? x[i] - own_[i].centre : 0);
    summed_ += count;
    if ((step & (step + 1)) == 0 && (step + 1) * N >= kFirstMove * g_.lanes) move_centres();
  }

  // Puts each value's mean and squares into the tables.
  __device__ __forceinline__ void store(const Tables<T>& tables) {
    join_planar();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const auto own = own_[i].moments(count(i));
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
      own_[0].sum += own_[i].sum, own_[0].squares += own_[i].squares;
      own_[i].sum = own_[i].squares = 0;
    }
  }

  __device__ __forceinline__ void move_centres() {
    join_planar();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      own_[i].move_centre(count(i));
      if (i > 0 && g_.planar) own_[i].centre = own_[0].centre;
    }
  }

  const Grid& g_;
  Distances<Real> own_[N] = {};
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
          [&](int channel, Moments<Real> own) {
            // So far the table holds the negated shift alone.
            return Part<Real>{own.count, own.mean - tables.row(tables.kMean)[channel], own.squares};
          });
    }
    if (g.loops == Loops::kFirst) return;

    const Loop<true> second(p.y ? g.steps : 0);
    const auto fetch_second = [&](int step, bool plain) {
      const bool held = measures && is_held(g, step);
      const auto place = walk.at(step);
      if (place.count && !held) xs.fetch(step, place);
      if (place.count && !plain && p.residual) residuals.fetch(step, place);
    };
    second.start([&](int step) { fetch_second(step, false); });

    if (p.new_mean) {
      meet(g);
      const auto moments = [](Part<Real> part) {
        return Moments<Real>{part.at[0], part.at[1], part.at[2]};
      };
      if (p.channel_means && tile.band == 0) {
        merge_parts</*kGroups=*/false>(p, g, tile, true, moments,
                                       [&](Merged channel, const Moments<Real>& total) {
                                         if (channel.leads)
                                           p.channel_means[channel.index] = total.mean;
                                       });
      }
      merge_parts</*kGroups=*/true>(
          p, g, tile, true, moments, [&](Merged group, const Moments<Real>& total) {
            const Real variance = total.variance();
            const Real rate = rsqrt(variance + p.epsilon);
#pragma unroll 1
            for (int own = group.first; own < group.end; own += group.step) {
              tables.row(tables.kMean)[own] += total.mean, tables.row(tables.kFactor)[own] *= rate;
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
    activations::with_plain_loop(p.name, kRegular && !p.residual, [&](auto name, auto plain) {
      second.run([&](int step) { fetch_second(step, plain); },
                 [&](int step) {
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
                   if (!plain && p.residual && !p.add_last) add_residual();
                   if (!plain && p.signs) {
                     unsigned bits = 0;
#pragma unroll
                     for (int i = 0; i < N; ++i) bits |= z[i] > 0 ? 1 << i : 0;
                     p.signs[place.pack()] = bits;
                   }
                   typename activations::Formulas<T>::Point points[N];
                   activations::evaluate<T>(name, z, points, p.alpha);
#pragma unroll
                   for (int i = 0; i < N; ++i) z[i] = points[i].value;
                   if (!plain && p.add_last) add_residual();
                   store(p.y, place, z);
                 });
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
