#pragma once

#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

namespace nopad {

/// Returns the Autograd kernel that calls `Function::apply`. `entry` is the operator's C++
/// function, passed only to deduce `Args`, which `Function::forward` must also take.
template <typename Function, typename... Args>
torch::CppFunction make_autograd_kernel(at::Tensor (* /*entry*/)(Args...)) {
  return torch::CppFunction(+[](Args... args) -> at::Tensor { return Function::apply(args...); });
}

}  // namespace nopad
