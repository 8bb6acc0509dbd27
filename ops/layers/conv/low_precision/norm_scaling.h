// Scales LHS rows and RHS columns to fixed L2 norms, whose product bounds every accumulator. See
// Note [int16 GEMM].
#pragma once

#include <nopad/ops/layers/conv/low_precision/integer_gemm.h>

namespace nopad {
namespace {

NOPAD_INLINE Vec<float> vector_sqrt(Vec<float> values) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xFFFF, values);
#elif defined(__aarch64__)
  return vsqrtq_f32(values);
#else
  return _mm256_sqrt_ps(values);
#endif
}

/// Rows are quantized two vectors at a time. Values past the end are unread or have zero weights.
inline constexpr int64_t kQuantizeWidth = int64_t{2} * kLanes<float>;

/// Returns per-lane sums of squares. `row` must be padded with zeros to a multiple of kLanes.
NOPAD_INLINE Vec<float> sum_squares(const float* row, int64_t length) {
  Vec<float> squares{};
  for (int64_t k = 0; k < length; k += kLanes<float>) {
    const auto values = load<Vec<float>>(row + k);
    squares = multiply_add(values, values, squares);
  }
  return squares;
}

template <int row_norm, int column_norm>
struct NormScaledFormat : DefaultFormat {
  static constexpr int kValuesPerWord = 2;
  static constexpr bool kHasZeroPoint = false;
  static constexpr int64_t kKAlignment = 2;
  static constexpr float kRowNorm = row_norm, kColumnNorm = column_norm;

  /// Returns max(L2 norm / kColumnNorm, max |weight| / kRowNorm), so each weight fits in 16 bits.
  static Vec<float> compute_column_scales(const Vec<float>* weights, int64_t count) {
    using V = Vec<float>;
    V max_abs = broadcast<V>(0x1p-100F), squares{};
    for (int64_t k = 0; k < count; ++k)
      max_abs = math::max(max_abs, math::max(weights[k], -weights[k]));
    for (int64_t k = 0; k < count; ++k) squares += weights[k] / max_abs * (weights[k] / max_abs);
    return max_abs * math::max(vector_sqrt(squares) / kColumnNorm, broadcast<V>(1 / kRowNorm));
  }

  /// Sets `scales[i]` to row i's norm / kRowNorm, or NaN. `squares[i]` is its `sum_squares`.
  template <int count, typename GetLength>
  NOPAD_INLINE static void compute_row_scales(const Vec<float>* squares, StridedRows<float> rows,
                                              const GetLength& get_length, float* inverse_scales,
                                              float* scales) {
    using V = Vec<float>;
    constexpr float kMinSquare = 0x1p-80F, kMaxSquare = 0x1p120F, kRescale = 0x1p70F;
    V norms = reduce_each_vector<count>(squares, [](V a, V b) { return a + b; });  // still squared
    V factors = broadcast<V>(1.0F);
    const auto is_out_of_range = !(norms > kMinSquare && norms < kMaxSquare);
    if (any_lane(is_out_of_range)) [[unlikely]] {
      for (int row = 0; row < count; ++row) {
        if (!is_out_of_range[row]) continue;
        // The squares may have underflowed or overflowed, so the row is rescaled in place.
        const float factor = norms[row] < 1 ? 1 / kRescale : kRescale;
        for (int64_t k = 0; k < get_length(row); k += kLanes<float>)
          store(rows[row] + k, load<V>(rows[row] + k) * (1 / factor));
        norms[row] = horizontal_sum(sum_squares(rows[row], get_length(row))) + kMinSquare;
        factors[row] = factor + norms[row] * 0;  // NaN if the norm is not finite
      }
    }
    norms = vector_sqrt(norms);
    store(inverse_scales, kRowNorm / norms);
    // The lower bound keeps the scale of an all-zero row from being subnormal, which is slow.
    store(scales, math::max(norms * factors, broadcast<V>(0x1p-110F)) * (1 / kRowNorm));
  }

  NOPAD_INLINE static void compute_row_params(const LhsSlice& slice, const float* channel_scales,
                                              StridedRows<float> staging, RowQuantParams& params) {
    Vec<float> squares[kMr] = {};
    slice.copy_scaled<kQuantizeWidth>(channel_scales, staging, [&](int row, Vec<float> values) {
      squares[row] = multiply_add(values, values, squares[row]);
    });
    unrolled_for<kMr / kRowsPerVector>([&](int64_t group) {
      const int64_t row = group * kRowsPerVector;
      compute_row_scales<kRowsPerVector>(
          squares + row, {staging[row], staging.stride}, [&](int /*row*/) { return slice.length; },
          params.inverse_scales + row, params.scales + row);
    });
  }
};

}  // namespace
}  // namespace nopad
