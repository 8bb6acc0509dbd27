#pragma once

#include <ATen/core/Tensor.h>

namespace nopad {

/// Returns `at::silu(rows)` for [rows, channels]. For float32 on the CPU, it uses the sigmoid
/// approximation of the fused convolution, and allocates with `allocate_output`.
at::Tensor apply_silu(const at::Tensor& rows);

}  // namespace nopad
