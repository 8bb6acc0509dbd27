#pragma once

#include <nopad/ops/statistics.h>

namespace nopad {

/// `at::layer_norm` over the last dimension, with a faster kernel for float32 CPU inference.
at::Tensor apply_layer_norm(const at::Tensor& input, const ops::NormOptions& options);

}  // namespace nopad
