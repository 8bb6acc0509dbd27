// Merges the detections of overlapping tiles. fragments.h defines the terms and the steps.
#include <deque>
#include <ranges>

#include <nopad/detection/stages/prototype_mask.h>
#include <nopad/detection/stages/result_fields.h>
#include <nopad/detection/stages/tiles.h>
#include <nopad/detection/tile_merge/fragments.h>

namespace nopad::detection {
namespace tile_merge {
namespace {

/// Both are fractions of the tile size. A box within kBoundaryMarginRatio of a tile boundary
/// touches it. Detections in the full image whose long side is below kMinFullImageBoxRatio are
/// dropped.
constexpr float kBoundaryMarginRatio = 0.02F, kMinFullImageBoxRatio = 0.5;

Rect to_float_rect(const TileRect& rect) {
  return {static_cast<float>(rect.x), static_cast<float>(rect.y),
          static_cast<float>(rect.x + rect.size.width),
          static_cast<float>(rect.y + rect.size.height)};
}

void translate_to_image(Detection& detection, const TileRect& tile) {
  visit_points(detection, [&](float& x, float& y) {
    x += static_cast<float>(tile.x);
    y += static_cast<float>(tile.y);
  });
  for (auto& mask : detection.prototype_masks)
    mask = std::make_shared<const PrototypeMask>(mask->translate(tile.y, tile.x));
}

}  // namespace

bool is_boundary_false_positive(const Group& group) {
  return std::ranges::all_of(group, [](const Fragment* member) {
    return member->is_inside_other_tile && !member->tile->contains(member->box());
  });
}

}  // namespace tile_merge

std::vector<Detection> merge_tile_detections(const std::vector<TileRect>& rects,
                                             std::vector<std::vector<Detection>> detections,
                                             int64_t tile_size, bool is_class_agnostic) {
  using namespace tile_merge;
  if (rects.size() == 1) return std::move(detections[0]);
  const auto size = static_cast<float>(tile_size);
  std::erase_if(detections[0], [&](const Detection& box) {
    return std::max(box.x2 - box.x1, box.y2 - box.y1) < kMinFullImageBoxRatio * size;
  });
  // Tiles, fragments and groups point to each other, so none of them may move once it is linked.
  std::vector<tile_merge::Tile> tiles(rects.size());
  std::deque<tile_merge::Group> groups;
  for (auto [tile, rect, tile_detections] : std::views::zip(tiles, rects, detections)) {
    tile = {to_float_rect(rect), to_float_rect(rects[0]), kBoundaryMarginRatio * size,
            /*is_full_image=*/&tile == tiles.data()};
    tile.fragments.reserve(tile_detections.size());
    for (Detection& detection : tile_detections) {
      translate_to_image(detection, rect);
      tile.fragments.push_back({std::move(detection), &tile, &groups.emplace_back()});
      groups.back().push_back(&tile.fragments.back());
    }
  }
  group_fragments(tiles, is_class_agnostic);
  std::vector<Detection> objects;
  for (const auto& group : groups) {
    if (!group.empty() && !is_boundary_false_positive(group))
      objects.push_back(merge_group_to_detection(group));
  }
  std::ranges::stable_sort(objects, std::greater(), &Detection::score);
  return objects;
}

}  // namespace nopad::detection
