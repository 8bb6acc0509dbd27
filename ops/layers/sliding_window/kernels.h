// Note [Sliding windows on a GPU]
// These kernels compute a layer for all images in one launch, with no copy before or after it. Each
// output pixel finds its image in a table, and reads its window in place. Every operand may be a
// channel slice, and has its own dtype. No sum is split between threads or depends on the tile
// shape, so an image's result is independent of its batch.
#pragma once

#include <nopad/ops/layers/conv/kernels.h>

namespace nopad {

enum class WindowOp : uint8_t {
  kConv,  // groups == 1, as an implicit GEMM on tensor cores
  kDepthwiseConv,
  kMaxPool,
  kAveragePool,  // divides by the number of pixels that are inside the image
  // The last three copy pixels. `stride` is their factor along both axes.
  kUpsample,
  kSpaceToDepth,
  kDepthToSpace
};

/// The implicit GEMM has one bit for each row and each column of a window.
inline constexpr int kMaxGemmKernelSize = 16;
/// The unit of its loads, and the length of one K tile. A packed filter pads each tap's channels to
/// the former, and all of its taps to the latter.
inline constexpr int kGemmChunkBytes = 16, kGemmRowBytes = 128;

/// A block computes `rows` pixels and `columns` channels, and buffers `stage_count` K tiles. Its
/// four warps form a grid with `warp_rows` rows.
struct GemmTile {
  int rows, columns, warp_rows, stage_count;
};

inline constexpr GemmTile kGemmTiles[] = {{64, 32, 4, 4}, {128, 64, 4, 3}, {128, 128, 2, 3}};

struct Int2 {
  int32_t y, x;
};

/// One image of an operand. `offset` is in pixels.
struct ImageExtent {
  int32_t offset, height, width;
};

struct WindowImage {
  ImageExtent output, input, residual;
};

/// A [pixels, channels] matrix in device memory.
struct DeviceRows {
  enum Dtype : uint8_t { kFloat32, kFloat16, kBfloat16 };

  void* values;
  int64_t stride;  // in elements
  Dtype dtype;
  bool is_aligned;  // whether every row starts at a multiple of 16 bytes
};

struct SlidingWindow {
  WindowOp op;
  int tile_index;  // into kGemmTiles
  Int2 kernel, stride, padding, dilation;
  /// Null if each output pixel reads only the same pixel of the input and of the residual.
  const WindowImage* images;
  int32_t image_count, output_pixels, input_channels, output_channels;
  DeviceRows input, output;
  /// For kConv, [output channels, k_tile_count * kGemmRowBytes bytes] of the input's dtype. For
  /// kDepthwiseConv, float32 [taps, channels].
  DeviceRows weight;
  int32_t k_tile_count;
  DeviceRows bias, residual;  // Either may be null. The residual is resized by nearest sampling.
  Activation activation;
  bool residual_after_activation;
};

struct GpuCapabilities {
  bool has_implicit_gemm;  // false before Ampere, or if the library has no code for a newer GPU
  int multiprocessor_count;
};

struct QueryGpuCapabilities {
  GpuCapabilities* result;  // in host memory
};

}  // namespace nopad
