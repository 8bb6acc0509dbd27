// CPU and CUDA kernels that copy between ragged images and equal-sized tiles: Note [Halo tiles].
#include <nopad/ops/layers/conv/scalar_activation.h>
#include <nopad/ops/layers/halo_tiles/kernels.h>
#include <nopad/ops/runtime/interpolation.h>
#include <nopad/ops/runtime/vectorized_access.h>

namespace nopad {
namespace {

template <int width, typename T>
NOPAD_INLINE void write_pixel(const GatherHaloTiles<T>& args, int64_t pixel, ChannelRange range) {
  const HaloTilePlan& plan = args.plan;
  const HaloTiledImage* images = plan.images;
  const int64_t row = pixel / plan.x.size, tile = row / plan.y.size;
  const HaloTiledImage& image = images[partition_point(
      plan.image_count - 1, [=](int64_t i) { return images[i + 1].first_tile <= tile; })];
  const int64_t tile_in_image = tile - image.first_tile, tile_y = tile_in_image / image.grid.x;
  const auto map_to_image = [](const HaloTileAxis& axis, int64_t tile_index, int64_t position) {
    return (tile_index * axis.stride + position) * axis.dilation - axis.padding;
  };
  const int64_t y = map_to_image(plan.y, tile_y, row - tile * plan.y.size);
  const int64_t x =
      map_to_image(plan.x, tile_in_image - tile_y * image.grid.x, pixel - row * plan.x.size);
  const bool is_in_bounds =
      tile_y < image.grid.y && y >= 0 && y < image.size.y && x >= 0 && x < image.size.x;
  const T* input = args.input[is_in_bounds ? image.offset + y * image.size.x + x : 0];
  AlignedVector<T, width> vector;
  for (T& value : vector.values) value = static_cast<T>(args.fill_value);
  for (int64_t channel = range.first; channel < args.channels; channel += range.stride) {
    if (is_in_bounds) vector = AlignedVector<T, width>::load(input + channel);
    vector.store(args.output + pixel * args.channels + channel);
  }
}

/// The tiles [first, end) along one axis that contain `coordinate`. The coordinate's index within
/// tile t is `position - t * axis.stride`.
struct CoveringTiles {
  int64_t position = 0, first = 0, end = 0;

  NOPAD_INLINE CoveringTiles(const HaloTileAxis& axis, int64_t coordinate, int64_t tile_count) {
    position = coordinate + axis.padding;
    if (axis.dilation > 1) {
      if (position % axis.dilation != 0) return;
      position /= axis.dilation;
    }
    first = position < axis.size ? 0 : (position - axis.size) / axis.stride + 1;
    end = math::min(position / axis.stride + 1, tile_count);
  }
};

template <int width, typename Input, typename T>
NOPAD_INLINE void write_pixel(const ScatterHaloTiles<Input, T>& args, int64_t pixel,
                              ChannelRange range) {
  const HaloTilePlan& plan = args.plan;
  const HaloTiledImage* images = plan.images;
  const HaloTiledImage& image = images[partition_point(
      plan.image_count - 1, [=](int64_t i) { return images[i + 1].offset <= pixel; })];
  const int64_t y = (pixel - image.offset) / image.size.x;
  const int64_t x = pixel - image.offset - y * image.size.x;
  const CoveringTiles tiles_y(plan.y, y, image.grid.y), tiles_x(plan.x, x, image.grid.x);
  const int64_t residual_pixel =
      image.residual_offset +
      compute_nearest_index(y, image.residual_size.y, image.size.y) * image.residual_size.x +
      compute_nearest_index(x, image.residual_size.x, image.size.x);
  for (int64_t channel = range.first; channel < args.channels; channel += range.stride) {
    VectorAccumulator<OpMath<T>, width> sum;
    if (!args.is_tiled) sum.add(args.input + pixel * args.channels + channel);
    for (int64_t tile_y = tiles_y.first; tile_y < tiles_y.end; ++tile_y) {
      for (int64_t tile_x = tiles_x.first; tile_x < tiles_x.end; ++tile_x) {
        const int64_t tile = image.first_tile + tile_y * image.grid.x + tile_x;
        const int64_t row = tile * plan.y.size + tiles_y.position - tile_y * plan.y.stride;
        const int64_t input_pixel = row * plan.x.size + tiles_x.position - tile_x * plan.x.stride;
        sum.add(args.input + input_pixel * args.channels + channel);
      }
    }
    if (args.bias != nullptr) {
      for (int i = 0; i < width; ++i) sum.values[i] += args.bias[channel + i];
    }
    const bool has_residual = args.residual.values != nullptr;
    if (has_residual && !args.residual_after_activation)
      sum.add(args.residual[residual_pixel] + channel);
    for (OpMath<T>& value : sum.values) value = apply_activation(value, args.activation);
    if (has_residual && args.residual_after_activation)
      sum.add(args.residual[residual_pixel] + channel);
    sum.store(args.output + pixel * args.output_stride + channel);
  }
}

template <typename T>
void run(const GatherHaloTiles<T>& args, Workspace& workspace) {
  write_pixels(args, workspace, args.input.stride, args.input.values);
}

template <typename Input, typename T>
void run(const ScatterHaloTiles<Input, T>& args, Workspace& workspace) {
  write_pixels(args, workspace, args.output_stride | args.residual.stride, args.input,
               args.residual.values);
}

}  // namespace

NOPAD_FLOAT_KERNELS(GatherHaloTiles)
NOPAD_KERNEL(ScatterHaloTiles<float, float>)
NOPAD_KERNEL(ScatterHaloTiles<double, double>)
NOPAD_KERNEL(ScatterHaloTiles<c10::Half, c10::Half>)
NOPAD_KERNEL(ScatterHaloTiles<c10::Half, float>)
NOPAD_KERNEL(ScatterHaloTiles<c10::BFloat16, c10::BFloat16>)
NOPAD_KERNEL(ScatterHaloTiles<c10::BFloat16, float>)

}  // namespace nopad
