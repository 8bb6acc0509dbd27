#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace nopad {

/// Arena allocations are multiples of this many bytes, the largest page size of any supported
/// system. Smaller tensors are left to the process's allocator, which already reuses their memory.
inline constexpr int64_t kArenaGranularity = 64 << 10;

/// A first-fit pool of host memory whose pages are faulted in once and then reused. Tensors may
/// outlive the arena; its destructor releases the pages that no live tensor uses.
class Arena {
 public:
  struct Mapping;

  /// If the process cannot reserve `capacity_bytes` of address space, `try_allocate` always fails.
  explicit Arena(int64_t capacity_bytes);
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  /// Makes `allocate_output` on this thread use the arena from now on. Training cannot use a Scope,
  /// because the backward pass runs outside any nopad call.
  void bind_to_current_thread() const;

  /// RAII guard that binds `arena` to this thread. The previous arena releases its unused pages.
  class Scope {
   public:
    explicit Scope(const Arena& arena);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    std::weak_ptr<Mapping> previous_;
  };

  /// Returns whether an arena is bound to this thread.
  static bool is_bound();

  /// Allocates from this thread's arena. Returns an undefined tensor if no arena is bound, the
  /// arena is full, or the tensor is smaller than kArenaGranularity.
  static at::Tensor try_allocate(c10::SymIntArrayRef shape, const at::TensorOptions& options);

  /// Frees all but the first `bytes` of a tensor from `try_allocate`. On a thread's first call, the
  /// tensor's original address range stays reserved for that thread until its Scope ends.
  static void shrink_block(const at::Tensor& tensor, int64_t bytes);

 private:
  std::shared_ptr<Mapping> mapping_;
};

}  // namespace nopad
