#pragma once

#include <c10/util/FunctionRef.h>

#include <nopad/detection/graph/value.h>

namespace nopad::detection {

using PointwiseFunction = c10::function_ref<at::Tensor(at::TensorList)>;

/// Applies an ATen `function` to broadcastable `operands`. In CPU inference, the result is bitwise
/// independent of the other images in the batch and of the thread count.
Value call_pointwise(PointwiseFunction function, c10::ArrayRef<Value> operands);

/// Multiplies two `operands` with a fused kernel, if one is ragged and the other is a
/// dense [N, C, 1, 1], as in squeeze-and-excitation. Otherwise returns nullopt.
std::optional<Value> try_multiply_per_channel(c10::ArrayRef<Value> operands);

}  // namespace nopad::detection
