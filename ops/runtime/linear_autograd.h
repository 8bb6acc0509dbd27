#pragma once

#include <torch/library.h>

namespace nopad {

/// Returns the Autograd kernel for a pair of operators, NAME and NAME_backward, that are linear in
/// their first argument (a tensor or a tensor list) and share all other arguments. Each is the
/// adjoint of the other, so derivatives of any order work.
torch::CppFunction make_linear_autograd();

}  // namespace nopad
