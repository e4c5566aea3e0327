// The launcher of depthwise convolution: the runs of a window, and the tile that costs least.

#include "conv/depthwise.cuh"

namespace jax_ops::conv {
namespace {

struct Choice {
  SlidePlan plan;
  int lanes, strip;
  double cost = INFINITY;  // Roughly in cycles. It stays infinite if the kernel cannot do the pass.
};

// Cuts each row of taps into runs of about equal length. False if they are too many.
bool list_runs(SlidePlan& p, int pitch) {
  const Tiling& t = p.tiling;
  const Axis& x = t.axis[3];
  p.run_count = p.batch_count = 0, p.longest_run = 1,
  p.tap_step = x.runs * x.tap_step * x.tap_pitch;
  for (int phase = 0; phase < t.phases; ++phase) {
    Run* const runs = p.runs + p.run_count;
    for (int row = 0; row < t.taps; row += x.taps) {
      for (int run = 0; run < x.runs; ++run) {
        std::vector<int> taps;
        for (int tap = row + run; tap < row + x.taps; tap += x.runs) {
          if (t.kernel_tap(tap, phase) >= 0) taps.push_back(tap);
        }
        for (int first = 0, left = taps.size(); left > 0;) {
          if (p.run_count == kMostRuns) return false;
          const int count = ceil_div(left, ceil_div(left, kLongestRun));
          p.runs[p.run_count++] = {t.shift(taps[first]) * pitch,
                                   short(t.kernel_tap(taps[first], phase)), short(count)};
          p.longest_run = std::max(p.longest_run, count), first += count, left -= count;
        }
      }
    }
    Run *const end = p.runs + p.run_count, *next = runs;
    std::stable_sort(runs, end, [](const Run& a, const Run& b) { return a.count > b.count; });
    do {
      if (p.batch_count == kMostBatches) return false;
      const short count = next < end ? next->count : 1;
      while (next < end && next->count == count) ++next;
      p.batches[p.batch_count++] = {t.place_of_phase(phase), short(next - p.runs), count,
                                    next == end};
    } while (next < end);
  }
  return true;
}

// With workers of so many lanes, whose strips of so many positions run along the axis `along`.
template <typename T>
Choice plan_with(const Problem& problem, bool target, int64_t capacity, int lanes, int strip,
                 int along) {
  Choice choice{{Tiling(problem)}, lanes, strip};
  SlidePlan& p = choice.plan;
  std::swap(p.tiling.axis[along], p.tiling.axis[3]);
  const int channels = lanes * kLaneChannels, pitch = channels * sizeof(T),
            workers = kSlideThreads / lanes;
  const bool gradient = capacity > 0, odd_rows = pitch < 128;
  p.tiling.cut({{1, 1, 1, strip}}, odd_rows);
  if (!p.tiling.addressable || !list_runs(p, pitch)) return choice;
  p.channels = problem.channels, p.kernel_taps = problem.window.taps();
  p.slices = ceil_div(p.channels, channels);
  p.run_blocks = gradient ? ceil_div(p.run_count, workers) : 1;
  p.block_runs = ceil_div(p.run_count, p.run_blocks),
  p.copies = std::max(workers / p.block_runs, 1);
  const int weight_bytes = target * (p.run_count * p.longest_run + 1) * channels * sizeof(float);

  // A thread's instructions for one strip: multiply-adds, and loads with their conversions.
  const int load = sizeof(T) == 2 ? 1 + kLaneChannels : 2;
  int for_target = p.tiling.phases * (9 * strip + 30);
  for (int i = 0; i < p.run_count; ++i) {
    for_target += p.runs[i].count * (strip * kLaneChannels + 1 + load) + (strip - 1) * load + 8;
  }
  const int for_gradient =
      p.longest_run * (strip * kLaneChannels + load) + (2 * strip - 1) * load + 10;
  const int cores = multiprocessors(), limit = shared_limit();
  const auto measure = [&](const Tiling& t) {
    p.strips = t.positions / strip;
    p.weights_at = Tour::bytes(t.pixels, gradient * t.positions),
    p.strips_at = p.weights_at + weight_bytes;
    p.stages_at = ceil_div(p.strips_at + p.strips * sizeof(Strip), 128) * 128;
    p.source_bytes = std::min<int64_t>(int64_t{t.pixels} * pitch, 1 << 20);
    p.stage_bytes = p.source_bytes + gradient * t.positions * pitch;
    p.shared_bytes = std::max<int>(p.stages_at + 2 * p.stage_bytes,
                                   gradient * kSlideThreads * kLongestRun * sizeof(Lane));
    if (p.shared_bytes > limit) return double{INFINITY};
    const int blocks = 2 * (p.shared_bytes + kBlockReserve) > limit ? 1 : 2,
              shares = p.slices * p.run_blocks;
    p.parts = std::clamp<int64_t>(blocks * cores / shares, 1,
                                  gradient ? std::min(capacity, t.tiles) : t.tiles);
    const double pixels = t.pixels + gradient * t.positions;
    const double instructions = target * ceil_div(p.strips, workers) * for_target +
                                gradient * ceil_div(p.strips, p.copies) * for_gradient +
                                pixels * (14 * pitch / kUnit) / kSlideThreads + 60;
    const double crowded = blocks_with(p.shared_bytes, limit) < blocks ? 1.08 : 1;
    // A multiprocessor issues four instructions a cycle, from 8 warps, and gets some 32 bytes.
    const double busy = 2 * instructions + crowded * pixels * (pitch + 8) / 32;
    // A block that is alone there has nothing to hide its barriers behind.
    const int together = ceil_div(int64_t{shares} * p.parts, cores);
    return (ceil_div(t.tiles, p.parts) + 0.3) * (together * busy * (together == 1 ? 1.3 : 1) + 600);
  };
  p.tiling.cut_best(kMostStrips * strip, strip, odd_rows, measure);
  choice.cost = measure(p.tiling);
  list_runs(p, pitch);
  return choice;
}

template <typename T>
Choice plan(const Problem& problem, bool target, int64_t capacity) {
  Choice best;
  if (problem.outputs != problem.channels) return best;
  for (int along = 3; along > 0; --along) {
    if (along < 3 && problem.window.size[along - 1] <= problem.window.size[2]) continue;
    // Widths tend to be multiples of 7 or of 8. With 16 lanes a half type moves whole cache lines.
    for (const auto& [lanes, strip] : {std::pair{8, 7}, {8, 8}, {16, 8}}) {
      if (lanes * sizeof(T) > 32) continue;
      const Choice choice = plan_with<T>(problem, target, capacity, lanes, strip, along);
      if (choice.cost < best.cost) best = choice;
    }
  }
  return best;
}

template <typename T>
bool run_tiled(const Problem& problem, const Arrays<T>& arrays, cudaStream_t stream) {
  const bool target = arrays.target;
  const int64_t capacity = arrays.gradient ? arrays.capacity(problem) : 0;
  const Choice& choice =
      remembered(problem, {target, capacity}, [&] { return plan<T>(problem, target, capacity); });
  if (choice.cost == INFINITY) return false;
  const SlidePlan& p = choice.plan;
  auto function = choice.strip == 7 ? slide<T, 8, 7> : slide<T, 8, 8>;
  if constexpr (sizeof(T) == 2) {
    if (choice.lanes == 16) function = slide<T, 16, 8>;
  }
  const int aligned =
      std::min(alignment(arrays.source, p.channels), alignment(arrays.opposite, p.channels));
  launch(function, int64_t{p.slices} * p.run_blocks * p.parts, kSlideThreads, p.shared_bytes,
         stream, p, problem, arrays, aligned,
         std::min<int>(alignment(arrays.target, p.channels) / sizeof(T), kLaneChannels));
  if (arrays.gradient) add_parts(problem, p.parts, arrays, stream);
  return true;
}

}  // namespace

template <typename T>
void depthwise(const Problem& problem, const Arrays<T>& arrays, cudaStream_t stream) {
  if constexpr (sizeof(T) < 8) {
    // The gradient is summed over a pass without phases.
    if (arrays.gradient && problem.transposed && problem.strided()) {
      if (arrays.target) depthwise(problem, arrays.for_target(), stream);
      return depthwise(problem.reversed(), arrays.reversed(), stream);
    }
    if (run_tiled(problem, arrays, stream)) return;
  }
  depthwise_untiled(problem, arrays, stream);
}

#define INSTANTIATE(T) template void depthwise(const Problem&, const Arrays<T>&, cudaStream_t);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace jax_ops::conv
