#pragma once

#include <nopad/ops/runtime/scalar.h>

namespace nopad {

template <typename T>
struct SegmentTopk {
  const T* scores;
  const int64_t* offsets;         // [segment_count + 1]: segments of `scores`
  const int64_t* output_offsets;  // [segment_count + 1]: segments of `output`
  const int64_t* host_offsets;    // `offsets` in host memory
  int64_t k, segment_count, score_count, output_count;
  int64_t* output;  // indices into `scores`
};

}  // namespace nopad
