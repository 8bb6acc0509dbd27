#include <algorithm>
#include <cmath>
#include <format>
#include <ranges>

#include <nopad/detection/app/drawing.h>
#include <nopad/detection/errors.h>
#include <nopad/detection/stages/result_fields.h>

namespace nopad::app {
namespace {

using Color = std::array<uint8_t, 3>;

constexpr std::array<Color, 6> kPalette = {{{230, 159, 0},
                                            {0, 200, 120},
                                            {86, 180, 233},
                                            {240, 228, 66},
                                            {255, 120, 80},
                                            {220, 140, 200}}};

/// Only keypoints with a higher logit are drawn.
constexpr float kKeypointLogitThreshold = 2;

/// Draws in one color on a contiguous [H, W, 3] image. Shapes are clipped to the image.
struct Rasterizer {
  uint8_t* pixels;
  Size size;
  Color color;
  int64_t line_width;

  uint8_t* get_pixel(int64_t y, int64_t x) const { return pixels + 3 * (y * size.width + x); }

  void fill_rectangle(int64_t left, int64_t top, int64_t right, int64_t bottom) const {
    for (int64_t y = std::max<int64_t>(top, 0); y < std::min(bottom, size.height); ++y) {
      for (int64_t x = std::max<int64_t>(left, 0); x < std::min(right, size.width); ++x)
        std::ranges::copy(color, get_pixel(y, x));
    }
  }

  void draw_point(float x, float y, int64_t radius) const {
    fill_rectangle(std::llround(x) - radius, std::llround(y) - radius, std::llround(x) + radius,
                   std::llround(y) + radius);
  }

  void draw_line(const Keypoint& from, const Keypoint& to) const {
    const int64_t step_count = 1 + std::llround(std::hypot(to.x - from.x, to.y - from.y));
    for (int64_t step = 0; step <= step_count; ++step) {
      const float t = static_cast<float>(step) / static_cast<float>(step_count);
      draw_point(std::lerp(from.x, to.x, t), std::lerp(from.y, to.y, t), line_width / 2);
    }
  }

  void draw_box(const Detection& detection) const {
    if (detection.rotated_box) {
      const auto corners = detection.rotated_box->corners();
      for (size_t i = 0; i < corners.size(); ++i) {
        const auto &from = corners[i], &to = corners[(i + 1) % corners.size()];
        draw_line({from[0], from[1]}, {to[0], to[1]});
      }
      return;
    }
    const int64_t left = std::llround(detection.x1), right = std::llround(detection.x2);
    const int64_t top = std::llround(detection.y1), bottom = std::llround(detection.y2);
    fill_rectangle(left, top, right, top + line_width);
    fill_rectangle(left, bottom - line_width, right, bottom);
    fill_rectangle(left, top, left + line_width, bottom);
    fill_rectangle(right - line_width, top, right, bottom);
  }

  void blend_mask(const MaskPatch& mask) const {
    for (int64_t i = 0; i < std::ssize(mask.pixels); ++i) {
      if (mask.pixels[i] == 0) continue;
      uint8_t* pixel = get_pixel(mask.y + i / mask.width, mask.x + i % mask.width);
      for (size_t c = 0; c < color.size(); ++c) pixel[c] = (pixel[c] + color[c]) / 2;
    }
  }
};

/// Returns max(2, min(image height, image width, 2 * median long side of the boxes) / 200).
int64_t compute_line_width(Size image_size, const std::vector<Detection>& detections) {
  constexpr int64_t kMinLineWidth = 2, kPixelsPerLineWidth = 200;
  std::vector<float> box_sizes;
  box_sizes.reserve(detections.size());
  for (const Detection& box : detections)
    box_sizes.push_back(std::max(box.x2 - box.x1, box.y2 - box.y1));
  std::ranges::sort(box_sizes);
  const int64_t median = box_sizes.empty() ? 0 : std::llround(box_sizes[box_sizes.size() / 2]);
  return std::max(kMinLineWidth, std::min({image_size.height, image_size.width, 2 * median}) /
                                     kPixelsPerLineWidth);
}

MaskPatch make_full_image_patch(const at::Tensor& mask) {
  const at::Tensor bytes = mask.to(at::kByte).contiguous();
  const auto* data = bytes.const_data_ptr<uint8_t>();
  return {0, 0, mask.size(1), mask.size(0), {data, data + bytes.numel()}};
}

void check_drawable(Detection detection, const ClassMetadata& metadata, Size image_size) {
  // The time to draw a line is proportional to its unclipped length.
  const auto limit = static_cast<float>(16 * std::max(image_size.height, image_size.width) + 4096);
  const auto check_point = [&](double x, double y) {
    TORCH_CHECK_VALUE(std::abs(x) <= limit && std::abs(y) <= limit, "the box corner or keypoint (",
                      x, ", ", y, ") is not finite, or is far outside the image");
  };
  detection::visit_points(detection, check_point);
  for (const auto [x, y] : detection.rotated_box.value_or(RotatedBox()).corners())
    check_point(x, y);
  TORCH_CHECK_VALUE(detection.label >= 0, "labels must be non-negative, got ", detection.label);
  for (const int64_t index : metadata.skeleton | std::views::join) {
    detection::check_range("a skeleton's keypoint index", index, 0,
                           std::ssize(detection.keypoints) - 1);
  }
}

}  // namespace

ClassMetadata ClassMetadata::from_detector(const Detector& detector) {
  const auto names = detector.categories() | std::views::transform(&Category::name);
  return {std::ranges::to<std::vector>(names), detector.skeleton()};
}

std::string ClassMetadata::format_detection(const Detection& detection) const {
  const int64_t label = detection.label;
  const std::string name = label < std::ssize(names) ? names[label] : std::to_string(label);
  return std::isnan(detection.score) ? name : std::format("{} {:.2f}", name, detection.score);
}

std::vector<BoxLabel> draw_detections(const at::Tensor& image,
                                      const std::vector<Detection>& detections,
                                      const ClassMetadata& metadata,
                                      const std::optional<at::Tensor>& masks) {
  TORCH_CHECK(image.dim() == 3 && image.size(2) == 3 && image.is_contiguous());
  const Size size{image.size(0), image.size(1)};
  const std::vector<int64_t> mask_shape{std::ssize(detections), size.height, size.width};
  TORCH_CHECK_VALUE(!masks || masks->sizes() == mask_shape, "masks must be ",
                    c10::IntArrayRef(mask_shape), ", got ", masks->sizes());
  for (const Detection& detection : detections) check_drawable(detection, metadata, size);
  const int64_t line_width = compute_line_width(size, detections);
  std::vector<BoxLabel> labels(detections.size());
  // The detection with the highest score is drawn last, on top of the others.
  for (const auto& [index, detection] : std::views::enumerate(detections) | std::views::reverse) {
    const bool has_mask = masks || !detection.box_mask.empty();
    // Masks are colored by instance, so that adjacent ones of one class stay distinguishable.
    const Color color = kPalette[(has_mask ? index + 1 : detection.label) % std::ssize(kPalette)];
    const Rasterizer rasterizer{image.data_ptr<uint8_t>(), size, color, line_width};
    if (has_mask)
      rasterizer.blend_mask(masks ? make_full_image_patch((*masks)[index])
                                  : paste_mask(detection, size));
    rasterizer.draw_box(detection);
    for (const auto& [start, end] : metadata.skeleton) {
      const Keypoint &from = detection.keypoints.at(start), &to = detection.keypoints.at(end);
      if (std::min(from.score, to.score) > kKeypointLogitThreshold) rasterizer.draw_line(from, to);
    }
    for (const Keypoint& point : detection.keypoints) {
      if (point.score > kKeypointLogitThreshold)
        rasterizer.draw_point(point.x, point.y, line_width + 1);
    }
    labels[index] = {std::llround(detection.x1), std::llround(detection.y1), 8 * line_width,
                     metadata.format_detection(detection), color};
  }
  return labels;
}

std::vector<std::optional<std::array<int64_t, 2>>> position_box_labels(
    const std::vector<BoxLabel>& labels, const std::vector<Size>& label_sizes, Size image_size) {
  // Candidate y shifts, in units of the label height. 0 puts the label directly above its box.
  constexpr std::array<int64_t, 7> kVerticalShifts{0, 1, -1, 2, -2, 3, -3};
  const auto clamp_start = [](int64_t start, int64_t max_start) {
    return std::max<int64_t>(std::min(start, max_start), 0);
  };
  std::vector<std::optional<std::array<int64_t, 2>>> corners(labels.size());
  std::vector<std::array<int64_t, 4>> occupied;  // x1, y1, x2, y2
  for (auto&& [label, size, corner] : std::views::zip(labels, label_sizes, corners)) {
    const int64_t max_y = image_size.height - size.height;
    const int64_t x = clamp_start(label.x, image_size.width - size.width);
    const int64_t preferred_y = clamp_start(label.y - size.height, max_y);
    for (const int64_t shift : kVerticalShifts) {
      const int64_t y = clamp_start(preferred_y + shift * size.height, max_y);
      const auto overlaps = [&](const std::array<int64_t, 4>& rectangle) {
        const auto [x1, y1, x2, y2] = rectangle;
        return x < x2 && x1 < x + size.width && y < y2 && y1 < y + size.height;
      };
      if (std::ranges::any_of(occupied, overlaps)) continue;
      occupied.push_back({x, y, x + size.width, y + size.height});
      corner = {x, y};
      break;
    }
  }
  return corners;
}

}  // namespace nopad::app
