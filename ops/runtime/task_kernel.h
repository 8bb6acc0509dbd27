// Note [Task kernels]
// A task kernel computes part of a layer on the calling CPU thread. It starts no threads and
// allocates nothing: the caller passes the output and the scratch memory. So the same kernel serves
// an eager operator, which calls it from `parallel_tasks`, and the graph executor.
#pragma once

#include <nopad/ops/runtime/workspace.h>

namespace nopad {

/// NOPAD_TASK_KERNEL specializes this weak symbol. Its address is null for a backend that was not
/// built.
template <Backend backend, typename Args>
[[gnu::weak]] void run_kernel(const Args& args);

Backend get_cpu_backend();

/// Calls the task kernel for `Args` that was compiled for this processor.
template <typename Args>
void run_task_kernel(const Args& args) {
  static const auto kernel = [] {
    void (*const kernels[])(const Args&) = {run_kernel<Backend::kBaseline, Args>,
                                            run_kernel<Backend::kAvx2, Args>,
                                            run_kernel<Backend::kAvx512, Args>, nullptr};
    const auto selected = kernels[static_cast<int>(get_cpu_backend())];
    if (selected == nullptr) throw_missing_kernel(c10::kCPU);
    return selected;
  }();
  kernel(args);
}

/// Divides a task's scratch memory into cache-line-aligned arrays. With a null `memory`, it returns
/// null pointers and only computes the size.
class ScratchAllocator {
 public:
  NOPAD_INLINE explicit ScratchAllocator(std::byte* memory) : memory_(memory) {}

  template <typename T>
  NOPAD_INLINE T* allocate(int64_t count) {
    constexpr int64_t kAlignment = 64;
    const int64_t offset = size_;
    size_ += round_up(count * static_cast<int64_t>(sizeof(T)), kAlignment);
    return memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + offset);
  }

  template <typename T>
  NOPAD_INLINE T* allocate_zeros(int64_t count) {
    T* values = allocate<T>(count);
    if (values != nullptr) memset(values, 0, count * sizeof(T));
    return values;
  }

  /// Returns the number of bytes allocated so far.
  NOPAD_INLINE int64_t size() const { return size_; }

 private:
  std::byte* memory_;
  int64_t size_ = 0;
};

}  // namespace nopad
