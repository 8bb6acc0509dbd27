#include <cmath>

#include <nopad/detection/detections.h>
#include <nopad/detection/stages/prototype_mask.h>
#include <nopad/ops/roi/mask/geometry.h>

namespace nopad {
namespace {

/// Returns the lengths of the alternating runs of 0 and 1 in the image, in column-major order.
std::vector<int64_t> compute_run_lengths(const MaskPatch& patch, Size image_size) {
  std::vector<int64_t> run_lengths{0};
  const auto append_pixels = [&](size_t value, int64_t count) {
    if (count == 0) return;
    if (run_lengths.size() % 2 == value) run_lengths.push_back(0);
    run_lengths.back() += count;
  };
  append_pixels(0, patch.x * image_size.height);
  for (int64_t x = 0; x < patch.width; ++x) {
    append_pixels(0, patch.y);
    for (int64_t y = 0; y < patch.height; ++y) append_pixels(patch.pixels[y * patch.width + x], 1);
    append_pixels(0, image_size.height - patch.y - patch.height);
  }
  append_pixels(0, (image_size.width - patch.x - patch.width) * image_size.height);
  return run_lengths;
}

}  // namespace

std::array<std::array<float, 2>, 4> RotatedBox::corners() const {
  const float cosine = std::cos(angle), sine = std::sin(angle);
  const auto rotate = [&](float dx, float dy) {
    return std::array{x + dx * cosine - dy * sine, y + dx * sine + dy * cosine};
  };
  const float dx = width / 2, dy = height / 2;
  return {rotate(-dx, -dy), rotate(dx, -dy), rotate(dx, dy), rotate(-dx, dy)};
}

MaskPatch paste_mask(const Detection& detection, Size image_size) {
  const int64_t mask_size = std::llround(std::sqrt(detection.box_mask.size()));
  TORCH_CHECK_VALUE(mask_size > 0 && mask_size * mask_size == std::ssize(detection.box_mask),
                    "paste_mask: expected a square box_mask, got ", detection.box_mask.size(),
                    " values");
  TORCH_CHECK_VALUE(image_size.height > 0 && image_size.width > 0,
                    "paste_mask: image_size must be positive, got ", image_size);
  if (!detection.prototype_masks.empty())
    return detection::paste_prototype_masks(detection, image_size);
  const PastedMask<float> mask(detection.box_mask.data(), mask_size,
                               {detection.x1, detection.y1, detection.x2, detection.y2});
  const auto [top, bottom] = mask.rows.clamp_to(0, image_size.height);
  const auto [left, right] = mask.columns.clamp_to(0, image_size.width);
  MaskPatch patch{left, top, right - left, bottom - top, {}};
  std::vector<LinearTaps<float>> x_taps;
  x_taps.reserve(patch.width);
  for (int64_t x = left; x < right; ++x) x_taps.push_back(mask.find_taps(mask.columns, x));
  patch.pixels.reserve(patch.width * patch.height);
  for (int64_t y = top; y < bottom; ++y) {
    const LinearTaps<float> y_taps = mask.find_taps(mask.rows, y);
    for (const auto& taps : x_taps) patch.pixels.push_back(mask.interpolate(y_taps, taps) > 0.5F);
  }
  return patch;
}

// As in pycocotools' rleToString, run i > 2 is stored as run_lengths[i] - run_lengths[i - 2]. Each
// character encodes five bits of a value, least significant first, and 32 is the continuation flag.
std::string encode_mask(const Detection& detection, Size image_size) {
  const auto run_lengths = compute_run_lengths(paste_mask(detection, image_size), image_size);
  std::string text;
  for (size_t i = 0; i < run_lengths.size(); ++i) {
    int64_t value = run_lengths[i] - (i > 2 ? run_lengths[i - 2] : 0);
    for (; value < -16 || value > 15; value >>= 5)
      text += static_cast<char>('0' + 32 + (value & 31));
    text += static_cast<char>('0' + (value & 31));
  }
  return text;
}

}  // namespace nopad
