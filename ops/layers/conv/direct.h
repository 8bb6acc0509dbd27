// Direct convolution as an indirect GEMM: each LHS row is one output pixel's input window.
// See Note [Convolution as GEMM] in kernels.h, and gemm.h for the blocking terms.
#pragma once

#include <nopad/ops/layers/conv/blocks.h>
#include <nopad/ops/layers/conv/epilogue.h>
#include <nopad/ops/layers/conv/packing.h>

namespace nopad {
namespace {

/// The base of the direct kernels: tables of the input and output pointers of a block's pixels.
template <typename T>
class IndirectConv {
 public:
  Epilogue<T> epilogue;
  TaskHints hints;
  int64_t max_tiles;

 protected:
  /// `window_shape` describes the input as it is stored, and `mr` is the microkernel's row count.
  /// Each table has 2 * `mr` padding entries, for the last partial row tile and for prefetching.
  IndirectConv(const Convolve<T>& args, const ConvShape& window_shape, int64_t chunk_count,
               int64_t mr, ScratchAllocator& scratch)
      : epilogue(args, scratch),
        hints{.chunk_count = chunk_count, .tile_multiple = mr, .min_tiles = 36},
        // Non-contiguous window rows are copied, so smaller blocks keep the copies in the cache.
        max_tiles(limit_block_tiles(
            args.plan, has_contiguous_window_rows(window_shape, args.input.stride) ? 288 : 96, mr)),
        args_(&args),
        table_stride_(max_tiles + 2 * mr),
        rows_(scratch.allocate<const T*>(window_shape.kernel.y * table_stride_)),
        pixels_(scratch.allocate<OutputPixel<T>>(table_stride_)),
        windows_(window_shape, args.input, scratch.allocate_zeros<T>(window_shape.span_length())),
        window_copies_(scratch.allocate<T>(windows_.get_scratch_size(max_tiles))) {}

  void fill_tables(const TileRange& block) const {
    T* window_copies = window_copies_;
    OutputTileIterator tile(args_->plan, block.first_tile);
    for (int64_t i = 0, count = 0; i < block.tile_count; i += count, tile.advance(count)) {
      count = math::min(block.tile_count - i, windows_.count_evenly_spaced_windows(tile));
      epilogue.locate_pixels(tile, 0, count, pixels_ + i);
      window_copies = windows_.locate_rows(tile, count, rows_ + i, table_stride_, window_copies);
    }
    const int64_t end = block.tile_count + table_stride_ - max_tiles;
    for (int64_t i = block.tile_count; i < end; ++i) pixels_[i] = epilogue.get_dummy_pixel();
    for (int64_t y = 0; y < args_->plan.shape.kernel.y; ++y) {
      const T** rows = rows_ + y * table_stride_;
      for (int64_t i = block.tile_count; i < end; ++i) rows[i] = rows[block.tile_count - 1];
    }
  }

  /// Returns the sink for the pixels from `first_pixel` on, and `width` channels from `channel` on.
  NOPAD_INLINE EpilogueSink<T> make_sink(PartialSums<T> sums, int64_t first_pixel, int64_t channel,
                                         int64_t width) const {
    return {sums, epilogue, pixels_ + first_pixel, channel,
            math::min(channel + width, args_->plan.shape.output_channels)};
  }

  const Convolve<T>* args_;
  int64_t table_stride_;
  const T** rows_;  // [kernel height, `table_stride_`] pointers to the rows of the input windows
  OutputPixel<T>* pixels_;

 private:
  WindowReader<T> windows_;
  T* window_copies_;
};

template <typename T>
class DirectConv : public IndirectConv<T> {
 public:
  DirectConv(const Convolve<T>& args, ScratchAllocator& scratch)
      : DirectConv(args, WeightPacking<T>(args.plan.shape), scratch) {}

  void run(const TileRange& block) const {
    this->fill_tables(block);
    for (int64_t chunk = block.first_chunk; chunk < block.end_chunk; ++chunk) {
      for (int64_t span = 0; span < packing_.span_count; span += packing_.spans_per_block) {
        for (int64_t k = 0; k < packing_.span_length; k += kKc)
          multiply(block.tile_count, chunk, span, k);
      }
    }
  }

 private:
  DirectConv(const Convolve<T>& args, const WeightPacking<T>& packing, ScratchAllocator& scratch)
      : IndirectConv<T>(args, args.plan.shape, packing.chunk_count, kMr, scratch),
        packing_(packing),
        sums_(scratch.allocate<T>(this->max_tiles * packing.chunk_width)) {}

  /// Multiplies the block's pixels by the RHS block of `chunk` that starts at `span` and `k`.
  void multiply(int64_t pixel_count, int64_t chunk, int64_t span, int64_t k) const {
    const RhsBlock<const T> rhs =
        packing_.get_block(this->args_->packed_weight, chunk, {span, packing_.spans_per_block}, k);
    LhsTiles<T> lhs{.rows = this->rows_ + span * this->table_stride_,
                    .count = ceil_div(pixel_count, kMr),
                    .k_offset = k,
                    .span_count = packing_.spans_per_block,
                    .span_stride = this->table_stride_,
                    .prefetches = packing_.block_count > 1 || this->args_->input.ring_rows == 0};
    PartialSums<T> sums{sums_, rhs.width, /*accumulate=*/span + k > 0};
    if (span + packing_.spans_per_block < packing_.span_count || k + kKc < packing_.span_length)
      return multiply_block<true>(lhs, rhs, sums);
    const int64_t group_size =
        this->epilogue.is_staged() ? count_staged_pixels<T>(rhs.width, kMr) / kMr : lhs.count;
    for (; lhs.first < lhs.count; lhs.first = lhs.end) {
      lhs.end = math::min(lhs.first + group_size, lhs.count);
      if (sums.accumulate) sums.values = sums_ + lhs.first * kMr * rhs.width;
      const EpilogueSink<T> sink =
          this->make_sink(sums, lhs.first * kMr, chunk * packing_.chunk_width, rhs.width);
      multiply_block<true>(lhs, rhs, sink);
      sink.finish(math::min(lhs.end * kMr, pixel_count) - lhs.first * kMr);
    }
  }

  WeightPacking<T> packing_;
  T* sums_;
};

}  // namespace
}  // namespace nopad
