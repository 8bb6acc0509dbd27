// Arm GEMM formats that compute 2x2 output blocks: int8 `smmla` (Note [int8 GEMM]) and bfloat16
// `bfmmla`. Inline assembly lets them compile without those extensions in the target flags.
#pragma once

#include <nopad/ops/layers/conv/low_precision/int8.h>

namespace nopad {
namespace {

/// An operand vector holds two words from each of two rows or columns, and an accumulator holds a
/// 2x2 block. For a pair of rows, `accs[even row][v]` has columns 0-1 of vector v, and
/// `accs[odd row][v]` has columns 2-3. `Acc` is int32_t for int8, and float for bfloat16.
template <typename Acc>
struct MmlaFormat : DefaultFormat {
  static constexpr int64_t kWordsPerStep = 2;
  static constexpr bool kInterleavesRows = true;

  static void permute_step(Word32* words, int64_t width) {
    for (int64_t column = 0; column < width; column += kLanes<Word32>) {
      const int32x4x2_t pairs =
          vzipq_s32(vld1q_s32(words + column), vld1q_s32(words + width + column));
      vst1q_s32(words + column, pairs.val[0]);
      vst1q_s32(words + width + column, pairs.val[1]);
    }
  }

  template <int vectors>
  NOPAD_INLINE static void accumulate_step(Accumulators<Word32, vectors>& accs,
                                           StridedRows<const Word32> lhs, const Word32* panel) {
    using V = Vec<Word32>;
    accumulate_blocks(accs, {load<V>(lhs[0]), load<V>(lhs[2]), load<V>(lhs[4])}, panel);
  }

  template <int row, int vector, int vectors>
  NOPAD_INLINE static Vec<float> extract_sums(const Accumulators<Word32, vectors>& accs) {
    const auto low = accs[row & ~1][vector], high = accs[row | 1][vector];
    const auto sums = row % 2 == 0 ? __builtin_shufflevector(low, high, 0, 1, 4, 5)
                                   : __builtin_shufflevector(low, high, 2, 3, 6, 7);
    return __builtin_convertvector(cast_bits<Vec<Acc>>(sums), Vec<float>);
  }

 private:
  template <int index = 0, int vectors>
  NOPAD_INLINE static void accumulate_blocks(Accumulators<Word32, vectors>& accs,
                                             const Vec<Word32> (&lhs)[kMr / 2],
                                             const Word32* panel) {
    constexpr int kRowPair = index % 3, kRhsIndex = index / 3;
    Vec<Word32>& acc = accs[2 * kRowPair + kRhsIndex / vectors][kRhsIndex % vectors];
    acc = mmla(acc, lhs[kRowPair], load<Vec<Word32>>(panel + int64_t{kRhsIndex} * kLanes<Word32>));
    if constexpr (index + 1 < kMr * vectors) accumulate_blocks<index + 1>(accs, lhs, panel);
  }

  NOPAD_INLINE static Vec<Word32> mmla(Vec<Word32> acc, Vec<Word32> lhs, Vec<Word32> rhs) {
    if constexpr (std::is_same_v<Acc, float>) {  // NOLINT(bugprone-branch-clone)
      asm(".arch_extension bf16\n\tbfmmla %0.4s, %1.8h, %2.8h" : "+w"(acc) : "w"(lhs), "w"(rhs));
    } else {
      asm(".arch_extension i8mm\n\tsmmla %0.4s, %1.16b, %2.16b" : "+w"(acc) : "w"(lhs), "w"(rhs));
    }
    return acc;
  }
};

using Int8MmlaFormat = Int8Quantization<MmlaFormat<int32_t>>;

struct Bfloat16MmlaFormat : MmlaFormat<float>, Bfloat16Weights {
  using Bfloat16Weights::round_weights;
  static constexpr int64_t kKAlignment = 4;

  NOPAD_INLINE static void compute_row_params(const LhsSlice& slice, const float* channel_scales,
                                              StridedRows<float> staging, RowQuantParams& params) {
    slice.copy_scaled<kValuesPerWord * kLanes<Word32>>(channel_scales, staging, [](auto...) {});
    for (float& scale : params.scales) scale = 1;
  }

  NOPAD_INLINE static void quantize_rows(StridedRows<float> staging, int64_t length,
                                         const RowQuantParams& /*params*/,
                                         StridedRows<Word32> packed) {
    using V = Vec<float>;
    pack_rows<Bfloat16MmlaFormat>(length, packed, [&](int row, int64_t k) {
      Vec<Word32> words;
      asm(".arch_extension bf16\n\tbfcvtn %0.4h, %1.4s\n\tbfcvtn2 %0.8h, %2.4s"
          : "=&w"(words)
          : "w"(load<V>(staging[row] + k)), "w"(load<V>(staging[row] + k + 4)));
      return words;
    });
  }
};

}  // namespace
}  // namespace nopad
