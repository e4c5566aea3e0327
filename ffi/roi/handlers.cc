// The XLA handlers of region pooling. jax_ops/_src/roi/cuda.py makes their calls.

#include "jax_ops/handler.h"
#include "roi/roi.h"

namespace jax_ops {

struct RoiOptions {
  int channels, sample_limit;
  roi::Channels mapping;
  roi::Path path;
  bool max, planar_maps, planar_result, deterministic;
};

}  // namespace jax_ops

// clang-format off
XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jax_ops::roi::Channels);
XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jax_ops::roi::Path);
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_ops::RoiOptions,
    StructMember<int>("channels"), StructMember<int>("sample_limit"),
    StructMember<jax_ops::roi::Channels>("mapping"), StructMember<jax_ops::roi::Path>("path"),
    StructMember<bool>("max"), StructMember<bool>("planar_maps"),
    StructMember<bool>("planar_result"), StructMember<bool>("deterministic"));
// clang-format on

namespace jax_ops {

template <>
inline constexpr ffi::DataType kDataType<bool> = ffi::PRED;

namespace {

using roi::Channels;
using roi::Path;
using roi::Problem;

constexpr int64_t kMaxSide = 1 << 22;  // Positions and counts of samples are float32.

template <typename Result>
auto checked(Result result) {
  require(result.has_value(), "a level's buffer is missing");
  return *result;
}

// A buffer whose last axis is one `Record`. The op makes these itself, so a slice is whole records.
template <typename Record, typename T>
const Record* records(const char* name, const Buffer& buffer, Shape shape) {
  shape.push_back(sizeof(Record) / sizeof(T));
  const T* data = array<T>(name, buffer, shape);
  require(aligned_to(alignof(Record), data), "a table of boxes is not aligned");
  return reinterpret_cast<const Record*>(data);
}

template <typename T>
Shape map_shape(const Problem<T>& p, int level) {
  const int64_t height = p.level[level].height, width = p.level[level].width;
  return p.planar_maps ? Shape{p.images, p.channels, height, width}
                       : Shape{p.images, height, width, p.channels};
}

template <typename T>
Shape result_shape(const Problem<T>& p) {
  return p.planar_result ? Shape{p.boxes, p.outputs, p.rows, p.columns}
                         : Shape{p.boxes, p.rows, p.columns, p.outputs};
}

// `levels` are the maps or their gradients, which give the sizes even where they hold no images.
template <typename T>
Problem<T> parse(const Buffer& spans, const Buffer& sources, const Buffer& ranges,
                 const Buffer& result, const std::vector<Buffer>& levels,
                 const RoiOptions& options) {
  require(0 <= options.sample_limit && options.sample_limit <= 4 * kMaxSide,
          "the sample limit is out of range");
  Problem<T> p{};
  p.channels = options.channels, p.sample_limit = options.sample_limit;
  p.mapping = options.mapping, p.path = options.path, p.max = options.max;
  p.planar_maps = options.planar_maps, p.planar_result = options.planar_result;
  require(Channels::kSame <= p.mapping && p.mapping <= Channels::kBinsOutside &&
              Path::kGeneral <= p.path && p.path <= Path::kTiles,
          "unknown mapping or path");

  const Shape shape = shape_of(result, 4);
  const int64_t images = shape_of(ranges, 2)[0], outputs = shape[p.planar_result ? 1 : 3];
  const int64_t rows = shape[1 + p.planar_result], columns = shape[2 + p.planar_result];
  require(0 < images && images <= INT_MAX && 0 < outputs && 0 < rows && 0 < columns &&
              0 < shape[0] && shape[0] * rows * columns <= INT_MAX,
          "there are no images, bins or channels, or too many");
  require(p.channels == outputs * (p.mapping == Channels::kSame ? 1 : rows * columns),
          "the channels do not match the result");
  p.images = images, p.outputs = outputs, p.boxes = shape[0], p.rows = rows, p.columns = columns;

  p.levels = levels.size();
  require(0 < p.levels && p.levels <= roi::kMaxLevels, "the number of levels is out of range");
  for (int l = 0; l < p.levels; ++l) {
    const Shape map = shape_of(levels[l], 4);
    const int64_t height = map[1 + p.planar_maps], width = map[2 + p.planar_maps];
    require(0 < height && height <= kMaxSide && 0 < width && width <= kMaxSide &&
                height * width <= INT_MAX,
            "a map is empty or too large");
    p.level[l].height = height, p.level[l].width = width;
  }
  const bool same = p.mapping == Channels::kSame;
  const bool last = !p.planar_maps && !p.planar_result, rgb = same && p.channels == 3;
  require(p.path == Path::kPlanes    ? !same && p.levels == 1
          : p.path == Path::kGeneral ? last || (rgb && p.planar_maps)
                                     : last && same && !p.max,
          "the path does not suit the problem");

  using Real = Compute<T>;
  p.spans = records<roi::Span<Real>, Real>("spans", spans, {p.boxes, rows + columns});
  if (sources.element_count() == 0) {
    require(p.boxes % p.images == 0, "the boxes do not split between the images");
    p.per_image = Radix(p.boxes / p.images);
    return p;
  }
  p.sources = records<int2, int>("sources", sources, {p.boxes});
  p.ranges = records<int2, int>("ranges", ranges, {p.images});
  return p;
}

// The buffers hold `Stored`, which the kernels read as T.
template <typename Stored, typename T>
void attach_maps(Problem<T>& p, const ffi::RemainingArgs& maps) {
  for (int l = 0; l < p.levels; ++l) {
    p.level[l].map = reinterpret_cast<const T*>(
        array<Stored>("a map", checked(maps.get<Buffer>(l)), map_shape(p, l)));
  }
}

void forward(cudaStream_t stream, Buffer spans, Buffer sources, Buffer ranges,
             ffi::RemainingArgs maps, Output result, RoiOptions options) {
  std::vector<Buffer> levels;
  for (size_t l = 0; l < maps.size(); ++l) levels.push_back(checked(maps.get<Buffer>(l)));
  const Buffer first = checked(maps.get<Buffer>(0));
  dispatch<float, double, __half, __nv_bfloat16, uint8_t, bool>(first, [&](auto zero) {
    using T = std::conditional_t<sizeof(zero) == 1, uint8_t, decltype(zero)>;
    auto p = parse<T>(spans, sources, ranges, *result, levels, options);
    require(sizeof(T) > 1 || p.path == Path::kGeneral, "the path does not suit the dtype");
    attach_maps<decltype(zero)>(p, maps);
    roi::forward(p, array<roi::Pooled<T>>("result", *result, result_shape(p)), stream);
  });
}

void backward(cudaStream_t stream, Buffer spans, Buffer sources, Buffer ranges, Buffer bounds,
              Buffer cotangent, ffi::RemainingArgs maps, Output sums, ffi::RemainingRets gradients,
              RoiOptions options) {
  std::vector<Buffer> levels;
  for (size_t l = 0; l < gradients.size(); ++l)
    levels.push_back(*checked(gradients.get<Buffer>(l)));
  dispatch_float(cotangent, [&](auto zero) {
    using T = decltype(zero);
    auto p = parse<T>(spans, sources, ranges, cotangent, levels, options);
    require(p.path == Path::kPlanes || !p.planar_maps, "the path does not suit the layout");
    if (p.max) attach_maps<T>(p, maps);
    roi::Gradients<T> d{array<T>("cotangent", cotangent, result_shape(p))};
    d.deterministic = options.deterministic;
    if (p.path == Path::kTiles) {
      d.bounds = records<int4, int>("bounds", bounds, {p.boxes});
    }
    int64_t used = 0;
    for (int l = 0; l < p.levels; ++l) {
      const Buffer& gradient = levels[l];
      if (p.path != Path::kGeneral) {
        d.maps[l] = optional<T>("a gradient", gradient, map_shape(p, l));
        continue;
      }
      const int64_t count = gradient.element_count(), start = used;
      used += count;
      d.accumulators[l] = {{optional<Compute<T>>("a gradient", gradient, map_shape(p, l)), 0},
                           count,
                           d.deterministic ? scratch<int64_t>(*sums, used) + start : nullptr};
    }
    if (p.path != Path::kPlanes || d.maps[0]) roi::backward(p, d, stream);
  });
}

}  // namespace

// clang-format off
JAX_OPS_HANDLER(roi_forward, forward,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().RemainingArgs()
    .Ret<Buffer>()
    .Attrs<RoiOptions>())

JAX_OPS_HANDLER(roi_backward, backward,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().RemainingArgs()
    .Ret<Buffer>().RemainingRets()
    .Attrs<RoiOptions>())
// clang-format on

}  // namespace jax_ops
