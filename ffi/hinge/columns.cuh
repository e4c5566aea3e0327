// Moves a window between memory and its column in shared memory, for the backward kernels.
//
// These have few warps to hide a wait behind. So the table of taps lies in shared memory too, and
// the reads for several taps are issued before any of them is used.
#pragma once

#include "common/accumulator.cuh"
#include "common/shared.cuh"
#include "hinge/taps.h"

namespace jax_ops::hinge {

// A thread's column has one value for each tap, `pitch` apart.
template <typename Real>
class Columns {
 public:
  static int64_t shared_bytes(const Window& w) { return w.taps() * sizeof(Taps::Entry); }

  // All threads of a block make it, and pass a barrier before they use it.
  __device__ __forceinline__ Columns(const Taps& taps, void* memory, int pitch)
      : entries_(static_cast<Taps::Entry*>(memory)), count_(taps.count()), pitch_(pitch) {
    for (int tap = threadIdx.x; tap < count_; tap += blockDim.x) entries_[tap] = taps[tap];
  }

  // Starts to copy a window of `x`.
  __device__ __forceinline__ void fill(Real* column, const Real* x, Taps::Place place) const {
    x += place.origin;
    in_batches([&](int tap) { return entries_[tap]; },
               [&](int tap, Taps::Entry entry) {
                 copy_async(column + tap * pitch_, x + entry.offset, entry.inside(place));
               });
  }

  // Adds a window's gradient to that of `x`, and leaves zeros in the column. The fast sums of that
  // gradient are never kept in doubles.
  __device__ __forceinline__ void drain(Real* column, const Accumulator<Real>& d_x, Pass pass,
                                        int64_t vmap_index, Taps::Place place) const {
    Real* origin = d_x.values[vmap_index] + place.origin;
    if (pass != Pass::kFloat) {
      int64_t* sums = d_x.sums + (origin - d_x.values.data);
      return drain_exactly(*this, column, origin, sums, d_x.fraction_bits, pass, place);
    }
    in_batches(
        [&](int tap) {
          const Taps::Entry entry = entries_[tap];
          const Real value = column[tap * pitch_];
          return Term{origin + entry.offset, entry.inside(place) ? value : 0};
        },
        [&](int tap, Term term) {
          column[tap * pitch_] = 0;
          if (term.value != 0) atomicAdd(term.to, term.value);
        });
  }

  // Adds one tap's gradient to the fast sums of that of `x`.
  __device__ __forceinline__ void scatter(Real* d_x, Taps::Place place, int tap, Real term) const {
    const Taps::Entry entry = entries_[tap];
    if (term != 0 && entry.inside(place)) atomicAdd(d_x + place.origin + entry.offset, term);
  }

  // Stores a window's gradient with its taps `apart`, and leaves zeros in the column.
  __device__ __forceinline__ void drain(Real* column, Real* to, int64_t apart) const {
    in_batches([&](int tap) { return column[tap * pitch_]; },
               [&](int tap, Real value) {
                 column[tap * pitch_] = 0;
                 to[tap * apart] = value;
               });
  }

 private:
  static constexpr int kBatch = 5;

  struct Term {
    Real* to;
    Real value;
  };

  // Out of line, to keep the fast path of a kernel short. A batch's peaks are loaded together.
  static __device__ __noinline__ void drain_exactly(Columns self, Real* column, Real* peaks,
                                                    int64_t* sums, int bits, Pass pass,
                                                    Taps::Place place) {
    struct Scaled {
      int64_t offset;
      Real value, peak;
    };
    self.in_batches(
        [&](int tap) {
          const Taps::Entry entry = self.entries_[tap];
          const Real value = entry.inside(place) ? column[tap * self.pitch_] : 0;
          const bool scaled = value != 0 && pass == Pass::kFixed;
          return Scaled{entry.offset, value, scaled ? peaks[entry.offset] : 0};
        },
        [&](int tap, Scaled term) {
          column[tap * self.pitch_] = 0;
          if (term.value == 0) return;
          if (pass == Pass::kPeak) return raise_peak(peaks + term.offset, term.value);
          add_exactly<false>(term.peak, sums + term.offset, bits, term.value);
        });
  }

  // Calls use(tap, read(tap)) for every tap.
  template <typename Read, typename Use>
  __device__ __forceinline__ void in_batches(Read read, Use use) const {
    int first = 0;
#pragma unroll 1
    for (; first + kBatch <= count_; first += kBatch) batch<kBatch>(first, read, use);
#pragma unroll 1
    for (; first + 2 <= count_; first += 2) batch<2>(first, read, use);
    if (first < count_) batch<1>(first, read, use);
  }

  template <int kCount, typename Read, typename Use>
  static __device__ __forceinline__ void batch(int first, Read read, Use use) {
    decltype(read(0)) found[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) found[i] = read(first + i);
#pragma unroll
    for (int i = 0; i < kCount; ++i) use(first + i, found[i]);
  }

  SharedPointer<Taps::Entry> entries_;
  int count_, pitch_;
};

}  // namespace jax_ops::hinge
