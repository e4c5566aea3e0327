// The backward pass: one loop for the gradients of scale and bias, and one for that of x.
//
// With dz the gradient of the activation's input and u = (x - mean) * rate, those two are the sums
// of dz * u and of dz. Times the scale and summed over a group, they are what x gets through the
// group's variance and mean. So the gradient of x is
//
//   dz * scale * rate + slope * (x - mean) + offset,  with a slope and an offset for each group.

#include "activations/formulas.cuh"
#include "norm/merge.cuh"

namespace jax_ops::norm {
namespace {

template <typename T, bool kRegular>
__global__ void __launch_bounds__(kMostThreads, 1)
    backward_kernel(const __grid_constant__ Backward<T> p, const __grid_constant__ Grid g) {
  using Real = Compute<T>;
  constexpr int N = kPack<T>;
  const Tables<T> tables(g);
  const Stream<T> xs(g, p.x, 0, g.kept), cotangents(g, p.cotangent, g.slots, g.kept);
  const Stream<T> residuals(g, p.residual, 2 * g.slots, g.kept);
  const bool sums = p.d_bias && g.loops != Loops::kSecond, one_loop = p.fixed && p.d_bias;
  const bool is_plain = kRegular && !p.residual && !p.signs && !p.d_residual && p.d_x;

  for (int round = 0; round < g.rounds; ++round) {
    const Tile tile(g, round);
    if (!tile.exists) return meet(g);
    const Walk<T, kRegular> walk(g, tile);
    const auto fetch = [&](int step, bool plain) {
      const auto place = walk.at(step);
      if (place.count == 0) return;
      xs.fetch(step, place), cotangents.fetch(step, place);
      if (plain) return;
      if (p.residual) residuals.fetch(step, place);
      if (p.signs) prefetch_line(p.signs + place.pack());
    };
    const Loop<false> first(g.steps);
    if (sums) first.start([&](int step) { fetch(step, false); });
    if (round > 0) __syncthreads();  // The tables are free again.
    load_channels(p, g, tile);
    __syncthreads();

    Real mean[N], factor[N], bias[N];
    tables.read(tables.kMean, walk, mean), tables.read(tables.kFactor, walk, factor);
    tables.read(tables.kBias, walk, bias);
    // A byte is too small for an asynchronous copy, so each step loads that of the next.
    unsigned next_signs = 0;
    const auto load_signs = [&](int step, bool plain = false) {
      if (plain || !p.signs || step < 0 || step >= g.steps) return;
      if (const auto place = walk.at(step); place.count) next_signs = __ldg(p.signs + place.pack());
    };
    // Gives x - mean, and dz.
    const auto differentiate = [&](activations::Name name, bool plain, int step, unsigned signs,
                                   Real(&centred)[N], Real(&dz)[N]) {
      Real z[N];
      xs.read(step, centred), cotangents.read(step, dz);
#pragma unroll
      for (int i = 0; i < N; ++i) centred[i] -= mean[i];
      if (!plain && p.signs) {
#pragma unroll
        for (int i = 0; i < N; ++i) z[i] = signs >> i & 1 ? Real(1) : Real(-1);
      } else {
#pragma unroll
        for (int i = 0; i < N; ++i) z[i] = fma(centred[i], factor[i], bias[i]);
      }
      if (!plain && p.residual) {
        Real residual[N];
        residuals.read(step, residual);
#pragma unroll
        for (int i = 0; i < N; ++i) z[i] += residual[i];
      }
      activations::with_formula<T>(name, p.alpha, [&](auto name, auto formula) {
#pragma unroll
        for (int i = 0; i < N; ++i)
          dz[i] = activations::pull_back(name, formula(z[i]).slope, dz[i]);
      });
    };

    if (sums) {
      Pair<Real> pairs[N] = {};
      load_signs(0);
      activations::with_plain_loop(p.name, is_plain, [&](auto name, auto plain) {
        first.run([&](int step) { fetch(step, plain); },
                  [&](int step) {
                    const auto place = walk.at(step);
                    const unsigned signs = next_signs;
                    load_signs(step + 1, plain);
                    if (place.count == 0) return;
                    Real centred[N], dz[N];
                    differentiate(name, plain, step, signs, centred, dz);
                    if (place.is_partial()) {
#pragma unroll
                      for (int i = 0; i < N; ++i) dz[i] = i < place.count ? dz[i] : 0;
                    }
#pragma unroll
                    for (int i = 0; i < N; ++i) pairs[i].merge({dz[i], dz[i] * centred[i]});
                    if (!one_loop) return;
                    if (!plain && p.d_residual) store(p.d_residual, place, dz);
#pragma unroll
                    for (int i = 0; i < N; ++i) dz[i] *= factor[i];
                    if (plain || p.d_x) store(p.d_x, place, dz);
                  });
      });
#pragma unroll
      for (int i = N - 1; i >= 0; --i) {
        if (i < g.lanes) {
          tables.sums(i, threadIdx.x) = {pairs[i].plain, pairs[i].weighted};
        } else {
          pairs[0].merge(pairs[i]);
        }
      }
      publish(
          p, g, tile, walk,
          [&](int place, int thread) { return bit_cast<Pair<Real>>(tables.sums(place, thread)); },
          [&](int own, Pair<Real> pair) {
            const Real weighted = pair.weighted * tables.row(tables.kRate)[own];
            const Real scale = tables.row(tables.kScale)[own];
            return Part<Real>{pair.plain, weighted, pair.plain * scale, weighted * scale};
          });
    }
    if (g.loops == Loops::kFirst) return;

    const Loop<true> second(!one_loop && (p.d_x || p.d_residual) ? g.steps : 0);
    const auto fetch_again = [&](int step, bool plain) {
      if (!(sums && is_held(g, step))) fetch(step, plain);
    };
    second.start([&](int step) { fetch_again(step, false); });
    load_signs(g.steps - 1);

    if (p.d_bias) meet(g);
    const auto store_totals = [&](Merged channel, const Pair<Real>& total) {
      if (!channel.leads) return;
      p.d_bias[channel.index] = total.plain, p.d_scale[channel.index] = total.weighted;
    };
    // A group of one channel gives its totals below, which spares the block a wait for memory.
    const bool apart = one_loop || p.group > 1;
    if (p.d_bias && apart && tile.band == 0) {
      merge_parts</*kGroups=*/false>(
          p, g, tile, true, [](Part<Real> part) { return Pair<Real>{part.at[0], part.at[1]}; },
          store_totals);
    }
    if (one_loop) continue;
    // A value that is its own mean gets no gradient from y. The two terms would leave a rounding.
    const bool alone = !p.fixed && g.share == 1;
    merge_parts</*kGroups=*/true>(
        p, g, tile, !p.fixed,
        [&](Part<Real> part) {
          return apart ? Pair<Real>{part.at[2], part.at[3]} : Pair<Real>{part.at[0], part.at[1]};
        },
        [&](Merged group, const Pair<Real>& total) {
          if (p.d_bias && !apart) store_totals(group, total);
          const Real rate = tables.row(tables.kRate)[group.any];
          const Real factor = apart ? rate : tables.row(tables.kFactor)[group.any];
          const Real d_mean = p.d_mean ? p.d_mean[group.index] : 0;
          const Real d_variance = p.d_variance ? p.d_variance[group.index] : 0;
          const Real slope = (2 * d_variance - rate * (factor * total.weighted)) * Real(g.share);
          const Real offset = (d_mean - (alone ? 0 : factor * total.plain)) * Real(g.share);
#pragma unroll 1
          for (int own = group.first; own < group.end; own += group.step) {
            tables.row(tables.kSlope)[own] = slope, tables.row(tables.kOffset)[own] = offset;
          }
        });
    __syncthreads();

    Real slope[N], offset[N];
    tables.read(tables.kSlope, walk, slope), tables.read(tables.kOffset, walk, offset);
#pragma unroll
    for (int i = 0; i < N; ++i) factor[i] = alone ? 0 : factor[i];
    activations::with_plain_loop(p.name, is_plain, [&](auto name, auto plain) {
      second.run([&](int step) { fetch_again(step, plain); },
                 [&](int step) {
                   const auto place = walk.at(step);
                   const unsigned signs = next_signs;
                   load_signs(step - 1, plain);
                   if (place.count == 0) return;
                   Real centred[N], dz[N];
                   differentiate(name, plain, step, signs, centred, dz);
                   if (!plain && p.d_residual) store(p.d_residual, place, dz);
#pragma unroll
                   for (int i = 0; i < N; ++i) {
                     dz[i] = fma(dz[i], factor[i], fma(centred[i], slope[i], offset[i]));
                   }
                   if (plain || p.d_x) store(p.d_x, place, dz);
                 });
    });
  }
}

}  // namespace

template <typename T>
Task task_of(const Backward<T>& p) {
  return {p,
          kPack<T>,
          p.parts,
          p.d_bias != nullptr,
          2 + (p.residual != nullptr),
          0,
          (p.d_x != nullptr) + (p.d_residual != nullptr),
          sizeof(Compute<T>)};
}

template <typename T>
void backward(const Backward<T>& p, cudaStream_t stream, const Plan* plan) {
  const Task task = task_of(p);
  const bool regular = is_regular<T>(task, p.x, p.residual, p.cotangent, p.d_x, p.d_residual);
  run(regular ? backward_kernel<T, kHasRegular<T>> : backward_kernel<T, false>, p, task, plan,
      stream);
}

#define INSTANTIATE(T) template void backward(const Backward<T>&, cudaStream_t, const Plan*);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace jax_ops::norm
