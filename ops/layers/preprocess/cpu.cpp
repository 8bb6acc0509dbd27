// Bilinear resize and normalization, with the arithmetic of cuda.cu. Each task computes a band of
// output rows, resizing horizontally and then vertically so that it reads each input row once.
#include <utility>

#include <nopad/ops/layers/preprocess/kernels.h>
#include <nopad/ops/runtime/interpolation.h>
#include <nopad/ops/runtime/kernel.h>
#include <nopad/ops/runtime/simd.h>

namespace nopad {
namespace {

constexpr int64_t kBandRows = 32;

/// An image's tables and a thread's rows, with one entry per element of an output row. `low` and
/// `high` are the two input pixels or rows that are interpolated, and `fractions` are the weights
/// of `high`.
template <typename T>
struct RowScratch {
  int64_t *low_offsets, *high_offsets;
  T *fractions, *means, *stds, *low_row, *high_row;
};

/// Resizes `count` uint8 RGB pixels horizontally, one per 4-lane vector. It reads and writes one
/// element past each pixel.
template <bool reverse_channels>
void resize_rgb_pixels(const uint8_t* input_row, int64_t count, const RowScratch<float>& scratch,
                       float* target) {
  using Float4 = VectorType<float, 4>::type;
  using Int4 = VectorType<int32_t, 4>::type;
  const auto load_pixel = [&](int64_t offset) {
    int32_t bytes = 0;
    memcpy(&bytes, input_row + offset - (reverse_channels ? 2 : 0), sizeof bytes);
    const Int4 values =
        broadcast<Int4>(bytes) >> Int4{reverse_channels ? 16 : 0, 8, reverse_channels ? 0 : 16, 0};
    return __builtin_convertvector(values & 0xFF, Float4);
  };
  for (int64_t i = 0; i < 3 * count; i += 3) {
    const Float4 interpolated =
        LinearTaps<Float4>{0, 0, broadcast<Float4>(scratch.fractions[i])}.lerp(
            load_pixel(scratch.low_offsets[i]), load_pixel(scratch.high_offsets[i]));
    memcpy(target + i, &interpolated, sizeof interpolated);
  }
}

template <typename T, typename Input>
void fill_tables(const ResizeRows<T, Input>& args, const RowScratch<T>& scratch) {
  const ResizedImage<Input>& image = args.image;
  for (int64_t x = 0, i = 0; x < image.size.x; ++x) {
    const auto columns = compute_linear_taps<T>(x, image.input_size.x, image.size.x);
    for (int64_t c = 0; c < args.channels; ++c, ++i) {
      scratch.low_offsets[i] = c * image.channel_stride + columns.low * image.stride.x;
      scratch.high_offsets[i] = c * image.channel_stride + columns.high * image.stride.x;
      scratch.fractions[i] = columns.fraction;
      scratch.means[i] = args.norms[c].mean;
      scratch.stds[i] = args.norms[c].std;
    }
  }
}

template <typename T, typename Input>
void run(const ResizeRows<T, Input>& args) {
  constexpr T kMaxPixelValue = std::is_integral_v<Input> ? 255 : 1;
  const ResizedImage<Input>& image = args.image;
  const int64_t row_length = image.size.x * args.channels;
  ScratchAllocator table_memory(args.tables), row_memory(args.scratch);
  RowScratch<T> scratch{
      table_memory.allocate<int64_t>(row_length), table_memory.allocate<int64_t>(row_length),
      table_memory.allocate<T>(row_length),       table_memory.allocate<T>(row_length),
      table_memory.allocate<T>(row_length),       row_memory.allocate<T>(row_length),
      row_memory.allocate<T>(row_length)};
  if (args.rows.size() == 0) return fill_tables(args, scratch);
  const bool is_same_size =
      image.size.y == image.input_size.y && image.size.x == image.input_size.x;
  // `resize_rgb_pixels` overruns by one element, so `vectorized_count` excludes the last output
  // pixel and all output pixels that read the last input pixel.
  int64_t vectorized_count = 0;
  if (std::is_same_v<T, float> && std::is_integral_v<Input> && args.channels == 3 &&
      image.stride.x >= 3 && (image.channel_stride == 1 || image.channel_stride == -1)) {
    vectorized_count = partition_point(image.size.x - 1, [&](int64_t x) {
      return scratch.high_offsets[3 * x] < (image.input_size.x - 1) * image.stride.x;
    });
  }
  const auto resize_row = [&](int64_t y, T* __restrict target) {
    const Input* input_row = image.pixels + y * image.stride.y;
    if (is_same_size && image.channel_stride == 1 && image.stride.x == args.channels) {
      for (int64_t i = 0; i < row_length; ++i) target[i] = input_row[i];
      return;
    }
    if constexpr (std::is_same_v<T, float> && std::is_integral_v<Input>) {
      image.channel_stride > 0
          ? resize_rgb_pixels<false>(input_row, vectorized_count, scratch, target)
          : resize_rgb_pixels<true>(input_row, vectorized_count, scratch, target);
    }
    for (int64_t i = 3 * vectorized_count; i < row_length && is_same_size; ++i)
      target[i] = input_row[scratch.low_offsets[i]];
    for (int64_t i = 3 * vectorized_count; i < row_length && !is_same_size; ++i) {
      target[i] = LinearTaps<T>{0, 0, scratch.fractions[i]}.lerp(
          input_row[scratch.low_offsets[i]], input_row[scratch.high_offsets[i]]);
    }
  };
  LinearTaps<T> cached_rows{-1, -1, 0};
  const auto fill_padding = [&](T* first, const T* end) {
    for (; first < end; first += args.channels) {
      for (int64_t c = 0; c < args.channels; ++c) first[c] = args.norms[c].pad_value;
    }
  };
  const int64_t output_stride = image.padded_width * args.channels;
  for (int64_t row = args.rows.begin; row < args.rows.end; ++row) {
    T* output_row = args.output.get_row(image.output_offset, row, image.padded_width).values;
    const int64_t y = row - image.origin.y;
    if (y < 0 || y >= image.size.y) {
      fill_padding(output_row, output_row + output_stride);
      continue;
    }
    const int64_t left_padding = image.origin.x * args.channels;
    fill_padding(output_row, output_row + left_padding);
    fill_padding(output_row + left_padding + row_length, output_row + output_stride);
    T* __restrict output = output_row + left_padding;
    const auto rows = is_same_size ? LinearTaps<T>{y, y, 0}
                                   : compute_linear_taps<T>(y, image.input_size.y, image.size.y);
    if (rows.low != cached_rows.low) {
      scratch.high_row = std::exchange(scratch.low_row, scratch.high_row);
      if (rows.low != cached_rows.high) resize_row(rows.low, scratch.low_row);
      if (!is_same_size) resize_row(rows.high, scratch.high_row);
    }
    cached_rows = rows;
    for (int64_t i = 0; i < row_length; ++i) {
      const T low = scratch.low_row[i];
      const T value = is_same_size ? low : rows.lerp(low, scratch.high_row[i]);
      output[i] = (value / kMaxPixelValue - scratch.means[i]) / scratch.stds[i];
    }
  }
}

template <typename T, typename Input>
void run(const ResizeNormalize<T, Input>& args, Workspace& workspace) {
  const auto padded_height = [&](int64_t i) {
    const int64_t end =
        i + 1 < args.image_count ? args.images[i + 1].output_offset : args.output_pixels;
    return (end - args.images[i].output_offset) / args.images[i].padded_width;
  };
  auto* band_offsets = workspace.allocate<int64_t>(args.image_count + 1);
  int64_t row_length = band_offsets[0] = 0;
  for (int64_t i = 0; i < args.image_count; ++i) {
    band_offsets[i + 1] = band_offsets[i] + ceil_div(padded_height(i), kBandRows);
    row_length = math::max(row_length, args.images[i].size.x * args.channels);
  }
  using Rows = ResizeRows<T, Input>;
  const int64_t table_bytes = Rows::count_table_bytes(row_length);
  const int64_t thread_bytes = table_bytes + Rows::count_scratch_bytes(row_length);
  auto* memory = workspace.allocate<std::byte>(thread_bytes * get_thread_count());
  parallel_tasks(band_offsets[args.image_count], [&](int64_t band, int thread) {
    const int64_t image = find_segment(band_offsets, args.image_count, band);
    const int64_t row = (band - band_offsets[image]) * kBandRows;
    Rows task{args.images[image], args.norms, args.channels, memory + thread * thread_bytes};
    run(task);
    task.rows = {row, math::min(row + kBandRows, padded_height(image))};
    task.output = {args.output, args.channels};
    task.scratch = task.tables + table_bytes;
    run(task);
  });
}

}  // namespace

NOPAD_TASK_KERNEL(ResizeRows<float, uint8_t>)
NOPAD_TASK_KERNEL(ResizeRows<float, float>)
NOPAD_KERNEL(ResizeNormalize<float, uint8_t>)
NOPAD_KERNEL(ResizeNormalize<float, float>)
NOPAD_KERNEL(ResizeNormalize<double, uint8_t>)
NOPAD_KERNEL(ResizeNormalize<double, double>)

}  // namespace nopad
