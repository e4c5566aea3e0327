// How a norm is shared out among blocks.
//
// A thread goes down one *column* of packs, so its channels never change and their numbers stay in
// registers. With channels last a pack holds neighbouring channels, and else pixels of one channel.
// A *tile* is `width` columns of one instance, and its rows are dealt out among `bands` blocks.
//
// A block goes through its rows twice: for their sums, and then for the result. In between it keeps
// as many as fit in shared memory. Tiles that do not fit there together take turns, in *rounds*.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "norm/norm.h"

namespace jax_ops::norm {

constexpr int kMostWarps = 16;  // Those that a multiprocessor has registers for.
constexpr int kMostThreads = kMostWarps * kWarp;
constexpr int kMostWidth = 16;
constexpr int kChannelNumbers = 7;  // Those that shared memory holds for each channel of a tile.
constexpr int kRing = 4;            // A thread has up to so many packs of each array on their way.

// How the blocks that share a group learn each other's sums.
enum class Meeting {
  kNone,         // Each group has a single block, or there are no sums.
  kBarrier,      // All blocks run at once, and wait for each other.
  kSecondLaunch  // The card cannot hold them at once.
};

// The work of one launcher's call.
struct Task : Layout {
  int pack;   // The values in 16 bytes.
  int parts;  // As in `Problem`.
  bool sums;
  int reread;   // The arrays that both loops read.
  int once;     // Those that one loop reads.
  int written;  // Those that are written.
  int cell;     // The bytes of shared memory for one number of arithmetic.

  JAX_OPS_INLINE bool planar() const { return inner > 1; }
  // With channels last a row is whole packs, and so may hold all channels several times.
  int copies() const { return planar() ? 1 : pack / std::gcd(channels, pack); }
  int lanes() const { return planar() ? 1 : pack; }  // The channels of a column.
  int columns() const { return channels * copies() / lanes(); }
  int64_t rows() const {
    return planar() ? outer * ceil_div(inner, pack) : ceil_div(outer, copies());
  }
};

struct Card {
  int multiprocessors;
  int shared;   // The bytes that one block can have.
  int reserve;  // Those that each further block costs.
};

struct Plan {
  int width, warps, bands;
  int64_t together;  // The tiles of a round.
  Meeting meeting;
  int slots;  // The packs of each array that a thread holds in shared memory.

  JAX_OPS_INLINE int threads() const { return warps * kWarp; }
  JAX_OPS_INLINE int warp_rows() const { return kWarp / width; }
  int64_t slices(const Task& task) const { return ceil_div(task.columns(), width); }
  int64_t tiles(const Task& task) const { return task.instances * slices(task); }
  int64_t rounds(const Task& task) const { return ceil_div(tiles(task), together); }
  int64_t steps(const Task& task) const {
    return ceil_div(task.rows(), int64_t{bands} * warps * warp_rows());
  }

  // Shared memory starts with the `Tables` of merge.cuh.
  int table_bytes(const Task& task) const {
    return threads() * (2 * task.lanes() * task.cell + 4) +
           kChannelNumbers * width * task.pack * task.cell;
  }
  int shared_bytes(const Task& task) const {
    return table_bytes(task) + (slots * task.reread + kRing * task.once) * threads() * 16;
  }
};

// Calls `visit` with each plan that is worth an estimate.
template <typename Visit>
void each_plan(const Task& task, const Card& card, Visit visit) {
  const int widest = std::min(task.columns(), kMostWidth);
  for (int width = 1; width <= widest; ++width) {
    const bool even = task.columns() % width == 0, round = (width & (width - 1)) == 0;
    if (!even && !round) continue;
    for (int warps = kMostWarps; warps > 0; warps /= 2) {
      const int neighbours = kMostWarps / warps, resident = neighbours * card.multiprocessors;
      const auto offer = [&](int64_t bands, int64_t together, Meeting meeting) {
        Plan plan{width, warps, static_cast<int>(bands), together, meeting};
        const int room = (card.shared + card.reserve) / neighbours - card.reserve;
        const int most = (room - plan.shared_bytes(task)) / (plan.threads() * 16);
        const int fits = task.reread ? most / task.reread : most < 0 ? 0 : kRing;
        const bool keeps = task.sums && meeting != Meeting::kSecondLaunch;
        plan.slots = std::min<int64_t>(plan.steps(task), keeps ? fits : kRing);
        if (fits >= std::min<int64_t>(plan.steps(task), kRing)) visit(plan);
      };
      const Plan shape{width, warps};
      const int64_t slices = shape.slices(task), tiles = shape.tiles(task);
      int64_t most_bands = ceil_div(task.rows(), warps * shape.warp_rows());
      if (task.sums) most_bands = std::min<int64_t>(most_bands, task.parts / task.copies());
      const auto bands_for = [&](int64_t together) {
        return std::clamp<int64_t>(resident / together, 1, most_bands);
      };
      if (!task.sums) {
        offer(bands_for(tiles), tiles, Meeting::kNone);
        continue;
      }
      // A group that is cut by the tiles keeps all those of its instance in one round.
      const bool cut = task.copies() > 1 || (slices > 1 && width * task.lanes() % task.group);
      const int64_t unit = cut ? slices : 1, units = tiles / unit;
      if (!cut) offer(1, tiles, Meeting::kNone);
      offer(bands_for(tiles), tiles, Meeting::kSecondLaunch);
      if (unit > resident) continue;
      const int64_t fewest = ceil_div(units, resident / unit);
      for (int64_t rounds = fewest, last = 0; rounds <= std::min(units, fewest + 64);
           rounds += ceil_div(rounds, 3)) {
        const int64_t together = ceil_div(units, rounds) * unit, bands = bands_for(together);
        if (together != last && (cut || bands > 1)) offer(bands, together, Meeting::kBarrier);
        last = together;
      }
    }
  }
}

// Microseconds on an H100, good enough to rank the plans of one task.
double estimate(const Task& task, const Card& card, const Plan& plan);

// The plan with the least estimate.
Plan choose(const Task& task, const Card& card);

}  // namespace jax_ops::norm
