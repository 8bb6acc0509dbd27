// Wrappers of CUB algorithms. All pointers are device pointers, and no call synchronizes the host.
#pragma once

#include <nopad/ops/runtime/workspace.h>

namespace nopad {

struct KeyValuePairs {
  uint64_t* keys;
  int64_t* values;

  static KeyValuePairs allocate(Workspace& workspace, int64_t count) {
    return {workspace.allocate<uint64_t>(count), workspace.allocate<int64_t>(count)};
  }
};

/// Returns `pairs` stably sorted by ascending key. No key may exceed `max_key`.
KeyValuePairs sort_pairs(Workspace& workspace, KeyValuePairs pairs, int64_t count,
                         uint64_t max_key);

const int64_t* exclusive_sum(Workspace& workspace, const int64_t* values, int64_t count);

struct SelectedIndices {
  const int64_t* indices;
  const int64_t* count;
};

/// Returns the ascending indices at which `flags` is true.
SelectedIndices select_flagged(Workspace& workspace, const bool* flags, int64_t count);

}  // namespace nopad
