#pragma once

#include <nopad/ops/runtime/box.h>

namespace nopad {

template <typename T>
struct MatchAnchorCenters {
  const Box<T>* anchors;
  const Box<T>* targets;
  const int64_t* level_offsets;   // [image_count * level_count + 1]: segments of `anchors`
  const int64_t* target_offsets;  // [image_count + 1]: segments of `targets`
  int64_t image_count, level_count, anchor_count;
  T radius;                  // in units of the anchor's size
  int64_t background_index;  // the output for an unmatched anchor
  int64_t* output;           // [anchor_count]: indices into `targets`
};

}  // namespace nopad
