// The mean of position-sensitive pooling, as in planes.cuh but without bank conflicts.
//
// A warp holds 8 planes of 4 boxes, or 16 of 2. Its boxes lie anywhere, so with plane after plane
// in shared memory their accesses collide. Here the map is cut into quads of 2 x 2 pixels, and each
// plane has a bank for each place in a quad. The four corners of any sample have four different
// places, and each box of a warp goes through them in an order of its own.
//
// So eight float32 planes must fit in shared memory: about 7,000 pixels on an H100, 2,000 on a T4.
#pragma once

#include "roi/planes.cuh"

namespace jax_ops::roi::quads {

using planes::kMaxThreads;
using planes::Plan;

constexpr int kLeastPlaneBits = 3;
// The gradient adds four terms for each sample. With more, planes.cuh's one for each pixel is less.
constexpr int kMostScatteredSamples = 2;

// Along a side. They also cover the pixel after the last, to which an edge's samples give no
// weight.
JAX_OPS_INLINE int quads_on(int side) { return side / 2 + 1; }

template <typename T>
int64_t pitch_of(const Problem<T>& p) {
  return 4 * int64_t{quads_on(p.level[0].height)} * quads_on(p.level[0].width);
}

// The two pixels of a sample along one axis, as bytes in shared memory, in a thread's own order.
struct Ends {
  unsigned at[2];
  float weights[2];

  // It starts with the pixel of this `parity`. Quads lie `pitch` apart.
  __device__ __forceinline__ Ends(Sample<float> sample, int parity, unsigned pitch) {
    const bool swap = (sample.low ^ parity) & 1;
    const float high = sample.fraction, low = 1 - high;
    at[0] = ((sample.low + (parity ^ 1)) & ~1) * (pitch / 2), weights[0] = swap ? high : low;
    at[1] = ((sample.low + parity) & ~1) * (pitch / 2), weights[1] = swap ? low : high;
  }
};

// A thread's view of its plane. Its number says at which place in a quad it starts.
class Cells {
 public:
  __device__ __forceinline__ Cells(const Plan& plan, int width)
      : bits_(plan.plane_bits),
        across_(quads_on(width)),
        parity_{int(threadIdx.x >> bits_ & 1), int(threadIdx.x >> bits_ >> 1 & 1)} {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned cell = (threadIdx.x ^ i << bits_) & ((4 << bits_) - 1);
      places_[i] = SharedPointer(shared_memory<float>() + cell);
    }
  }

  // Calls move(its value in `map`, cell, whether it lies on the map) for the block's cells.
  template <typename T, typename Value, typename Move>
  __device__ __forceinline__ void for_each(const Problem<T>& p, const planes::Block<T>& block,
                                           Value* map, Move move) const {
    if (block.channel() >= p.channels) return;
    const int height = p.level[0].height, width = p.level[0].width;
    map += int64_t{block.image()} * (height * width) * p.channels + block.channel();
    const unsigned first = threadIdx.x >> (bits_ + 2), step = blockDim.x >> (bits_ + 2);
    const int dy = step / across_ * 2, dx = step % across_ * 2;
    int y = first / across_ * 2 + parity_.y, x = first % across_ * 2 + parity_.x;
    const SharedPointer cells(shared_memory<float>());
#pragma unroll 4
    for (unsigned cell = threadIdx.x; y < 2 * quads_on(height); cell += blockDim.x) {
      const bool inside = y < height && x < width;
      move(map + uint64_t{inside ? unsigned(y * width + x) : 0} * unsigned(p.channels), cells[cell],
           inside);
      y += dy, x += dx;
      if (x >= 2 * across_) y += 2, x -= 2 * across_;
    }
  }

  // Calls visit(ends along y, ends along x) for each sample, two columns at a time.
  template <typename Visit>
  __device__ __forceinline__ void for_each_sample(const Bin<float>& bin, Visit visit) const {
    const unsigned pitch = 16 << bits_;
#pragma unroll 1
    for (float j = 0; j < bin.x.count; j += 2) {
      const Ends left(bin.x[j], parity_.x, pitch), right(bin.x[j + 1], parity_.x, pitch);
#pragma unroll 1
      for (float i = 0; i < bin.y.count; ++i) {
        const Ends down(bin.y[i], parity_.y, pitch * across_);
        visit(down, left);
        if (j + 1 < bin.x.count) visit(down, right);
      }
    }
  }

  __device__ float& corner(const Ends& down, int i, const Ends& across, int j) const {
    return places_[2 * i + j].at_byte(down.at[i] + across.at[j]);
  }

 private:
  unsigned bits_, across_;
  int2 parity_;
  SharedPointer<float> places_[4];  // In the first quad, in the thread's order.
};

// Calls visit(bin, its cotangent) for the thread's boxes. The loads for each start before the box
// in front of it is visited.
template <typename T, typename Visit>
__device__ __forceinline__ void for_each_cotangent(const Problem<T>& p, const Plan& plan,
                                                   const planes::Block<T>& block,
                                                   const T* cotangent, Visit visit) {
  if (block.channel() >= p.channels) return;
  const planes::Place place = block.place();
  const int2 range = range_of(p, block.image());
  const unsigned step = blockDim.x >> plan.plane_bits, stop = max(range.y, 0);
  BinSpans<float> spans{};
  T loaded{};
  const auto start = [&](unsigned box) {
    if (box >= stop || (p.sources && __ldg(&p.sources[box].x) != block.image())) return false;
    spans = spans_of(p, box, place.row, place.column);
    loaded = __ldg(cotangent + int64_t{box} * p.channels + place.in_box);
    return true;
  };
  unsigned box = range.x + (threadIdx.x >> plan.plane_bits);
#pragma unroll 1
  for (bool next = start(box); box < stop; box += step) {
    const Bin<float> bin(p, p.level[0], spans);
    const T g = loaded;
    const bool own = next;
    next = start(box + step);
    if (own) visit(bin, g);
  }
}

// Without a fused multiply-add the order of the ends, and so a box's place, changes no result.
__device__ __forceinline__ float blend(const Ends& ends, float first, float second) {
  return __fmul_rn(first, ends.weights[0]) + __fmul_rn(second, ends.weights[1]);
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads)
    forward_kernel(const __grid_constant__ Problem<T> p, const __grid_constant__ Plan plan,
                   T* result) {
  const planes::Block<T> block(p, plan);
  const Cells cells(plan, p.level[0].width);
  cells.for_each(p, block, p.level[0].map,
                 [](const T* from, float& cell, bool inside) { copy_async(&cell, from, inside); });
  await_copies();
  __syncthreads();
  block.for_each_bin(Order(), [&](const Bin<float>& bin, int, int64_t at) {
    float total = 0;
    cells.for_each_sample(bin, [&](const Ends& down, const Ends& across) {
      const auto row = [&](int i) {
        return blend(across, cells.corner(down, i, across, 0), cells.corner(down, i, across, 1));
      };
      total += blend(down, row(0), row(1));
    });
    result[at] = total * bin.y.factor * bin.x.factor;
  });
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads)
    backward_kernel(const __grid_constant__ Problem<T> p, const __grid_constant__ Plan plan,
                    const T* cotangent, T* gradient) {
  const planes::Block<T> block(p, plan);
  const Cells cells(plan, p.level[0].width);
  for (int i = threadIdx.x; i < plan.band / 4; i += blockDim.x) shared_memory<float4>()[i] = {};
  __syncthreads();
  for_each_cotangent(p, plan, block, cotangent, [&](const Bin<float>& bin, T g) {
    const float share = float(g) * bin.y.factor * bin.x.factor;
    cells.for_each_sample(bin, [&](const Ends& down, const Ends& across) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        atomicAdd(&cells.corner(down, i / 2, across, i % 2),
                  share * down.weights[i / 2] * across.weights[i % 2]);
      }
    });
  });
  __syncthreads();
  cells.for_each(p, block, gradient, [](T* to, float& cell, bool inside) {
    if (inside) *to = T(cell);
  });
}

// The cells are float32: features of that type, or the sums of any but float64.
template <typename T>
bool suit(const Problem<T>& p) {
  return p.path == Path::kPlanes && !p.max && !p.planar_maps &&
         planes::fit(pitch_of(p), sizeof(float), kLeastPlaneBits);
}

template <typename T>
bool suit(const Problem<T>& p, const Gradients<T>& d) {
  return suit(p) && !d.deterministic && p.sample_limit <= kMostScatteredSamples;
}

inline void forward(const Problem<float>& p, float* result, cudaStream_t stream) {
  const Plan plan(p, pitch_of(p), sizeof(float), 0, kMaxThreads, false);
  launch(forward_kernel<float>, plan.blocks, plan.threads, plan.bytes, stream, p, plan, result);
}

template <typename T>
void backward(const Problem<T>& p, const Gradients<T>& d, cudaStream_t stream) {
  const Plan plan(p, pitch_of(p), 0, sizeof(float), kMaxThreads, false);
  launch(backward_kernel<T>, plan.blocks, plan.threads, plan.bytes, stream, p, plan, d.cotangent,
         d.maps[0]);
}

}  // namespace jax_ops::roi::quads
