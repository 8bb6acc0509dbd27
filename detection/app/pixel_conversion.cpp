#include <ATen/ops/empty.h>

#include <format>
#include <ranges>

#include <nopad/detection/app/pixel_conversion.h>
#include <nopad/detection/stages/pixel_view.h>

namespace nopad::app {
namespace {

/// No color profile is applied, as in torchvision's loaders.
at::Tensor convert_cmyk_to_rgb(const at::Tensor& pixels) {
  const at::Tensor input = pixels.contiguous();
  const at::Tensor rgb = at::empty({input.size(0), input.size(1), 3}, at::kByte);
  const auto* cmyk = input.const_data_ptr<uint8_t>();
  auto* output = rgb.data_ptr<uint8_t>();
  for (const uint8_t* end = cmyk + input.numel(); cmyk != end; cmyk += 4) {
    for (int c = 0; c < 3; ++c) *output++ = ((255 - cmyk[c]) * (255 - cmyk[3]) + 127) / 255;
  }
  return rgb;
}

at::Tensor apply_exif_orientation(const at::Tensor& pixels, int64_t orientation) {
  if (orientation < 1 || orientation > 8) return pixels;
  // Orientations 5 to 8 are a transposition followed by the flips of orientations 1 to 4.
  const std::vector<int64_t> flipped_dims[] = {{}, {1}, {0, 1}, {0}};
  const std::vector<int64_t>& dims = flipped_dims[(orientation - 1) % 4];
  const at::Tensor transposed = orientation > 4 ? pixels.transpose(0, 1) : pixels;
  return dims.empty() ? transposed : transposed.flip(dims);
}

/// How many leading channels of `image` a model with `model_channels` channels reads.
int64_t count_used_channels(const RawImage& image, int64_t model_channels) {
  const int64_t image_channels = image.values.size(2);
  if (model_channels == 1 || model_channels == 3) {
    if (image.is_cmyk) return 4;
    return image_channels < 3 ? 1 : 3;  // a second or fourth channel is alpha
  }
  const bool is_compatible =
      image_channels == model_channels || (model_channels == 4 && image_channels > 4);
  TORCH_CHECK_VALUE(is_compatible && !image.is_cmyk, "the model takes ", model_channels,
                    " channels, but this image ",
                    image.is_cmyk ? "is CMYK" : std::format("has {}", image_channels));
  return model_channels;
}

}  // namespace

void check_image_size(int64_t height, int64_t width, int64_t bytes_per_pixel) {
  constexpr int64_t kMaxPixels = 250'000'000, kMaxBytes = 8 * kMaxPixels;
  TORCH_CHECK_VALUE(height > 0 && width > 0, "the image is empty: ", width, " x ", height);
  TORCH_CHECK_VALUE(width <= kMaxPixels / height, width, " x ", height,
                    " pixels is over the limit of ", kMaxPixels);
  TORCH_CHECK_VALUE(bytes_per_pixel <= kMaxBytes / (height * width), width, " x ", height,
                    " pixels of ", bytes_per_pixel, " bytes is over the limit of ", kMaxBytes,
                    " bytes");
}

std::vector<int64_t> get_channel_page_indices(int64_t page_count, int64_t channel_count) {
  if (page_count != channel_count || channel_count == 1 || channel_count == 3) return {};
  if (channel_count == 4) return {2, 1, 0, 3};
  return std::views::iota(int64_t{0}, channel_count) | std::ranges::to<std::vector>();
}

Uint8Image convert_image(const RawImage& image, int64_t channel_count,
                         std::optional<double> white_level) {
  std::vector<std::string> warnings;
  if (image.page_count > 1)
    warnings.push_back(std::format("only the first of {} pages is used", image.page_count));
  const int64_t stored_count = image.values.size(2);
  const int64_t used_count = count_used_channels(image, channel_count);
  if (stored_count > std::max<int64_t>(used_count, 4) && !image.is_cmyk) {
    warnings.push_back(
        std::format("only the first {} of {} channels are used", used_count, stored_count));
  }
  Uint8Image result = convert_to_uint8(image.values.narrow(2, 0, used_count), white_level);
  result.warnings.insert(result.warnings.begin(), warnings.begin(), warnings.end());
  if (image.is_cmyk) result.pixels = convert_cmyk_to_rgb(result.pixels);
  result.pixels = apply_exif_orientation(result.pixels, image.orientation).contiguous();
  result.pixels = convert_channels(result.pixels, channel_count);
  return result;
}

at::Tensor convert_channels(const at::Tensor& pixels, int64_t channel_count) {
  const int64_t input_count = pixels.size(2);
  if (input_count == channel_count) return pixels;
  if (input_count == 2 || input_count > 4)
    return convert_channels(pixels.narrow(2, 0, input_count == 2 ? 1 : 3).contiguous(),
                            channel_count);
  const at::Tensor chw =
      detection::make_source_image(detection::make_pixel_view(pixels), channel_count).pixels;
  return chw.permute({1, 2, 0}).clone(at::MemoryFormat::Contiguous);
}

}  // namespace nopad::app
