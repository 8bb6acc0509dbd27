// Note [int16 GEMM]
// x86 multiplies int16 twice as fast as float32, and unlike bfloat16, int16 is precise enough for
// Winograd. Each K slice of an LHS row and of a weight column is scaled to a fixed L2 norm. The two
// norms multiply to under 2^31, so by Cauchy-Schwarz no accumulator overflows. A row is one pixel
// or one point of a Winograd tile, so results are bitwise invariant to the batch and thread count.
// As in SmoothQuant, inputs are first multiplied by `channel_scales` and weights divided by them.
// Otherwise a channel with large activations and small weights would dominate the row's scale.
#pragma once

#include <nopad/ops/layers/conv/low_precision/norm_scaling.h>

namespace nopad {
namespace {

/// Row norm * column norm is below 2^31 even after rounding, which adds at most 12 to each norm.
struct Int16Quantization : NormScaledFormat</*row_norm=*/32000, /*column_norm=*/66000> {
#ifdef __AVX512F__
  NOPAD_INLINE static __m512i pack_int16(Vec<float> low, Vec<float> high) {
    return _mm512_maskz_permutexvar_epi64(
        0xFF, _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7),
        _mm512_packs_epi32(round_to_int32(low), round_to_int32(high)));
  }
#else
  NOPAD_INLINE static __m256i pack_int16(Vec<float> low, Vec<float> high) {
    return _mm256_permute4x64_epi64(_mm256_packs_epi32(round_to_int32(low), round_to_int32(high)),
                                    0xD8);
  }
#endif
};

template <int count, typename GetLength>
NOPAD_INLINE void quantize_to_int16(StridedRows<float> rows, const GetLength& get_length,
                                    const RowQuantParams& params, StridedRows<Word32> packed) {
  using V = Vec<float>;
  unrolled_for<count>([&](int row) {
    const float *values = rows[row], inverse_scale = params.inverse_scales[row];
    Word32* words = packed[row];
    for (int64_t k = 0; k < get_length(row); k += kQuantizeWidth, words += kLanes<Word32>) {
      const auto quantized = Int16Quantization::pack_int16(
          load<V>(values + k) * inverse_scale, load<V>(values + k + kLanes<float>) * inverse_scale);
      memcpy(words, &quantized, sizeof quantized);
    }
  });
}

template <bool has_vnni>
struct Int16Format : Int16Quantization {
  NOPAD_INLINE static void quantize_rows(StridedRows<float> staging, int64_t length,
                                         const RowQuantParams& params, StridedRows<Word32> packed) {
    quantize_to_int16<kMr>(staging, [=](int /*row*/) { return length; }, params, packed);
  }

  template <int vectors>
  NOPAD_INLINE static void accumulate_step(Accumulators<Word32, vectors>& accs,
                                           StridedRows<const Word32> lhs, const Word32* panel) {
    accumulate_broadcast<Int16Format>(accs, lhs, panel);
  }

  /// Inline assembly lets this compile without VNNI in the target flags.
  NOPAD_INLINE static Vec<Word32> dot_add(Vec<Word32> acc, Vec<Word32> lhs, Vec<Word32> rhs) {
    if constexpr (!has_vnni) {
      Vec<Word32> products;
      asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
          : "+v"(acc), "=&v"(products)
          : "v"(lhs), "v"(rhs));
    } else if constexpr (kVectorBytes == 64) {  // NOLINT(bugprone-branch-clone)
      asm("vpdpwssd %2, %1, %0" : "+v"(acc) : "v"(lhs), "v"(rhs));
    } else {
      asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(acc) : "x"(lhs), "x"(rhs));
    }
    return acc;
  }
};

}  // namespace
}  // namespace nopad
