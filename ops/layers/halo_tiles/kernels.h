// Note [Halo tiles]
// On a GPU, a sliding-window layer runs as one dense call. Equal-sized tiles are gathered from all
// images, each with the halo that the window needs. cuDNN or ATen processes them as a batch with no
// padding, and the output tiles are scattered back to the ragged layout. Halo pixels outside the
// image hold the layer's padding value. Each of gather and scatter is the other's backward.
#pragma once

#include <nopad/ops/layers/conv/kernels.h>

namespace nopad {

/// Position p in [0, size) of tile t is image coordinate (t * stride + p) * dilation - padding.
struct HaloTileAxis {
  int64_t size = 1, stride = 1, dilation = 1, padding = 0;
};

struct HaloTiledImage {
  int64_t first_tile, offset, residual_offset;  // the offsets are in pixels
  Dim2 size, grid, residual_size;               // `grid` is the tile count along each axis
};

struct HaloTilePlan {
  HaloTileAxis y, x;
  const HaloTiledImage* images;
  int64_t image_count;
};

template <typename T>
struct GatherHaloTiles {
  HaloTilePlan plan;
  int64_t channels, output_pixels;
  StridedRows<const T> input;
  OpMath<T> fill_value;  // for pixels outside the image, and for tiles after the last image
  T* output;
};

/// Sums the tile elements that map to each pixel, then applies the bias, residual and activation.
template <typename Input, typename T>
struct ScatterHaloTiles {
  HaloTilePlan plan;
  bool is_tiled;  // if false, `input` already has the output's pixel order
  int64_t channels, output_pixels;
  const Input* input;
  const OpMath<T>* bias;          // may be null
  StridedRows<const T> residual;  // may be null; resized by nearest-neighbor sampling
  Activation activation;
  bool residual_after_activation;
  T* output;
  int64_t output_stride;
};

}  // namespace nopad
