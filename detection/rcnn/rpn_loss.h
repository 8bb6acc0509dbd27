// The losses of the RPN. Shapes: S sampled anchors in the batch, P of which are positive.
#pragma once

#include <nopad/detection/rcnn/rpn.h>
#include <nopad/detection/rcnn/rpn_head_matcher.h>

namespace nopad::detection {

/// The anchors that one training step uses.
struct AnchorSample : SampledBoxes {
  at::Tensor is_positive;                 // [S]
  at::Tensor positive_anchors, gt_boxes;  // [P, 4]
};

/// `random_keys` has a value for each anchor.
AnchorSample sample_anchors(const RpnOutput& output, const Targets& targets,
                            const at::Tensor& random_keys, const RcnnConfig& config);

struct AnchorPredictions {
  at::Tensor logits;  // [S]
  at::Tensor deltas;  // [S, 4]
};

AnchorPredictions gather_predictions(const RpnOutput& output, const AnchorSample& sample);

/// Returns the values of `gather_predictions`, recomputed from the patch of `features` around each
/// sampled anchor. Only sampled anchors have a gradient, so the full-size head runs in no_grad.
/// `head` is the result of `match_standard_rpn_head`.
AnchorPredictions recompute_predictions(const RpnOutput& output, const AnchorSample& sample,
                                        const std::vector<ImageBatch>& features,
                                        const std::vector<ConvWeights>& head);

/// Returns the objectness loss and the box loss.
std::pair<at::Tensor, at::Tensor> compute_rpn_losses(const AnchorPredictions& predictions,
                                                     const AnchorSample& sample,
                                                     const RcnnConfig& config);

}  // namespace nopad::detection
