// Checks the sliding-window kernels on the GPU that is about to use them. No GPU architecture is
// exempt yet, since none has passed `make gpu-check` with these kernels.
#pragma once

#include <nopad/ops/layers/sliding_window/kernels.h>

namespace nopad {

/// Returns whether the kernel for `op` matches cuDNN or ATen on a small ragged input of `dtype`.
bool matches_torch(WindowOp op, c10::Device device, c10::ScalarType dtype);

/// Returns whether `device` supports that kernel, and `matches_torch` holds. It warns if only the
/// latter fails. The result is cached.
bool is_window_kernel_usable(WindowOp op, c10::Device device, c10::ScalarType dtype);

}  // namespace nopad
