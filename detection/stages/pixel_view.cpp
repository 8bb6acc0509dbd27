#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/tensor.h>

#include <nopad/detection/errors.h>
#include <nopad/detection/stages/pixel_view.h>

namespace nopad::detection {
namespace {

/// Returns the BT.601 luma of uint8 `image` [3, H, W], which JPEG, Pillow and OpenCV also use.
at::Tensor compute_luma(const at::Tensor& image, bool is_bgr) {
  const at::Tensor luma = at::empty({1, image.size(1), image.size(2)}, at::kByte);
  const auto input = image.accessor<const uint8_t, 3>();
  const auto red = input[is_bgr ? 2 : 0], green = input[1], blue = input[is_bgr ? 0 : 2];
  auto* output = luma.data_ptr<uint8_t>();
  for (int64_t y = 0; y < input.size(1); ++y) {
    // The weights are 0.299, 0.587 and 0.114 in 16-bit fixed point.
    for (int64_t x = 0; x < input.size(2); ++x)
      *output++ = (19595 * red[y][x] + 38470 * green[y][x] + 7471 * blue[y][x] + (1 << 15)) >> 16;
  }
  return luma;
}

}  // namespace

ops::SourceImage make_source_image(const PixelView& view, int64_t channel_count) {
  const bool is_gray = view.format == PixelFormat::kGrey;
  const bool is_bgr = view.format == PixelFormat::kBgr || view.format == PixelFormat::kBgra;
  int64_t pixel_stride = is_gray ? 1 : 3;
  if (view.format == PixelFormat::kRgba || view.format == PixelFormat::kBgra) pixel_stride = 4;
  if (view.format == PixelFormat::kBands) pixel_stride = channel_count;
  TORCH_CHECK_VALUE(channel_count == 1 || channel_count == 3 || channel_count == pixel_stride,
                    "the model takes ", channel_count, " channels, but this image has ",
                    pixel_stride);
  TORCH_CHECK_VALUE(view.data != nullptr, "data is null");
  check_range("height", view.height, 1, Layout::kMaxSide);
  check_range("width", view.width, 1, Layout::kMaxSide);
  const int64_t row_stride = view.row_stride == 0 ? view.width * pixel_stride : view.row_stride;
  check_range("row_stride", row_stride, view.width * pixel_stride, INT64_MAX / Layout::kMaxSide);
  const auto view_channels = [&](int64_t count) {
    return at::from_blob(const_cast<uint8_t*>(view.data), {count, view.height, view.width},
                         {is_gray ? 0 : 1, row_stride, pixel_stride}, at::kByte);
  };
  if (channel_count == 1 && pixel_stride > 1) return {compute_luma(view_channels(3), is_bgr)};
  if (channel_count == 4 && is_bgr)
    return {view_channels(4).index_select(0, at::tensor({2, 1, 0, 3}))};
  return {view_channels(channel_count), is_bgr};
}

PixelView make_pixel_view(const at::Tensor& image) {
  TORCH_CHECK(image.dim() == 3 && image.size(2) > 0 && image.is_contiguous() && image.is_cpu());
  PixelFormat format = PixelFormat::kBands;
  if (image.size(2) == 1) format = PixelFormat::kGrey;
  if (image.size(2) == 3) format = PixelFormat::kRgb;
  if (image.size(2) == 4) format = PixelFormat::kRgba;
  return {image.const_data_ptr<uint8_t>(), image.size(0), image.size(1), /*row_stride=*/0, format};
}

}  // namespace nopad::detection
