// Recognizes torchvision's RPN head in a traced graph, so that training can backpropagate through
// only the sampled anchors (see `recompute_predictions`).
#pragma once

#include <nopad/detection/graph/program.h>

namespace nopad::detection {

struct ConvWeights {
  at::Tensor weight;
  std::optional<at::Tensor> bias;
};

/// Returns {3x3 conv + ReLU layers..., 1x1 objectness conv, 1x1 deltas conv} if all levels of
/// `head` share that structure, else nullopt. `weights` is in the order of `head.weight_keys()`.
std::optional<std::vector<ConvWeights>> match_standard_rpn_head(
    const Program& head, const std::vector<at::Tensor>& weights);

}  // namespace nopad::detection
