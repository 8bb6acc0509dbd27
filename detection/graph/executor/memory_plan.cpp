#include <algorithm>
#include <numeric>

#include <nopad/detection/graph/executor/memory_plan.h>
#include <nopad/ops/runtime/scalar.h>

namespace nopad::detection {

/// First-fit placement: each buffer takes the lowest gap between buffers with overlapping
/// lifetimes. Outputs are placed first, so that all higher addresses can be freed afterward. The
/// other buffers follow by descending size, which minimizes fragmentation.
MemoryPlan::MemoryPlan(c10::ArrayRef<MemoryRequest> requests, int64_t stage_count)
    : offsets(requests.size()), completed_stage_counts(stage_count) {
  std::vector<size_t> order(requests.size());
  std::ranges::iota(order, 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t index) {
    return std::pair(requests[index].last_stage == stage_count, requests[index].bytes);
  });
  const auto get_offset = [&](size_t index) { return offsets[index]; };
  const auto get_end = [&](size_t index) {
    return offsets[index] + round_up(requests[index].bytes, kBufferAlignment);
  };
  const auto precedes = [](const MemoryRequest& first, const MemoryRequest& second) {
    return first.last_stage + first.idle_stages < second.first_stage;
  };
  std::vector<size_t> placed;  // by ascending offset
  for (const size_t index : order) {
    const MemoryRequest& request = requests[index];
    int64_t& offset = offsets[index];
    for (const size_t other : placed) {
      if (precedes(request, requests[other]) || precedes(requests[other], request)) continue;
      if (offsets[other] - offset >= request.bytes) break;
      offset = std::max(offset, get_end(other));
    }
    for (const size_t other : placed) {
      if (offsets[other] >= get_end(index)) break;
      if (get_end(other) <= offset) continue;
      int64_t& count =
          completed_stage_counts[std::max(request.first_stage, requests[other].first_stage)];
      count = std::max(count, std::min(request.last_stage, requests[other].last_stage) + 1);
    }
    placed.insert(std::ranges::upper_bound(placed, offset, {}, get_offset), index);
    total_bytes = std::max(total_bytes, get_end(index));
    if (request.last_stage == stage_count) output_bytes = total_bytes;
  }
}

}  // namespace nopad::detection
