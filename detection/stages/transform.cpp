#include <ATen/ops/_upsample_bilinear2d_aa.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/pad.h>
#include <ATen/ops/randint.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include <nopad/detection/stages/transform.h>
#include <nopad/ops/layers/resample/resample.h>
#include <nopad/ops/runtime/memory.h>
#include <nopad/ops/runtime/per_image.h>
#include <nopad/ops/runtime/scalar.h>

namespace nopad::detection {
namespace {

void check_input_images(const ImageBatch& images, const TransformConfig& transform) {
  const at::Tensor values = images.values().detach();
  TORCH_CHECK_VALUE(images.channels() == std::ssize(transform.mean), "images must be [",
                    transform.mean.size(), ", height, width], but have ", images.channels(),
                    " channels");
  TORCH_CHECK_TYPE(values.scalar_type() == at::kByte || values.is_floating_point(),
                   "images must have dtype uint8 (0 to 255) or float (0 to 1), got ",
                   values.scalar_type());
  if (!values.is_floating_point() || values.numel() == 0) return;
  // Detects floats in 0-255: values in [0, 1] and standardized values stay below this threshold.
  constexpr double kOutlierThreshold = 16;
  const auto [min, max] = values.aminmax();
  // A valid batch returns here, after a single device synchronization.
  if (max.sub(min.clamp_max(0)).item<double>() < kOutlierThreshold) return;
  const bool expects_unit_range =
      std::ranges::max(transform.mean) <= 1 && std::ranges::max(transform.std) <= 1;
  for (int64_t i = 0; i < images.size(); ++i) {
    const at::Tensor image = images[i];
    TORCH_CHECK_VALUE(image.isfinite().all().item<bool>(), "image ", i,
                      " has a NaN or infinite pixel");
    // Large negative values mean that the caller subtracted a mean, so the range is deliberate.
    if (!expects_unit_range || image.min().item<double>() <= -kOutlierThreshold) continue;
    constexpr int64_t kValuesPerOutlier = 2000;
    const int64_t max_outliers = std::max(image.numel() / kValuesPerOutlier, images.channels());
    TORCH_CHECK_VALUE(image.ge(kOutlierThreshold).sum().item<int64_t>() <= max_outliers, "image ",
                      i, " has floats up to ", image.max().item<double>(),
                      ", but floats must be from 0 to 1: divide it by 255, or pass it as uint8");
  }
}

/// Reproduces ATen's uint8 CPU kernel, which rounds after both the horizontal and vertical passes.
ImageBatch resize_uint8_antialiased(const ImageBatch& images, const Layout& resized) {
  std::vector<Size> intermediate_sizes = images.layout().sizes();
  for (auto [size, target] : std::views::zip(intermediate_sizes, resized.sizes()))
    size.width = target.width;
  ImageBatch result = images.to(at::kDouble);
  for (const Layout& target : {Layout(intermediate_sizes), resized}) {
    result =
        Resampler::interpolation(result.layout(), target, "bilinear",
                                 {.antialias = true, .quantize_weights = true})(result.values());
    result.values().add_(0.5).floor_().clamp_max_(UINT8_MAX);
  }
  return result.to(at::kByte);
}

/// uint8 images are rounded back to uint8, to reproduce Hugging Face's image processors exactly.
std::vector<at::Tensor> resize_antialiased(std::vector<at::Tensor> images, const Layout& resized) {
  if (!images.empty() && images[0].is_cuda()) {
    const ImageBatch batch = ImageBatch::from_list(images);
    if (batch.layout() == resized) return images;
    if (batch.values().scalar_type() == at::kByte)
      return resize_uint8_antialiased(batch, resized).unbind();
    return Resampler::interpolation(batch.layout(), resized, "bilinear",
                                    {.antialias = true})(batch.values())
        .unbind();
  }
  for (auto [image, size] : std::views::zip(images, resized.sizes())) {
    if (Size{image.size(1), image.size(2)} == size) continue;
    image =
        at::_upsample_bilinear2d_aa(image.unsqueeze(0).contiguous(at::MemoryFormat::ChannelsLast),
                                    to_int_array(size), /*align_corners=*/false)[0];
  }
  return images;
}

/// Returns each image's pixels on `device`. An upload to a GPU is one asynchronous copy.
std::vector<at::Tensor> transfer_pixels(c10::ArrayRef<ops::SourceImage> images,
                                        c10::Device device) {
  auto pixels =
      images | std::views::transform(&ops::SourceImage::pixels) | std::ranges::to<std::vector>();
  if (pixels.empty() || pixels[0].device() == device) return pixels;
  const Layout layout = get_source_layout(images);
  const ImageBatch staging(at::empty({layout.pixels(), pixels[0].size(0)},
                                     pixels[0].options().pinned_memory(device.is_cuda())),
                           layout);
  for (int64_t i = 0; i < layout.size(); ++i) staging[i].copy_(pixels[i]);
  return staging.to(device, /*non_blocking=*/true).unbind();
}

/// Converts between RGB and BGR, or between RGBA and BGRA.
at::Tensor swap_red_and_blue(const at::Tensor& pixels, int64_t channel_dim) {
  return at::cat({pixels.slice(channel_dim, 0, 3).flip(channel_dim), pixels.slice(channel_dim, 3)},
                 channel_dim);
}

Size round_size_to_multiple(Size size, int64_t multiple) {
  const auto round_length = [&](int64_t length) {
    return std::max<int64_t>((length + multiple / 2) / multiple, 1) * multiple;
  };
  return {round_length(size.height), round_length(size.width)};
}

/// Hugging Face transformers rounds the short side to the nearest pixel, and the long side down.
Size compute_hugging_face_size(Size size, int64_t min_size, int64_t max_size) {
  const double shorter = std::min(size.height, size.width);
  const double longer = std::max(size.height, size.width);
  const double exact_short_side =
      longer / shorter * min_size > max_size ? max_size * shorter / longer : min_size;
  const auto short_side = static_cast<int64_t>(std::nearbyint(exact_short_side));
  if (short_side == shorter) return size;
  const auto long_side = static_cast<int64_t>(exact_short_side * longer / shorter);
  return size.width < size.height ? Size{long_side, short_side} : Size{short_side, long_side};
}

Size compute_target_size(Size size, int64_t min_size, const TransformConfig& transform) {
  const double scale = compute_resize_scale(size, min_size, transform);
  const auto scale_length = [&](int64_t length) {
    const double exact = static_cast<double>(length) * scale;
    return static_cast<int64_t>(transform.rounds_to_nearest ? std::nearbyint(exact) : exact);
  };
  const Size resized = transform.rounds_short_side
                           ? compute_hugging_face_size(size, min_size, transform.max_size)
                           : Size{scale_length(size.height), scale_length(size.width)};
  return round_size_to_multiple(resized, transform.size_multiple);
}

/// A differentiable equivalent of `ops::resize_normalize`, for `images` that require a gradient.
ImageBatch resize_normalize_with_gradient(const ImageBatch& images, const Layout& resized,
                                          const TransformConfig& transform) {
  const at::Tensor values =
      transform.is_bgr ? swap_red_and_blue(images.values(), 1) : images.values();
  const at::Tensor mean = copy_to_device(transform.mean, values.device()).to(values.dtype());
  const at::Tensor std = copy_to_device(transform.std, values.device()).to(values.dtype());
  const ImageBatch normalized = images.with_values(values.sub(mean).div(std));
  std::vector<at::Tensor> results = transform.antialias
                                        ? resize_antialiased(normalized.unbind(), resized)
                                        : ops::resize(normalized, resized, "bilinear").unbind();
  const Layout padded = compute_padded_layout(resized, transform);
  for (auto [image, size] : std::views::zip(results, padded.sizes()))
    image = at::pad(image, {0, size.width - image.size(2), 0, size.height - image.size(1)});
  return ImageBatch::from_list(results);
}

}  // namespace

Layout compute_padded_layout(const Layout& resized, const TransformConfig& transform) {
  const int64_t multiple = transform.size_divisible;
  std::vector<Size> sizes;
  for (const auto [height, width] : resized.sizes()) {
    sizes.push_back(transform.padded_size.value_or(
        Size{ceil_div(height, multiple) * multiple, ceil_div(width, multiple) * multiple}));
  }
  return Layout(std::move(sizes));
}

// Eager torchvision computes the scale in double. In float32, many sizes would differ by one pixel.
double compute_resize_scale(Size size, int64_t min_size, const TransformConfig& transform) {
  const double height = size.height, width = size.width;
  if (const std::optional<Size>& bounds = transform.letterbox_size)
    return std::min(bounds->height / height, bounds->width / width);
  return std::min(min_size / std::min(height, width), transform.max_size / std::max(height, width));
}

Size compute_resized_size(Size size, int64_t min_size, int64_t max_size, int64_t multiple) {
  TransformConfig transform;
  transform.max_size = max_size;
  transform.size_multiple = multiple;
  return compute_target_size(size, min_size, transform);
}

Size compute_resized_tile_size(Size size, int64_t tile_size, Size resized_tile, int64_t multiple) {
  return round_size_to_multiple(
      {size.height * resized_tile.height / tile_size, size.width * resized_tile.width / tile_size},
      multiple);
}

Layout compute_resized_layout(const Layout& original, const TransformConfig& transform,
                              bool training) {
  if (training && !transform.resize_in_training) return original;
  if (transform.fixed_size) return Layout(std::vector(original.size(), *transform.fixed_size));
  const std::vector<int64_t>& min_sizes = transform.min_sizes;
  const at::Tensor random_indices =
      training ? at::randint(std::ssize(min_sizes), {original.size()}) : at::Tensor();
  std::vector<Size> sizes;
  for (const auto& [i, size] : std::views::enumerate(original.sizes())) {
    const int64_t min_size =
        training ? min_sizes[random_indices.const_data_ptr<int64_t>()[i]] : min_sizes.back();
    sizes.push_back(compute_target_size(size, min_size, transform));
    TORCH_CHECK_VALUE(sizes.back().pixels() <= kMaxResizedPixels, "image ", i, " of size ", size,
                      " would be resized to ", sizes.back(), ", over the limit of ",
                      kMaxResizedPixels, " pixels: lower max_size");
  }
  return Layout(std::move(sizes));
}

Layout get_source_layout(c10::ArrayRef<ops::SourceImage> images) {
  std::vector<Size> sizes;
  for (const auto& image : images) sizes.push_back({image.pixels.size(1), image.pixels.size(2)});
  return Layout(std::move(sizes));
}

std::vector<ops::SourceImage> make_source_images(const ImageBatch& images,
                                                 const TransformConfig& transform,
                                                 at::ScalarType dtype) {
  check_input_images(images, transform);
  const bool is_float = images.values().is_floating_point();
  std::vector<ops::SourceImage> sources;
  for (at::Tensor& image : (is_float ? images.to(box_dtype(dtype)) : images).unbind())
    sources.push_back({std::move(image)});
  return sources;
}

PreparedImages plan_source_images(c10::ArrayRef<ops::SourceImage> images, const Layout& resized,
                                  const TransformConfig& transform,
                                  const at::TensorOptions& options) {
  std::vector<at::Tensor> pixels = transfer_pixels(images, options.device());
  if (transform.antialias) pixels = resize_antialiased(std::move(pixels), resized);
  std::vector<ops::SourceImage> inputs = images.vec();
  for (auto [input, image_pixels] : std::views::zip(inputs, pixels)) {
    input.pixels = image_pixels;
    if (transform.is_bgr && image_pixels.size(0) == 3) {
      input.reverse_channels = !input.reverse_channels;
    } else if (transform.is_bgr) {
      input.pixels = swap_red_and_blue(image_pixels, 0);
    }
  }
  const Layout padded = compute_padded_layout(resized, transform);
  return {.padded = padded,
          .resized = resized,
          .original = get_source_layout(images),
          .options = options,
          .job = {std::move(inputs), resized, padded, transform.mean, transform.std,
                  transform.letterbox}};
}

PreparedImages prepare_source_images(c10::ArrayRef<ops::SourceImage> images, const Layout& resized,
                                     const TransformConfig& transform,
                                     const at::TensorOptions& options) {
  PreparedImages prepared = plan_source_images(images, resized, transform, options);
  prepared.pixels = run_resize_job(std::exchange(prepared.job, {}), options);
  return prepared;
}

PreparedImages prepare_images(const ImageBatch& images, const Config& config, bool training,
                              at::ScalarType dtype) {
  const TransformConfig& transform = config.transform;
  const std::vector<ops::SourceImage> sources = make_source_images(images, transform, dtype);
  const Layout resized = compute_resized_layout(images.layout(), transform, training);
  if (images.values().requires_grad() && c10::GradMode::is_enabled()) {
    const ImageBatch pixels = resize_normalize_with_gradient(images, resized, transform).to(dtype);
    return {pixels.layout(), resized, images.layout(), pixels.values().options(), pixels};
  }
  return prepare_source_images(sources, resized, transform, images.values().options().dtype(dtype));
}

at::Tensor compute_scale_factors(c10::IntArrayRef offsets, const Layout& source_sizes,
                                 const Layout& target_sizes, c10::Device device) {
  const at::Tensor factors = at::empty({offsets.back(), 4}, at::kFloat);
  auto* output = factors.data_ptr<float>();
  for (int64_t image = 0; image < source_sizes.size(); ++image) {
    const Size source = source_sizes.sizes()[image], target = target_sizes.sizes()[image];
    const float x = static_cast<float>(target.width) / static_cast<float>(source.width);
    const float y = static_cast<float>(target.height) / static_cast<float>(source.height);
    for (int64_t box_index = offsets[image]; box_index < offsets[image + 1]; ++box_index) {
      for (const float factor : {x, y, x, y}) *output++ = factor;
    }
  }
  return copy_to_device(factors, device);
}

}  // namespace nopad::detection
