// The int8 GEMM instructions for AVX2 and VNNI. See Note [int8 GEMM] in int8.h.
#pragma once

#include <nopad/ops/layers/conv/low_precision/int8.h>

namespace nopad {
namespace {

struct Int8VnniFormat : Int8Quantization<> {
  template <int vectors>
  NOPAD_INLINE static void accumulate_step(Accumulators<Word32, vectors>& accs,
                                           StridedRows<const Word32> lhs, const Word32* panel) {
    accumulate_broadcast<Int8VnniFormat>(accs, lhs, panel);
  }

  /// Inline assembly lets this compile without VNNI in the target flags.
  NOPAD_INLINE static Vec<Word32> dot_add(Vec<Word32> acc, Vec<Word32> lhs, Vec<Word32> rhs) {
    if constexpr (kVectorBytes == 64) {  // NOLINT(bugprone-branch-clone)
      asm("vpdpbusd %2, %1, %0" : "+v"(acc) : "v"(lhs), "v"(rhs));
    } else {
      asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(acc) : "x"(lhs), "x"(rhs));
    }
    return acc;
  }
};

#ifndef __AVX512F__
struct Int8Avx2Format : Int8Quantization<> {
  /// vpmaddubsw adds pairs of products in int16, which saturates above 255 * 128. So the scale also
  /// ensures |w[2i] + w[2i + 1]| <= 127.
  static Vec<float> compute_column_scales(const Vec<float>* weights, int64_t count) {
    Vec<float> scale = Int8Quantization::compute_column_scales(weights, count);
    for (int64_t k = 1; k < count; k += 2) {
      const Vec<float> pair = weights[k] / 127 + weights[k - 1] / 127;
      scale = math::max(scale, math::max(pair, -pair));
    }
    return scale;
  }

  template <int vectors>
  NOPAD_INLINE static void accumulate_step(Accumulators<Word32, vectors>& accs,
                                           StridedRows<const Word32> lhs, const Word32* panel) {
    accumulate_broadcast<Int8Avx2Format>(accs, lhs, panel);
  }

  NOPAD_INLINE static Vec<Word32> dot_add(Vec<Word32> acc, Vec<Word32> lhs, Vec<Word32> rhs) {
    static constexpr Vec<int16_t> kOnes = Vec<int16_t>{} + 1;
    Vec<Word32> products;
    asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(acc), "=&v"(products)
        : "v"(lhs), "v"(rhs), "m"(kOnes));
    return acc;
  }
};
#endif

}  // namespace
}  // namespace nopad
