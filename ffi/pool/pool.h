// Maximum and average pooling: the problem, its division among threads, and the launchers.
#pragma once

#include "jax_ops/errors.h"
#include "jax_ops/floats.h"
#include "jax_ops/numbers.h"

namespace jax_ops::pool {

constexpr int kThreads = 128;  // In a block. Larger ones fill a multiprocessor's registers worse.
constexpr int kNoTap = 255;    // No window that is taken in runs has a tap of this index.

// The windows along one axis. The last may overhang the padding. By default the axis is absent.
struct Axis {
  int input = 1, output = 1, size = 1, stride = 1, dilation = 1, low = 0;
  int counted_begin = 0, counted_end = 1;  // The coordinates that count in an average's divisor.
};

// The image is (images, *input, channels). Planes are images of one channel.
struct Problem {
  Axis z, y, x;
  int64_t images;
  int channels;
};

// An equal problem, in which outer axes that are not pooled have joined the images, and inner ones
// the channels. The axes that remain come last.
Problem simplified(Problem problem);

// Moves the outermost axis of a simplified problem to z, if its windows have this size and stride,
// and threads that each take a run along it would still read neighbouring addresses.
bool arrange_for_runs(Problem& problem, int size, int stride);

// An axis, with what a thread needs to find its taps without a division.
struct PlannedAxis : Axis {
  int tap_step, source_step;  // From one of a thread's taps to its next.
  Divisor by_stride, by_dilation, by_tap_step;
  int64_t source_pitch, target_pitch;  // In elements.
};

// A pass reads its source and writes its target: forward the image and the result, and backward
// the result's cotangent and the image's gradient.
struct Plan {
  PlannedAxis z, y, x;
  int64_t images, source_image, target_image, threads;
  int channels;
  // The digits of a thread's index, fastest first. The rest of it counts images. Channels come in
  // chunks and rows in bands, so that a block can cover a compact tile, whose overlaps stay in L1.
  Radix in_chunk, in_band, columns, bands, chunks, runs;
};

// Each thread takes `run` targets along z, with `lanes` channels each if `packed`, or else with
// one channel of `lanes` images.
Plan make_plan(const Problem& problem, bool backward, int run, int lanes, bool packed);

// A winner is the row-major index of a tap in its window. `winners` may be null here.
template <typename T, typename Winner>
void maximum(const Problem& problem, const T* image, T* result, Winner* winners,
             cudaStream_t stream);

template <typename From, typename To, typename Winner>
void maximum_backward(const Problem& problem, const From* cotangent, const Winner* winners,
                      To* gradient, cudaStream_t stream);

template <typename From, typename To>
void average(const Problem& problem, bool backward, const From* source, To* target,
             cudaStream_t stream);

// Expands `apply(From, To)` for the passes that sum. Between the passes of a window that is taken
// one axis at a time, the sums of a half type stay in float32.
// clang-format off
#define JAX_OPS_EACH_POOL_SUM(apply)                                                        \
  apply(float, float) apply(double, double)                                                 \
  apply(__half, __half) apply(__half, float) apply(float, __half)                           \
  apply(__nv_bfloat16, __nv_bfloat16) apply(__nv_bfloat16, float) apply(float, __nv_bfloat16)
// clang-format on

}  // namespace jax_ops::pool
