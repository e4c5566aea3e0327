#include "normed_conv/plan.h"

#include <algorithm>
#include <array>
#include <climits>
#include <cmath>
#include <map>
#include <optional>
#include <utility>
#include <vector>

namespace jax_ops::normed_conv {
namespace {

int round_up(int n, int unit) { return ceil_div(n, unit) * unit; }

// One axis of the window, in cells.
struct Axis {
  int input, output, size, stride, dilation, low;

  Axis(const Window& w, int a)
      : input(w.input[a]),
        output(w.output[a]),
        size(w.size[a]),
        stride(w.stride[a]),
        dilation(w.dilation[a]),
        low(w.low[a]) {}

  int cells() const { return std::max<int>(output, ceil_div(input, stride)); }
  int phase(int tap) const { return ((tap * dilation - low) % stride + stride) % stride; }
  int shift(int tap) const { return (tap * dilation - low - phase(tap)) / stride; }
  int before() const { return -shift(0); }
  int after() const { return std::max(shift(size - 1), 0); }
  // Neighbours share the empty cells between them.
  int period() const { return cells() + std::max(before(), after()); }
};

// Without a window all pixels are one row, which leaves no cell empty.
std::array<Axis, 2> axes_of(const Layer& layer, int& images) {
  std::array<Axis, 2> axes{Axis(layer.window, 1), Axis(layer.window, 2)};
  auto& [y, x] = axes;
  images = layer.images;
  const auto plain = [](const Axis& a) { return a.size * a.stride == 1 && a.input == a.output; };
  if (plain(y) && plain(x)) {
    x.input = x.output = images * y.input * x.input;
    images = y.input = y.output = 1;
  }
  return axes;
}

bool draw_canvas(const Task& task, Plan& p) {
  int images;
  const auto [y, x] = axes_of(task, images);
  const int sign = task.backward ? -1 : 1;
  const auto behind = [&](const Axis& a) { return task.backward ? a.after() : a.before(); };
  p.width = ceil_div(x.cells(), p.bands), p.margin = p.bands > 1 ? behind(x) : 0;
  p.pitch = p.bands > 1 ? p.width + x.before() + x.after() : x.period(), p.period = y.period();
  const int64_t canvas = int64_t{images} * p.bands * p.period * p.pitch;
  const int64_t halo = int64_t{y.before() + y.after()} * p.pitch + x.before() + x.after();
  if (canvas > INT_MAX - (1 << 20) || halo > 1 << 14) return false;
  p.flat = halo == 0 && x.stride * y.stride == 1 && canvas == x.input && canvas == x.output;
  p.canvas = canvas, p.tiles = ceil_div(canvas, p.cells);
  p.by_pitch = Divisor(p.pitch), p.by_period = Divisor(p.period), p.by_bands = Divisor(p.bands);

  const Side of_x{task.channels, y.input, x.input, {y.stride, x.stride}, y.stride * x.stride};
  const Side of_y{task.outputs, y.output, x.output, {1, 1}, 1};
  p.source = task.backward ? of_y : of_x, p.target = task.backward ? of_x : of_y;
  p.source.lead = behind(y) * p.pitch + behind(x);
  p.source.length = p.cells + halo, p.target.length = p.cells;
  p.tap_count = y.size * x.size;
  for (int tap = 0; tap < p.tap_count; ++tap) {
    const int row = tap / x.size, column = tap % x.size;
    const int phase = y.phase(row) * x.stride + x.phase(column);
    const int cell = p.source.lead + sign * (y.shift(row) * p.pitch + x.shift(column));
    p.taps[tap] = task.backward ? Tap{cell, phase} : Tap{phase * p.source.length + cell, 0};
  }
  return true;
}

// The strips that the engine of a depthwise layer takes at a time.
int workers(const Task& task, const Shape& shape) {
  return shape.engine_warps * kWarp * lane_channels(task.backward, task.window.taps()) /
         shape.slice;
}

int result_warps(const Task& task, const Shape& shape) {
  return task.backward && !task.depthwise ? kWarpgroup / kWarp : shape.engine_warps;
}

bool share_out(Side& side, int first_warp, int warps, int channels, int arrays, bool deep) {
  side.first_thread = first_warp * kWarp, side.threads = warps * kWarp;
  side.packs = channels / kPackChannels, side.step = side.threads / side.packs;
  if (side.step < 1) return false;
  side.turns = ceil_div(side.phases * side.length, side.step), side.pixels = side.turns * side.step;
  // Eight neighbouring threads then meet all banks.
  side.pitch = round_up(side.pixels, 8) + (side.packs < 8 ? ceil_div(8, side.packs) % 8 : 1);
  side.arrays = arrays, side.depth = deep ? kDeep : kShallow;
  side.by_packs = Divisor(side.packs), side.by_length = Divisor(side.length);
  side.by_pixels = Divisor(side.pixels);
  return true;
}

// Gives everything its place in shared memory.
void lay_out(const Task& task, Plan& p) {
  Side &source = p.source, &target = p.target;
  int64_t end = kSignalPacks, reach = 0;
  const auto take = [&](int64_t packs) { return std::exchange(end, end + ceil_div(packs, 8) * 8); };
  // A product takes planes in pairs, and reads whole rows and columns of whatever follows a tile.
  const auto size_of = [&](int planes, int pitch) {
    return round_up(planes, 2 - task.depthwise) * pitch;
  };
  const auto take_tiles = [&](int count, int planes, int pitch) {
    const int64_t size = size_of(planes, pitch), last = end + (count - 1) * size;
    if (!task.depthwise)
      reach = last + int64_t{round_up(planes, kRows / kPackChannels)} * pitch + kRows;
    return take(count * size);
  };
  const auto rounds_ahead = [](const Side& s) { return s.arrays ? ceil_div(s.depth, s.turns) : 0; };
  // The target hears of the lists that the gradient's own warps fill a round later.
  const int delay = p.result_warps < p.engine_warps ? 2 : 1;
  p.ahead = std::max(p.source_tiles + rounds_ahead(source), delay + rounds_ahead(target));
  p.lists = p.ahead + kTargetTiles;
  for (Side* side : {&source, &target}) {
    side->lists_at = take(ceil_div(p.lists * side->pixels, 4));
    side->numbers_at = take(3 * 2 * side->packs);
    side->list_step = side->step * sizeof(int),
    side->list_ring = p.lists * side->pixels * sizeof(int);
    side->slot_step = side->arrays * kWarp * 16, side->slot_ring = side->depth * side->slot_step;
    side->plane_step = side->step * 16;
    side->tile_size = size_of(side->packs, side->pitch);
  }
  if (task.depthwise) {
    p.weights_at = take(p.tap_count * 2 * source.packs);
  } else {
    p.inputs = task.backward ? p.slice : round_up(task.channels, kDepth);
    p.by_inputs = Divisor(p.inputs), p.weights_pitch = p.tap_count * p.inputs + 1;
    p.weights_at = take_tiles(1, (task.backward ? source : target).packs, p.weights_pitch);
  }
  int64_t furthest = reach;
  source.tiles_at = take_tiles(p.source_tiles, source.packs, source.pitch);
  furthest = std::max(furthest, reach);
  target.tiles_at = take_tiles(kTargetTiles, target.packs, target.pitch);
  // At the end a depthwise engine's sums take the place of the tiles, and the target's of the rest.
  const int gradient =
      task.depthwise * task.backward * p.tap_count * lane_channels(true, p.tap_count);
  end = std::max(end, source.tiles_at + ceil_div(gradient * p.engine_warps * kWarp, 4));
  for (Side* side : {&source, &target}) {
    side->landing_at = take(side->arrays * side->depth * side->threads);
  }
  const int64_t sums = source.landing_at + 3 * kPackChannels * (target.threads + 4) / 4;
  p.shared_bytes = std::min<int64_t>(16 * std::max({end, reach, furthest, sums}), INT_MAX);
}

// Lists the products of a dense layer's result. False if they are too many.
bool list_runs(const Task& task, Plan& p) {
  const int steps = ceil_div(p.source.channels, kDepth), planes = kDepth / kPackChannels;
  for (p.run_length = kLongestRun; steps % p.run_length;) --p.run_length;
  if (p.tap_count * steps / p.run_length > kMostRuns) return false;
  const int weights_step = task.backward ? planes * p.weights_pitch : kDepth;
  for (int phase = 0, count = 0; phase < p.target.phases; p.run_ends[phase++] = count) {
    for (int tap = 0; tap < p.tap_count; ++tap) {
      for (int step = 0; step < steps && p.taps[tap].phase == phase; step += p.run_length) {
        p.runs[count++] = {p.taps[tap].source + step * planes * p.source.pitch,
                           tap * p.inputs + step * weights_step};
      }
    }
  }
  return true;
}

// Lists the products of a dense kernel's gradient. False if they are too many.
bool list_blocks(Plan& p) {
  for (short tap = 0; tap < p.tap_count; ++tap) {
    const auto [cell, phase] = p.taps[tap];
    for (short output = 0; output < p.source.channels; output += kRows) {
      for (short input = 0; input < p.slice; input += kColumns) {
        if (p.block_count == kMostBlocks) return false;
        p.blocks[p.block_count++] = {tap, output, input,
                                     output / kPackChannels * p.source.pitch + cell,
                                     input / kPackChannels * p.target.pitch + phase * p.cells};
      }
    }
  }
  return true;
}

std::optional<Plan> plan_of(const Task& task, const Card& card, const Shape& shape) {
  Plan p{shape};
  if (!draw_canvas(task, p)) return {};
  p.result_warps = result_warps(task, shape);
  const int of_x = 1 + task.residual, others = p.engine_warps + p.source_warps;
  const int target_warps = block_warps(task.backward, task.depthwise) - others;
  if (!share_out(p.source, p.engine_warps, p.source_warps,
                 task.depthwise ? p.slice : p.source.channels,
                 task.backward ? 1 + task.measured : of_x, p.deep[0]) ||
      !share_out(p.target, others, target_warps, p.slice, task.backward * (of_x + task.keeps),
                 p.deep[1])) {
    return {};
  }
  lay_out(task, p);
  if (p.shared_bytes > card.shared) return {};
  if (!task.depthwise && (!list_runs(task, p) || (task.backward && !list_blocks(p)))) return {};
  if (task.depthwise) p.workers = workers(task, p), p.by_workers = Divisor(p.workers);
  p.slices = ceil_div(p.target.channels, p.slice);
  p.gradient_size =
      task.depthwise ? task.kernel_size() : p.slices * p.block_count * kRows * kColumns;
  p.part_size =
      task.backward ? p.gradient_size + 4 * task.normed * task.channels : 3 * task.outputs;
  const int64_t fit = task.backward || task.measured ? task.room / p.part_size : INT_MAX;
  p.parts = std::min<int64_t>({std::max(card.multiprocessors / p.slices, 1), p.tiles, fit});
  if (p.parts == 0) return {};
  p.parts = ceil_div(p.tiles, ceil_div(p.tiles, p.parts));  // More would not save a round.
  p.by_slices = Divisor(p.slices), p.by_parts = Divisor(p.parts);
  return p;
}

// Calls `visit` with shapes whose warps are about in proportion to their work.
template <typename Visit>
void each_share(const Task& task, int slice, Visit visit) {
  const int warps = block_warps(task.backward, task.depthwise);
  const int phases = task.window.stride[1] * task.window.stride[2];
  const int depth = task.depthwise ? slice : task.backward ? task.outputs : task.channels;
  auto [source, target, slides] = instructions(task);
  source *= depth * (task.window.taps() > 1 ? 1.25 : 1), target *= slice;
  (task.backward ? target : source) *= phases;
  const double engine = 0.7 * slides * slice;
  const int guess = std::lround(warps * engine / (engine + source + target));
  // Only a window has enough products for a second warpgroup.
  const int dense = (task.window.taps() > 1 ? 2 : 1) * kWarpgroup / kWarp;
  for (int more = -task.depthwise; more <= task.depthwise; ++more) {
    const int engines = task.depthwise ? guess + more : dense, rest = warps - engines;
    const auto least = [](int channels) { return int(ceil_div(channels, kWarp * kPackChannels)); };
    const int middle =
        std::min(std::max<int>(std::lround(rest * source / (source + target)), least(depth)),
                 rest - least(slice));
    for (int sources = std::max(middle - 1, 1); sources <= std::min(middle + 1, rest - 1);
         ++sources) {
      visit(Shape{slice, 0, 0, engines, sources});
    }
  }
}

// Calls `visit` with the plans for tiles of growing multiples of `unit` cells. False if none fits.
bool each_tile(const Task& task, const Card& card, Shape shape, int unit,
               const std::function<void(const Plan&)>& visit) {
  bool found = false, goes_on = true;
  for (int units = 1; goes_on && units <= 32; units += 1 << std::max(ceil_log2(units + 1) - 2, 0)) {
    goes_on = false, shape.cells = units * unit;
    for (shape.source_tiles = 2; shape.source_tiles <= 2 + task.backward; ++shape.source_tiles) {
      for (int deep = 0; deep < (task.backward ? 4 : 2); ++deep) {
        shape.deep[0] = deep % 2, shape.deep[1] = deep / 2;
        if (const auto plan = plan_of(task, card, shape)) {
          visit(*plan), found = true, goes_on = plan->tiles > plan->parts;
        }
      }
    }
  }
  return found;
}

}  // namespace

void each_plan(const Task& task, const Card& card, const std::function<void(const Plan&)>& visit) {
  const int channels = task.backward ? task.channels : task.outputs;
  const int columns = task.window.size[1] > 1 ? Axis(task.window, 2).cells() : 1;
  for (int slices = 1, last = 0; slices <= channels / kDepth + 1; ++slices) {
    const int slice = std::min(round_up(ceil_div(channels, slices), kDepth), channels);
    if (std::exchange(last, slice) == slice) continue;
    each_share(task, slice, [&](Shape shape) {
      for (int widest = 128; widest >= 16; widest /= 2) {
        const int bands = ceil_div(columns, widest);
        if (std::exchange(shape.bands, bands) == bands) continue;
        // A depthwise tile has a strip for each worker, if that fits.
        int strips = task.depthwise ? workers(task, shape) : 1;
        const int strip = task.depthwise
                              ? strip_cells(task.backward)
                              : kColumns * result_warps(task, shape) * kWarp / kWarpgroup;
        while (strips && !each_tile(task, card, shape, strips * strip, visit)) {
          strips /= 2;
        }
      }
    });
  }
}

Plan choose(const Task& task, const Card& card) {
  // The search takes longer than a kernel, and every launch asks.
  const Window& w = task.window;
  thread_local std::map<std::vector<int64_t>, Plan> known;
  std::vector<int64_t> key{task.images,   task.channels, task.outputs,  task.depthwise,
                           task.backward, task.normed,   task.residual, task.measured,
                           task.keeps,    task.curved,   task.room,     card.multiprocessors,
                           card.shared};
  for (int a = 1; a < 3; ++a) {
    key.insert(key.end(),
               {w.input[a], w.output[a], w.size[a], w.stride[a], w.dilation[a], w.low[a]});
  }
  if (const auto found = known.find(key); found != known.end()) return found->second;

  Plan best{};
  double least = INFINITY;
  each_plan(task, card, [&](const Plan& plan) {
    if (const double time = estimate(task, card, plan); time < least) least = time, best = plan;
  });
  require(best.slice > 0, "the layer does not fit into the card's shared memory");
  return known[key] = best;
}

}  // namespace jax_ops::normed_conv
