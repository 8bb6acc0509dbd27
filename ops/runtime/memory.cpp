#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <sys/mman.h>
#include <unistd.h>

#include <memory>

#include <nopad/ops/runtime/arena.h>
#include <nopad/ops/runtime/memory.h>

namespace nopad {

void advise_huge_pages(void* data, size_t bytes) {
  // With Arm's 16 or 64 KiB base pages, one huge page would commit 32 or 512 MiB.
  static const bool has_4k_pages = getpagesize() == 4096;
  constexpr size_t kHugePageBytes = size_t{2} << 20;
  if (has_4k_pages && std::align(kHugePageBytes, kHugePageBytes, data, bytes) != nullptr) {
    madvise(data, bytes - bytes % kHugePageBytes, MADV_HUGEPAGE);
  }
}

void release_pages(void* data, size_t bytes) {
  static const size_t page_bytes = getpagesize();
  if (std::align(page_bytes, page_bytes, data, bytes) != nullptr)
    madvise(data, bytes - bytes % page_bytes, MADV_DONTNEED);
}

at::Tensor allocate_output(c10::SymIntArrayRef shape, const at::TensorOptions& options) {
  const at::Tensor output = Arena::try_allocate(shape, options);
  return output.defined() ? output : allocate_unpooled(shape, options);
}

at::Tensor allocate_unpooled(c10::SymIntArrayRef shape, const at::TensorOptions& options) {
  at::Tensor output = at::empty_symint(shape, options);
  if (output.is_cpu()) advise_huge_pages(output.data_ptr(), output.nbytes());
  return output;
}

at::Tensor copy_to_device(const at::Tensor& host_tensor, c10::Device device) {
  if (!device.is_cuda())
    return host_tensor.to(device, host_tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
  // torch's pinned allocator keeps this staging buffer alive until the copy has finished.
  const at::Tensor pinned =
      at::empty(host_tensor.sizes(), host_tensor.options().pinned_memory(true));
  return pinned.copy_(host_tensor).to(device, /*non_blocking=*/true);
}

at::Tensor copy_to_device(c10::IntArrayRef values, c10::Device device) {
  return copy_to_device(at::tensor(values, at::kLong), device);
}

at::Tensor copy_to_device(c10::ArrayRef<double> values, c10::Device device) {
  return copy_to_device(at::tensor(values, at::kDouble), device);
}

}  // namespace nopad
