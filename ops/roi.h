// The ROI operators. Each divides every box into `output_size` bins and returns a channels-last
// [K, C, h, w] tensor that is differentiable in `input`. docs/operators.md has the exact rules.
#pragma once

#include <optional>

#include <nopad/nested/box_batch.h>
#include <nopad/nested/image_batch.h>

namespace nopad::ops {

struct RoiAlignOptions {
  /// Samples per bin along each axis. A non-positive value selects about one sample per pixel.
  int64_t sampling_ratio = -1;
  /// Whether pixel centers are at half-integer coordinates.
  bool aligned = false;
  /// In a feature pyramid, a square box of size `canonical_scale` is pooled from the level with
  /// stride 2^`canonical_level`.
  double canonical_scale = 224;
  int64_t canonical_level = 4;
};

/// Averages bilinear samples in each bin.
at::Tensor roi_align(const ImageBatch& input, const BoxBatch& boxes, Size output_size,
                     double spatial_scale = 1, const RoiAlignOptions& options = {});

/// Applies `roi_align` to a feature pyramid, finest level first. A box's area selects its level.
at::Tensor multi_scale_roi_align(c10::ArrayRef<ImageBatch> input, const BoxBatch& boxes,
                                 Size output_size, c10::ArrayRef<double> scales,
                                 const RoiAlignOptions& options = {});

/// A quantized value q represents (q - zero_point) * scale.
struct QuantizationParameters {
  double scale = 1;
  int64_t zero_point = 0;
};

/// Applies `roi_align` to int8 or uint8 values. `output_parameters` defaults to `input_parameters`.
at::Tensor quantized_roi_align(const ImageBatch& input, QuantizationParameters input_parameters,
                               const BoxBatch& boxes, Size output_size, double spatial_scale = 1,
                               const RoiAlignOptions& options = {},
                               std::optional<QuantizationParameters> output_parameters = {});

/// Takes the maximum in each bin, with bin edges rounded to integer pixels.
at::Tensor roi_pool(const ImageBatch& input, const BoxBatch& boxes, Size output_size,
                    double spatial_scale = 1);

/// Position-sensitive ROI align: bin (i, j) of channel c reads input channel (c * h + i) * w + j.
at::Tensor ps_roi_align(const ImageBatch& input, const BoxBatch& boxes, Size output_size,
                        double spatial_scale = 1, int64_t sampling_ratio = -1);

/// Position-sensitive average pooling, with bin edges rounded to integer pixels.
at::Tensor ps_roi_pool(const ImageBatch& input, const BoxBatch& boxes, Size output_size,
                       double spatial_scale = 1);

}  // namespace nopad::ops
