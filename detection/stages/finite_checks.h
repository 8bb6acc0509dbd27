// `NaN > threshold` is false, so without these checks NaN outputs would just give no detections.
#pragma once

#include <ATen/core/Tensor.h>

namespace nopad::detection {

/// Returns whether all `values` are finite, also after conversion to `dtype`.
bool is_finite_in_dtype(const at::Tensor& values, at::ScalarType dtype);

/// Throws c10::ValueError if the `scores` or `boxes` that a head predicts are not finite.
void check_finite_output(const at::Tensor& scores, const at::Tensor& boxes);

/// Runs `check_finite_output`, a device synchronization, only if some image has no boxes.
void check_finite_if_any_image_empty(c10::IntArrayRef offsets, const at::Tensor& scores,
                                     const at::Tensor& boxes);

}  // namespace nopad::detection
