// A graph stores token sequences as a ragged image batch with one token per pixel. A sequence that
// has no 2-D structure is an image of height `token_count` and width 1.
#pragma once

#include <nopad/detection/graph/operator_registry.h>

namespace nopad::detection {

Shape make_token_shape(int64_t channels, int64_t token_count);
Layout make_token_layout(c10::IntArrayRef token_counts);

/// Returns `input[row_indices]`.
at::Tensor gather_rows(const at::Tensor& input, c10::IntArrayRef row_indices);

}  // namespace nopad::detection
