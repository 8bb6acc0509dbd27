// The mask of one YOLO detection: logits (coefficients x prototypes) on the prototypes' grid of
// cells. Pasting matches `ops::PrototypeMasks::compute_image_masks`. Shapes: D detections.
#pragma once

#include <c10/util/FunctionRef.h>

#include <nopad/detection/detections.h>
#include <nopad/ops/roi/prototypes/geometry.h>

namespace nopad::detection {

class PrototypeMask {
 public:
  /// Receives a row and a column of the output grid, and the mask's logit there.
  using Visitor = c10::function_ref<void(int64_t row, int64_t column, float logit)>;

  /// `logits` covers the entire input, and only the cells under the box are copied. The axes map
  /// the pixels of an image of `image_size` to the cells of `logits`.
  PrototypeMask(const float* logits, const MaskAxis& y_axis, const MaskAxis& x_axis,
                Size image_size);

  /// Returns this mask shifted from tile to image coordinates. The tile starts at (`top`, `left`).
  PrototypeMask translate(int64_t top, int64_t left) const;

  /// These return the range of image rows or columns outside which the mask is 0.
  IndexRange get_rows() const;
  IndexRange get_columns() const;

  void visit_pixels(Visitor visit) const;
  /// Samples the mask on a grid of `mask_size` x `mask_size` cells that spans `box`.
  void visit_box_cells(const Box<float>& box, int64_t mask_size, Visitor visit) const;

 private:
  void visit_grid(const MaskAxis& y_axis, const MaskAxis& x_axis, Size grid, Visitor visit) const;

  MaskAxis y_axis_, x_axis_;
  Size image_size_;
  int64_t top_ = 0, left_ = 0;
  IndexRange cell_rows_, cell_columns_;  // the cells that `logits_` stores
  std::vector<float> logits_;
};

/// These three compute the union of each detection's `prototype_masks`.
MaskPatch paste_prototype_masks(const Detection& detection, Size image_size);
/// Returns probabilities [D, 1, H, W].
at::Tensor render_image_masks(const std::vector<Detection>& detections, Size image_size);
/// Returns probabilities [D, 1, mask_size, mask_size].
at::Tensor render_box_masks(const std::vector<Detection>& detections, int64_t mask_size);

}  // namespace nopad::detection
