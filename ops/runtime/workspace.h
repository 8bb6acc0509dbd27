#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <memory>
#include <vector>

#include <nopad/ops/runtime/scalar.h>

namespace nopad {

/// The target for which a kernel is compiled. On Arm, kBaseline uses NEON.
enum class Backend : uint8_t { kBaseline, kAvx2, kAvx512, kCuda };

class Workspace;

[[noreturn]] void throw_missing_kernel(c10::Device device);

/// NOPAD_KERNEL specializes this weak symbol. Its address is null for a backend that was not built.
template <Backend backend, typename Args>
[[gnu::weak]] void run_kernel(const Args& args, Workspace& workspace);

/// The execution context of a kernel: its device, stream and scratch memory. A Workspace holds a
/// device guard, so an operator creates it before any other device work.
class Workspace {
 public:
  explicit Workspace(c10::Device device);
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  /// Returns uninitialized, cache-line-aligned device memory that lives as long as the workspace.
  template <typename T>
  [[gnu::always_inline]] T* allocate(int64_t count) {
    return static_cast<T*>(allocate_bytes(count * static_cast<int64_t>(sizeof(T))));
  }

  /// Returns a read-only device copy of the host array `table`, without host synchronization.
  template <typename Table>
  const typename Table::value_type* upload(const Table& table) {
    using Row = typename Table::value_type;
    return static_cast<const Row*>(upload_bytes(table.data(), table.size() * sizeof(Row)));
  }

  Backend backend() const { return backend_; }

  /// Returns the current cudaStream_t.
  void* stream() const;

  template <typename Args>
  void run(const Args& args) {
    void (*const kernels[])(const Args&, Workspace&) = {
        run_kernel<Backend::kBaseline, Args>, run_kernel<Backend::kAvx2, Args>,
        run_kernel<Backend::kAvx512, Args>, run_kernel<Backend::kCuda, Args>};
    const auto kernel = kernels[static_cast<int>(backend_)];
    if (kernel == nullptr) throw_missing_kernel(get_device());
    kernel(args, *this);
  }

 private:
  void* allocate_bytes(int64_t bytes);
  const void* upload_bytes(const void* table, size_t bytes);
  c10::Device get_device() const;

  struct State;
  std::unique_ptr<State> state_;
  Backend backend_;
};

}  // namespace nopad
