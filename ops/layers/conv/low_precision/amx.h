// The bfloat16 GEMM on AMX, with float32 accumulators.
#pragma once

#include <nopad/ops/layers/conv/low_precision/amx_tiles.h>
#include <nopad/ops/layers/conv/low_precision/lhs_slice.h>

namespace nopad {
namespace {

struct AmxBfloat16Format : Bfloat16Weights {
  static constexpr int kRows = 32, kMinVectors = 1;
  static constexpr int64_t kKAlignment = 32, kPanelWidth = 16, kMaxBlockElements = 1 << 18;
  static constexpr int64_t kMaxSliceLength = kKc;
};

/// One thread's GEMM for direct convolution. See SimdGemm in integer_gemm.h for the interface.
class AmxBfloat16Gemm {
 public:
  using Format = AmxBfloat16Format;
  static constexpr bool kReadsInPlace = false, kFinishesSink = true;

  explicit AmxBfloat16Gemm(const float* /*channel_scales*/) {}

  static int64_t count_buffered_row_tiles(int64_t /*length*/) { return 1; }

  void quantize(const LhsSlice& slice, int64_t /*row_tiles*/) {
    using V = Vec<float>;
    slice.for_each_span([&](const float* const* rows, int64_t offset, int64_t k, int64_t count) {
      const int64_t remainder = count % 32, tail = count - remainder;
      for (int row = 0; row < Format::kRows && tail > 0; ++row) {
        const float* source = rows[row] + offset;
        for (int64_t i = 0; i < tail; i += 32) {
          store_bfloat16(load<V>(source + i), load<V>(source + i + 16),
                         lhs_ + row * kStride + k + i);
        }
      }
      const TailVector<float> low(offset + tail, math::min<int64_t>(remainder, 16));
      const TailVector<float> high(low.first + 16, math::max<int64_t>(remainder - 16, 0));
      for (int row = 0; row < Format::kRows && remainder > 0; ++row) {
        store_bfloat16(low.load(rows[row]), high.load(rows[row]), lhs_ + row * kStride + k + tail);
      }
    });
    for (int row = 0; row < Format::kRows && slice.length % Format::kKAlignment != 0; ++row) {
      store_bfloat16(V{}, V{}, lhs_ + row * kStride + slice.length);
    }
  }

  StridedRows<const Word32> get_lhs(int64_t /*row_tile*/) const {
    return {reinterpret_cast<const Word32*>(lhs_), kStride / 2};
  }

  void multiply(StridedRows<const Word32> lhs, const QuantizedBlock& block,
                const PartialSums<float>& sums, Prefetcher& prefetcher) const {
    AmxTiles<float>::schedule_prefetches(prefetcher, block);
    for (int64_t column = 0; column < block.width; column += kColumns) {
      tiles_.multiply(lhs, block, column, sums, {sums.values + column, sums.stride}, prefetcher);
    }
  }

  void multiply(StridedRows<const Word32> lhs, const QuantizedBlock& block,
                const EpilogueSink<float>& sink, Prefetcher& prefetcher) const {
    constexpr int64_t kWidth = 2 * kColumns;
    alignas(kCacheLineBytes) float sums[Format::kRows * kWidth];
    AmxTiles<float>::schedule_prefetches(prefetcher, block);
    for (int64_t column = 0; column < block.width; column += kWidth) {
      for (int64_t i = 0; i < kWidth && column + i < block.width; i += kColumns) {
        tiles_.multiply(lhs, block, column + i, sink.partial_sums, {sums + i, kWidth}, prefetcher);
      }
      const int64_t channel = sink.first_channel + column;
      sink.epilogue.write_staged(sink.pixels, Format::kRows, channel,
                                 math::min(kWidth, sink.end_channel - channel), {sums, kWidth});
    }
  }

 private:
  static constexpr int64_t kStride = kKc + 32, kColumns = AmxTiles<float>::kColumns;

  NOPAD_INLINE static void store_bfloat16(Vec<float> low, Vec<float> high, uint16_t* destination) {
    Vec<float> packed;
    asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(packed) : "v"(high), "v"(low));
    memcpy(destination, &packed, sizeof packed);
  }

  AmxTiles<float> tiles_;
  alignas(kCacheLineBytes) uint16_t lhs_[Format::kRows * kStride];
};

}  // namespace
}  // namespace nopad
