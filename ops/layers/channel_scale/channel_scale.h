#pragma once

#include <ATen/core/Tensor.h>

namespace nopad {

/// Returns `rows[offsets[i]:offsets[i + 1]] * scales[i]` for all segments i. `rows` [rows, C] and
/// `scales` [segments, C] are both float32 or both float64. It is differentiable to any order.
at::Tensor scale_segments(const at::Tensor& rows, const at::Tensor& scales,
                          c10::IntArrayRef offsets);

}  // namespace nopad
