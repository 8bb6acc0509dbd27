// Sorts the scores of all segments with one device-wide sort, which keeps the GPU occupied even
// when there are few segments.
#pragma once

#include <nopad/ops/runtime/cub.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

/// Entries to be sorted by (segment id, key, index). Key is uint32_t or uint64_t.
template <typename Key>
struct SortBuffer {
  KeyValuePairs pairs;
  int64_t* segments;  // null if the segment id is packed into the upper half of the sort key

  static constexpr bool kPacksSegment = sizeof(Key) == 4;

  static SortBuffer allocate(Workspace& workspace, int64_t count) {
    return {KeyValuePairs::allocate(workspace, count),
            kPacksSegment ? nullptr : workspace.allocate<int64_t>(count)};
  }

  __device__ void set_entry(int64_t index, int64_t segment, Key key) const {
    pairs.keys[index] = kPacksSegment ? static_cast<uint64_t>(segment) << 32 | key : key;
    pairs.values[index] = index;
    if (!kPacksSegment) segments[index] = segment;
  }
};

/// Returns the indices of the entries in sorted order. Segment ids are in [0, max_segment_id].
template <typename Key>
const int64_t* argsort_segments(Workspace& workspace, SortBuffer<Key> buffer, int64_t count,
                                uint64_t max_segment_id) {
  TORCH_CHECK_VALUE(max_segment_id <= UINT32_MAX,
                    "nopad: a CUDA sort supports at most 2^32 segments, got ", max_segment_id + 1);
  if (SortBuffer<Key>::kPacksSegment) {
    return sort_pairs(workspace, buffer.pairs, count, max_segment_id << 32 | UINT32_MAX).values;
  }
  const KeyValuePairs by_key = sort_pairs(workspace, buffer.pairs, count, UINT64_MAX);
  for_each_index(workspace, count, [=] NOPAD_DEVICE(int64_t i) {
    by_key.keys[i] = buffer.segments[by_key.values[i]];
  });
  return sort_pairs(workspace, by_key, count, max_segment_id).values;
}

}  // namespace
}  // namespace nopad
