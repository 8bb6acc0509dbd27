// The first stage: from the RPN head's outputs to proposals.
// Shapes: A anchors in a grid cell, T anchors in the batch.
#pragma once

#include <nopad/detection/rcnn/config.h>
#include <nopad/detection/stages/targets.h>

namespace nopad::detection {

/// All anchors of a batch and their predictions, ordered by image and then by level.
struct RpnOutput {
  BoxBatch anchors;
  at::Tensor logits;                   // [T]
  at::Tensor deltas;                   // [T, 4]
  std::vector<int64_t> level_offsets;  // [images * levels + 1]: each level's start in the anchors
};

/// At each level, `objectness` has A channels and `deltas` has 4A.
RpnOutput gather_rpn_output(const std::vector<ImageBatch>& objectness,
                            const std::vector<ImageBatch>& deltas, const PreparedImages& images,
                            const RcnnConfig& config);

/// Returns each image's proposals by descending objectness, without a gradient.
BoxBatch select_proposals(const RpnOutput& output, const PreparedImages& images,
                          const RcnnConfig& config, bool training);

}  // namespace nopad::detection
