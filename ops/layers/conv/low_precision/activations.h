// Converts feature maps to int8. See Note [Quantized activations] in kernels.h.
#pragma once

#include <nopad/ops/layers/conv/low_precision/integer_gemm.h>

namespace nopad {
namespace {

/// The layout of one quantized pixel, in words. Its K slices are those of the consumer's weights.
struct PixelRecord {
  template <typename Format>
  NOPAD_INLINE explicit PixelRecord(const QuantizedPacking<Format>& packing)
      : slice_words(packing.count_words(packing.slice_length)),
        // Values are stored in entire vectors, so the last slice is padded.
        value_words((packing.slice_count - 1) * slice_words +
                    round_up(packing.count_words(packing.get_slice_length(packing.slice_count - 1)),
                             kLanes<Word32>)),
        size(value_words + 2 * packing.slice_count) {}

  NOPAD_INLINE int64_t get_words_offset(int64_t slice) const { return slice * slice_words; }
  /// Returns the index of the slice's scale, which its shift follows.
  NOPAD_INLINE int64_t get_params_offset(int64_t slice) const { return value_words + 2 * slice; }

  int64_t slice_words, value_words, size;
};

template <typename Format>
[[gnu::flatten]] void quantize_pixels(const QuantizePixels& args) {
  const QuantizedPacking<Format> packing(
      ConvShape{args.channels, 1, /*kernel=*/{1, 1}, /*stride=*/{1, 1}, {}, {}});
  const PixelRecord record(packing);
  if (args.record_words != nullptr) {
    *args.record_words = record.size;
    return;
  }
  SimdGemm<Format> buffer(args.channel_scales);
  const int64_t group_size = kMr * buffer.count_buffered_row_tiles(packing.slice_length);
  const float* rows[kMr * SimdGemm<Format>::kMaxTiles];
  for (int64_t group = 0; group < args.pixel_count; group += group_size) {
    const int64_t count = math::min(group_size, args.pixel_count - group);
    const int64_t row_tiles = ceil_div(count, kMr);
    for (int64_t i = 0; i < row_tiles * kMr; ++i)
      rows[i] = args.input[group + math::min(i, count - 1)];
    for (int64_t slice = 0; slice < packing.slice_count; ++slice) {
      const int64_t length = packing.get_slice_length(slice);
      const StridedRows<float> output{args.output[group], args.output.stride};
      const StridedRows<Word32> words{
          reinterpret_cast<Word32*>(output.values + record.get_words_offset(slice)), output.stride};
      buffer.compute_params({rows, 0, args.channels, slice * packing.slice_length, length},
                            row_tiles);
      for (int64_t row_tile = 0; row_tile < row_tiles; ++row_tile) {
        const int64_t first = row_tile * kMr, row_count = math::min<int64_t>(kMr, count - first);
        const QuantizedLhs lhs = buffer.get_lhs(row_tile);
        if (row_count == kMr) {
          buffer.convert(row_tile, length, {words[first], words.stride});
        } else {
          buffer.convert(row_tile, length);
          for (int64_t row = 0; row < row_count; ++row)
            memcpy(words[first + row], lhs.rows[row], packing.count_words(length) * sizeof(Word32));
        }
        for (int64_t row = 0; row < row_count; ++row) {
          float* params = output[first + row] + record.get_params_offset(slice);
          params[0] = lhs.scales[row];
          params[1] = lhs.shifts[row];
        }
      }
    }
  }
}

}  // namespace
}  // namespace nopad
