// Depthwise convolution. Each SIMD lane processes one channel, and an output tile is one row of an
// output image. The packed weight is [kernel height, kernel width, channels].
#pragma once

#include <nopad/ops/layers/conv/blocks.h>
#include <nopad/ops/layers/conv/epilogue.h>

namespace nopad {
namespace {

/// The number of adjacent output pixels that are accumulated in registers.
inline constexpr int kPixelUnroll = 8;

template <typename T>
void pack_depthwise_weight(const PackWeight<T>& args) {
  const auto& [values, output_stride, input_stride, tap_stride] = args.weight;
  T* packed = args.packed;
  for (int64_t y = 0; y < args.shape.kernel.y; ++y) {
    for (int64_t x = 0; x < args.shape.kernel.x; ++x) {
      for (int64_t c = 0; c < args.shape.output_channels; ++c) {
        *packed++ = values[c * output_stride + y * tap_stride.y + x * tap_stride.x];
      }
    }
  }
}

/// Reads the input through a table of pixel pointers, in which padding points to zeros. So borders,
/// channel slices and ring buffers all take the same path.
template <typename T>
class DepthwiseConv {
 public:
  DepthwiseConv(const Convolve<T>& args, ScratchAllocator& scratch)
      : epilogue(args, scratch),
        max_tiles(args.plan.tile_count),
        args_(&args),
        sum_stride_(round_up(args.plan.shape.output_channels, kLanes<T>)),
        staged_pixels_(count_staged_pixels<T>(sum_stride_, kPixelUnroll)),
        table_stride_(count_input_columns(kBlockPixels)),
        zeros_(scratch.allocate_zeros<T>(sum_stride_)),
        table_(scratch.allocate<const T*>(args.plan.shape.kernel.y * table_stride_)),
        pixels_(scratch.allocate<OutputPixel<T>>(kBlockPixels)),
        sums_(scratch.allocate<T>(staged_pixels_ * sum_stride_)) {}

  void run(const TileRange& block) const {
    const ConvShape& shape = args_->plan.shape;
    const auto has_window = [&](int64_t width, int64_t stride) {
      return shape.kernel.x == width && shape.stride.x == stride && shape.dilation.x == 1;
    };
    auto convolve = &DepthwiseConv::convolve_pixels<0, 0>;
    if constexpr (std::is_same_v<T, float>) {
      if (has_window(3, 1)) convolve = &DepthwiseConv::convolve_pixels<3, 1>;
      if (has_window(3, 2)) convolve = &DepthwiseConv::convolve_pixels<3, 2>;
      if (has_window(5, 1)) convolve = &DepthwiseConv::convolve_pixels<5, 1>;
      if (has_window(5, 2)) convolve = &DepthwiseConv::convolve_pixels<5, 2>;
      if (has_window(7, 1)) convolve = &DepthwiseConv::convolve_pixels<7, 1>;
    }
    OutputTileIterator row(args_->plan, block.first_tile);
    for (int64_t i = 0; i < block.tile_count; ++i, row.advance()) {
      for (OutputTileIterator tile = row; tile.x < row.image->output_size.x;
           tile.x += kBlockPixels) {
        const int64_t pixel_count = math::min(kBlockPixels, row.image->output_size.x - tile.x);
        fill_tables(tile, pixel_count);
        for (int64_t first = 0; first < pixel_count; first += staged_pixels_) {
          const int64_t count = math::min(staged_pixels_, pixel_count - first);
          (this->*convolve)(first, count);
          if (epilogue.is_staged()) {
            epilogue.write_staged(pixels_ + first, count, 0, shape.output_channels,
                                  {sums_, sum_stride_});
          }
        }
      }
    }
  }

  Epilogue<T> epilogue;
  TaskHints hints;
  int64_t max_tiles;

 private:
  /// The number of output pixels that the tables cover.
  static constexpr int64_t kBlockPixels = 192;

  int64_t count_input_columns(int64_t pixel_count) const {
    const ConvShape& shape = args_->plan.shape;
    return (pixel_count - 1) * shape.stride.x + (shape.kernel.x - 1) * shape.dilation.x + 1;
  }

  void fill_tables(const OutputTileIterator& tile, int64_t pixel_count) const {
    const ConvShape& shape = args_->plan.shape;
    const ConvImage& image = *tile.image;
    const int64_t padded_count = round_up(pixel_count, kPixelUnroll);
    epilogue.locate_pixels(tile, 0, pixel_count, pixels_);
    for (int64_t i = pixel_count; i < padded_count; ++i) pixels_[i] = epilogue.get_dummy_pixel();
    const int64_t left = tile.x * shape.stride.x - image.padding.x;
    const int64_t column_count = count_input_columns(padded_count);
    const int64_t first = math::clamp<int64_t>(-left, 0, column_count);
    const int64_t end = math::clamp(image.input_size.x - left, first, column_count);
    for (int64_t tap = 0; tap < shape.kernel.y; ++tap) {
      const int64_t y = tile.y * shape.stride.y - image.padding.y + tap * shape.dilation.y;
      const T** table = table_ + tap * table_stride_;
      const T* zeros = zeros_;
      int64_t i = 0;
      if (y >= 0 && y < image.input_size.y) {
        const StridedRows<const T> row =
            args_->input.get_row(image.input_offset, y, image.input_size.x);
        for (; i < first; ++i) table[i] = zeros;
        for (const T* pixel = row[left + first]; i < end; ++i, pixel += row.stride)
          table[i] = pixel;
      }
      for (; i < column_count; ++i) table[i] = zeros;
    }
  }

  /// Computes `count` pixels of the tables from index `first` on. With a nonzero `kernel_width` and
  /// `stride`, which need a dilation of 1, each input is loaded only once for each kernel row.
  template <int kernel_width, int stride>
  [[gnu::noinline, gnu::flatten]] void convolve_pixels(int64_t first, int64_t count) const {
    using V = Vec<T>;
    const ConvShape shape = args_->plan.shape;
    const Epilogue<T> local_epilogue = epilogue;  // stores cannot alias a copy
    const int64_t channels = shape.output_channels, table_stride = table_stride_;
    const int64_t sum_stride = sum_stride_;
    const T* packed_weight = args_->packed_weight;
    const bool prefetches_input = args_->input.ring_rows == 0;
    for (int64_t offset = 0; offset < count; offset += kPixelUnroll) {
      const T* const* windows = table_ + (first + offset) * shape.stride.x;
      const OutputPixel<T>* pixels = pixels_ + first + offset;
      T* sums = sums_ + offset * sum_stride;
      // The hardware prefetcher cannot follow the strided reads of the channel loop, so each of its
      // iterations fetches part of the next pixels. Only the last kernel rows are not cached yet.
      const int64_t uncached_rows =
          prefetches_input ? math::min(shape.stride.y, shape.kernel.y) : 0;
      const int64_t input_stride = shape.stride.x * args_->input.stride;
      const int64_t distance = math::max<int64_t>(input_stride * 2 * kPixelUnroll, 1024);
      for_each_masked_vector<T>(channels, [&](auto vector) {
        for (int64_t y = shape.kernel.y - uncached_rows; y < shape.kernel.y; ++y) {
          prefetch_range(windows[y * table_stride + shape.kernel.x / 2] + distance +
                             vector.first * kPixelUnroll * shape.stride.x,
                         kPixelUnroll * shape.stride.x * kLanes<T>);
        }
        V accs[kPixelUnroll][1] = {};
        const T* const* row = windows;
        const T* weights = packed_weight;
        for (int64_t y = 0; y < shape.kernel.y; ++y, row += table_stride) {
          if constexpr (kernel_width > 0) {
            V taps[kernel_width];
            unrolled_for<kernel_width>(
                [&](int x) { taps[x] = vector.load(weights + x * channels); });
            unrolled_for<(kPixelUnroll - 1) * stride + kernel_width>([&](int i) {
              V value = vector.load(row[i]);
#ifdef __AVX2__
              asm("" : "+v"(value));  // GCC would otherwise repeat the load for each use
#endif
              unrolled_for<kernel_width>([&](int x) {
                if (i < x || (i - x) % stride != 0 || (i - x) / stride >= kPixelUnroll) return;
                V& acc = accs[(i - x) / stride][0];
                acc = multiply_add(taps[x], value, acc);
              });
            });
          } else {
            for (int64_t x = 0; x < shape.kernel.x; ++x) {
              const V tap = vector.load(weights + x * channels);
              unrolled_for<kPixelUnroll>([&](int i) {
                const T* pixel = row[i * shape.stride.x + x * shape.dilation.x];
                accs[i][0] = multiply_add(tap, vector.load(pixel), accs[i][0]);
              });
            }
          }
          weights += shape.kernel.x * channels;
        }
        if (!local_epilogue.is_staged()) return local_epilogue.write(accs, pixels, vector.first);
        unrolled_for<kPixelUnroll>(
            [&](int i) { store(sums + i * sum_stride + vector.first, accs[i][0]); });
      });
    }
  }

  const Convolve<T>* args_;
  int64_t sum_stride_, staged_pixels_, table_stride_;
  const T* zeros_;
  const T** table_;  // [kernel height, `table_stride_`] pointers to consecutive input pixels
  OutputPixel<T>* pixels_;
  T* sums_;
};

}  // namespace
}  // namespace nopad
