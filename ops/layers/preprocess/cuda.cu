#include <nopad/ops/layers/preprocess/kernels.h>
#include <nopad/ops/runtime/interpolation.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

template <typename T, typename Input>
NOPAD_INLINE void write_pixel(const ResizeNormalize<T, Input>& args, int64_t pixel) {
  const ResizedImage<Input>* images = args.images;
  const ResizedImage<Input> image = images[partition_point(
      args.image_count - 1, [=](int64_t i) { return images[i + 1].output_offset <= pixel; })];
  const int64_t y = (pixel - image.output_offset) / image.padded_width - image.origin.y;
  const int64_t x = (pixel - image.output_offset) % image.padded_width - image.origin.x;
  T* output = args.output + pixel * args.channels;
  if (y < 0 || x < 0 || y >= image.size.y || x >= image.size.x) {
    for (int64_t c = 0; c < args.channels; ++c) output[c] = args.norms[c].pad_value;
    return;
  }
  constexpr T kMaxPixelValue = std::is_integral_v<Input> ? 255 : 1;
  if (image.size.y == image.input_size.y && image.size.x == image.input_size.x) {
    const Input* source = image.pixels + y * image.stride.y + x * image.stride.x;
    for (int64_t c = 0; c < args.channels; ++c) {
      output[c] = (source[c * image.channel_stride] / kMaxPixelValue - args.norms[c].mean) /
                  args.norms[c].std;
    }
    return;
  }
  const auto rows = compute_linear_taps<T>(y, image.input_size.y, image.size.y);
  const auto columns = compute_linear_taps<T>(x, image.input_size.x, image.size.x);
  for (int64_t c = 0; c < args.channels; ++c) {
    const auto resize_row = [&](int64_t row) {
      const Input* input_row = image.pixels + c * image.channel_stride + row * image.stride.y;
      return columns.lerp(input_row[columns.low * image.stride.x],
                          input_row[columns.high * image.stride.x]);
    };
    const T value = rows.lerp(resize_row(rows.low), resize_row(rows.high)) / kMaxPixelValue;
    output[c] = (value - args.norms[c].mean) / args.norms[c].std;
  }
}

template <typename T, typename Input>
void run(const ResizeNormalize<T, Input>& args, Workspace& workspace) {
  for_each_index(workspace, args.output_pixels,
                 [=] NOPAD_DEVICE(int64_t pixel) { write_pixel(args, pixel); });
}

}  // namespace

NOPAD_KERNEL(ResizeNormalize<float, uint8_t>)
NOPAD_KERNEL(ResizeNormalize<float, float>)
NOPAD_KERNEL(ResizeNormalize<double, uint8_t>)
NOPAD_KERNEL(ResizeNormalize<double, double>)

}  // namespace nopad
