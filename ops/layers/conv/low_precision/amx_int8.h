// The int8 GEMM on AMX. See Note [int8 GEMM].
#pragma once

#include <nopad/ops/layers/conv/low_precision/amx_tiles.h>
#include <nopad/ops/layers/conv/low_precision/avx_int8.h>

namespace nopad {
namespace {

/// Five subtiles of kMr rows use 30 of AMX's 32 rows, so VNNI's kMr-row routines can be reused.
struct AmxInt8Format : Int8VnniFormat {
  static constexpr int kSubtiles = 5, kRows = kSubtiles * kMr;
  static constexpr int64_t kKAlignment = 64, kPanelWidth = 16, kMaxBlockElements = 1 << 18;
};

/// One thread's GEMM for direct convolution. See SimdGemm in integer_gemm.h for the interface.
class AmxInt8Gemm {
 public:
  using Format = AmxInt8Format;
  static constexpr bool kReadsInPlace = false, kFinishesSink = false;

  explicit AmxInt8Gemm(const float* channel_scales) : channel_scales_(channel_scales) {}

  static int64_t count_buffered_row_tiles(int64_t /*length*/) { return 1; }

  [[gnu::noinline, gnu::flatten]] void quantize(LhsSlice slice, int64_t /*row_tiles*/) {
    alignas(kCacheLineBytes) float staging[kMr * kStagingStride];
    for (int64_t i = 0; i < Format::kSubtiles; ++i, slice.rows += kMr) {
      Format::compute_row_params(slice, channel_scales_, {staging, kStagingStride}, params_[i]);
      Format::quantize_rows({staging, kStagingStride}, slice.length, params_[i],
                            {words_ + i * kMr * kWordStride, kWordStride});
    }
  }

  StridedRows<const Word32> get_lhs(int64_t /*row_tile*/) const { return {words_, kWordStride}; }

  template <typename Sink>
  [[gnu::noinline, gnu::flatten]] void multiply(StridedRows<const Word32> lhs,
                                                const QuantizedBlock& block, const Sink& sink,
                                                Prefetcher& prefetcher) const {
    alignas(kCacheLineBytes) Word32 sums[kAmxRows * kColumns];
    AmxTiles<Word32>::schedule_prefetches(prefetcher, block);
    for (int64_t column = 0; column < block.width; column += kColumns) {
      tiles_.multiply(lhs, block, column, {}, {sums, kColumns}, prefetcher);
      if (column + kColumns <= block.width) {
        write_subtiles<2>(sums, block, column, sink);
      } else {
        write_subtiles<1>(sums, block, column, sink);
      }
    }
  }

 private:
  static constexpr int64_t kColumns = AmxTiles<Word32>::kColumns, kAmxRows = 32;
  static constexpr int64_t kStagingStride = kKc + 16, kWordStride = kKc / 4 + 16;

  template <int vectors, typename Sink>
  void write_subtiles(const Word32* sums, const QuantizedBlock& block, int64_t column,
                      Sink sink) const {
    for (int i = 0; i < Format::kSubtiles; ++i, sums += kMr * kColumns) {
      Accumulators<Word32, vectors> accs;
      for_each_accumulator<Word32>(accs, [&](int row, int64_t offset, Vec<Word32>& acc) {
        acc = load<Vec<Word32>>(sums + row * kColumns + offset);
      });
      const QuantizedLhs lhs{{}, params_[i].scales, params_[i].shifts};
      write_dequantized<Format>(accs, lhs, block, column, sink);
      sink.advance();
    }
  }

  AmxTiles<Word32> tiles_;
  alignas(kCacheLineBytes) Word32 words_[kAmxRows * kWordStride];
  RowQuantParams params_[Format::kSubtiles];
  const float* channel_scales_;
};

}  // namespace
}  // namespace nopad
