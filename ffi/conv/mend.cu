// The kernels that mend a finished result, as exact.cuh explains. Finite data costs them one read,
// of the result or else of the operands that could have spoiled it.

#include "conv/exact.cuh"
#include "jax_ops/launch.cuh"

namespace jax_ops::conv {
namespace {

constexpr int kThreads = 512, kLoads = 8;
constexpr int kTeam = 16;  // So many neighbouring elements of the gradient are summed together.
constexpr int64_t kLaunchCost = 1 << 20;  // A launch takes as long as reading so many values.

// The elements of an array that this block takes.
struct Span {
  int64_t first, end;

  __device__ explicit Span(int64_t size) {
    const int64_t length = ceil_div(size, int64_t{gridDim.x} * kTeam) * kTeam;
    first = blockIdx.x * length, end = min(first + length, size);
  }

  // Whether any of them is not finite. The whole block must ask.
  template <typename T>
  __device__ bool spoiled(const T* array) const {
    bool found = false;
    for (int64_t i = first + threadIdx.x; i < end; i += kLoads * kThreads) {
      T values[kLoads];
#pragma unroll
      for (int k = 0; k < kLoads; ++k) values[k] = array[min(i + k * kThreads, end - 1)];
#pragma unroll
      for (int k = 0; k < kLoads; ++k) found |= !isfinite(Compute<T>(values[k]));
    }
    return __syncthreads_or(found);
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    survey(const T* kernel, int64_t weights, const T* source, int64_t sources, bool* flags) {
  const bool found = Span(weights).spoiled(kernel) || (sources && Span(sources).spoiled(source));
  if (threadIdx.x == 0) flags[blockIdx.x] = found;
}

// The flags, if there are any, are those of `survey`.
template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    redo_target(const __grid_constant__ Problem p, const __grid_constant__ Arrays<T> arrays,
                int64_t size, const bool* flags, int flag_count) {
  if (flag_count && !__syncthreads_or(threadIdx.x < flag_count && flags[threadIdx.x])) return;
  const Span span(size);
  if (!span.spoiled(arrays.target)) return;
  for (int64_t i = span.first + threadIdx.x; i < span.end; i += kThreads) {
    if (!isfinite(Compute<T>(arrays.target[i]))) arrays.target[i] = T(exact_target(p, arrays, i));
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    redo_gradient(const __grid_constant__ Problem p, const __grid_constant__ Arrays<T> arrays,
                  const __grid_constant__ Positions positions) {
  const Span span(p.kernel_size());
  if (!span.spoiled(arrays.gradient)) return;
  __shared__ Compute<T> sums[kThreads];
  for (int64_t first = span.first; first < span.end; first += kTeam) {
    const int64_t i = first + threadIdx.x % kTeam;
    const bool wanted = i < span.end && !isfinite(Compute<T>(arrays.gradient[i]));
    Compute<T> sum = 0;
    if (wanted)
      sum = exact_gradient(p, arrays, i, positions, threadIdx.x / kTeam, kThreads / kTeam);
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (wanted && threadIdx.x < kTeam) {
      for (int other = threadIdx.x + kTeam; other < kThreads; other += kTeam) sum += sums[other];
      arrays.gradient[i] = T(sum);
    }
    __syncthreads();
  }
}

int64_t blocks_for(int64_t size, int per_block) {
  return std::min<int64_t>(ceil_div(size, per_block), 2 * multiprocessors());
}

}  // namespace

template <typename T>
void mend_target(const Problem& p, bool by_source, const Arrays<T>& arrays, cudaStream_t stream) {
  const int64_t size = p.reversed().source_size(), sources = by_source ? p.source_size() : 0;
  const int64_t suspects = p.kernel_size() + sources;
  bool* const flags = static_cast<bool*>(arrays.scratch);
  int flag_count = 0;
  if (suspects + kLaunchCost < size) {
    flag_count = std::min<int64_t>(
        {blocks_for(suspects, kThreads * kLoads), arrays.scratch_bytes, kThreads});
    launch(survey<T>, flag_count, kThreads, 0, stream, arrays.kernel, p.kernel_size(),
           arrays.source, sources, flags);
  }
  launch(redo_target<T>, blocks_for(size, kThreads), kThreads, 0, stream, p, arrays, size, flags,
         flag_count);
}

template <typename T>
void mend_gradient(const Problem& p, const Arrays<T>& arrays, cudaStream_t stream) {
  launch(redo_gradient<T>, blocks_for(p.kernel_size(), kTeam), kThreads, 0, stream, p, arrays,
         Positions(p));
}

#define INSTANTIATE(T)                                                             \
  template void mend_target(const Problem&, bool, const Arrays<T>&, cudaStream_t); \
  template void mend_gradient(const Problem&, const Arrays<T>&, cudaStream_t);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace jax_ops::conv
