// Splits ragged images into equal-sized, overlapping tiles. See Note [Halo tiles] in kernels.h.
#pragma once

#include <nopad/ops/layers/conv/geometry.h>
#include <nopad/ops/layers/halo_tiles/kernels.h>

namespace nopad {

/// The tile geometry of a batch. A `tile_count` of 0 means that the pixels are not tiled.
struct HaloTiling {
  HaloTileAxis y, x;
  int64_t tile_count = 0;     // rounded up, so there may be unused tiles after the last image
  std::vector<Size> grids{};  // the number of tiles along y and x, for each image

  int64_t pixels() const { return tile_count * y.size * x.size; }

  /// Serializes the tiling as an operator argument.
  std::vector<int64_t> flat() const;
  static HaloTiling from_flat(c10::IntArrayRef flat, int64_t image_count);
};

/// The tilings of a layer's input and output, and the stride of the dense layer between them.
struct LayerTiling {
  LayerTiling(const Layout& output_layout, const ops::Window& window);

  HaloTiling input, output;
  Size stride;
};

/// Returns a channels-last tensor of shape [tiles, channels, height, width].
at::Tensor gather_halo_tiles(const ImageBatch& input, const HaloTiling& tiling, double fill = 0);

/// `input` is [tiles, channels, height, width], or [pixels, channels] if `tiling` is empty. With
/// `upcast_output`, a 16-bit input gives a float32 result. ReLU is the only differentiable
/// activation, and only with the residual before it.
ImageBatch scatter_halo_tiles(const at::Tensor& input, const Layout& layout,
                              const HaloTiling& tiling, const std::optional<at::Tensor>& bias = {},
                              const ConvEpilogue& epilogue = {}, bool upcast_output = false);

/// Like `scatter_halo_tiles`, without autograd. `output` may be a channel slice, and
/// has the dtype of `input` or float32.
void scatter_halo_tiles_into(const ImageBatch& output, const at::Tensor& input,
                             const HaloTiling& tiling, const std::optional<at::Tensor>& bias,
                             const ConvEpilogue& epilogue);

}  // namespace nopad
