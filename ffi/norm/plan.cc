#include "norm/plan.h"

#include <array>
#include <map>

namespace jax_ops::norm {

// The constants are a least-squares fit to the times of the candidate plans of 110 random layers,
// in both layouts, in bfloat16 and float32, each timed behind a kernel that wrote its input. On 33
// other layers from published models, the plan that they choose is 2% slower than the best one on
// average, and 12% at worst.
double estimate(const Task& task, const Card& card, const Plan& plan) {
  const double steps = plan.steps(task), rounds = plan.rounds(task);
  const bool twice = plan.meeting == Meeting::kSecondLaunch;
  const double arrays = task.reread + task.once + task.written;
  const double read_again = task.sums * task.reread * (twice ? 1 : 1 - plan.slots / steps);
  // The blocks of the busiest multiprocessor, and the turns that they take on it.
  const int64_t blocks = plan.together * plan.bands;
  const double crowd = ceil_div(blocks, card.multiprocessors);
  const double turns = rounds * std::ceil(crowd * plan.warps / kMostWarps);

  // The L2 cache holds part of what is read again.
  const double megabytes = 16e-6 * task.instances * task.rows() * task.columns();
  const double cached = std::min(1., 11.5 * rounds / (megabytes * std::max(task.reread, 1)));
  // Memory serves a warp's run of bytes badly if it is short, or ends inside a sector or a pair.
  const int across = plan.slices(task) == 1 ? kWarp : plan.width;
  const int run = 16 * (task.planar() ? plan.warp_rows() : across);
  const double waste = 10.2 / run + (run % 32 ? 0.314 : 0) + (run % 64 ? 0.072 : 0);
  const double memory = 0.295 * megabytes * (arrays + read_again * (1 - cached)) * (1 + waste);
  const double instructions = 0.216 * rounds * crowd * plan.warps / kMostWarps * steps * arrays;
  const double latency = 0.233 * turns * steps;

  // Each block that meets others reads the sums of all bands, which grows worse as they contend.
  const double sums = plan.bands * task.copies() * std::max(plan.width * task.lanes(), task.group);
  const double merging =
      rounds * (0.023 * crowd * sums / plan.threads() + std::pow(sums / 4790, 2));
  const double waiting = 1.65 * turns + (twice ? 2.36 * turns : 0.00245 * rounds * blocks);
  const double meeting = plan.meeting == Meeting::kNone ? 0 : merging + waiting;
  const double fixed = 1.84 + turns * (0.874 + 0.341 * task.sums * task.lanes());
  return fixed + meeting + std::hypot(memory, instructions, latency);
}

Plan choose(const Task& task, const Card& card) {
  // The search takes about as long as a small layer's kernel, and every launch asks.
  using Key = std::array<int64_t, 15>;
  thread_local std::map<Key, Plan> known;
  const Key key{task.instances,       task.outer,  task.channels, task.inner,
                task.group,           task.pack,   task.parts,    task.sums,
                task.reread,          task.once,   task.written,  task.cell,
                card.multiprocessors, card.shared, card.reserve};
  if (const auto found = known.find(key); found != known.end()) return found->second;

  Plan best{};
  double least = INFINITY;
  each_plan(task, card, [&](const Plan& plan) {
    if (const double time = estimate(task, card, plan); time < least) least = time, best = plan;
  });
  require(best.width > 0, "the card has too little shared memory");
  return known[key] = best;
}

}  // namespace jax_ops::norm
