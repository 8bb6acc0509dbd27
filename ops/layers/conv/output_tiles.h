// Iterates over output tiles and locates their input windows. An output tile is one GEMM row: a
// pixel, or 4x4 pixels in Winograd. See Note [Convolution as GEMM] in kernels.h.
#pragma once

#include <nopad/ops/layers/conv/gemm.h>
#include <nopad/ops/layers/conv/winograd.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

/// Visits the output tiles of all images in order. (`y`, `x`) is the tile's first output pixel.
class OutputTileIterator {
 public:
  OutputTileIterator(const ConvPlan& plan, int64_t index)
      : shape_(&plan.shape), last_image_(plan.images + plan.image_count - 1) {
    image = plan.images + partition_point(plan.image_count - 1, [&](int64_t i) {
              return plan.images[i + 1].first_tile <= index;
            });
    const int64_t columns = shape_->count_tiles(&Dim2::x, image->output_size.x);
    grid_index_ = {(index - image->first_tile) / columns, (index - image->first_tile) % columns};
    y = shape_->get_tile_origin(&Dim2::y, grid_index_.y);
    x = shape_->get_tile_origin(&Dim2::x, grid_index_.x);
  }

  /// `count` must not exceed the number of tiles that remain in the current row.
  void advance(int64_t count = 1) {
    x = shape_->get_tile_origin(&Dim2::x, grid_index_.x += count);
    if (x < image->output_size.x) return;
    x = grid_index_.x = 0;
    y = shape_->get_tile_origin(&Dim2::y, ++grid_index_.y);
    if (y < image->output_size.y) return;
    y = grid_index_.y = 0;
    if (image != last_image_) ++image;
  }

  /// Returns the index in the batch of output pixel (y + dy, x + dx), or -1 if it is out of bounds.
  int64_t get_output_index(int64_t dy = 0, int64_t dx = 0) const {
    if (y + dy >= image->output_size.y || x + dx >= image->output_size.x) return -1;
    return image->output_offset + (y + dy) * image->output_stride.y +
           (x + dx) * image->output_stride.x;
  }

  Dim2 pixel_spacing() const { return shape_->pixel_spacing(); }

  const ConvImage* image;
  int64_t y, x;

 private:
  const ConvShape* shape_;
  Dim2 grid_index_;
  const ConvImage* last_image_;
};

/// Returns whether one kernel row reads contiguous input memory, away from the image border.
NOPAD_INLINE bool has_contiguous_window_rows(const ConvShape& shape, int64_t pixel_stride) {
  return shape.kernel.x == 1 || (shape.dilation.x == 1 && pixel_stride == shape.input_channels);
}

template <typename T, int stride>
struct WinogradInputTile {
  static constexpr int kSize = WinogradDomain{stride}.input_size();

  /// Transforms the channels [first_channel, first_channel + count), and writes `scale(vector,
  /// value)` to `points`, [points, phases, count]. The last vector is padded with zeros, so at
  /// stride 2 `count` must be a multiple of kLanes.
  template <typename Scale>
  [[gnu::noinline, gnu::flatten]] void transform(int64_t first_channel, int64_t count,
                                                 StridedRows<T> points, const Scale& scale) const {
    for_each_masked_vector<T>(count, [&](auto vector) {
      T* destination = points.values + vector.first;
      vector.first += first_channel;
      transform_phases<stride, Winograd<T, Vec<T>, stride>::template Input>(
          [&](int y, int x) { return vector.load(pixels[y][x]); },
          [&](int64_t point, int64_t phase, Vec<T> value) {
            store(destination + point * points.stride + phase * count, scale(vector, value));
          });
    });
  }

  void transform(int64_t count, StridedRows<T> points) const {
    transform(0, count, points, [](auto /*vector*/, Vec<T> value) { return value; });
  }

  /// Prefetches the columns that the previous tile did not read. The transform reads too many
  /// streams for the hardware prefetcher.
  NOPAD_INLINE void prefetch(int64_t channels) const {
    for (const auto& row : pixels) {
      for (int64_t channel = 0; channel < channels; channel += kCacheLineElements<T>) {
        unrolled_for<kWinogradTileSize * stride>(
            [&](int x) { __builtin_prefetch(row[kSize - 1 - x] + channel, 0, 2); });
      }
    }
  }

  const T* pixels[kSize][kSize];
};

/// Locates the input windows of output tiles. Out-of-bounds pixels point to a buffer of zeros.
template <typename T>
class WindowReader {
 public:
  /// `zeros` has `shape.span_length()` elements.
  WindowReader(const ConvShape& shape, FeatureView<const T> input, const T* zeros)
      : shape_(shape),
        input_(input),
        zeros_(zeros),
        has_contiguous_rows_(has_contiguous_window_rows(shape, input.stride)) {}

  bool reads_ring_buffer() const { return input_.ring_rows > 0; }

  /// Returns the maximum number of elements that `locate_rows` copies for `pixel_count` pixels.
  int64_t get_scratch_size(int64_t pixel_count) const {
    return (shape_.kernel.x == 1 ? 1 : pixel_count * shape_.span_count()) * shape_.span_length();
  }

  /// Returns one row of a pixel's window, copied to `scratch` if it is strided or needs padding.
  const T* get_row(const OutputTileIterator& tile, int64_t kernel_y, T* scratch) const {
    const int64_t y = get_origin(tile).y + kernel_y * shape_.dilation.y, x = get_origin(tile).x;
    if (y < 0 || y >= tile.image->input_size.y) return zeros_;
    if (has_contiguous_rows_ && x >= 0 && x + shape_.kernel.x <= tile.image->input_size.x) {
      return get_pixel(*tile.image, y, x);
    }
    const int64_t channels = shape_.input_channels;
    for (int64_t i = 0; i < shape_.kernel.x; ++i) {
      memcpy(scratch + i * channels, get_pixel(*tile.image, y, x + i * shape_.dilation.x),
             channels * sizeof(T));
    }
    return scratch;
  }

  /// Returns how many consecutive pixels, starting at `tile`, have evenly spaced input windows, so
  /// that one `locate_rows` call can process them.
  NOPAD_INLINE int64_t count_evenly_spaced_windows(const OutputTileIterator& tile) const {
    if (!can_read_in_place(tile)) return 1;
    const int64_t extent = tile.image->input_size.x + tile.image->padding.x - shape_.kernel.x;
    return math::min(extent / shape_.stride.x + 1, tile.image->output_size.x) - tile.x;
  }

  /// Sets `rows[y * stride + i]` to window row y of pixel i < `count`. Returns `scratch`, advanced.
  NOPAD_INLINE T* locate_rows(const OutputTileIterator& tile, int64_t count, const T** rows,
                              int64_t stride, T* scratch) const {
    if (can_read_in_place(tile)) {
      const Dim2 origin = get_origin(tile);
      for (int64_t y = 0; y < shape_.kernel.y; ++y) {
        const T* row = get_pixel(*tile.image, origin.y + y * shape_.dilation.y, origin.x);
        const int64_t window_stride = row == zeros_ ? 0 : shape_.stride.x * input_.stride;
        for (int64_t i = 0; i < count; ++i, row += window_stride) rows[y * stride + i] = row;
      }
      return scratch;
    }
    for (int64_t y = 0; y < shape_.kernel.y; ++y) {
      rows[y * stride] = get_row(tile, y, scratch);
      // With a kernel width of 1, every copied row is all zeros, so they share one copy.
      if (rows[y * stride] == scratch && shape_.kernel.x > 1) scratch += shape_.span_length();
    }
    return scratch;
  }

  template <int stride>
  NOPAD_INLINE void locate_input_tile(const OutputTileIterator& tile,
                                      WinogradInputTile<T, stride>& input_tile) const {
    constexpr int kSize = WinogradInputTile<T, stride>::kSize;
    const auto [top, left] = get_origin(tile);
    const ConvImage& image = *tile.image;
    const Dim2 dilation = shape_.dilation;
    const bool is_x_in_bounds = left >= 0 && left + (kSize - 1) * dilation.x < image.input_size.x;
    for (int64_t i = 0, y = top; i < kSize; ++i, y += dilation.y) {
      const T** row = input_tile.pixels[i];
      if (is_x_in_bounds && y >= 0 && y < image.input_size.y) {
        const StridedRows<const T> pixels{get_pixel(image, y, left), dilation.x * input_.stride};
        unrolled_for<kSize>([&](int x) { row[x] = pixels[x]; });
      } else {
        for (int x = 0; x < kSize; ++x) row[x] = get_pixel(image, y, left + x * dilation.x);
      }
    }
  }

 private:
  /// Returns the input coordinates of the window's top left pixel.
  Dim2 get_origin(const OutputTileIterator& tile) const {
    return {tile.y * shape_.stride.y - tile.image->padding.y,
            tile.x * shape_.stride.x - tile.image->padding.x};
  }

  bool can_read_in_place(const OutputTileIterator& tile) const {
    const int64_t x = get_origin(tile).x;
    return has_contiguous_rows_ && x >= 0 && x + shape_.kernel.x <= tile.image->input_size.x;
  }

  const T* get_pixel(const ConvImage& image, int64_t y, int64_t x) const {
    if (y < 0 || y >= image.input_size.y || x < 0 || x >= image.input_size.x) return zeros_;
    return input_.get_row(image.input_offset, y, image.input_size.x)[x];
  }

  ConvShape shape_;
  FeatureView<const T> input_;
  const T* zeros_;
  bool has_contiguous_rows_;
};

}  // namespace
}  // namespace nopad
