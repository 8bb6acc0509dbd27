#pragma once

#include <ATen/core/Tensor.h>

namespace nopad {

/// Returns `input.transpose(1, 2).contiguous()` for a 3-D tensor, with SIMD for float32 on the CPU.
at::Tensor transpose_matrices(const at::Tensor& input);

}  // namespace nopad
