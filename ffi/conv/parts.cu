// The last step of the kernel's gradient: the sum of the blocks' partial sums.

#include "common/parts.cuh"
#include "conv/conv.h"

namespace jax_ops::conv {
namespace {

// Scratch space holds the partial sums as (parts, the kernel's size).
template <typename T>
struct KernelSums {
  const Compute<T>* parts;
  T* gradient;

  __device__ Summands<Compute<T>, T> operator()(int64_t element) const {
    return {parts + element, gradient + element};
  }
};

}  // namespace

template <typename T>
void add_parts(const Problem& problem, int parts, const Arrays<T>& arrays, cudaStream_t stream) {
  const int size = problem.kernel_size();
  const KernelSums<T> layout{static_cast<const Compute<T>*>(arrays.scratch), arrays.gradient};
  sum_parts<Compute<T>>(layout, size, parts, size, stream);
}

#define INSTANTIATE(T) template void add_parts(const Problem&, int, const Arrays<T>&, cudaStream_t);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace jax_ops::conv
