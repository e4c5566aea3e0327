// The launchers of narrow convolution: how channels, columns and positions are shared out.
//
// Costs are rough counts of a multiprocessor's cycles. They only have to rank the choices.

#include <optional>

#include "conv/narrow_gather.cuh"
#include "conv/narrow_gradient.cuh"
#include "conv/narrow_target.cuh"

namespace jax_ops::conv {
namespace {

constexpr int kLatency = 500;  // What a warp waits in each step, mostly for the packed kernel.

Side side_of(const Problem& p, bool image, int bundle) {
  const int channels = image ? p.channels : p.outputs, per_group = channels / p.groups;
  return {channels,
          per_group * bundle,
          per_group,
          image ? p.outputs : 1,
          image ? 0 : per_group,
          Divisor(per_group),
          Divisor(per_group * bundle)};
}

Product product_of(const Problem& p, int bundle) {
  Product product{Tiling(p), side_of(p, !p.transposed, bundle), side_of(p, p.transposed, bundle)};
  product.bundles = ceil_div(p.groups, bundle),
  product.tap_pitch = p.channels / p.groups * p.outputs;
  return product;
}

constexpr int odd_pitch(int units) { return (units | 1) * kUnit; }

// To load a pixel, which moves in sectors of 32 bytes.
constexpr double load_cost(int units) { return 1 + 1.2 * ((units + 1) / 2); }

// The plan of least cost. `complete(plan)` fills in the rest of one with given chunks, and gives
// that.
template <typename T, typename Plan, typename Complete>
Plan with_best_chunks(Plan plan, Complete complete) {
  const int all = ceil_div(plan.source.per_bundle, kPack<T>);
  double least = INFINITY;
  Plan best = plan;
  for (int units = std::min(all, 16); units > 0; --units) {
    if (all % units) continue;
    plan.units = units, plan.chunks = all / units, plan.pitch = odd_pitch(units);
    if (const double cost = complete(plan); cost < least) least = cost, best = plan;
  }
  require(least < INFINITY, "no tile fits shared memory and the scratch buffer");
  return best;
}

TargetPlan in_column_tiles(const Problem& problem, int bundle, int columns) {
  TargetPlan plan{product_of(problem, bundle)};
  plan.width = columns / 8;
  plan.column_tiles = ceil_div(plan.tiling.phases * plan.target.per_bundle, columns);
  return plan;
}

// Lists the turns, unless there are too many.
template <typename T>
bool add_turns(GatherPlan& p) {
  const Tiling& tiling = p.tiling;
  const int quads = p.units / kQuad, channels = p.target.channels, columns = 8 * p.width;
  for (short tile = 0; tile < p.column_tiles; ++tile) {
    const int first = p.count;
    for (int tap = 0; tap < tiling.taps; ++tap) {
      bool needed = p.count == first && tap == tiling.taps - 1;  // Each tile is stored.
      for (int phase = tile * columns / channels; phase * channels < (tile + 1) * columns;
           ++phase) {
        needed |= tiling.kernel_tap(tap, phase) >= 0;
      }
      for (int quad = 0; needed && quad < quads; ++quad, ++p.count) {
        if (p.count == kMostTurns) return false;
        const Place shift = tiling.place_of_tap(tap) + Place{unsigned(quad * kQuad * kPack<T>), 0};
        p.turns[p.count] = {shift, (tile * tiling.taps + tap) * quads + quad, tile,
                            p.count == first};
      }
    }
    p.turns[p.count - 1].last = true;
  }
  return true;
}

// None unless the layer suits that kernel, and its weights fit shared memory.
template <typename T>
std::optional<GatherPlan> plan_gather(const Problem& problem, int columns, int64_t room) {
  const bool whole = problem.source_channels() % (kQuad * kPack<T>) == 0;
  if (!problem.strided() || problem.groups > 1 || columns != 8 * kGatherWidth || !whole) return {};
  GatherPlan p{in_column_tiles(problem, 1, columns)};
  p.gathers = true, p.chunks = 1, p.units = p.source.channels / kPack<T>;
  p.steps = p.tiling.taps * p.units / 2;
  // Full warps count most, and then rows that share their pixels.
  const double cost = p.tiling.cut_best(
      kWarpRows, 1, false, [](const Tiling& t) { return t.tiles * (1 + 0.1 / t.axis[3].length); });
  if (cost == INFINITY || p.packed_words() > room || !add_turns<T>(p)) return {};
  p.columns_at = 2 * kWarpRows * sizeof(Place);
  p.biases_at = p.columns_at + p.column_tiles * columns * sizeof(Place);
  p.stages_at = p.biases_at + p.column_tiles * columns * sizeof(float);
  p.shared_bytes = p.stages_at + p.count * kTurnUnits * kUnit;
  if (p.shared_bytes > shared_limit()) return {};
  return p;
}

template <typename T>
TargetPlan plan_target(const Problem& problem, int bundle, int columns, int64_t room) {
  const int cores = multiprocessors(), limit = shared_limit();
  return with_best_chunks<T>(in_column_tiles(problem, bundle, columns), [&](TargetPlan& p) {
    p.steps = ceil_div(p.tiling.taps * p.units, 2);
    if (p.packed_words() > room) return double{INFINITY};
    const double step_cost = std::max(17 + 2.0 * p.width, 7.0 * p.width);
    const auto measure_with = [&](const Tiling& t, int stages) {
      const bool plenty = p.chunks == 1 && t.tiles * p.bundles >= 8 * cores;
      p.column_blocks = ceil_div(p.column_tiles, plenty ? 8 : 1);
      p.own_tiles = ceil_div(p.column_tiles, p.column_blocks), p.stages = stages;
      p.columns_at = Tour::bytes(t.pixels, kTargetRows);
      p.biases_at = p.columns_at + p.own_tiles * p.width * 8 * sizeof(Place);
      p.shifts_at = p.biases_at + p.own_tiles * p.width * 8 * sizeof(float);
      p.stages_at = p.shifts_at + ceil_div(p.steps, 2) * kUnit;
      p.stage_bytes = std::min<int64_t>(int64_t{t.pixels} * p.pitch, limit);
      p.shared_bytes = p.stages_at + stages * p.stage_bytes;
      if (p.shared_bytes > limit) return double{INFINITY};
      const int blocks = std::min(blocks_with(p.shared_bytes, limit), target_blocks(p.width));
      const int64_t shares = int64_t{p.bundles} * p.column_blocks;
      p.tile_parts = std::clamp<int64_t>(blocks * cores / shares, 1, t.tiles);
      // One warp cannot fill a multiprocessor, and a block that waits for memory leaves it to
      // others.
      const int together = ceil_div(shares * p.tile_parts, cores),
                running = std::min(together, blocks);
      const double warps = ceil_div(t.positions, kWarpRows);
      const double products =
          p.own_tiles * p.steps * std::max(warps * step_cost, (4 * step_cost + kLatency) / running);
      const double loads = t.pixels * load_cost(p.units),
                   conflicts = t.axis[3].length % 8 ? 1.1 : 1;
      const double waits = (stages == 1 ? loads / 2 + 1200 : 500) / running;
      return (ceil_div(t.tiles, p.tile_parts) + 0.3) * together *
             (p.chunks * (products * conflicts + loads + waits) + 60 * p.width * p.own_tiles);
    };
    const auto measure = [&](const Tiling& t) {
      return measure_with(t, measure_with(t, 2) < measure_with(t, 1) ? 2 : 1);
    };
    p.tiling.cut_best(kTargetRows, 1, false, measure);
    return measure(p.tiling);
  });
}

// Packs the kernel array into the scratch space, and gives the channels that a lane stores at once.
template <typename T>
int pack(const TargetPlan& p, const Arrays<T>& arrays, cudaStream_t stream) {
  int piece = 1;
  for (int n : {2, widest_piece(p.width)}) {
    const bool whole = p.target.per_bundle % n == 0 && p.target.channels % n == 0;
    if (whole && aligned_to(std::min<int>(n * sizeof(T), 16), arrays.target)) piece = n;
  }
  launch_over(pack_kernel<T>, p.packed_words(), stream, p, p.packed_words(), piece, arrays.kernel,
              static_cast<unsigned*>(arrays.scratch));
  return piece;
}

template <typename T>
void run_target(const Problem& problem, int bundle, int columns, const Arrays<T>& arrays,
                cudaStream_t stream) {
  const int64_t room = std::min<int64_t>(arrays.scratch_bytes / 4, INT_MAX);  // In words.
  const auto& gather =
      remembered(problem, {columns, room}, [&] { return plan_gather<T>(problem, columns, room); });
  if (gather && aligned_to(kUnit, arrays.source)) {
    const int piece = pack(*gather, arrays, stream);
    return launch(gather_target<T>, std::min<int64_t>(gather->tiling.tiles, multiprocessors()),
                  kGatherWarps * kWarp, gather->shared_bytes, stream, *gather, problem, arrays,
                  piece);
  }
  const TargetPlan& p = remembered(problem, {bundle, columns, room},
                                   [&] { return plan_target<T>(problem, bundle, columns, room); });
  const int piece = pack(p, arrays, stream);
  const auto function = p.width == 1   ? make_target<T, 1>
                        : p.width == 2 ? make_target<T, 2>
                        : p.width == 4 ? make_target<T, 4>
                                       : make_target<T, 8>;
  launch(function, int64_t{p.tile_parts} * p.bundles * p.column_blocks, kTargetWarps * kWarp,
         p.shared_bytes, stream, p, problem, arrays,
         alignment(arrays.source, p.source.channels, p.source.per_bundle), piece);
}

template <typename T>
GradientPlan plan_gradient(const Problem& problem, int bundle, int64_t capacity) {
  GradientPlan plan{product_of(problem, bundle)};
  const int columns = plan.target.per_bundle, cores = multiprocessors();
  plan.width = columns > 16 ? 2 : 1;
  const int warp_columns = ceil_div(columns, 16 * plan.width);
  plan.column_tiles = ceil_div(warp_columns, 4);
  plan.column_warps = ceil_div(warp_columns, plan.column_tiles);
  plan.opposite_units = ceil_div(std::min(columns, plan.column_warps * 16 * plan.width), kPack<T>);
  plan.opposite_pitch = odd_pitch(plan.opposite_units);
  const int limit = shared_limit();
  return with_best_chunks<T>(plan, [&](GradientPlan& p) {
    const int products = ceil_div(p.tiling.taps * p.units * kPack<T>, 16);
    p.row_tiles = ceil_div(products, 4 * (kGradientWarps / p.column_warps));
    p.row_warps = ceil_div(products, 4 * p.row_tiles);
    p.height = ceil_div(products, p.row_warps * p.row_tiles);
    // Registers leave room for two blocks of half the most warps, or for one larger block.
    const int warps = p.row_warps * p.column_warps, blocks = 2 * warps <= kGradientWarps ? 2 : 1;
    p.depth_warps = kGradientWarps / blocks / warps;
    const int64_t parts = std::clamp<int64_t>(blocks * cores / p.shares(), 1, capacity);
    const auto measure = [&](const Tiling& t) {
      p.depth = ceil_div(t.positions, Channels<T>::kDepth) * Channels<T>::kDepth;
      p.source_bytes = std::min<int64_t>(int64_t{t.pixels} * p.pitch, 1 << 20);
      p.stage_bytes = p.source_bytes + p.depth * p.opposite_pitch;
      p.corners_at = Tour::bytes(t.pixels, p.depth),
      p.stages_at = p.corners_at + p.depth * sizeof(int);
      p.shared_bytes = std::max<int>(p.stages_at + 2 * p.stage_bytes,
                                     p.threads() * 2 * p.width * sizeof(float4));
      p.tile_parts = std::min(parts, t.tiles);
      if (p.shared_bytes > limit) return double{INFINITY};
      const int steps = ceil_div(p.depth / Channels<T>::kDepth, p.depth_warps);
      const double products =
          steps * std::max(warps * p.depth_warps, 8) * (4 * (p.height + p.width) + 1.0);
      const double loads = t.pixels * load_cost(p.units) + p.depth * load_cost(p.opposite_units);
      const double conflicts = t.axis[3].length % 8 ? 1.1 : 1;
      const double crowded = blocks_with(p.shared_bytes, limit) < blocks ? 1.5 : 1;
      return (ceil_div(t.tiles, p.tile_parts) + 0.5) * ceil_div(p.shares() * p.tile_parts, cores) *
             (products * conflicts + loads + 800.0 / blocks) * crowded;
    };
    p.tiling.cut_best(1024, 1, false, measure);
    return measure(p.tiling);
  });
}

template <typename T>
void run_gradient(const Problem& problem, int bundle, const Arrays<T>& arrays,
                  cudaStream_t stream) {
  const int64_t capacity = arrays.capacity(problem);
  const GradientPlan& p = remembered(problem, {bundle, capacity},
                                     [&] { return plan_gradient<T>(problem, bundle, capacity); });
  launch(p.width == 1 ? sum_gradient<T, 1> : sum_gradient<T, 2>, p.shares() * p.tile_parts,
         p.threads(), p.shared_bytes, stream, p, arrays,
         alignment(arrays.source, p.source.channels, p.source.per_bundle),
         alignment(arrays.opposite, p.target.channels, p.target.per_bundle), problem.kernel_size());
  add_parts(problem, p.tile_parts, arrays, stream);
}

}  // namespace

template <typename T>
void narrow(const Problem& problem, int bundle, int columns, const Arrays<T>& arrays,
            cudaStream_t stream) {
  require(0 < bundle && bundle <= problem.groups, "the bundle is out of range");
  if (arrays.target) {
    require(columns == 8 || columns == 16 || columns == 32 || columns == 64,
            "no kernel makes so many columns");
    run_target(problem, bundle, columns, arrays.for_target(), stream);
  }
  if (!arrays.gradient) return;
  // The source is read for every tap, so the thinner side takes that role, unless it needs phases.
  const bool transposed = !problem.strided() && problem.outputs < problem.channels;
  const bool reverse = transposed != problem.transposed;
  const Problem chosen = reverse ? problem.reversed() : problem;
  run_gradient(chosen, bundle, reverse ? arrays.reversed() : arrays.for_gradient(), stream);
}

template void narrow(const Problem&, int, int, const Arrays<float>&, cudaStream_t);
template void narrow(const Problem&, int, int, const Arrays<__half>&, cudaStream_t);
template void narrow(const Problem&, int, int, const Arrays<__nv_bfloat16>&, cudaStream_t);

}  // namespace jax_ops::conv
