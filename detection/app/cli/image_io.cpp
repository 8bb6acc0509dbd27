#include <tiffio.h>
#include <vips/vips8>

#include <format>
#include <ranges>

#include <nopad/detection/app/cli/image_io.h>
#include <nopad/detection/errors.h>
#include <nopad/ops/runtime/memory.h>

namespace nopad::app {
namespace {

using vips::VImage;

/// Returns the first message in libvips' global error buffer, and clears that buffer.
std::string take_vips_error(const vips::VError& error) {
  const std::string messages = error.what();
  vips_error_clear();
  // libvips has no error codes, and its message for an unsupported bit depth is misleading.
  if (messages.contains("samples out of range"))
    return "this libvips cannot read the file's pixel values, which may have 12 or 64 bits";
  return messages.substr(0, messages.find('\n'));
}

VImage render_label(const BoxLabel& label) {
  constexpr int kMargin = 3;
  // Pango would read a class name such as "<b>" as markup.
  const std::unique_ptr<char, decltype(&g_free)> text(g_markup_escape_text(label.text.c_str(), -1),
                                                      g_free);
  const std::string font = std::format("sans {}", label.font_size);
  const VImage glyphs = VImage::text(text.get(), VImage::option()->set("font", font.c_str()));
  const std::vector<double> color(label.color.begin(), label.color.end());
  return glyphs.embed(kMargin, kMargin, glyphs.width() + 2 * kMargin, glyphs.height() + 2 * kMargin)
      .ifthenelse(std::vector<double>{0, 0, 0}, color, VImage::option()->set("blend", true));
}

at::ScalarType get_dtype(const VImage& image) {
  constexpr std::array kDtypeByFormat = {
      at::kByte, at::kChar,  at::kUInt16,       at::kShort,  at::kUInt32,
      at::kInt,  at::kFloat, at::kComplexFloat, at::kDouble, at::kComplexDouble};
  return kDtypeByFormat.at(image.format());
}

bool is_loaded_by(const VImage& image, const char* loader) {
  return std::string_view(image.get_string(VIPS_META_LOADER)).starts_with(loader);
}

/// libvips would return the YCbCr values of a TIFF without JPEG compression as if they were RGB.
void reject_non_jpeg_ycbcr(const fs::path& file) {
  const std::unique_ptr<TIFF, decltype(&TIFFClose)> tiff(TIFFOpen(file.c_str(), "r"), TIFFClose);
  uint16_t photometric = 0, compression = 0;
  if (!tiff || TIFFGetField(tiff.get(), TIFFTAG_PHOTOMETRIC, &photometric) == 0) return;
  TIFFGetField(tiff.get(), TIFFTAG_COMPRESSION, &compression);
  TORCH_CHECK_VALUE(photometric != PHOTOMETRIC_YCBCR || compression == COMPRESSION_JPEG ||
                        compression == COMPRESSION_OJPEG,
                    "libvips cannot read a YCbCr TIFF without JPEG compression");
}

/// Converts `image` to gray, RGB or CMYK values that span the range of their type.
VImage normalize_encoding(const VImage& image) {
  if (image.coding() != VIPS_CODING_NONE || image.interpretation() == VIPS_INTERPRETATION_LAB ||
      image.interpretation() == VIPS_INTERPRETATION_LABS) {
    return image.colourspace(VIPS_INTERPRETATION_sRGB);
  }
  constexpr const char* kPpmMax = "ppm-max-value";
  if (image.get_typeof(kPpmMax) == 0 || vips_band_format_isint(image.format()) == 0) return image;
  const double dtype_max = image.format() == VIPS_FORMAT_UCHAR ? UINT8_MAX : UINT16_MAX;
  return image.linear(dtype_max / image.get_double(kPpmMax), 0.5).cast(image.format());
}

VImage load_image(const fs::path& file, std::optional<int64_t> page = {}) {
  vips::VOption* options = VImage::option()
                               ->set("fail_on", VIPS_FAIL_ON_TRUNCATED)
                               ->set("access", VIPS_ACCESS_SEQUENTIAL);
  if (page) options->set("page", static_cast<int>(*page));
  // libvips parses a trailing "[...]" as options, so "[]" protects brackets in the file name.
  return VImage::new_from_file((file.string() + "[]").c_str(), options);
}

/// Stacks the pages of a TIFF along the channel axis, if it has `channel_count` grayscale pages.
std::optional<VImage> stack_channel_pages(const fs::path& file, const VImage& first_page,
                                          int64_t channel_count) {
  std::vector<VImage> pages;
  const int page_count = vips_image_get_n_pages(first_page.get_image());
  for (const int64_t index : get_channel_page_indices(page_count, channel_count)) {
    const VImage& page = pages.emplace_back(load_image(file, index));
    if (page.bands() != 1 || page.format() != first_page.format() ||
        page.width() != first_page.width() || page.height() != first_page.height()) {
      return std::nullopt;
    }
  }
  if (pages.empty()) return std::nullopt;
  return VImage::bandjoin(pages);
}

}  // namespace

std::expected<RawImage, std::string> decode_image(const fs::path& file, int64_t channel_count) try {
  if (!fs::is_regular_file(file)) return std::unexpected("no such file");
  VImage image = load_image(file);
  RawImage result;
  // The HEIF loader applies the orientation itself, and the pages of a JPEG 2000 are resolutions.
  if (!is_loaded_by(image, "heif"))
    result.orientation = vips_image_get_orientation(image.get_image());
  if (!is_loaded_by(image, "jp2k")) result.page_count = vips_image_get_n_pages(image.get_image());
  if (is_loaded_by(image, "tiff")) {
    reject_non_jpeg_ycbcr(file);
    if (const std::optional<VImage> stacked = stack_channel_pages(file, image, channel_count)) {
      image = *stacked;
      result.page_count = 1;
    }
  }
  check_image_size(image.height(), image.width(), VIPS_IMAGE_SIZEOF_PEL(image.get_image()));
  image = normalize_encoding(image);
  // Unlike `write_to_memory`, this allocation uses huge pages, which saves most page faults.
  result.values =
      allocate_unpooled({image.height(), image.width(), image.bands()}, get_dtype(image));
  image.write(VImage::new_from_memory(result.values.data_ptr(), result.values.nbytes(),
                                      image.width(), image.height(), image.bands(),
                                      image.format()));
  result.is_cmyk = image.interpretation() == VIPS_INTERPRETATION_CMYK;
  return result;
} catch (const vips::VError& error) {
  return std::unexpected(take_vips_error(error));
} catch (const std::exception& error) {
  return std::unexpected(detection::get_error_message(error));
}

std::string encode_jpeg(const at::Tensor& image, const std::vector<BoxLabel>& labels) try {
  const VImage output =
      VImage::new_from_memory(image.data_ptr(), image.nbytes(), static_cast<int>(image.size(1)),
                              static_cast<int>(image.size(0)), 3, VIPS_FORMAT_UCHAR)
          .linear(1, 0, VImage::option()->set("uchar", true))
          .copy_memory();
  std::vector<VImage> label_images;
  std::vector<Size> label_sizes;
  for (const BoxLabel& label : labels) {
    const VImage& label_image = label_images.emplace_back(render_label(label));
    label_sizes.push_back({label_image.height(), label_image.width()});
  }
  const auto corners = position_box_labels(labels, label_sizes, {image.size(0), image.size(1)});
  for (const auto& [label_image, corner] : std::views::zip(label_images, corners)) {
    if (corner)
      output.draw_image(label_image, static_cast<int>((*corner)[0]),
                        static_cast<int>((*corner)[1]));
  }
  void* data = nullptr;
  size_t byte_count = 0;
  output.write_to_buffer(".jpg", &data, &byte_count, VImage::option()->set("Q", 90));
  const std::unique_ptr<void, decltype(&g_free)> owner(data, g_free);
  return {static_cast<const char*>(data), byte_count};
} catch (const vips::VError& error) {
  C10_THROW_ERROR(ValueError, take_vips_error(error));
}

}  // namespace nopad::app
