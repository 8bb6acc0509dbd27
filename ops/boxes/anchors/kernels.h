#pragma once

#include <nopad/ops/runtime/box.h>

namespace nopad {

/// One feature map, whose anchors are output[output_begin:output_end].
struct AnchorGridDescriptor {
  int64_t output_begin, output_end;
  int64_t width, stride_y, stride_x;
  int64_t first_anchor, anchor_count;  // the slice of `cell_anchors` that every cell repeats
};

template <typename T>
struct GridAnchors {
  const Box<T>* cell_anchors;  // centered at (0, 0)
  const AnchorGridDescriptor* grids;
  int64_t grid_count, output_count;
  Box<T>* output;
};

}  // namespace nopad
