#include "hinge/depthwise.cuh"
#include "hinge/direct.cuh"
#include "hinge/forest_forward.cuh"
#include "hinge/mixed.cuh"
#include "hinge/tiled_forward.cuh"

namespace jax_ops::hinge {

template <typename Real>
void forward(const Problem<Real>& p, Mapped<Real> y, Workspace<Real> workspace,
             cudaStream_t stream) {
  if (p.empty()) return;
  pack(p, p.window.taps(), stream);
  if (depthwise::try_forward(p, y, stream)) return;
  if (p.planar) {
    if (tiled_forward::try_deep(p, y, workspace, stream)) return;
    if (tiled_forward::try_overlapped(p, y, workspace, stream)) return;
    if (forest_forward::try_launch(p, y, stream)) return;
    if (tiled_forward::try_larger(p, y, workspace, stream)) return;
  }
  direct::run_forward(p, y, stream);
}

template <typename Real>
void forward(const MixedForest<Real>& p, Mapped<Real> y, int parts, cudaStream_t stream) {
  pack(p, p.channels, stream);
  mixed::run_forward(p, y, parts, stream);
}

template void forward(const MixedForest<float>&, Mapped<float>, int, cudaStream_t);
template void forward(const MixedForest<double>&, Mapped<double>, int, cudaStream_t);
template void forward(const Problem<float>&, Mapped<float>, Workspace<float>, cudaStream_t);
template void forward(const Problem<double>&, Mapped<double>, Workspace<double>, cudaStream_t);

}  // namespace jax_ops::hinge
