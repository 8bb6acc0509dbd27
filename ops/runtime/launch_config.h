#pragma once

namespace nopad {

/// The arguments of a CUDA launch, in one dimension.
struct LaunchConfig {
  unsigned block_count, thread_count;
  void* stream = nullptr;
  int shared_bytes = 0;  // of dynamic shared memory
};

}  // namespace nopad
