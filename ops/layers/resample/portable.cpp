#include <nopad/ops/layers/resample/kernels.h>
#include <nopad/ops/runtime/vectorized_access.h>

namespace nopad {
namespace {

template <int width, typename T>
NOPAD_INLINE void write_pixel(const Resample<T>& args, int64_t pixel, ChannelRange range) {
  const ResampledImage* images = args.images;
  const ResampledImage& image = images[partition_point(
      args.image_count - 1, [=](int64_t i) { return images[i + 1].output_offset <= pixel; })];
  const int64_t y = (pixel - image.output_offset) / image.output_width;
  const int64_t x = pixel - image.output_offset - y * image.output_width;
  const int64_t* row_taps = args.tap_offsets + image.first_tap_list.y + y;
  const int64_t* column_taps = args.tap_offsets + image.first_tap_list.x + x;
  for (int64_t channel = range.first; channel < args.channels; channel += range.stride) {
    VectorAccumulator<OpMath<T>, width> sum;
    for (int64_t i = row_taps[0]; i < row_taps[1]; ++i) {
      const int64_t row_start = image.input_offset + args.taps[i].input_index * image.input_width;
      // Summing each row separately limits the rounding error of a mean over a large window.
      VectorAccumulator<OpMath<T>, width> row_sum;
      for (int64_t j = column_taps[0]; j < column_taps[1]; ++j) {
        const Tap<OpMath<T>> tap = args.taps[j];
        row_sum.add(args.input + (row_start + tap.input_index) * args.channels + channel,
                    tap.weight);
      }
      for (int k = 0; k < width; ++k) sum.values[k] += args.taps[i].weight * row_sum.values[k];
    }
    sum.store(args.output + pixel * args.channels + channel);
  }
}

template <typename T>
void run(const Resample<T>& args, Workspace& workspace) {
  write_pixels(args, workspace, /*stride_bits=*/0, args.input);
}

}  // namespace

NOPAD_FLOAT_KERNELS(Resample)

}  // namespace nopad
