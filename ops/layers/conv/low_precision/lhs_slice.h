#pragma once

#include <nopad/ops/layers/conv/direct.h>

namespace nopad {
namespace {

/// The K range [k_begin, k_begin + length) of one row tile of a direct convolution's LHS. An LHS
/// row is one pixel's input window, stored as one contiguous span for each kernel row.
struct LhsSlice {
  const float* const* rows;  // the indirection table, [kernel height, `stride`]
  int64_t stride, span_length;
  int64_t k_begin, length;

  /// Calls `visit(span_rows, offset, k, count)` for each span that overlaps the slice, where
  /// slice[row][k : k + count] is span_rows[row][offset : offset + count].
  template <typename Visit>
  NOPAD_INLINE void for_each_span(const Visit& visit) const {
    const int64_t span = k_begin < span_length ? 0 : k_begin / span_length;
    const float* const* span_rows = rows + span * stride;
    for (int64_t k = 0, offset = k_begin - span * span_length; k < length; span_rows += stride) {
      const int64_t count = math::min(length - k, span_length - offset);
      visit(span_rows, offset, k, count);
      k += count;
      offset = 0;
    }
  }

  /// Copies kMr rows to `staging`, multiplied by `channel_scales`, and calls `visit(row, values)`
  /// for each vector. Each row is padded with zeros to a multiple of `alignment`.
  template <int alignment, typename Visit>
  NOPAD_INLINE void copy_scaled(const float* channel_scales, StridedRows<float> staging,
                                const Visit& visit) const {
    for_each_span([&](const float* const* span_rows, int64_t offset, int64_t k, int64_t count) {
      const float* sources[kMr];
      unrolled_for<kMr>([&](int row) { sources[row] = span_rows[row] + offset; });
      for_each_masked_vector<float>(count, [&, scales = channel_scales + k_begin + k](auto vector) {
        const Vec<float> scale = vector.load(scales);
        unrolled_for<kMr>([&](int row) {
          const Vec<float> values = vector.load(sources[row]) * scale;
          store(staging[row] + k + vector.first, values);
          visit(row, values);
        });
      });
    });
    // The padding is multiplied by zero weights, but uninitialized subnormals would be slow.
    for (int64_t k = length; k < round_up(length, alignment); k += kLanes<float>)
      unrolled_for<kMr>([&](int row) { store(staging[row] + k, Vec<float>{}); });
  }
};

}  // namespace
}  // namespace nopad
