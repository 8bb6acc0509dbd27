// Losses and post-processing of the mask head and the keypoint head.
// Shapes: K boxes, L classes including the background, J keypoints, S the size of a head's output.
#pragma once

#include <nopad/detection/rcnn/box_stage.h>

namespace nopad::detection {

/// `logits` [K, L, S, S] are the predictions for `sample.positive_boxes`.
at::Tensor compute_mask_loss(const at::Tensor& logits, const ProposalSample& sample,
                             const Targets& targets, const PreparedImages& images);

/// `logits` [K, J, S, S] are the predictions for `sample.positive_boxes`.
at::Tensor compute_keypoint_loss(const at::Tensor& logits, const ProposalSample& sample,
                                 const Targets& targets);

/// These set the masks or keypoints of `detections` from the head's `logits` for its boxes.
void add_masks(DetectionBatch& detections, const at::Tensor& logits);
void add_keypoints(DetectionBatch& detections, const at::Tensor& logits);

}  // namespace nopad::detection
