// The base of a program for rows.cuh that holds a row of the student and of the teacher.
#pragma once

#include "common/cap.cuh"
#include "common/long_rows.cuh"
#include "divergence/divergence.h"

namespace jax_ops::distil {

template <typename Element, bool kCaps>
struct Pair {
  using T = Element;
  using Real = Compute<T>;
  static constexpr int N = kPack<T>, kInputs = 2, kBlocks = sizeof(T) == 8 ? 2 : 3;
  static constexpr Real kFiller = -kInfinity<Real>;
  static constexpr bool kNarrows = true;
  using Values = Real[kInputs][N];

  struct Row {
    int64_t index;
    int limit;
    Real rate;
    Cap<Real> caps[kInputs];
    Real row_max[kInputs], log_sum[kInputs];
    Real first, second;  // The factors of the gradient's two terms.
    bool no_gradient;
  };

  Problem<T> p;
  int student;  // Its slot.

  JAX_OPS_INLINE const T* input(int slot) const { return slot == student ? p.logits : p.teacher; }
  JAX_OPS_INLINE T* output() const { return p.gradient; }

  __device__ __forceinline__ Row open(int64_t index, int64_t) const {
    const auto [rate, cap, teacher_cap] = *p.scalars.of(index);
    const int limit = p.limit.data ? __ldg(p.limit.of(index)) : INT_MAX;
    Row row{index, limit, rate};
    if (kCaps) row.caps[0] = student ? teacher_cap : cap, row.caps[1] = student ? cap : teacher_cap;
    return row;
  }

  template <typename State, typename Part>
  __device__ void pick(State&, const Row&, const Part&, int) const {}

 protected:
  static __device__ __forceinline__ void apply_caps(const Row& row, Values& values) {
    apply_cap<T>(row.caps[0], values[0]), apply_cap<T>(row.caps[1], values[1]);
  }

  // Writes the weighted loss. Gives its cotangent times the rate, which is 0 if it is infinite.
  __device__ __forceinline__ Real finish(Row& row, Real loss, bool report) const {
    if (loss < 0)
      loss = 0;  // The terms of nearly equal rows cancel, and leave only their rounding.
    const Real weight = p.weights ? __ldg(p.weights + row.index) : 1;
    if (report && p.loss) p.loss[row.index] = p.shard ? loss : weight == 0 ? 0 : weight * loss;
    row.no_gradient = weight == 0 && !isfinite(loss);
    const Real* cotangent = p.d_loss ? p.d_loss + row.index : p.scale.of(row.index);
    if (!cotangent || isinf(loss)) return 0;
    return __ldg(cotangent) * (p.shard ? 1 : weight) * row.rate;
  }

  // Leaves the gradient of the given logits in slot 0, from that of the capped ones in `kSlot`.
  template <int kSlot>
  static __device__ __forceinline__ void store(const Row& row, Real (&gradient)[N],
                                               Values& values) {
    through_cap(row.caps[kSlot], values[kSlot], gradient);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[0][i] = values[kSlot][i] == kFiller || row.no_gradient ? 0 : gradient[i];
    }
  }
};

}  // namespace jax_ops::distil
