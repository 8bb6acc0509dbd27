#pragma once

#include <nopad/ops/runtime/scalar.h>

namespace nopad {

struct RotatedFastNms {
  const float* boxes;  // [box_count, 5]: center x and y, width, height and angle
  const int64_t* labels;
  const bool* candidates;  // false drops a box before NMS
  const int64_t* offsets;  // [image_count + 1]: segments of `boxes`
  int64_t image_count, box_count;
  double iou_threshold;
  bool* keep;
};

}  // namespace nopad
