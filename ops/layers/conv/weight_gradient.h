// The weight gradient as a GEMM that reduces over output tiles (pixels, or 4x4 Winograd tiles), one
// K block at a time. Threads pack the input windows (LHS) and output gradients (RHS), and then
// accumulate disjoint regions of the result, so it is bitwise invariant to the thread count.
#pragma once

#include <nopad/ops/layers/conv/output_tiles.h>

namespace nopad {
namespace {

/// Each K block is a batch of equally shaped GEMMs: one for each Winograd point (stride 1 only), or
/// for direct convolution one for each kBlockK pixels (split-K).
template <typename T>
class WeightGradientGemm {
 public:
  WeightGradientGemm(const WeightGradient<T>& args, Workspace& workspace)
      : args_(args),
        shape_(args.plan.shape),
        is_winograd_(shape_.uses_winograd()),
        windows_(shape_, {args.input.values, args.input.stride},
                 allocate_zeros(workspace, shape_.span_length())),
        zeros_(allocate_zeros(workspace, shape_.output_channels)),
        m_size_(is_winograd_ ? shape_.input_channels : shape_.span_count() * shape_.span_length()),
        padded_m_(round_up(m_size_, kMr)),
        n_size_(round_up(shape_.output_channels, kLanes<T>)),
        gemm_count_(is_winograd_
                        ? kPointCount
                        : math::clamp<int64_t>(kSplitKElements / (m_size_ * n_size_), 1, 16)),
        window_stride_(pad_stride<T>(padded_m_)),
        lhs_stride_(pad_stride<T>(kBlockK * window_stride_)),
        rhs_stride_(pad_stride<T>(kBlockK * n_size_)),
        sum_stride_(pad_stride<T>(padded_m_ * n_size_)),
        lhs_(workspace.allocate<T>(gemm_count_ * lhs_stride_)),
        rhs_(workspace.allocate<T>(gemm_count_ * rhs_stride_)),
        sums_(workspace.allocate<T>(gemm_count_ * sum_stride_)) {}

  void run() const {
    const int64_t block_tiles = is_winograd_ ? kBlockK : kBlockK * gemm_count_;
    for (int64_t first_tile = 0; first_tile < args_.plan.tile_count; first_tile += block_tiles) {
      const int64_t tile_count = math::min(block_tiles, args_.plan.tile_count - first_tile);
      pack_operands(first_tile, tile_count);
      multiply(tile_count, /*accumulate=*/first_tile > 0);
    }
    if (is_winograd_) return transform_winograd_sums();
    reduce_split_k();
  }

 private:
  static constexpr int64_t kGridSize = WinogradDomain{1}.grid_size();
  static constexpr int64_t kPointCount = kGridSize * kGridSize;
  static constexpr int64_t kBlockK = 128, kTaskRows = 144, kTaskColumns = 512;
  /// The maximum size of all split-K partial sums. Split-K lets small layers use many threads.
  static constexpr int64_t kSplitKElements = 1 << 19;

  static const T* allocate_zeros(Workspace& workspace, int64_t count) {
    return static_cast<const T*>(memset(workspace.allocate<T>(count), 0, count * sizeof(T)));
  }

  int64_t count_gemms(int64_t tile_count) const {
    return is_winograd_ ? kPointCount : math::min(gemm_count_, ceil_div(tile_count, kBlockK));
  }

  RhsBlock<T> get_rhs(int64_t gemm, int64_t tile_count) const {
    const int64_t k_size =
        is_winograd_ ? tile_count : math::min(kBlockK, tile_count - gemm * kBlockK);
    return {rhs_ + gemm * rhs_stride_, k_size, n_size_};
  }

  /// Loads one vector of a pixel's gradient, padded with zeros past the last channel.
  NOPAD_INLINE Vec<T> load_gradient(const T* pixel, int64_t channel) const {
    if (channel + kLanes<T> <= shape_.output_channels) return load<Vec<T>>(pixel + channel);
    Vec<T> values{};
    memcpy(&values, pixel + channel, (shape_.output_channels - channel) * sizeof(T));
    return values;
  }

  const T* get_gradient_pixel(int64_t index) const {
    return index < 0 ? zeros_ : args_.grad_output[index];
  }

  void pack_operands(int64_t first_tile, int64_t tile_count) const {
    const int64_t grain_size = is_winograd_ ? 4 : 16;
    parallel_tasks(ceil_div(tile_count, grain_size), [&](int64_t task, int /*thread*/) {
      OutputTileIterator tile(args_.plan, first_tile + task * grain_size);
      for (int64_t i = task * grain_size; i < math::min(tile_count, (task + 1) * grain_size); ++i) {
        T* lhs = lhs_ + i / kBlockK * lhs_stride_ + i % kBlockK * window_stride_;
        const RhsBlock<T> rhs = get_rhs(i / kBlockK, tile_count);
        if (is_winograd_) {
          pack_winograd_tile(tile, lhs, rhs, i);
        } else {
          pack_pixel(tile, lhs, rhs, i % kBlockK);
        }
        // The rows that pad the last row tile are zeroed, because subnormals would be slow.
        for (int64_t point = 0; point < (is_winograd_ ? kPointCount : 1); ++point) {
          for (int64_t row = m_size_; row < padded_m_; ++row) lhs[point * lhs_stride_ + row] = 0;
        }
        tile.advance();
      }
    });
  }

  void pack_pixel(const OutputTileIterator& tile, T* lhs, const RhsBlock<T>& rhs, int64_t k) const {
    const int64_t length = shape_.span_length();
    for (int64_t span = 0; span < shape_.span_count(); ++span, lhs += length) {
      const T* row = windows_.get_row(tile, span, lhs);
      if (row != lhs) memcpy(lhs, row, length * sizeof(T));
    }
    const T* pixel = get_gradient_pixel(tile.get_output_index());
    for (int64_t channel = 0; channel < n_size_; channel += kLanes<T>) {
      store(rhs.at(k, channel), load_gradient(pixel, channel));
    }
  }

  void pack_winograd_tile(const OutputTileIterator& tile, T* lhs, const RhsBlock<T>& rhs,
                          int64_t k) const {
    constexpr int kSize = kWinogradTileSize;
    WinogradInputTile<T, 1> input;
    windows_.locate_input_tile(tile, input);
    input.transform(shape_.input_channels, {lhs, lhs_stride_});
    const T* pixels[kSize * kSize];
    for (int i = 0; i < kSize * kSize; ++i) {
      pixels[i] = get_gradient_pixel(tile.get_output_index(i / kSize * tile.pixel_spacing().y,
                                                           i % kSize * tile.pixel_spacing().x));
    }
    for (int64_t channel = 0; channel < n_size_; channel += kLanes<T>) {
      transform_2d<typename Winograd<T, Vec<T>>::GradOutput>(
          [&](int y, int x) { return load_gradient(pixels[y * kSize + x], channel); },
          [destination = rhs.at(k, channel), stride = rhs_stride_](int y, int x, Vec<T> value) {
            store(destination + (y * kGridSize + x) * stride, value);
          });
    }
  }

  void multiply(int64_t tile_count, bool accumulate) const {
    const int64_t m_tasks = ceil_div(m_size_, kTaskRows), n_tasks = ceil_div(n_size_, kTaskColumns);
    parallel_tasks(count_gemms(tile_count) * m_tasks * n_tasks, [&](int64_t task, int /*thread*/) {
      const int64_t gemm = task / (m_tasks * n_tasks);
      const int64_t first_row = task / n_tasks % m_tasks * kTaskRows;
      const int64_t first_column = task % n_tasks * kTaskColumns;
      const RhsBlock<T> rhs = get_rhs(gemm, tile_count);
      const RhsBlock<const T> block{rhs.at(0, first_column), rhs.k_size,
                                    math::min(kTaskColumns, n_size_ - first_column)};
      const T* lhs = lhs_ + gemm * lhs_stride_ + first_row;
      const int64_t row_tiles = ceil_div(math::min(m_size_ - first_row, kTaskRows), kMr);
      T* sums = sums_ + gemm * sum_stride_ + first_row * n_size_ + first_column;
      multiply_block<false>(LhsTiles<T>{&lhs, row_tiles, 0, window_stride_}, block,
                            PartialSums<T>{sums, n_size_, accumulate});
    });
  }

  void reduce_split_k() const {
    const int64_t gemm_count = count_gemms(args_.plan.tile_count);
    parallel_tasks(m_size_, [&](int64_t row, int /*thread*/) {
      for_each_vector<T>(shape_.output_channels, [&]<typename V>(V total, int64_t channel) {
        for (int64_t gemm = 0; gemm < gemm_count; ++gemm) {
          total += load<V>(sums_ + gemm * sum_stride_ + row * n_size_ + channel);
        }
        store(args_.grad_weight + row * shape_.output_channels + channel, total);
      });
    });
  }

  void transform_winograd_sums() const {
    parallel_tasks(m_size_, [&](int64_t row, int /*thread*/) {
      for_each_vector<T>(shape_.output_channels, [&]<typename V>(V, int64_t channel) {
        transform_2d<typename Winograd<T, V>::GradWeight>(
            [&](int y, int x) {
              return load<V>(sums_ + (y * kGridSize + x) * sum_stride_ + row * n_size_ + channel);
            },
            [&](int64_t y, int64_t x, V value) {
              const int64_t weight_row = (y * 3 + x) * m_size_ + row;
              store(args_.grad_weight + weight_row * shape_.output_channels + channel, value);
            });
      });
    });
  }

  const WeightGradient<T>& args_;
  ConvShape shape_;
  bool is_winograd_;
  WindowReader<T> windows_;
  const T* zeros_;
  int64_t m_size_, padded_m_, n_size_, gemm_count_;
  int64_t window_stride_, lhs_stride_, rhs_stride_, sum_stride_;
  T *lhs_, *rhs_, *sums_;
};

}  // namespace
}  // namespace nopad
