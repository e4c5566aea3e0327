// How a pass is shared out among blocks and warps, and where a block keeps what.
//
// A pass goes from a *source* to a *target*: from x to y, or backwards from y to x. A *cell* is a
// pixel of y, with those of x that a stride steps over, its *phases*. All cells lie on one line,
// the *canvas*: image after image, in *bands* of columns, with empty cells for the padding. So a
// tap is the same shift for every cell, and a *tile* is any run of cells, whatever the images'
// size.
//
// A block takes a *slice* of the target's channels, and one tile in each *round*. In shared memory
// a tile has a *plane* for each pack of channels, in which pixel follows pixel. pipeline.cuh says
// what each warp does.
#pragma once

#include <functional>

#include "normed_conv/normed_conv.h"

namespace jax_ops::normed_conv {

// As many as have enough registers. A multiprocessor runs one block.
JAX_OPS_INLINE constexpr int block_warps(bool backward, bool depthwise) {
  return !backward ? 24 : depthwise ? 20 : 16;
}

constexpr int kMostSourceTiles = 3, kTargetTiles = 2;
constexpr int kShallow = 4, kDeep = 8;  // The packs of each array that a thread has on their way.
constexpr int kSignalPacks = 8;         // Shared memory starts with the pipeline's signals.

// Dense layers. A product has `kRows` channels by `kColumns` pixels, or in the kernel's gradient by
// so many channels. The engine has registers for `kMostBlocks` of the latter.
constexpr int kWarpgroup = 128, kRows = 64, kColumns = 32, kDepth = 16, kMostBlocks = 10;
constexpr int kMostRuns = 32, kLongestRun = 4;

// Few channels would leave half of the rows empty. So they are the columns, and pixels the rows.
JAX_OPS_INLINE constexpr bool is_turned(int channels, int cells) {
  return channels <= kColumns && cells % kRows == 0;
}

// Depthwise layers. A thread takes a *lane* of channels, in a *strip* of cells. These leave
// registers for the kernel's gradient, and an odd length keeps neighbours in their own banks.
JAX_OPS_INLINE constexpr int lane_channels(bool backward, int taps) {
  return backward && taps > 9 ? 2 : 4;
}
JAX_OPS_INLINE constexpr int strip_cells(bool backward) { return backward ? 5 : 7; }

// The work of one launcher's call.
struct Task : Layer {
  bool backward;
  bool normed, residual;  // Those of x.
  bool measured;          // The statistics of y, or their cotangents.
  bool keeps;             // `a`, or its cotangent.
  bool curved;            // The activation takes an exponential.
  int64_t room;
};

template <typename T>
Task task_of(const Problem<T>& p, bool backward, bool measured, bool keeps) {
  using activations::Name;
  const bool straight = p.name == Name::linear || p.name == Name::relu || p.name == Name::relu6 ||
                        p.name == Name::maximum || p.name == Name::leaky ||
                        p.name == Name::leaky_relu;
  return {p,        backward, p.mean != nullptr, p.residual != nullptr,
          measured, keeps,    !straight,         p.room};
}

struct Card {
  int multiprocessors, shared;
};

// The source or the target of a tile. Places in shared memory count in packs.
struct Side {
  int channels, height, width, stride[2];  // Those of the array.
  int phases, length;                      // `length` cells in each phase.
  int lead;                                // How many of them lie before the tile's own.
  int first_thread, threads, packs;
  int step, turns, pixels;  // Its threads take `step` pixels in each turn, and so many in all.
  int pitch, tile_size;     // From one plane to the next, and from one tile to the next.
  int arrays, depth;        // Those that land, and `kShallow` or `kDeep`.
  int lists_at, numbers_at, tiles_at, landing_at;
  // In bytes: what a turn takes of a list, of a thread's slots and of a plane, and the first two's
  // whole rings.
  unsigned list_step, slot_step, plane_step, list_ring, slot_ring;
  Divisor by_packs, by_length, by_pixels;
};

struct Tap {
  int source;  // The pixel of the source's tile that the first cell meets.
  int phase;   // That of the target.
};

// Products that follow each other with no test in between, each over `kDepth` channels of one tap:
// their first operands' places in the source's tile and in the kernel.
struct alignas(8) Run {
  int source, weights;
};

// A product of a dense kernel's gradient: its first channels, and its operands' places in the
// tiles.
struct Block {
  short tap, output, input;
  int source, target;
};

// What a plan is free to choose.
struct Shape {
  int slice, cells, bands;
  int engine_warps, source_warps;  // The target has the others.
  int source_tiles;
  bool deep[2];  // The source's landing, and the target's.
};

struct Plan : Shape {
  // The launcher's: all arrays of half types are aligned.
  bool aligned;
  float undo;  // Also the launcher's: the factor of all results of the backward pass's engine.
  // A row of the canvas has `pitch` cells, of which a band owns `width`, from `margin` on. A band
  // has `period` rows. In a `flat` canvas a cell's index is that of its pixels.
  bool flat;
  int pitch, width, margin, period, canvas;
  Divisor by_pitch, by_period, by_bands;
  int result_warps;  // The engine's first ones. A second warpgroup may sum the gradient instead.
  int tiles, slices, parts;
  Divisor by_slices, by_parts;
  int lists, ahead;  // A block knows the pixels of so many tiles, up to so many rounds ahead.
  Side source, target;
  // A dense kernel is a tile of outputs, whose pixels are `inputs` channels for each tap.
  int weights_at, weights_pitch, inputs;
  Divisor by_inputs;
  int workers;  // The strips that a depthwise layer takes at a time.
  Divisor by_workers;
  int shared_bytes;
  // The blocks of one part leave so many numbers in scratch space. In the backward pass, those of
  // the kernel's gradient come first.
  int part_size, gradient_size;
  int tap_count, block_count;
  Tap taps[kMostTaps];
  Block blocks[kMostBlocks];
  int run_length, run_ends[4];  // The runs are in the order of the target's phases.
  Run runs[kMostRuns];
};

// Calls `visit` with each plan that is worth an estimate.
void each_plan(const Task& task, const Card& card, const std::function<void(const Plan&)>& visit);

// A thread's instructions for one pack of each side, and for one cell of it in a depthwise engine.
struct Instructions {
  double source, target, slides;
};
Instructions instructions(const Task& task);

// Microseconds on an H100, good enough to rank the plans of one task.
double estimate(const Task& task, const Card& card, const Plan& plan);

// The plan with the least estimate.
Plan choose(const Task& task, const Card& card);

}  // namespace jax_ops::normed_conv
