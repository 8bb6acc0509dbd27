// Tensor operations on boxes and scores that several detectors share. Shapes: K boxes.
#pragma once

#include <nopad/detection/stages/config.h>

namespace nopad::detection {

/// Converts half-precision `values` to float32, in which scores and losses are computed.
inline at::Tensor to_compute_dtype(const at::Tensor& values) {
  return values.to(box_dtype(values.scalar_type()));
}

/// `at::sigmoid` rounds differently in its scalar tail loop, so its result depends on an element's
/// position in the batch. The result of this function does not.
at::Tensor batch_invariant_sigmoid(const at::Tensor& logits);

/// Returns [K, 4] x1, y1, x2, y2 from `centers` [K, 2] and `sizes` [K, 2].
at::Tensor convert_to_corners(const at::Tensor& centers, const at::Tensor& sizes);

/// Returns the regression deltas from `reference_boxes` to `targets`. All three are [K, 4].
at::Tensor encode_boxes(const at::Tensor& reference_boxes, const at::Tensor& targets,
                        const ops::BoxCoderConfig& coder);

/// Returns [K]: 1 minus the generalized IoU of each pair.
at::Tensor compute_giou_loss(const at::Tensor& boxes, const at::Tensor& gt_boxes);

/// Returns whether each of `boxes` [..., 4] is at least `min_size` wide and high. NaN gives false.
at::Tensor has_min_size(const at::Tensor& boxes, double min_size);

/// Uploads `image_values` [images, column_count], and repeats each image's row for all of its
/// boxes, which `offsets` delimits. Returns [K, column_count].
at::Tensor broadcast_to_boxes(c10::ArrayRef<double> image_values, int64_t column_count,
                              c10::IntArrayRef offsets, const at::TensorOptions& options);

/// Returns [K, 1, 2]: the width and the height of the image of each box.
at::Tensor broadcast_image_sizes(const Layout& image_layout, c10::IntArrayRef offsets,
                                 const at::TensorOptions& options);

}  // namespace nopad::detection
