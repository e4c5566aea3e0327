#include "im2col/im2col.h"

#include <numeric>

namespace jax_ops::columns {

Problem simplified(Problem p) {
  if (p.planar) return {p.window, p.images * p.channels, 1, true};
  Window& w = p.window;
  if (w.dilation[2] > 1) return p;
  const int run = std::gcd(std::gcd(w.size[2], w.stride[2]), std::gcd(w.low[2], w.input[2]));
  w.size[2] /= run, w.stride[2] /= run, w.low[2] /= run, w.input[2] /= run;
  w.by_width = Divisor(w.size[2]);
  p.channels *= run;
  return p;
}

}  // namespace jax_ops::columns
