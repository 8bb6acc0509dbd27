#include <cmath>
#include <ranges>

#include <nopad/detection/stages/prototype_mask.h>
#include <nopad/detection/stages/result_fields.h>
#include <nopad/detection/stages/tiles.h>
#include <nopad/ops/runtime/scalar.h>

namespace nopad::detection {
namespace {

/// Returns the start and the length of each tile on one axis of an image.
std::vector<std::pair<int64_t, int64_t>> compute_tile_spans(int64_t image_size, int64_t tile_size,
                                                            bool use_full_size) {
  if (image_size <= tile_size) return {{0, image_size}};
  const int64_t overlap = tile_size / 4;
  const int64_t count = ceil_div(image_size - overlap, tile_size - overlap);
  const int64_t length =
      use_full_size ? tile_size : ceil_div(image_size + (count - 1) * overlap, count);
  std::vector<std::pair<int64_t, int64_t>> spans(count);
  for (int64_t i = 0; i < count; ++i) spans[i] = {i * (image_size - length) / (count - 1), length};
  return spans;
}

/// Returns the resolution of `box_masks`. An object that is merged from several tiles can be large,
/// so this is half the longest box side, reduced until all masks fit in kMaxTotalCells elements.
int64_t choose_box_mask_size(const std::vector<Detection>& detections) {
  constexpr double kPixelsPerCell = 2, kMaxTotalCells = 1 << 26;
  float max_length = 0;
  for (const Detection& detection : detections)
    max_length = std::max({max_length, detection.x2 - detection.x1, detection.y2 - detection.y1});
  const double max_size = std::sqrt(kMaxTotalCells / static_cast<double>(detections.size()));
  return static_cast<int64_t>(std::min(max_length / kPixelsPerCell, max_size));
}

}  // namespace

std::vector<TileRect> compute_tile_rects(Size image, int64_t tile_size, bool use_full_size) {
  std::vector<TileRect> rects{{0, 0, image}};
  if (std::max(image.height, image.width) <= tile_size) return rects;
  for (const auto& [y, height] : compute_tile_spans(image.height, tile_size, use_full_size)) {
    for (const auto& [x, width] : compute_tile_spans(image.width, tile_size, use_full_size))
      rects.push_back({y, x, {height, width}});
  }
  return rects;
}

std::vector<Detections> TiledDetections::to_tensors(const Layout& image_sizes, c10::Device device,
                                                    bool compact_masks) const {
  std::vector<Detections> results;
  for (const auto& [detections, size] : std::views::zip(per_image, image_sizes.sizes())) {
    Detections& result = results.emplace_back(pack_detections(detections, shape_template, device));
    const bool has_prototypes = !detections.empty() && !detections[0].prototype_masks.empty();
    if (has_prototypes && compact_masks) {
      const int64_t mask_size = choose_box_mask_size(detections);
      if (mask_size > shape_template.box_masks.size(2))
        result.box_masks = render_box_masks(detections, mask_size).to(device);
    } else if (has_prototypes) {
      result.box_masks.reset();
      result.masks = render_image_masks(detections, size).to(device);
    } else if (result.box_masks.defined() && !compact_masks) {
      const BoxBatch boxes(result.boxes, {0, std::ssize(detections)});
      result.masks =
          ops::paste_masks(std::exchange(result.box_masks, {}), boxes, Layout({size}))[0];
    }
  }
  return results;
}

TiledDetections detect_in_tiles(c10::ArrayRef<ops::SourceImage> images,
                                const TransformConfig& transform, DetectCrops detect_crops,
                                int64_t max_detections, bool is_class_agnostic) {
  const int64_t tile_size = transform.tile_size;
  const Layout original = get_source_layout(images);
  const Layout resized = compute_resized_layout(original, transform);
  const auto compute_resized_crop_size = [&](Size size) {
    if (transform.fixed_size) return *transform.fixed_size;
    const Layout full_tile = compute_resized_layout(Layout({{tile_size, tile_size}}), transform);
    return compute_resized_tile_size(size, tile_size, full_tile.sizes()[0],
                                     transform.size_multiple);
  };
  std::vector<std::vector<TileRect>> image_rects;
  std::vector<ops::SourceImage> crops;
  std::vector<Size> resized_crop_sizes;
  for (const auto& [index, image] : std::views::enumerate(images)) {
    const std::vector<TileRect>& rects = image_rects.emplace_back(
        compute_tile_rects(original.sizes()[index], tile_size, transform.fixed_size.has_value()));
    crops.push_back(image);
    resized_crop_sizes.push_back(resized.sizes()[index]);
    for (const auto& [y, x, size] : rects | std::views::drop(1)) {
      crops.push_back({image.pixels.narrow(1, y, size.height).narrow(2, x, size.width),
                       image.reverse_channels});
      resized_crop_sizes.push_back(compute_resized_crop_size(size));
    }
  }
  std::vector<Detections> crop_results = detect_crops(crops, Layout(resized_crop_sizes));
  TiledDetections result;
  if (!crop_results.empty()) result.shape_template = crop_results[0];
  auto next_result = crop_results.begin();
  for (const std::vector<TileRect>& rects : image_rects) {
    std::vector<std::vector<Detection>> per_tile(rects.size());
    for (auto& detections : per_tile)
      detections = unpack_detections(std::exchange(*next_result++, {}));
    std::vector<Detection>& merged = result.per_image.emplace_back(
        merge_tile_detections(rects, std::move(per_tile), tile_size, is_class_agnostic));
    merged.resize(std::min(std::ssize(merged), max_detections));
  }
  return result;
}

}  // namespace nopad::detection
