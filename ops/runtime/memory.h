#pragma once

#include <ATen/core/Tensor.h>

namespace nopad {

/// Asks Linux to back this memory with 2 MiB transparent huge pages.
void advise_huge_pages(void* data, size_t bytes);

/// Returns the entire pages within this memory to the system. Their contents are lost.
void release_pages(void* data, size_t bytes);

/// `at::empty` for a kernel's output. It tries the current Arena, then `allocate_unpooled`,
/// because page faults cost more than most CPU kernels do.
at::Tensor allocate_output(c10::SymIntArrayRef shape, const at::TensorOptions& options);

/// Allocates outside the arena, on huge pages. Use it for results that are returned to the user.
at::Tensor allocate_unpooled(c10::SymIntArrayRef shape, const at::TensorOptions& options);

/// Returns `rows` [rows, channels] with a channel stride of 1, and copies only if necessary.
inline at::Tensor make_channels_contiguous(const at::Tensor& rows) {
  return rows.stride(1) == 1 ? rows : rows.contiguous();
}

/// Copies host data to `device` without host synchronization.
at::Tensor copy_to_device(const at::Tensor& host, c10::Device device);
at::Tensor copy_to_device(c10::IntArrayRef values, c10::Device device);
at::Tensor copy_to_device(c10::ArrayRef<double> values, c10::Device device);

}  // namespace nopad
