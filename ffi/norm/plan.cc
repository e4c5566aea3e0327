#include "norm/plan.h"

#include <array>
#include <map>

namespace jax_ops::norm {

// The constants are a least-squares fit to the times of the candidate plans of 39 layers, for both
// passes in bfloat16. On those layers the plan that they choose is 3.5% slower than the best one on
// average, and 22% at worst.
double estimate(const Task& task, const Card& card, const Plan& plan) {
  const double steps = plan.steps(task), rounds = plan.rounds(task);
  const bool twice = plan.meeting == Meeting::kSecondLaunch;
  const double arrays = task.reread + task.once + task.written;
  const double read_again = task.sums * task.reread * (twice ? 1 : 1 - plan.slots / steps);
  // The blocks of the busiest multiprocessor, and the turns that they take on it.
  const double crowd = ceil_div(plan.together * plan.bands, card.multiprocessors);
  const double turns = rounds * std::ceil(crowd * plan.warps / kMostWarps);

  // Memory serves short runs of bytes badly, and the L2 cache holds part of what is read again.
  const double megabytes = 16e-6 * task.instances * task.rows() * task.columns();
  const double cached = std::min(1., 27.3 * rounds / (megabytes * std::max(task.reread, 1)));
  const int run = task.planar() || plan.slices(task) == 1 ? 512 : plan.width * 16;
  const double waste = (rounds > 1 ? 34.4 : 28.4) / run + (run % 32 ? 1.75 : 0);
  const double memory = 0.163 * megabytes * (arrays + read_again * (1 - cached)) * (1 + waste);
  const double instructions =
      rounds * crowd * plan.warps / kMostWarps * steps * (0.382 * arrays + 0.097 * read_again);
  const double latency = 0.623 * turns * steps;

  // Each block that meets others reads the sums of all bands.
  const bool meets = plan.meeting != Meeting::kNone;
  const double sums = plan.bands * task.copies() * std::max(plan.width * task.lanes(), task.group);
  const double merging = meets * 0.039 * rounds * crowd * sums / plan.threads();
  const double fixed = 3.15 + turns * (twice ? 5.71 : meets ? 4.76 : 2.51);
  return fixed + merging + std::hypot(memory, instructions, latency);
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
