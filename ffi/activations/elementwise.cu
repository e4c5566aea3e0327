// Plain and gated activations. A block owns consecutive values of the result, and a thread a few
// packs of them. Where packs are not whole or not aligned, the threads take single values in turn.

#include "activations/formulas.cuh"
#include "jax_ops/launch.cuh"

namespace jax_ops::activations {
namespace {

constexpr int kThreads = 256;

// A thread has at least 32 bytes on their way.
template <bool kGated, bool kBackward>
constexpr int kPacks = kGated || kBackward ? 1 : 2;

// The gated backward pass would take more registers for `gelu_exact`, and slow the others down.
#if __CUDA_ARCH__ >= 800
constexpr int kGatedBackwardBlocks = 5;
#else
constexpr int kGatedBackwardBlocks = 4;  // A T4 holds no more.
#endif

template <typename T, int kCount>
class Share {
 public:
  using Real = Compute<T>;
  static constexpr int N = kPack<T>, kValues = kCount * N;

  __device__ __forceinline__ Share(const Elementwise<T>& p, const Radix& runs)
      : p_(p), runs_(runs), first_(int64_t{blockIdx.x} * (kThreads * kValues)) {
    left_ = min(p.runs * p.length - first_, int64_t{kThreads * kValues});
    packed_ = left_ == kThreads * kValues && p.packed;
  }

  template <bool kGaps>
  __device__ __forceinline__ void load(const T* array, Real (&values)[kValues]) const {
    visit<kGaps>(
        [&](int64_t at, int i) { load_pack(array + at, reinterpret_cast<Real(&)[N]>(values[i])); },
        [&](int64_t at, int i, bool inside) { values[i] = inside ? Real(array[at]) : 0; });
  }

  template <bool kGaps>
  __device__ __forceinline__ void store(T* array, const Real (&values)[kValues]) const {
    if (!array) return;
    visit<kGaps>(
        [&](int64_t at, int i) {
          store_pack(array + at, reinterpret_cast<const Real(&)[N]>(values[i]));
        },
        [&](int64_t at, int i, bool inside) {
          if (inside) array[at] = T(values[i]);
        });
  }

 private:
  template <bool kGaps, typename Pack, typename Single>
  __device__ __forceinline__ void visit(Pack pack, Single single) const {
    const auto offset = [&](int index) {
      int64_t run = first_ + index;
      if (!kGaps || p_.gap == 0) return run;
      runs_.take(run);
      return first_ + index + run * p_.gap;
    };
    if (packed_) {
#pragma unroll
      for (int i = 0; i < kValues; i += N) pack(offset(i * kThreads + threadIdx.x * N), i);
    } else {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const int index = i * kThreads + threadIdx.x;
        single(offset(index), i, index < left_);
      }
    }
  }

  const Elementwise<T>& p_;
  const Radix& runs_;
  int64_t first_;
  int left_;
  bool packed_;
};

template <typename T, bool kGated, bool kBackward>
__global__ void __launch_bounds__(kThreads,
                                  kGated && kBackward && sizeof(T) == 2 ? kGatedBackwardBlocks : 0)
    kernel(const __grid_constant__ Elementwise<T> p, const __grid_constant__ Radix runs) {
  const Share<T, kPacks<kGated, kBackward>> share(p, runs);
  constexpr int N = share.kValues;
  using Real = Compute<T>;
  Real a[N], b[N], g[N];
  share.template load<kGated>(p.a, a);
  if (kGated) share.template load<true>(p.b, b);
  if (kBackward) share.template load<false>(p.cotangent, g);
  typename Formulas<T>::Point points[N];
  evaluate<T>(p.name, a, points, p.alpha);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const Real gate = kGated ? b[i] : 1;
    a[i] = kBackward ? pull_back(p.name, points[i].slope, g[i] * gate) : points[i].value * gate;
    if (kGated && kBackward) b[i] = points[i].value * g[i];
  }
  share.template store<kGated && kBackward>(kBackward ? p.d_a : p.result, a);
  if (kGated && kBackward) share.template store<true>(p.d_b, b);
}

template <typename T, bool kGated, bool kBackward>
void run(const Elementwise<T>& p, cudaStream_t stream) {
  require(p.gap == 0 || p.length <= INT_MAX, "a half of the gated axis is too large");
  const int64_t blocks =
      ceil_div(p.runs * p.length, kThreads * kPacks<kGated, kBackward> * kPack<T>);
  launch(kernel<T, kGated, kBackward>, blocks, kThreads, 0, stream, p, Radix(p.gap ? p.length : 1));
}

}  // namespace

template <typename T>
void elementwise(Elementwise<T> p, cudaStream_t stream) {
  p.packed = (p.gap == 0 || p.length % kPack<T> == 0) &&
             aligned_to(16, p.a, p.b, p.cotangent, p.result, p.d_a, p.d_b);
  const auto function = p.b ? (p.cotangent ? run<T, true, true> : run<T, true, false>)
                            : (p.cotangent ? run<T, false, true> : run<T, false, false>);
  function(p, stream);
}

#define INSTANTIATE(T) template void elementwise(Elementwise<T>, cudaStream_t);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace jax_ops::activations
