// Steps 4 and 5 of tile merging: reduces an object's fragments (per-tile detections) to one.
#include <cmath>
#include <ranges>

#include <nopad/detection/tile_merge/fragments.h>
#include <nopad/ops/roi/mask/geometry.h>

namespace nopad::detection::tile_merge {
namespace {

/// Resamples the mask of `fragment` to the box of `object`, and merges it by elementwise max.
void stitch_mask(const Fragment& fragment, Detection& object) {
  const int64_t mask_size = std::llround(std::sqrt(fragment.box_mask.size()));
  const PastedMask<float> mask(fragment.box_mask.data(), mask_size, fragment.box());
  for (auto [index, probability] : std::views::enumerate(object.box_mask)) {
    const int64_t row = index / mask_size, column = index % mask_size;
    const auto y = static_cast<int64_t>(std::lerp(object.y1, object.y2, (row + 0.5) / mask_size));
    const auto x =
        static_cast<int64_t>(std::lerp(object.x1, object.x2, (column + 0.5) / mask_size));
    if (y < mask.rows.begin || y >= mask.rows.end) continue;
    if (x < mask.columns.begin || x >= mask.columns.end) continue;
    probability = std::max(probability, mask.interpolate(mask.find_taps(mask.rows, y),
                                                         mask.find_taps(mask.columns, x)));
  }
}

/// Returns the box that encloses the rotated boxes of `group`, at the angle of the longest box.
RotatedBox stitch_rotated_boxes(const Group& group) {
  const auto boxes = std::views::transform(
      group, [](const Fragment* member) { return member->rotated_box.value_or(RotatedBox()); });
  const auto get_length = [](const RotatedBox& box) { return std::max(box.width, box.height); };
  const float angle = std::ranges::max(boxes, {}, get_length).angle;
  const float cosine = std::cos(angle), sine = std::sin(angle);
  // u and v are the axes of the coordinate system that is rotated by `angle`.
  Rect bounds{INFINITY, INFINITY, -INFINITY, -INFINITY};
  for (const RotatedBox& box : boxes) {
    for (const auto [x, y] : box.corners()) {
      const float u = x * cosine + y * sine, v = y * cosine - x * sine;
      bounds = enclose_rects(bounds, {u, v, u, v});
    }
  }
  const float u = (bounds.x1 + bounds.x2) / 2, v = (bounds.y1 + bounds.y2) / 2;
  return {u * cosine - v * sine, u * sine + v * cosine, bounds.x2 - bounds.x1,
          bounds.y2 - bounds.y1, angle};
}

/// Step 5: returns the union of `group`, which is sorted by descending score and enclosed by `box`.
Detection stitch_fragments(const Group& group, Rect box) {
  Detection object = static_cast<const Detection&>(*group[0]);
  if (object.rotated_box) {
    object.rotated_box = stitch_rotated_boxes(group);
    for (const auto [x, y] : object.rotated_box->corners()) box = enclose_rects(box, {x, y, x, y});
  }
  std::tie(object.x1, object.y1, object.x2, object.y2) = std::tie(box.x1, box.y1, box.x2, box.y2);
  std::ranges::fill(object.box_mask, 0);
  object.prototype_masks.clear();
  for (const Fragment* member : group) {
    if (!object.box_mask.empty()) stitch_mask(*member, object);
    object.prototype_masks.append_range(member->prototype_masks);
    for (auto [point, candidate] : std::views::zip(object.keypoints, member->keypoints)) {
      if (candidate.score > point.score) point = candidate;
    }
  }
  return object;
}

/// Step 4: returns whether `fragment` and its tile show the entire object in `object_box`.
bool is_complete(const Fragment& fragment, const Rect& object_box) {
  constexpr float kMinLengthFraction = 0.6F;  // of the object's width and of its height
  return fragment.tile->contains(fragment.box()) && std::ranges::none_of(kEdges, [&](Edge edge) {
           return fragment.tile->is_near_boundary(object_box, edge, /*distance=*/0) ||
                  get_axis_length(fragment.box(), edge) <
                      kMinLengthFraction * get_axis_length(object_box, edge);
         });
}

}  // namespace

Detection merge_group_to_detection(const Group& group) {
  const Group confident = select_confident_members(group, /*keep_continuations=*/true);
  const Rect box = compute_group_box(confident);
  const auto complete = std::ranges::find_if(confident, [&](const Fragment* member) {
    return confident.size() == 1 || is_complete(*member, box);
  });
  if (complete == confident.end()) return stitch_fragments(confident, box);
  Detection object = static_cast<const Detection&>(**complete);
  if (is_low_confidence(object.score, confident[0]->score)) object.score = confident[0]->score;
  return object;
}

}  // namespace nopad::detection::tile_merge
