// The Winograd GEMMs in int16. See Note [int16 GEMM], and kernels.h for points and phases.
#pragma once

#include <nopad/ops/layers/conv/low_precision/int16.h>
#include <nopad/ops/layers/conv/winograd_tiles.h>

namespace nopad {
namespace {

/// The int16 counterpart of FloatWinogradGemm. The input channels must be a multiple of kLanes.
template <bool has_vnni, int stride>
class Int16WinogradGemm {
 public:
  Int16WinogradGemm(const Convolve<float>& args, int64_t max_tiles, ScratchAllocator& scratch)
      : args_(&args),
        packing_(args.plan.shape),
        max_tiles_(max_tiles),
        row_stride_(round_up(packing_.length, kQuantizeWidth) * kDomain.phase_count(0) / 2),
        point_stride_(pad_stride<Word32>(max_tiles * row_stride_)),
        staging_stride_(pad_stride<float>(kDomain.phase_count(0) * packing_.slice_length)),
        staging_(scratch.allocate<float>(kPointCount * staging_stride_)),
        lhs_(scratch.allocate<Word32>((kPointCount + 1) * point_stride_)),
        scales_(scratch.allocate<float>(packing_.slice_count * kPointCount * max_tiles)),
        prefetch_lines_(scratch.allocate<const char*>(Prefetcher::kMaxLines)) {}

  void pack_tile(const WinogradInputTile<float, stride>& input, int64_t row) const {
    using V = Vec<float>;
    const StridedRows<float> staging{staging_, staging_stride_};
    for (int64_t slice = 0; slice < packing_.slice_count; ++slice) {
      const int64_t length = packing_.get_slice_length(slice);
      input.transform(slice * packing_.slice_length, length, staging,
                      [channel_scales = args_->channel_scales](auto vector, V value) {
                        return value * vector.load(channel_scales);
                      });
      // The padding never affects the result, but uninitialized subnormals would be slow.
      for (int point = 0; point < kPointCount && length % kQuantizeWidth != 0; ++point)
        store(staging[point] + kDomain.phase_count(point) * length, V{});
      quantize_points<0>(staging, length, {get_lhs(slice, 0) + row * row_stride_, point_stride_},
                         {get_scales(slice, 0) + row, max_tiles_});
    }
  }

  /// Sets a scale of 0 for the uninitialized rows that pad the last row tile.
  void finish_packing(int64_t tile_count) const {
    for (int64_t i = 0; i < packing_.slice_count * kPointCount; ++i) {
      for (int64_t row = tile_count; row % kMr != 0; ++row) get_scales(0, i)[row] = 0;
    }
  }

  void multiply(int64_t chunk, int64_t point, int64_t tile_count, StridedRows<float> sums) const {
    Prefetcher prefetcher(prefetch_lines_);
    const int64_t row_tiles = ceil_div(tile_count, kMr);
    for (int64_t slice = 0; slice < packing_.slice_count; ++slice) {
      const QuantizedBlock block = packing_.get_block(args_->packed_weight, chunk, slice, point,
                                                      get_point_spans(kDomain, point));
      const int64_t prefetch_words = ceil_div(block.k_size + 1, row_tiles) * block.width;
      const Word32* lhs = get_lhs(slice, point);
      for (int64_t row_tile = 0; row_tile < row_tiles; ++row_tile) {
        const int64_t row = row_tile * kMr;
        prefetcher.clear();
        prefetcher.enqueue(block.end() + row_tile * prefetch_words, prefetch_words);
        if (slice == 0) {
          prefetcher.enqueue(
              lhs + (row_tile + 1 < row_tiles ? (row + kMr) * row_stride_ : point_stride_),
              kMr * row_stride_);
        }
        multiply_quantized<Int16Format<has_vnni>>(
            {{lhs + row * row_stride_, row_stride_}, get_scales(slice, point) + row}, block,
            PartialSums<float>{sums[row], sums.stride, slice > 0}, prefetcher);
      }
    }
  }

 private:
  static constexpr WinogradDomain kDomain{stride};
  static constexpr int64_t kPointCount = kDomain.point_count();

  /// Quantizes the points [first, kPointCount), kLanes at a time. Each phase has `length` values.
  template <int first>
  [[gnu::noinline, gnu::flatten]] static void quantize_points(StridedRows<float> staging,
                                                              int64_t length,
                                                              StridedRows<Word32> packed,
                                                              StridedRows<float> scales) {
    constexpr int kRemaining = kPointCount - first;
    constexpr int kCount = kRemaining < kLanes<float> ? kRemaining : kLanes<float>;
    const auto get_length = [=](int i) { return kDomain.phase_count(first + i) * length; };
    Vec<float> squares[kCount];
    unrolled_for<kCount>(
        [&](int i) { squares[i] = sum_squares(staging[first + i], get_length(i)); });
    RowQuantParams params;
    Int16Quantization::compute_row_scales<kCount>(squares, {staging[first], staging.stride},
                                                  get_length, params.inverse_scales, params.scales);
    quantize_to_int16<kCount>({staging[first], staging.stride}, get_length, params,
                              {packed[first], packed.stride});
    for (int i = 0; i < kCount; ++i) *scales[first + i] = params.scales[i];
    if constexpr (first + kCount < kPointCount)
      quantize_points<first + kCount>(staging, length, packed, scales);
  }

  Word32* get_lhs(int64_t slice, int64_t point) const {
    return lhs_ + point * point_stride_ +
           slice * packing_.slice_length * kDomain.phase_count(0) / 2;
  }

  float* get_scales(int64_t slice, int64_t point) const {
    return scales_ + (slice * kPointCount + point) * max_tiles_;
  }

  const Convolve<float>* args_;
  QuantizedPacking<Int16Quantization> packing_;
  int64_t max_tiles_, row_stride_, point_stride_, staging_stride_;
  float* staging_;
  Word32* lhs_;
  float* scales_;
  const char** prefetch_lines_;
};

}  // namespace
}  // namespace nopad
