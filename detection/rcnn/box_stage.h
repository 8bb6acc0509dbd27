// The second stage: from proposals and the box head's output to detections and losses.
// Shapes: K proposals in the batch, L classes including the background.
#pragma once

#include <nopad/detection/rcnn/config.h>
#include <nopad/detection/stages/detection_batch.h>
#include <nopad/detection/stages/targets.h>

namespace nopad::detection {

/// The proposals that one training step uses.
struct ProposalSample {
  BoxBatch boxes;
  at::Tensor labels;              // [K]; 0 is the background
  at::Tensor positive_indices;    // the indices of the `boxes` that match a ground-truth box
  at::Tensor matched_gt_indices;  // for each positive, the index of its ground-truth box
  BoxBatch positive_boxes;
};

/// Samples from each image's proposals followed by its ground-truth boxes. `random_keys` has one
/// uniform random value for every proposal and every ground-truth box.
ProposalSample sample_proposals(const BoxBatch& proposals, const Targets& targets,
                                const at::Tensor& random_keys, const RcnnConfig& config);

/// Returns ROI features [K, C, h, w]. `features` has all the levels of the backbone.
at::Tensor pool_boxes(const std::vector<ImageBatch>& features, const BoxBatch& boxes,
                      const RcnnConfig::Pooler& pooler);

/// Returns the summed smooth L1 loss between `deltas` and `encode_boxes(reference_boxes,
/// gt_boxes)`.
at::Tensor compute_regression_loss(const at::Tensor& deltas, const at::Tensor& reference_boxes,
                                   const at::Tensor& gt_boxes, const ops::BoxCoderConfig& coder);

/// Returns the classification loss of `logits` [K, L] and the box loss of `deltas` [K, 4L].
std::pair<at::Tensor, at::Tensor> compute_box_losses(const at::Tensor& logits,
                                                     const at::Tensor& deltas,
                                                     const ProposalSample& sample,
                                                     const Targets& targets,
                                                     const RcnnConfig& config);

DetectionBatch select_detections(const at::Tensor& logits, const at::Tensor& deltas,
                                 const BoxBatch& proposals, const PreparedImages& images,
                                 const RcnnConfig& config);

}  // namespace nopad::detection
