// Shapes: A anchors in a grid cell, K boxes, L classes including the background.
#pragma once

#include <nopad/detection/dense/config.h>
#include <nopad/detection/stages/anchors.h>

namespace nopad::detection {

/// The outputs of a one-stage head at each level, and their anchors.
struct DenseOutput {
  std::vector<ImageBatch> logits;      // A * L channels
  std::vector<ImageBatch> deltas;      // A * 4 channels
  std::vector<ImageBatch> centerness;  // A channels; FCOS only
  int64_t class_count;
  Anchors anchors;
};

DenseOutput gather_dense_output(std::vector<ImageBatch> logits, std::vector<ImageBatch> deltas,
                                std::vector<ImageBatch> centerness, const PreparedImages& images,
                                const DenseConfig& config);

/// Returns boxes [K, 4]. `distances` [K, 4] go from each anchor's center to the left, top, right
/// and bottom edges of its box, as multiples of the anchor's size.
at::Tensor decode_fcos_boxes(const at::Tensor& distances, const at::Tensor& anchors);

}  // namespace nopad::detection
