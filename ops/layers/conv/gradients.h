// The gradients of a float32 or float64 convolution on the CPU.
#pragma once

#include <nopad/ops/layers.h>

namespace nopad {

void compute_conv_input_gradient(const ImageBatch& grad_output, const at::Tensor& weight,
                                 const ops::ConvOptions& options, const ImageBatch& grad_input);

/// Fills `grad_weight`, which is [kernel height, kernel width, input channels, output channels].
void compute_conv_weight_gradient(const ImageBatch& grad_output, const ImageBatch& input,
                                  const ops::ConvOptions& options, const at::Tensor& grad_weight);

}  // namespace nopad
