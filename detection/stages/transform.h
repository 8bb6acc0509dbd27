// Preprocessing: validation, resizing, normalization and padding of the input images.
#pragma once

#include <nopad/detection/stages/config.h>
#include <nopad/ops/layers/preprocess/resized_rows.h>

namespace nopad::detection {

inline constexpr int64_t kMaxResizedPixels = int64_t{1} << 26;

/// The backbone's input, and the sizes that map its coordinates back to the original images.
struct PreparedImages {
  Layout padded;              // each image's size as the backbone gets it
  Layout resized;             // each image's size before padding; boxes are clipped to it
  Layout original;            // each image's size before resizing
  at::TensorOptions options;  // the backbone's dtype and device
  /// A wrapped model gets the resized, normalized and padded `pixels`. A Detector gets the `job`
  /// that computes them, which its first layers run.
  std::optional<ImageBatch> pixels{};
  ResizeJob job{};
};

/// `images` are uint8 in 0-255 or float in 0-1. `dtype` is the backbone's.
PreparedImages prepare_images(const ImageBatch& images, const Config& config, bool training,
                              at::ScalarType dtype);

/// The two steps of `prepare_images`: `make_source_images` validates and unbinds the batch, and
/// `prepare_source_images` resizes, normalizes and pads any subset of the images.
/// `plan_source_images` sets the result's `job` instead of its `pixels`.
std::vector<ops::SourceImage> make_source_images(const ImageBatch& images,
                                                 const TransformConfig& transform,
                                                 at::ScalarType dtype);
PreparedImages prepare_source_images(c10::ArrayRef<ops::SourceImage> images, const Layout& resized,
                                     const TransformConfig& transform,
                                     const at::TensorOptions& options);
PreparedImages plan_source_images(c10::ArrayRef<ops::SourceImage> images, const Layout& resized,
                                  const TransformConfig& transform,
                                  const at::TensorOptions& options);

Layout get_source_layout(c10::ArrayRef<ops::SourceImage> images);

/// Returns the factor by which an image of `size` is resized, before rounding to pixels.
double compute_resize_scale(Size size, int64_t min_size, const TransformConfig& transform);
/// Scales `size` to a short side of `min_size`, or less if the long side would exceed `max_size`,
/// and then rounds each dimension to its nearest `multiple`.
Size compute_resized_size(Size size, int64_t min_size, int64_t max_size, int64_t multiple = 1);
/// Scales a tile of `size` by the factors that resize `tile_size` x `tile_size` to `resized_tile`.
Size compute_resized_tile_size(Size size, int64_t tile_size, Size resized_tile, int64_t multiple);
Layout compute_resized_layout(const Layout& original, const TransformConfig& transform,
                              bool training = false);
Layout compute_padded_layout(const Layout& resized, const TransformConfig& transform);

/// Returns [boxes, 4]: (scale_x, scale_y, scale_x, scale_y) = target / source size of each box's
/// image. `offsets` delimits the boxes of each image. As in torchvision, the factors are always
/// float32.
at::Tensor compute_scale_factors(c10::IntArrayRef offsets, const Layout& source_sizes,
                                 const Layout& target_sizes, c10::Device device);

}  // namespace nopad::detection
