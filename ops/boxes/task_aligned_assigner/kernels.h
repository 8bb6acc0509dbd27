#pragma once

#include <nopad/ops/runtime/box.h>

namespace nopad {

/// The predictions of one pyramid level of one image.
struct PredictionGrid {
  int64_t first_row, first_head_row;  // in image-major and in level-major order
  Dim2 size;
  float stride;
};

struct AssignTargets {
  const PredictionGrid* grids;  // [images, levels]
  const int64_t* target_offsets;
  int64_t image_count, level_count, anchor_count, class_count, row_count, target_count, topk;
  bool use_center_sampling;  // whether candidates must be within one cell of the target's center
  const Box<float>*boxes, *targets;
  const int64_t* labels;
  const float *logits, *objectness;  // in level-major order; `objectness` may be null
  StridedRows<int64_t> rows;         // output [targets, topk]: indices into `boxes`
  StridedRows<float> weights;        // output [targets, topk]: the target scores
};

}  // namespace nopad
