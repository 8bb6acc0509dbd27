// Winograd convolution: input transform, one GEMM per transform-domain point, output transform.
#pragma once

#include <nopad/ops/layers/conv/blocks.h>
#include <nopad/ops/layers/conv/epilogue.h>
#include <nopad/ops/layers/conv/packing.h>

namespace nopad {
namespace {

inline constexpr int kTilePixels = kWinogradTileSize * kWinogradTileSize;

/// Holds the transformed input tiles of a block, and runs their GEMMs in T.
template <typename T, int stride>
class FloatWinogradGemm {
 public:
  FloatWinogradGemm(const Convolve<T>& args, int64_t max_tiles, ScratchAllocator& scratch)
      : packing_(args.plan.shape),
        weight_(args.packed_weight),
        row_stride_(stride == 1 ? round_up(packing_.span_length, kLanes<T>)
                                : pad_stride<T>(kDomain.phase_count(0) * packing_.span_length)),
        point_stride_(pad_stride<T>(max_tiles * row_stride_)),
        lhs_(scratch.allocate<T>((kDomain.point_count() + 1) * point_stride_)),
        lhs_rows_(scratch.allocate<const T*>(max_tiles + kMr)) {}

  void pack_tile(const WinogradInputTile<T, stride>& input, int64_t row) const {
    input.transform(packing_.span_length, {lhs_ + row * row_stride_, point_stride_});
  }

  void finish_packing(int64_t tile_count) const {
    const int64_t rows = round_up(tile_count, kMr);
    // The last kMr pointers are only prefetched. They point to the first rows of the next point.
    for (int64_t i = 0; i < rows + kMr; ++i) {
      lhs_rows_[i] = lhs_ + (i < rows ? math::min(i, tile_count - 1) * row_stride_
                                      : point_stride_ + (i - rows) * row_stride_);
    }
  }

  /// Runs the GEMM of one point and chunk, which fills one row of `sums` for each tile.
  void multiply(int64_t chunk, int64_t point, int64_t tile_count, StridedRows<T> sums) const {
    const SpanRange spans = get_point_spans(kDomain, point);
    // Small feature maps have so few tiles that a shorter last row tile saves much of the work.
    constexpr int kShortRows = 4;
    const int64_t row_tiles = ceil_div(tile_count, kMr);
    const bool ends_short =
        std::is_same_v<T, float> && tile_count - (row_tiles - 1) * kMr <= kShortRows;
    for (int64_t k = 0; k < spans.count * packing_.span_length; k += kKc) {
      LhsTiles<T> lhs{lhs_rows_, row_tiles, point * point_stride_ + k};
      const RhsBlock<const T> rhs = packing_.get_block(weight_, chunk, spans, k);
      PartialSums<T> sink{sums.values, sums.stride, k > 0};
      lhs.end -= ends_short ? 1 : 0;
      multiply_block<true>(lhs, rhs, sink);
      if constexpr (std::is_same_v<T, float>) {
        lhs.first = std::exchange(lhs.end, row_tiles);
        sink.advance(lhs.first * kMr);
        if (ends_short) multiply_block<true, kShortRows>(lhs, rhs, sink);
      }
    }
  }

 private:
  static constexpr WinogradDomain kDomain{stride};

  WeightPacking<T> packing_;
  const T* weight_;
  int64_t row_stride_, point_stride_;
  T* lhs_;  // [points, tiles, phases * input channels]
  const T** lhs_rows_;
};

/// Applies the output transform and the epilogue to `sums`, [points, `width`].
template <int stride, typename T>
[[gnu::noinline, gnu::flatten]] void write_output_tile(const Epilogue<T> epilogue,
                                                       const OutputPixel<T>* pixels,
                                                       StridedRows<const T> sums, int64_t channel,
                                                       int64_t width) {
  using V = Vec<T>;
  constexpr int64_t kGridSize = WinogradDomain{stride}.grid_size();
  const auto transform = [&](int64_t column, const auto& write) {
    transform_2d<typename Winograd<T, V, stride>::Output>(
        [&](int y, int x) { return load<V>(sums[y * kGridSize + x] + column); },
        [&](int y, int x, V sum) { write(y * kWinogradTileSize + x, sum); });
  };
  if (!epilogue.is_staged()) {
    for (int64_t column = 0; column < width; column += kLanes<T>) {
      V accs[kTilePixels][1];
      transform(column, [&](int pixel, V sum) { accs[pixel][0] = sum; });
      epilogue.write(accs, pixels, channel + column);
    }
    return;
  }
  alignas(kCacheLineBytes) T staged[kTilePixels * kWinogradChunkWidth];
  for (int64_t column = 0; column < width; column += kLanes<T>) {
    transform(column,
              [&](int pixel, V sum) { store(staged + pixel * kWinogradChunkWidth + column, sum); });
  }
  epilogue.write_staged(pixels, kTilePixels, channel, width, {staged, kWinogradChunkWidth});
}

/// `Gemm` is FloatWinogradGemm or Int16WinogradGemm.
template <typename Gemm, int stride, typename T>
class WinogradConv {
 public:
  WinogradConv(const Convolve<T>& args, ScratchAllocator& scratch)
      : epilogue(args, scratch),
        max_tiles(limit_block_tiles(args.plan, compute_tile_limit(args.plan.shape), kMr)),
        hints{.chunk_count = ceil_div(args.plan.shape.output_channels, kWinogradChunkWidth),
              .tile_multiple = kMr,
              .min_tiles = compute_tile_limit(args.plan.shape)},
        plan_(&args.plan),
        windows_(plan_->shape, args.input, scratch.allocate_zeros<T>(plan_->shape.span_length())),
        gemm_(args, max_tiles, scratch),
        tile_stride_(
            math::min(round_up(plan_->shape.output_channels, kLanes<T>), kWinogradChunkWidth)),
        point_stride_(pad_stride<T>(max_tiles * tile_stride_)),
        sums_(scratch.allocate<T>(kPointCount * point_stride_)),
        pixels_(scratch.allocate<OutputPixel<T>>(max_tiles * kTilePixels)) {}

  void run(const TileRange& block) const {
    transform_inputs(block);
    for (int64_t chunk = block.first_chunk; chunk < block.end_chunk; ++chunk) {
      const int64_t channel = chunk * kWinogradChunkWidth;
      const int64_t width = math::min(kWinogradChunkWidth, plan_->shape.output_channels - channel);
      for (int64_t point = 0; point < kPointCount; ++point)
        gemm_.multiply(chunk, point, block.tile_count,
                       {sums_ + point * point_stride_, tile_stride_});
      for (int64_t i = 0; i < block.tile_count; ++i) {
        const OutputPixel<T>* pixels = pixels_ + i * kTilePixels;
        if (i + 1 < block.tile_count) prefetch_output_tile(pixels + kTilePixels, channel, width);
        write_output_tile<stride, T>(epilogue, pixels, {sums_ + i * tile_stride_, point_stride_},
                                     channel, width);
      }
    }
  }

  Epilogue<T> epilogue;
  int64_t max_tiles;
  TaskHints hints;

 private:
  static constexpr int64_t kPointCount = WinogradDomain{stride}.point_count();

  /// Limits a block's transformed inputs and sums to the L2 size, or to half the weight size if
  /// that is larger, because every block rereads the weights.
  static int64_t compute_tile_limit(const ConvShape& shape) {
    constexpr int64_t kCacheBytes = 256 << 10;
    const int64_t columns = math::min(shape.output_channels, kWinogradChunkWidth);
    const int64_t tile_elements = shape.span_count() * shape.input_channels + kPointCount * columns;
    const int64_t capacity =
        math::max<int64_t>(kCacheBytes / sizeof(T), shape.packed_weight_size() / 2);
    return math::clamp<int64_t>(capacity / tile_elements, int64_t{2} * kMr, 72);
  }

  void transform_inputs(const TileRange& block) const {
    OutputTileIterator tile(*plan_, block.first_tile);
    WinogradInputTile<T, stride> inputs[2];  // the current tile and the prefetched one
    windows_.locate_input_tile(tile, inputs[0]);
    for (int64_t i = 0; i < block.tile_count; ++i) {
      locate_output_tile(tile, pixels_ + i * kTilePixels);
      tile.advance();
      windows_.locate_input_tile(tile, inputs[1 - i % 2]);
      if (!windows_.reads_ring_buffer()) inputs[1 - i % 2].prefetch(plan_->shape.input_channels);
      gemm_.pack_tile(inputs[i % 2], i);
    }
    gemm_.finish_packing(block.tile_count);
  }

  NOPAD_INLINE void locate_output_tile(const OutputTileIterator& tile,
                                       OutputPixel<T>* pixels) const {
    constexpr int kSize = kWinogradTileSize;
    const int64_t dy = tile.pixel_spacing().y, dx = tile.pixel_spacing().x;
    const Dim2 remaining{tile.image->output_size.y - tile.y, tile.image->output_size.x - tile.x};
    if (remaining.y > (kSize - 1) * dy && remaining.x > (kSize - 1) * dx) {
      return unrolled_for<kSize>(
          [&](int64_t y) { epilogue.locate_pixels(tile, y * dy, kSize, pixels + y * kSize); });
    }
    for (int i = 0; i < kTilePixels; ++i) pixels[i] = epilogue.get_dummy_pixel();
    const int64_t width = math::min<int64_t>(ceil_div(remaining.x, dx), kSize);
    for (int64_t y = 0; y < kSize && y * dy < remaining.y; ++y)
      epilogue.locate_pixels(tile, y * dy, width, pixels + y * kSize);
  }

  NOPAD_INLINE void prefetch_output_tile(const OutputPixel<T>* pixels, int64_t channel,
                                         int64_t width) const {
    epilogue.for_each_prefetched([&](auto OutputPixel<T>::* pointer) {
      for (int i = 0; i < kTilePixels; ++i) prefetch_range(pixels[i].*pointer + channel, width);
    });
  }

  const ConvPlan* plan_;
  WindowReader<T> windows_;
  Gemm gemm_;
  int64_t tile_stride_, point_stride_;
  T* sums_;
  OutputPixel<T>* pixels_;
};

}  // namespace
}  // namespace nopad
