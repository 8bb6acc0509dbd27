// Assigns each buffer a byte offset in one allocation.
#pragma once

#include <c10/util/ArrayRef.h>

#include <cstdint>
#include <vector>

namespace nopad::detection {

/// Offsets are multiples of this many bytes, which suits cache lines and CUDA's vector loads.
inline constexpr int64_t kBufferAlignment = 256;

struct MemoryRequest {
  int64_t bytes;
  int64_t first_stage, last_stage;  // An output's `last_stage` is the stage count.
  int64_t idle_stages = 0;          // After `last_stage`, this many stages do not reuse the memory.
};

struct MemoryPlan {
  MemoryPlan() = default;
  MemoryPlan(c10::ArrayRef<MemoryRequest> requests, int64_t stage_count);

  std::vector<int64_t> offsets;  // for each request
  int64_t total_bytes = 0;
  int64_t output_bytes = 0;  // All outputs are within this many bytes from the start.
  /// For each stage, the number of stages that must be complete before it may overwrite memory.
  std::vector<int64_t> completed_stage_counts;
};

}  // namespace nopad::detection
