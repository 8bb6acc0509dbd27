// Arm GEMM formats that use by-element multiplies: int8 `sdot` (Note [int8 GEMM]) and float16
// `fmla`. Inline assembly lets them compile without those extensions in the target flags.
#pragma once

#include <nopad/ops/layers/conv/low_precision/int8.h>
#include <nopad/ops/layers/conv/low_precision/norm_scaling.h>

namespace nopad {
namespace {

template <typename Format, int vectors>
NOPAD_INLINE void accumulate_by_element(Accumulators<Word32, vectors>& accs,
                                        StridedRows<const Word32> lhs, const Word32* panel) {
  Vec<Word32> rows[kMr];
  unrolled_for<kMr>([&](int row) { rows[row] = load<Vec<Word32>>(lhs[row]); });
  accumulate_four_lanes<Format>(accs, rows, panel);
}

struct DotFormat : Int8Quantization<> {
  static constexpr int64_t kWordsPerStep = 4, kKAlignment = 16;

  template <int vectors>
  NOPAD_INLINE static void accumulate_step(Accumulators<Word32, vectors>& accs,
                                           StridedRows<const Word32> lhs, const Word32* panel) {
    accumulate_by_element<DotFormat>(accs, lhs, panel);
  }

  template <int lane, int /*vector*/>
  NOPAD_INLINE static Vec<Word32> multiply_add_lane(Vec<Word32> acc, Vec<Word32> lhs,
                                                    Vec<Word32> rhs) {
    asm(".arch_extension dotprod\n\tsdot %0.4s, %1.16b, %2.4b[%3]"
        : "+w"(acc)
        : "w"(rhs), "w"(lhs), "i"(lane));
    return acc;
  }
};

/// float16 is the only 16-bit type that a Cortex-A76 multiplies faster than float32. Accumulation
/// is in float16 too. Short K slices and separate accumulators for even and odd k keep the error
/// below bfloat16's. Each pair of panel vectors holds 8 columns: first even k, then odd k.
struct Float16Format : NormScaledFormat</*row_norm=*/128, /*column_norm=*/256> {
  static constexpr int64_t kMaxSliceLength = 128, kMaxBlockElements = 1 << 15;
  static constexpr int64_t kWordsPerStep = 4, kKAlignment = 8;
  static constexpr int kMinVectors = 2;

  NOPAD_INLINE static Vec<uint32_t> round_weights(Vec<float> scaled) {
    return vmovl_u16(vreinterpret_u16_f16(vcvt_f16_f32(scaled)));
  }

  static void permute_step(Word32* words, int64_t width) {
    for (int64_t column = 0; column < kWordsPerStep * width; column += 8) {
      const uint16x8x2_t even_odd = vld2q_u16(reinterpret_cast<const uint16_t*>(words + column));
      memcpy(words + column, &even_odd, sizeof even_odd);
    }
  }

  NOPAD_INLINE static void quantize_rows(StridedRows<float> staging, int64_t length,
                                         const RowQuantParams& params, StridedRows<Word32> packed) {
    pack_rows<Float16Format>(length, packed, [&](int row, int64_t k) {
      const auto load_scaled = [&](int64_t index) {
        return load<Vec<float>>(staging[row] + index) * params.inverse_scales[row];
      };
      return cast_bits<Vec<Word32>>(
          vcvt_high_f16_f32(vcvt_f16_f32(load_scaled(k)), load_scaled(k + 4)));
    });
  }

  template <int vectors>
  NOPAD_INLINE static void accumulate_step(Accumulators<Word32, vectors>& accs,
                                           StridedRows<const Word32> lhs, const Word32* panel) {
    accumulate_by_element<Float16Format>(accs, lhs, panel);
  }

  template <int lane, int vector>
  NOPAD_INLINE static Vec<Word32> multiply_add_lane(Vec<Word32> acc, Vec<Word32> lhs,
                                                    Vec<Word32> rhs) {
    asm(".arch_extension fp16\n\tfmla %0.8h, %1.8h, %2.h[%3]"
        : "+w"(acc)
        : "w"(rhs), "x"(lhs), "i"(2 * lane + vector % 2));
    return acc;
  }

  template <int row, int vector, int vectors>
  NOPAD_INLINE static Vec<float> extract_sums(const Accumulators<Word32, vectors>& accs) {
    float16x8_t sums;
    asm(".arch_extension fp16\n\tfadd %0.8h, %1.8h, %2.8h"
        : "=w"(sums)
        : "w"(accs[row][vector & ~1]), "w"(accs[row][vector | 1]));
    return vector % 2 == 0 ? vcvt_f32_f16(vget_low_f16(sums)) : vcvt_high_f32_f16(sums);
  }
};

}  // namespace
}  // namespace nopad
