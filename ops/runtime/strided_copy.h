#pragma once

#include <ATen/core/Tensor.h>

namespace nopad {

/// `target.copy_(source)` for 5-D CPU views of equal shape and dtype, outside autograd. The last
/// dimension must be contiguous; when that dimension is short, this is faster than ATen's copy.
void copy_strided(const at::Tensor& target, const at::Tensor& source);

}  // namespace nopad
