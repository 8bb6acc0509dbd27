// Host definitions of CUDA's keywords and intrinsics, included ahead of each kernel source.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
#pragma once

#include <cmath>
#include <cstdlib>
#include <cstring>

#include "runner.h"
#include "tensor_core.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
// Blocks run sequentially, so one static variable serves as each block's shared memory.
#define __shared__ static

#define threadIdx (::nopad::host::builtin_variables().thread_idx)
#define blockIdx (::nopad::host::builtin_variables().block_idx)
#define gridDim (::nopad::host::builtin_variables().grid_dim)

inline void __syncthreads(int line = __builtin_LINE()) { nopad::host::sync_block(line); }

inline unsigned __ballot_sync(unsigned mask, bool predicate, int line = __builtin_LINE()) {
  const uint64_t* votes = nopad::host::exchange_in_warp(mask, predicate ? 1 : 0, line);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= static_cast<unsigned>(votes[lane]) << lane;
  return ballot;
}

template <typename T>
T __shfl_sync(unsigned mask, T value, int lane, int line = __builtin_LINE()) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  std::memcpy(&value, nopad::host::exchange_in_warp(mask, bits, line) + lane, sizeof value);
  return value;
}

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

template <typename T>
T atomicMax(T* target, T value) {
  const T previous = *target;
  *target = previous < value ? value : previous;
  return previous;
}

template <typename T>
T atomicAdd(T* target, T value) {
  const T previous = *target;
  *target += value;
  return previous;
}

inline void __threadfence() {}

inline float __fdividef(float numerator, float denominator) { return numerator / denominator; }
#define __expf(x) std::exp(x)  // glibc declares a function of this name.

namespace nopad {

template <typename... Args>
void launch_kernel(void (*kernel)(Args...), const LaunchConfig& config, const Args&... args) {
  static_assert((sizeof(Args) + ...) <= 4096, "CUDA limits kernel arguments to 4096 bytes");
  host::run_grid(config, [&] { kernel(args...); });
}

void allow_shared_bytes(auto* /*kernel*/, int bytes) {
  constexpr int kMaxBytesOnSm86 = 99 << 10;  // the lowest limit of any GPU with these kernels
  if (bytes > kMaxBytesOnSm86) std::abort();
}

inline void* get_dynamic_shared_memory() { return host::get_dynamic_shared_memory(); }
int get_kernel_ptx_version(auto* /*kernel*/) { return host::runner_options().ptx_version; }
inline int get_multiprocessor_count() { return 1; }

}  // namespace nopad
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
