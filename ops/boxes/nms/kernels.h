#pragma once

#include <nopad/ops/runtime/box.h>

namespace nopad {

template <typename T, typename Score>
struct Nms {
  const Box<T>* boxes;
  const Score* scores;
  const int64_t* groups;   // class ids; null puts all boxes of an image in one group
  const bool* candidates;  // false drops a box before NMS; may be null
  const int64_t* offsets;  // [image_count + 1]: segments of `boxes`
  int64_t image_count, box_count;
  T iou_threshold;
  int64_t limit;    // the maximum number of kept boxes per image
  int64_t* keep;    // [box_count]: the indices of the kept boxes, padded with -1
  int64_t* counts;  // [image_count]: the number of kept boxes
};

}  // namespace nopad
