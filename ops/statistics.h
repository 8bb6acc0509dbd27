// Segment reductions and the normalization layers built on them. All are differentiable, and
// bitwise independent of the thread count.
// Shapes: S segments of rows, such as the pixels of each image; C channels.
#pragma once

#include <optional>

#include <nopad/nested/image_batch.h>

namespace nopad::ops {

/// `segment_sums` and `segment_means` reduce each segment of `rows` [rows, C] to float64 [S, C].
at::Tensor segment_sums(const at::Tensor& rows, c10::IntArrayRef offsets);
at::Tensor segment_means(const at::Tensor& rows, c10::IntArrayRef offsets);

/// Returns [rows, C]: `values` [S, C] after repeat_interleave by the segment lengths.
at::Tensor segment_broadcast(const at::Tensor& values, c10::IntArrayRef offsets);

/// `weight` and `bias` are [C].
struct NormOptions {
  std::optional<at::Tensor> weight, bias;
  double eps = 0;
};

/// The [C] buffers of a normalization layer, updated in place if `use_input_stats` is true.
struct RunningStatistics {
  std::optional<at::Tensor> mean, variance;
  double momentum = 0;
};

ImageBatch group_norm(const ImageBatch& input, int64_t groups, const NormOptions& options);

/// The input statistics are computed over all pixels of the batch.
ImageBatch batch_norm(const ImageBatch& input, const RunningStatistics& running,
                      bool use_input_stats, const NormOptions& options);

/// The input statistics are computed per image.
ImageBatch instance_norm(const ImageBatch& input, const RunningStatistics& running,
                         bool use_input_stats, const NormOptions& options);

}  // namespace nopad::ops
