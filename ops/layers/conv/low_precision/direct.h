// Direct convolution with 16-bit or 8-bit operands. K is split into slices. Each slice of a row
// tile (kRows LHS rows) is multiplied by an RHS block. The LHS is either read in place from
// quantized activations, or quantized from float32 into an L1-resident buffer.
// A chunk is a range of output channels, and a span is a contiguous run of K elements in the input.
// A tile is one output pixel, which is one LHS row.
#pragma once

#include <nopad/ops/layers/conv/low_precision/activations.h>

namespace nopad {
namespace {

template <typename Gemm>
class LowPrecisionDirectConv : public IndirectConv<float> {
 public:
  LowPrecisionDirectConv(const Convolve<float>& args, ScratchAllocator& scratch)
      : LowPrecisionDirectConv(args, Packing(args.plan.shape), scratch) {}

  void run(const TileRange& block) const {
    fill_tables(block);
    Gemm gemm(args_->channel_scales);
    for (int64_t chunk = block.first_chunk; chunk < block.end_chunk; ++chunk) {
      for (int64_t tap = 0; tap < packing_.point_count; ++tap) {
        for (int64_t slice = 0; slice < packing_.slice_count; ++slice) {
          if constexpr (Gemm::kReadsInPlace) {
            if (args_->plan.shape.config.has_quantized_input) {
              multiply_in_place(gemm, block.tile_count, {chunk, tap, slice});
              continue;
            }
          }
          quantize_and_multiply(gemm, block.tile_count, {chunk, tap, slice});
        }
      }
    }
  }

 private:
  using Packing = QuantizedPacking<typename Gemm::Format>;
  static constexpr int kRows = Gemm::Format::kRows;

  /// Identifies an RHS block. `tap` is 0 unless the input is quantized.
  struct BlockIndex {
    int64_t chunk, tap, slice;
  };

  LowPrecisionDirectConv(const Convolve<float>& args, const Packing& packing,
                         ScratchAllocator& scratch)
      : IndirectConv(args, get_stored_shape(args.plan.shape, packing), packing.chunk_count, kRows,
                     scratch),
        packing_(packing),
        sum_stride_(pad_stride<float>(math::min(packing.chunk_width, packing.padded_width))),
        sums_(scratch.allocate<float>(max_tiles * sum_stride_)),
        prefetch_lines_(scratch.allocate<const char*>(Prefetcher::kMaxLines)) {
    constexpr int64_t kMaxCachedElements = 1 << 22;
    const ConvShape& shape = args.plan.shape;
    const int64_t elements_per_pixel =
        shape.input_channels * shape.stride.y * shape.stride.x + shape.output_channels;
    fits_in_cache_ = kRows == kMr && args.plan.tile_count * elements_per_pixel < kMaxCachedElements;
  }

  static ConvShape get_stored_shape(ConvShape shape, const Packing& packing) {
    if (shape.config.has_quantized_input) shape.input_channels = PixelRecord(packing).size;
    return shape;
  }

  /// Multiplies each row tile by an RHS block. `prepare_lhs(row_tile, prefetcher)` returns the LHS.
  template <typename PrepareLhs>
  NOPAD_INLINE void multiply_row_tiles(const Gemm& gemm, int64_t pixel_count, BlockIndex index,
                                       const PrepareLhs& prepare_lhs) const {
    const QuantizedBlock rhs =
        packing_.get_block(args_->packed_weight, index.chunk, index.slice, index.tap);
    const int64_t k_blocks = packing_.point_count * packing_.slice_count;
    const int64_t k_block = index.tap * packing_.slice_count + index.slice;
    const int64_t row_tiles = ceil_div(pixel_count, kRows);
    const int64_t channel = index.chunk * packing_.chunk_width;
    // Each row tile prefetches this many 32-bit words of the next block.
    const int64_t prefetch_words =
        packing_.chunk_count * k_blocks > 2 ? ceil_div(rhs.k_size, row_tiles) * rhs.width : 0;
    const int64_t group_size = count_staged_pixels<float>(rhs.width, kRows);
    Prefetcher prefetcher(prefetch_lines_);
    for (int64_t group = 0, row_tile = 0; group < pixel_count; group += group_size) {
      const int64_t group_end = math::min(group + group_size, pixel_count);
      const PartialSums<float> sums{sums_ + (k_blocks > 1 ? group * sum_stride_ : 0), sum_stride_,
                                    k_block > 0};
      const EpilogueSink<float> group_sink = make_sink(sums, group, channel, rhs.width);
      EpilogueSink<float> sink = group_sink;
      for (int64_t pixel = group; pixel < group_end; pixel += kRows, ++row_tile) {
        prefetcher.clear();
        const auto lhs = prepare_lhs(row_tile, prefetcher);
        if (prefetch_words > 0)
          prefetcher.enqueue(rhs.end() + row_tile * prefetch_words, prefetch_words);
        if (k_block + 1 < k_blocks) {
          gemm.multiply(lhs, rhs, sink.partial_sums, prefetcher);
        } else {
          prefetch_output(sink, rhs.width, prefetcher);
          gemm.multiply(lhs, rhs, sink, prefetcher);
        }
        sink.advance(kRows);
      }
      if (k_block + 1 == k_blocks && !Gemm::kFinishesSink) group_sink.finish(group_end - group);
    }
  }

  /// If the feature maps fit in the cache, immediate prefetches cost less than the queue does.
  NOPAD_INLINE void prefetch_output(const EpilogueSink<float>& sink, int64_t width,
                                    Prefetcher& prefetcher) const {
    if (fits_in_cache_) return sink.prefetch(0, width);
    epilogue.for_each_prefetched([&](auto OutputPixel<float>::* pointer) {
      for (int i = kRows; i < 2 * kRows; ++i)
        prefetcher.enqueue(sink.pixels[i].*pointer + sink.first_channel, width);
    });
  }

  /// Prefetches `count` elements at `offset` in each of the kRows `rows`.
  NOPAD_INLINE void prefetch_input(const float* const* rows, int64_t offset, int64_t count,
                                   Prefetcher& prefetcher) const {
    // A short span shares its cache lines with adjacent pixels, so it needs no prefetch.
    if (count < 2 * kCacheLineElements<float> || args_->input.ring_rows > 0) return;
    if (!fits_in_cache_) {
      for (int i = 0; i < kRows; ++i) prefetcher.enqueue(rows[i] + offset, count);
      return;
    }
    for (int64_t k = offset; k < offset + count; k += kCacheLineElements<float>)
      unrolled_for<kRows>([&](int i) { __builtin_prefetch(rows[i] + k, 0, 2); });
  }

  void quantize_and_multiply(Gemm& gemm, int64_t pixel_count, BlockIndex index) const {
    const int64_t row_tiles = ceil_div(pixel_count, kRows);
    const int64_t buffered_tiles = Gemm::count_buffered_row_tiles(packing_.slice_length);
    const auto get_slice = [&](int64_t slice, int64_t row_tile) {
      return LhsSlice{rows_ + row_tile * kRows, table_stride_, args_->plan.shape.span_length(),
                      slice * packing_.slice_length, packing_.get_slice_length(slice)};
    };
    int64_t first_buffered = -buffered_tiles;
    multiply_row_tiles(gemm, pixel_count, index, [&](int64_t row_tile, Prefetcher& prefetcher) {
      if (row_tile == first_buffered + buffered_tiles) {
        first_buffered = row_tile;
        gemm.quantize(get_slice(index.slice, row_tile),
                      math::min(buffered_tiles, row_tiles - row_tile));
      }
      const auto prefetch_span = [&](const float* const* rows, int64_t offset, int64_t /*k*/,
                                     int64_t count) {
        prefetch_input(rows, offset, count, prefetcher);
      };
      if (const int64_t next = row_tile + buffered_tiles; next < row_tiles) {
        get_slice(index.slice, next).for_each_span(prefetch_span);
      } else if (index.slice + 1 < packing_.slice_count && next < 2 * row_tiles) {
        get_slice(index.slice + 1, next - row_tiles).for_each_span(prefetch_span);
      }
      return gemm.get_lhs(row_tile - first_buffered);
    });
  }

  void multiply_in_place(Gemm& gemm, int64_t pixel_count, BlockIndex index) const {
    const PixelRecord record(packing_);
    const int64_t kernel_width = args_->plan.shape.kernel.x;
    const float* const* rows = rows_ + index.tap / kernel_width * table_stride_;
    const int64_t pixel = index.tap % kernel_width * record.size;
    const int64_t words = pixel + record.get_words_offset(index.slice);
    const int64_t params = pixel + record.get_params_offset(index.slice);
    const int64_t word_count = Packing::count_words(packing_.get_slice_length(index.slice));
    multiply_row_tiles(gemm, pixel_count, index, [&](int64_t row_tile, Prefetcher& prefetcher) {
      prefetch_input(rows + (row_tile + 1) * kRows, words, word_count, prefetcher);
      return gemm.locate_lhs(rows + row_tile * kRows, words, word_count, params);
    });
  }

  Packing packing_;
  int64_t sum_stride_;
  float* sums_;
  const char** prefetch_lines_;
  bool fits_in_cache_;
};

}  // namespace
}  // namespace nopad
