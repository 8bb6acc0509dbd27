#pragma once

#include <nopad/ops/runtime/box.h>

namespace nopad {

template <typename T>
struct DecodeKeypoints {
  const T* heatmaps;  // [heatmap_count, size.y, size.x]
  const Box<T>* boxes;
  int64_t heatmap_count, heatmaps_per_box;
  Dim2 size;
  T* output;  // [heatmap_count, 3]: x, y and score
};

}  // namespace nopad
