// Brings a pooling problem to the form that suits the kernels, and divides it among threads.

#include <climits>
#include <numeric>
#include <utility>

#include "pool/pool.h"

namespace jax_ops::pool {
namespace {

bool is_pooled(const Axis& a) {
  return a.size > 1 || a.stride > 1 || a.low > 0 || a.input != a.output;
}

bool is_absent(const Axis& a) { return !is_pooled(a) && a.input == 1; }

// The pitches are those of this axis on entry, and of the next outer one on return.
PlannedAxis planned(const Axis& a, bool backward, int64_t& source_pitch, int64_t& target_pitch) {
  const int common = std::gcd(a.stride, a.dilation), tap_step = backward ? a.stride / common : 1;
  const PlannedAxis axis{a,
                         tap_step,
                         backward ? -a.dilation / common : a.dilation,
                         Divisor(a.stride),
                         Divisor(a.dilation),
                         Divisor(tap_step),
                         source_pitch,
                         target_pitch};
  source_pitch *= backward ? a.output : a.input;
  target_pitch *= backward ? a.input : a.output;
  return axis;
}

// `piece` if cutting `count` into such pieces leaves few threads idle, or else `otherwise`.
int piece_of(int count, int piece, int otherwise) {
  return ceil_div(count, piece) * piece - count <= count / 8 ? piece : otherwise;
}

}  // namespace

Problem simplified(Problem p) {
  for (int i = 0; i < 2 && !is_pooled(p.x) && int64_t{p.channels} * p.x.input <= INT_MAX; ++i) {
    p = {Axis{}, p.z, p.y, p.images, p.channels * p.x.input};
  }
  for (Axis* axis : {&p.z, &p.y}) {
    if (is_pooled(*axis)) break;
    p.images *= std::exchange(*axis, Axis{}).input;
  }
  return p;
}

bool arrange_for_runs(Problem& p, int size, int stride) {
  Axis& outermost = !is_absent(p.z) ? p.z : !is_absent(p.y) ? p.y : p.x;
  if (outermost.size != size || outermost.stride != stride || outermost.dilation != 1) return false;
  if (&outermost == &p.x && p.channels < 16) return false;
  if (outermost.input == 0 || p.z.size * p.y.size * p.x.size > kNoTap) return false;
  std::swap(p.z, outermost);
  return true;
}

Plan make_plan(const Problem& p, bool backward, int run, int lanes, bool packed) {
  Plan plan;
  plan.images = p.images;
  plan.source_image = plan.target_image = plan.channels = p.channels;
  plan.x = planned(p.x, backward, plan.source_image, plan.target_image);
  plan.y = planned(p.y, backward, plan.source_image, plan.target_image);
  plan.z = planned(p.z, backward, plan.source_image, plan.target_image);

  const auto targets = [&](const Axis& a) { return backward ? a.input : a.output; };
  const int packs = packed ? p.channels / lanes : p.channels;
  // A warp's long accesses gain more than a compact tile, except in a forward run whose windows
  // share most of their rows.
  const bool compact = packed && run > 1 && !backward && p.y.size > 2 * p.y.stride;
  const int chunk = piece_of(packs, compact ? 8 : packed ? kWarp : 2 * kWarp, packs);
  const int band = compact && chunk >= 4 ? piece_of(targets(p.y), 4, 1) : 1;
  // Backward, a run starts where a window does, which may be in the padding.
  const int lead = backward && run > 1 ? p.z.low % p.z.stride : 0;
  plan.in_chunk = Radix(chunk);
  plan.in_band = Radix(band);
  plan.columns = Radix(targets(p.x));
  plan.bands = Radix(ceil_div(targets(p.y), band));
  plan.chunks = Radix(ceil_div(packs, chunk));
  plan.runs = Radix(ceil_div(lead + targets(p.z), run));
  plan.threads = (packed ? p.images : ceil_div(p.images, lanes)) * chunk * band *
                 plan.columns.base * plan.bands.base * plan.chunks.base * plan.runs.base;
  return plan;
}

}  // namespace jax_ops::pool
