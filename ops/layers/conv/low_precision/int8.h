// Note [int8 GEMM]
// Each K slice of an LHS row is quantized dynamically and asymmetrically to 256 levels over its own
// range, and each K slice of a weight column symmetrically to [-127, 127]. Nothing is calibrated or
// clipped, and results are bitwise invariant to the batch and thread count. An accumulator is at
// most 512 * 255 * 127, which fits in int32. `channel_scales` apply as in Note [int16 GEMM].
#pragma once

#include <nopad/ops/layers/conv/low_precision/integer_gemm.h>

namespace nopad {
namespace {

/// The LHS is uint8 on x86 and int8 on Arm.
#ifdef __aarch64__
inline constexpr float kQuantMin = -128;
#else
inline constexpr float kQuantMin = 0;
#endif

/// Rounds four float vectors and packs them, in order, into one vector of bytes.
NOPAD_INLINE auto pack_int8(const Vec<float> (&values)[4]) {
#if defined(__aarch64__)
  const auto pack_pair = [&](int i) {
    return vqmovn_high_s32(vqmovn_s32(round_to_int32(values[i])), round_to_int32(values[i + 1]));
  };
  return vqmovn_high_s16(vqmovn_s16(pack_pair(0)), pack_pair(2));
#elif defined(__AVX512F__)
  return _mm512_maskz_permutexvar_epi32(
      0xFFFF, _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15),
      _mm512_packus_epi16(
          _mm512_packs_epi32(round_to_int32(values[0]), round_to_int32(values[1])),
          _mm512_packs_epi32(round_to_int32(values[2]), round_to_int32(values[3]))));
#else
  return _mm256_permutevar8x32_epi32(
      _mm256_packus_epi16(_mm256_packs_epi32(round_to_int32(values[0]), round_to_int32(values[1])),
                          _mm256_packs_epi32(round_to_int32(values[2]), round_to_int32(values[3]))),
      _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
#endif
}

template <typename Base = DefaultFormat>
struct Int8Quantization : Base {
  static constexpr int kValuesPerWord = 4;
  static constexpr bool kHasZeroPoint = true;
  static constexpr int64_t kKAlignment = kValuesPerWord * Base::kWordsPerStep;

  static Vec<float> compute_column_scales(const Vec<float>* weights, int64_t count) {
    using V = Vec<float>;
    V scale = broadcast<V>(0x1p-100F);
    for (int64_t k = 0; k < count; ++k) {
      const V weight = weights[k] / 127;
      scale = math::max(scale, math::max(weight, -weight));
    }
    return scale;
  }

  NOPAD_INLINE static void compute_row_params(const LhsSlice& slice, const float* channel_scales,
                                              StridedRows<float> staging, RowQuantParams& params) {
    using V = Vec<float>;
    // On float bit patterns, a signed integer max finds the largest value, and an unsigned max
    // finds the most negative one. Unlike float comparisons, these always propagate NaN.
    constexpr uint32_t kSignBit = 0x80000000;
    Vec<int32_t> max_bits[kMr] = {};
    Vec<uint32_t> min_bits[kMr];
    unrolled_for<kMr>([&](int row) { min_bits[row] = Vec<uint32_t>{} + kSignBit; });
    slice.copy_scaled<kVectorBytes>(channel_scales, staging, [&](int row, V values) {
      max_bits[row] = math::max(max_bits[row], cast_bits<Vec<int32_t>>(values));
      min_bits[row] = math::max(min_bits[row], cast_bits<Vec<uint32_t>>(values));
    });
    const auto max_op = [](auto a, auto b) { return math::max(a, b); };
    unrolled_for<kMr / kRowsPerVector>([&](int64_t group) {
      const int64_t row = group * kRowsPerVector;
      const auto max = cast_bits<V>(reduce_each_vector<kRowsPerVector>(max_bits + row, max_op));
      const auto min = cast_bits<V>(reduce_each_vector<kRowsPerVector>(min_bits + row, max_op));
      // The last term keeps the scale of an all-zero row from being subnormal, which is slow.
      const V scale = max * (1.0F / 255) - min * (1.0F / 255) + 0x1p-118F, inverse = 1 / scale;
      // The zero point is an integer, so that an input of 0 has no rounding error.
      const V zero_point =
          __builtin_convertvector(cast_bits<Vec<int32_t>>(round_to_int32(-min * inverse)), V) +
          kQuantMin;
      store(params.inverse_scales + row, inverse);
      store(params.zero_points + row, zero_point);
      store(params.scales + row, scale);
      store(params.shifts + row, -zero_point * scale);
    });
  }

  NOPAD_INLINE static void quantize_rows(StridedRows<float> staging, int64_t length,
                                         const RowQuantParams& params, StridedRows<Word32> packed) {
    using V = Vec<float>;
    pack_rows<Int8Quantization>(length, packed, [&](int row, int64_t k) {
      const V inverse = broadcast<V>(params.inverse_scales[row]);
      const V zero_point = broadcast<V>(params.zero_points[row]);
      V values[4];
      unrolled_for<4>([&](int64_t i) {
        values[i] =
            multiply_add(load<V>(staging[row] + k + i * kLanes<float>), inverse, zero_point);
      });
      return cast_bits<Vec<Word32>>(pack_int8(values));
    });
  }
};

}  // namespace
}  // namespace nopad
