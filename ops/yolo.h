// Post-processing of a YOLO head's outputs. Each operator handles the entire batch in one call,
// without host synchronization.
//
// Shapes: K detections; P predictions. Predictions are in (image, level, cell, anchor) order. A
// "head output index" instead uses the order of the head's outputs: (level, image, cell, anchor).
#pragma once

#include <nopad/nested/box_batch.h>
#include <nopad/nested/image_batch.h>
#include <nopad/ops/boxes/yolo_decode/kernels.h>
#include <nopad/ops/roi/prototypes/kernels.h>

namespace nopad::ops {

/// One feature map per level. `objectness` and `angles` may be empty.
struct YoloHeadOutputs {
  std::vector<ImageBatch> boxes, classes, objectness, angles;
};

struct YoloDecodeOptions {
  BoxEncoding encoding = BoxEncoding::kDistances;
  std::vector<double> strides;  // one per level
  std::vector<double> anchors;  // [levels, anchors, 2]: width and height
  double score_threshold = 0;
  bool angle_uses_sigmoid = false;  // angle = (sigmoid(value) - 0.25) * pi
};

struct DecodedPredictions {
  at::Tensor scores, labels;  // [P]: the best class. Both may be 0 below the score threshold
  /// [P, 4] corners or, with angles, [P, 5]: center x and y, width, height and angle in radians.
  /// A box is zero unless its score exceeds the threshold.
  at::Tensor boxes;
  at::Tensor grid_cells;           // [P, 3]: the cell's x, y and stride
  at::Tensor head_output_indices;  // [P]: indexes the head's outputs, concatenated over the levels
  std::vector<int64_t> offsets;    // [images + 1]: start index of each image
  std::vector<int64_t> sizes;      // [levels, images, 2]: height and width of each feature map
};

DecodedPredictions decode_yolo_head(const YoloHeadOutputs& head, const YoloDecodeOptions& options);

/// Both tensors are [targets, topk]. A padding entry has weight 0 and a valid index in its image.
struct AssignedPositives {
  at::Tensor prediction_indices, weights;
};

/// Task-aligned assignment. Each target gets the `topk` best aligned predictions whose cell centers
/// are inside its box or, with BoxEncoding::kAnchors, within one cell of its center. A prediction
/// is assigned to at most one target, and its weight is its target score. `logits` [P, classes]
/// and `objectness` [P] are ordered by head output index.
AssignedPositives assign_targets(const DecodedPredictions& predictions, const at::Tensor& logits,
                                 const std::optional<at::Tensor>& objectness,
                                 const BoxBatch& targets, const at::Tensor& labels,
                                 const YoloDecodeOptions& options, int64_t topk);

/// Fast NMS for rotated `boxes` [P, 5], which are sorted by descending score within each image.
/// Returns a keep mask. A candidate is suppressed if its ProbIoU (Murrugarra-Llerena et al.) with
/// any earlier candidate of the same image and label, kept or not, exceeds `iou_threshold`.
at::Tensor rotated_fast_nms(const at::Tensor& boxes, const at::Tensor& labels,
                            const at::Tensor& is_candidate, c10::IntArrayRef offsets,
                            double iou_threshold);

/// A detection's mask is a linear combination of its image's prototypes, cropped to its box.
/// `boxes` are in the pixels of the padded network input, which the prototypes cover.
///
/// `letterbox_params` is [images, 4]: the letterbox's scale_x, scale_y, offset_x and offset_y,
/// which map the original image to the padded input.
struct PrototypeMasks {
  ImageBatch prototypes;
  at::Tensor coefficients;  // [K, prototypes]
  BoxBatch boxes;
  Layout padded_sizes;  // the size of each network input
  MaskCrop crop = MaskCrop::kPixelCorner;

  /// Returns probabilities [boxes, 1, H, W] for each image.
  std::vector<at::Tensor> compute_image_masks(c10::ArrayRef<double> letterbox_params,
                                              const Layout& output_sizes) const;
  /// Returns [K]: whether any probability of `compute_image_masks` exceeds 0.5.
  at::Tensor find_nonempty_masks(c10::ArrayRef<double> letterbox_params,
                                 const Layout& output_sizes) const;
  /// Returns [boxes, 1, h, w] for each image: the logits that `compute_image_masks` interpolates.
  std::vector<at::Tensor> compute_logits(c10::ArrayRef<double> letterbox_params) const;
  /// Returns [K, 1, mask_size, mask_size], for `paste_masks` with `original_boxes` [K, 4].
  at::Tensor compute_box_masks(c10::ArrayRef<double> letterbox_params,
                               const at::Tensor& original_boxes, int64_t mask_size) const;
};

}  // namespace nopad::ops
