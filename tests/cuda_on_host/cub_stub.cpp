// Host implementations of cub.h. Like CUB, `select_flagged` writes nothing past the selected count.
#include <algorithm>
#include <numeric>

#include <nopad/ops/runtime/cub.h>

#include "runner.h"

namespace nopad {

KeyValuePairs sort_pairs(Workspace& workspace, KeyValuePairs pairs, int64_t count,
                         uint64_t max_key) {
  TORCH_CHECK(
      std::all_of(pairs.keys, pairs.keys + count, [=](uint64_t key) { return key <= max_key; }));
  ++host::launch_count();
  const auto sorted = KeyValuePairs::allocate(workspace, count);
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int64_t i) { return pairs.keys[i]; });
  for (int64_t i = 0; i < count; ++i) {
    sorted.keys[i] = pairs.keys[order[i]];
    sorted.values[i] = pairs.values[order[i]];
  }
  return sorted;
}

const int64_t* exclusive_sum(Workspace& workspace, const int64_t* values, int64_t count) {
  ++host::launch_count();
  auto* sums = workspace.allocate<int64_t>(count);
  std::exclusive_scan(values, values + count, sums, int64_t{0});
  return sums;
}

SelectedIndices select_flagged(Workspace& workspace, const bool* flags, int64_t count) {
  ++host::launch_count();
  auto* indices = workspace.allocate<int64_t>(count);
  auto* selected_count = workspace.allocate<int64_t>(1);
  *selected_count = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (flags[i]) indices[(*selected_count)++] = i;
  }
  return {indices, selected_count};
}

}  // namespace nopad
