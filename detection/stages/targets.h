// Shapes: M objects in one image, J keypoints.
#pragma once

#include <nopad/detection/stages/transform.h>

namespace nopad::detection {

using NamedLosses = std::vector<std::pair<std::string, at::Tensor>>;

/// The ground truth of a batch, in the coordinates of the resized images.
struct Targets {
  BoxBatch boxes;
  at::Tensor labels;  // int64, one for each box
  int64_t max_label = 0;
  ops::TargetMasks masks;
  at::Tensor keypoints;  // [boxes, J, 3]: x, y and visibility
};

/// Validates and concatenates each image's `boxes` [M, 4], in original coordinates, and `labels`
/// [M]. `masks` [M, H, W] are read if `has_masks`, and `keypoints` [M, J, 2 or 3] if
/// `has_keypoints`. With `mask_crops`, `masks` are flattened crops (see ops::TargetMasks).
Targets prepare_targets(const std::vector<at::Tensor>& boxes, const std::vector<at::Tensor>& labels,
                        const std::vector<at::Tensor>& masks,
                        const std::vector<at::Tensor>& mask_crops,
                        const std::vector<at::Tensor>& keypoints, const PreparedImages& images,
                        bool has_masks, bool has_keypoints);

void check_labels(const Targets& targets, int64_t class_count);

}  // namespace nopad::detection
