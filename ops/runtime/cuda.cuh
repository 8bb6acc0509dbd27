// The CUDA implementation of the kernel helpers. Include kernel.h instead of this file. Every
// kernel must be correct for any grid size, and `launch` gives a block kBlockThreads threads.
// Without nvcc, tests/cuda_on_host defines CUDA's keywords and the functions that need nvcc.
#pragma once

#ifdef __CUDACC__
#include <cuda_runtime.h>
#endif

#include <nopad/ops/runtime/launch_config.h>
#include <nopad/ops/runtime/workspace.h>

#define NOPAD_DEVICE __device__

namespace nopad {

inline constexpr int kWarpSize = 32;
inline constexpr int kBlockThreads = 256;
inline constexpr unsigned kFullWarpMask = 0xFFFFFFFF;

#ifdef __CUDACC__
inline void check_cuda(cudaError_t status) {
  TORCH_CHECK(status == cudaSuccess, "nopad: CUDA error: ", cudaGetErrorString(status));
}

template <typename... Args>
void launch_kernel(void (*kernel)(Args...), const LaunchConfig& config, const Args&... args) {
  kernel<<<config.block_count, config.thread_count, config.shared_bytes,
           static_cast<cudaStream_t>(config.stream)>>>(args...);
  check_cuda(cudaGetLastError());
}

/// Raises the limit of 48 KiB on the dynamic shared memory of `kernel`, on the current device.
template <typename Kernel>
void allow_shared_bytes(Kernel* kernel, int bytes) {
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

__device__ __forceinline__ void* get_dynamic_shared_memory() {
  extern __shared__ __align__(128) char dynamic_shared_memory[];
  return dynamic_shared_memory;
}

/// Returns the compute capability, times 10, for which the current device's code of `kernel` was
/// compiled. It can be lower than the device's own.
template <typename Kernel>
int get_kernel_ptx_version(Kernel* kernel) {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.ptxVersion;
}

inline int get_multiprocessor_count() {
  int device = 0, count = 0;
  check_cuda(cudaGetDevice(&device));
  check_cuda(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}
#endif

namespace {

/// A 64-bit grid-stride loop in which `threads_per_item` consecutive threads share each item.
template <int threads_per_item>
class GridStrideRange {
 public:
  __device__ explicit GridStrideRange(int64_t count)
      : item_((int64_t{blockIdx.x} * kBlockThreads + threadIdx.x) / threads_per_item),
        count_(count) {}

  __device__ GridStrideRange begin() const { return *this; }
  __device__ GridStrideRange end() const { return *this; }
  __device__ bool operator!=(const GridStrideRange& /*end*/) const { return item_ < count_; }
  __device__ int64_t operator*() const { return item_; }
  __device__ void operator++() { item_ += int64_t{gridDim.x} * (kBlockThreads / threads_per_item); }

 private:
  int64_t item_, count_;
};

/// Launches `kernel`, which loops over `GridStrideRange<threads_per_item>(count)`.
template <int threads_per_item, typename... Args>
void launch(Workspace& workspace, int64_t count, void (*kernel)(Args...),
            const std::type_identity_t<Args>&... args) {
  constexpr int64_t kMaxBlocks = 1 << 20;
  if (count == 0) return;
  const int64_t block_count =
      math::min(ceil_div(count, kBlockThreads / threads_per_item), kMaxBlocks);
  launch_kernel<Args...>(
      kernel, {static_cast<unsigned>(block_count), kBlockThreads, workspace.stream()}, args...);
}

template <typename Body>
__global__ void for_each_index_kernel(int64_t count, Body body) {
  for (const int64_t index : GridStrideRange<1>(count)) body(index);
}

/// Calls `body(index)` for each index in [0, count), in any order.
template <typename Body>
void for_each_index(Workspace& workspace, int64_t count, const Body& body,
                    int64_t /*grain_size*/ = 1) {
  launch<1>(workspace, count, for_each_index_kernel<Body>, count, body);
}

template <typename Unsigned>
__device__ void atomic_max(Unsigned* target, Unsigned value) {
  using AtomicType = std::conditional_t<sizeof(Unsigned) == 8, unsigned long long, unsigned>;
  atomicMax(reinterpret_cast<AtomicType*>(target), static_cast<AtomicType>(value));
}

[[maybe_unused]] __device__ inline int lane_id() {
  return static_cast<int>(threadIdx.x) % kWarpSize;
}

/// Calls `visit(lane)` in ascending order for each lane whose `predicate` is true. All lanes of the
/// warp must make the call.
template <typename Visit>
__device__ void for_each_lane_where(bool predicate, const Visit& visit) {
  for (unsigned lanes = __ballot_sync(kFullWarpMask, predicate); lanes != 0; lanes &= lanes - 1) {
    visit(__ffs(static_cast<int>(lanes)) - 1);
  }
}

}  // namespace
}  // namespace nopad
