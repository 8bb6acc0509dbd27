#include <algorithm>
#include <bit>
#include <cmath>

#include <nopad/ops/layers/halo_tiles/tiling.h>

namespace nopad {
namespace {

/// Rounds `count` up to one of eight values per power of two, so that cuDNN reuses cached plans.
int64_t round_up_tile_count(int64_t count) {
  const auto granularity = std::max<int64_t>(std::bit_floor(static_cast<uint64_t>(count)) / 8, 1);
  return ceil_div(count, granularity) * granularity;
}

/// Returns the input tiling for output tiles of `output_tile_size` pixels. With a kernel size of 1,
/// the gather applies the layer's stride, and so skips the unused pixels.
HaloTileAxis make_input_axis(const ops::Window& window, int64_t Size::* axis,
                             int64_t output_tile_size) {
  const int64_t stride = window.stride.*axis, padding = window.padding.*axis;
  if (window.kernel.*axis == 1) return {output_tile_size, output_tile_size, stride, padding};
  const int64_t receptive_field = window.dilation.*axis * (window.kernel.*axis - 1) + 1;
  return {(output_tile_size - 1) * stride + receptive_field, output_tile_size * stride, 1, padding};
}

}  // namespace

std::vector<int64_t> HaloTiling::flat() const {
  if (tile_count == 0) return {};
  std::vector<int64_t> flat{y.size,   y.stride,   y.dilation, y.padding, x.size,
                            x.stride, x.dilation, x.padding,  tile_count};
  for (const Size& grid : grids) flat.insert(flat.end(), {grid.height, grid.width});
  return flat;
}

HaloTiling HaloTiling::from_flat(c10::IntArrayRef flat, int64_t image_count) {
  if (flat.empty()) return {};
  constexpr int64_t kScalarFieldCount = 9, kMaxValue = int64_t{1} << 30;
  const int64_t expected_size = image_count > 0 ? kScalarFieldCount + 2 * image_count : 0;
  TORCH_CHECK_VALUE(std::ssize(flat) == expected_size, "halo_tiles: tiling must have ",
                    expected_size, " values for ", image_count, " images, got ", flat.size());
  const Layout grids = Layout::from_flat(flat.slice(kScalarFieldCount));
  HaloTiling tiling{{flat[0], flat[1], flat[2], flat[3]},
                    {flat[4], flat[5], flat[6], flat[7]},
                    flat[8],
                    grids.sizes()};
  const auto check_field_range = [](const char* name, int64_t value, int64_t min, int64_t max) {
    TORCH_CHECK_VALUE(min <= value && value <= max, "halo_tiles: ", name, " must be in [", min,
                      ", ", max, "], got ", value);
  };
  for (const HaloTileAxis& axis : {tiling.y, tiling.x}) {
    check_field_range("size", axis.size, 1, kMaxValue);
    check_field_range("stride", axis.stride, 1, kMaxValue);
    check_field_range("dilation", axis.dilation, 1, kMaxValue / axis.stride);
    check_field_range("padding", axis.padding, 0, kMaxValue);
  }
  check_field_range("tile_count", tiling.tile_count, grids.pixels(),
                    std::min(kMaxValue, INT64_MAX / (tiling.y.size * tiling.x.size)));
  return tiling;
}

// Selects the cheapest tile size. Large tiles copy less halo; small tiles need less padding.
LayerTiling::LayerTiling(const Layout& output_layout, const ops::Window& window)
    : stride{window.kernel.height == 1 ? 1 : window.stride.height,
             window.kernel.width == 1 ? 1 : window.stride.width} {
  constexpr double kOutputPixelCost = 4;  // relative to gathering one input pixel
  Size max_size;
  for (const Size& size : output_layout.sizes()) {
    max_size = {std::max(max_size.height, size.height), std::max(max_size.width, size.width)};
  }
  double min_cost = HUGE_VAL;
  for (const int64_t tile_size : {32, 16, 8, 4}) {
    const Size tile{std::min(tile_size, max_size.height), std::min(tile_size, max_size.width)};
    HaloTiling output_tiling{{tile.height, tile.height}, {tile.width, tile.width}};
    for (const Size& size : output_layout.sizes()) {
      output_tiling.grids.push_back(
          {ceil_div(size.height, tile.height), ceil_div(size.width, tile.width)});
      output_tiling.tile_count += output_tiling.grids.back().pixels();
    }
    output_tiling.tile_count = round_up_tile_count(output_tiling.tile_count);
    HaloTiling input_tiling{make_input_axis(window, &Size::height, tile.height),
                            make_input_axis(window, &Size::width, tile.width),
                            output_tiling.tile_count, output_tiling.grids};
    const double cost = kOutputPixelCost * output_tiling.pixels() +
                        1.0 * input_tiling.tile_count * input_tiling.y.size * input_tiling.x.size;
    if (cost >= min_cost) continue;
    min_cost = cost;
    input = std::move(input_tiling);
    output = std::move(output_tiling);
  }
}

}  // namespace nopad
