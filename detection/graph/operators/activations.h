// The activations that can be fused into a convolution's epilogue.
#pragma once

#include <nopad/detection/graph/graph.h>
#include <nopad/ops/layers/conv/kernels.h>

namespace nopad::detection {

/// Returns the name of the activation that `node` computes, or nullopt if it cannot be fused.
std::optional<std::string> get_fusable_activation_name(const Node& node);

Activation parse_activation(const std::string& name);
/// Returns the "activation" attribute of a conv2d node, which a fusion pass may have set.
Activation get_fused_activation(const Node& conv);

}  // namespace nopad::detection
