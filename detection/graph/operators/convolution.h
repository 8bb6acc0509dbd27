#pragma once

#include <nopad/detection/graph/graph.h>
#include <nopad/ops/layers/conv/geometry.h>

namespace nopad::detection {

/// The attributes of a conv2d node, including those that the rewrite rules set.
struct ConvAttributes {
  explicit ConvAttributes(const Node& node);

  ConvEpilogue make_epilogue(std::optional<ImageBatch> residual) const {
    return {std::move(residual), activation, residual_after_activation};
  }
  /// The epilogue resizes any residual to the output size, so this must detect a mismatch.
  void check_residual_layout(const Layout& output, const Layout& residual) const;

  ops::ConvOptions options;
  Activation activation;
  bool residual_after_activation, accepts_any_residual_size, upsamples_residual_2x;
  bool is_linear;  // whether the node was lowered from a linear layer
};

}  // namespace nopad::detection
