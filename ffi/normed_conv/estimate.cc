// What a plan costs. The constants are a least-squares fit to the times of 96 plans for each pass
// of 40 layers. On a layer that is left out of the fit, the plan that they choose is 1.5% slower
// than the best of those on average.

#include <algorithm>
#include <cmath>

#include "normed_conv/plan.h"

namespace jax_ops::normed_conv {
namespace {

// A thread's instructions in one round of the engine, without its products.
double engine_instructions(const Task& task, const Plan& p) {
  const double listed = double(p.source.pixels + p.target.pixels) / (p.engine_warps * kWarp);
  const double lists = 73.5 + listed * (p.flat ? 12.5 : 48.5);
  if (!task.depthwise) return lists;
  const int strip = strip_cells(task.backward), lane = lane_channels(task.backward, p.tap_count);
  const double cells = ceil_div(p.cells, p.workers * strip) * strip;
  return lists + instructions(task).slides * cells * lane / kPackChannels;
}

// The cycles of one round's products.
double product_cycles(const Task& task, const Plan& p) {
  if (task.depthwise) return 0;
  const int crews = p.result_warps * kWarp / kWarpgroup;
  const int width = p.cells / crews % (2 * kColumns) ? 1 : 2;
  const int results = ceil_div(p.slice, kRows) * p.cells / (width * kColumns);
  const int columns = is_turned(p.slice, p.cells / crews) ? 1 : width;
  const double tap = ceil_div(p.source.channels, kDepth) * (15.7 + 10.4 * columns);
  const double of_results = results * p.tap_count * tap;
  const double of_gradient = p.block_count * 18.1 * p.cells / kDepth;
  const double between = results * (p.tap_count * 41.8 + 251. * p.target.phases);
  if (p.engine_warps * kWarp == kWarpgroup) {
    return of_results + between + of_gradient + p.block_count * 55.9;
  }
  // One warpgroup's products fill the other's pauses.
  return std::max((of_results + between) / crews, of_results + of_gradient);
}

// The cycles that memory takes for one round of all blocks.
double memory_cycles(const Task& task, const Card& card, const Plan& p) {
  const auto packs = [&](const Side& side, int stored) {
    // Memory serves short runs of bytes badly.
    const double waste = side.packs * kPackChannels < side.channels ? 0.243 / side.packs : 0;
    return side.packs * side.phases * p.cells * (side.arrays + stored) * (1 + waste);
  };
  // All slices of a dense layer read the same source, mostly from the L2 cache.
  const double cached = task.depthwise ? 1 : p.slices;
  const double moved = packs(p.source, !task.backward && task.keeps) / cached +
                       packs(p.target, 1 + (task.backward && task.residual));
  return 1.16 * moved * p.parts * p.slices / card.multiprocessors;
}

}  // namespace

Instructions instructions(const Task& task) {
  const double options = 25 * task.residual + 15 * task.keeps;
  const double slides = (1 + task.backward) * (12 * task.window.taps() + 15);
  if (!task.backward) {
    return {task.normed ? 70 + 65 * task.curved + options : 40, task.measured ? 50. : 25., slides};
  }
  const double target = task.normed ? 130 + 105 * task.curved + 2 * options : 50;
  return {task.measured ? 82. : 50., target, slides};
}

double estimate(const Task& task, const Card& card, const Plan& p) {
  const Instructions each = instructions(task);
  const double of_source = 92. + p.source.turns * each.source;
  const double of_target = 13.1 + p.target.turns * each.target;
  const double of_engine = engine_instructions(task, p);
  const double issue = 0.00843 * (of_source * p.source.threads + of_target * p.target.threads +
                                  of_engine * p.engine_warps * kWarp);
  // A role waits for its instructions' results, and with few copies on their way for those too.
  const auto cycles = [](const Side& side, double own) {
    return std::max(3.17 * own, side.arrays ? 1400. * side.turns / side.depth : 0);
  };
  const double source = cycles(p.source, of_source), target = cycles(p.target, of_target);
  const double engine = (task.depthwise ? 3.53 : 12.8) * of_engine + product_cycles(task, p);
  const double in_turn = task.backward && p.source_tiles == 2 ? 0.711 * (source + engine) : 0;

  // A round takes a little longer than its tightest limit.
  constexpr double kSharpness = 3;
  double sum = 0;
  for (double limit : {issue, source, target, engine, in_turn, memory_cycles(task, card, p)}) {
    sum += std::pow(limit, kSharpness);
  }
  const double waves = ceil_div(p.parts * p.slices, card.multiprocessors);
  const double later = (ceil_div(p.tiles, p.parts) - 1) * std::pow(sum, 1 / kSharpness);
  const double start =
      232. * std::max(p.source.arrays * p.source.depth, p.target.arrays * p.target.depth) +
      0.487 * (p.source.tiles_at - p.weights_at);
  const double first = 1.11 * (source + engine + target);
  const double parts = task.backward * 1.04e-06 * p.parts * p.part_size;
  return 8.68 + parts + waves * (start + first + later) / 1940.;
}

}  // namespace jax_ops::normed_conv
