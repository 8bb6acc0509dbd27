#pragma once

#include <nopad/ops/runtime/box.h>

namespace nopad {

template <typename T>
struct MatchBoxes {
  const Box<T>* boxes;
  const Box<T>* targets;
  const int64_t* offsets;         // [image_count + 1]: segments of `boxes`
  const int64_t* target_offsets;  // [image_count + 1]: segments of `targets`
  int64_t image_count, box_count, target_count;
  T low_threshold, high_threshold;
  bool allow_low_quality_matches;
  int64_t background_index, ignored_index;  // output below, and between, the thresholds
  int64_t* output;                          // [box_count]: indices into `targets`
};

}  // namespace nopad
