// Emulates CUDA kernel launches on the CPU. When linked or preloaded ahead of libnopad, this
// library overrides `select_backend`, so that operators run their CUDA kernels on CPU tensors.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

#include <nopad/ops/runtime/launch_config.h>

namespace nopad::host {

inline constexpr unsigned kMaxThreads = 256;

/// The order in which blocks, warps and lanes are scheduled. A warp runs until its next barrier, so
/// a kernel with a missing barrier gives a wrong result in at least one order.
enum class ScheduleOrder : uint8_t { kAscending, kDescending, kShuffled };

struct RunnerOptions {
  bool use_cuda = true;  // False selects the baseline CPU kernels.
  ScheduleOrder order = ScheduleOrder::kShuffled;
  unsigned max_blocks = 3;   // A small grid makes grid-stride loops iterate.
  int skipped_barrier = -1;  // The index of a __syncthreads to skip, in order of first execution.
  bool skips_async_waits = false;
  int matrix_address_mask = 0;  // is XORed into each address of ldmatrix, like a wrong swizzle
  int ptx_version = 80;
};

RunnerOptions& runner_options();

/// Returns the number of kernel launches and CUB calls so far.
int64_t& launch_count();

/// Runs `kernel` once per CUDA thread. Throws if threads wait at different barriers.
void run_grid(const LaunchConfig& config, c10::function_ref<void()> kernel);

struct Dim3 {
  unsigned x = 0;
};

struct BuiltinVariables {
  Dim3 thread_idx, block_idx, grid_dim;
};

/// Returns threadIdx, blockIdx and gridDim of the running CUDA thread.
const BuiltinVariables& builtin_variables();

/// Returns the running block's memory. It has exactly the launch's size, and starts as NaN.
void* get_dynamic_shared_memory();

void sync_block(int line);

/// Synchronizes the warp, and returns the `value` of each lane. `line` identifies the call site.
const uint64_t* exchange_in_warp(unsigned mask, uint64_t value, int line);

}  // namespace nopad::host
