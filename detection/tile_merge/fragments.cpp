#include <nopad/detection/tile_merge/fragments.h>

namespace nopad::detection::tile_merge {

bool Tile::is_near_boundary(const Rect& box, Edge edge, float distance) const {
  const float boundary = get_signed_edge_coordinate(rect, edge);
  return boundary < get_signed_edge_coordinate(image_rect, edge) &&
         get_signed_edge_coordinate(box, edge) >= boundary - distance;
}

bool Tile::contains(const Rect& box) const {
  return std::ranges::none_of(
      kEdges, [&](Edge edge) { return is_near_boundary(box, edge, margin_pixels); });
}

bool Fragment::ends_near_boundary(Edge edge) const {
  // The tolerated localization error of a box edge, as a fraction of the box's length.
  constexpr float kMaxEdgeError = 0.12F;
  const float distance =
      std::max(tile->margin_pixels, kMaxEdgeError * get_axis_length(box(), edge));
  return tile->is_near_boundary(box(), edge, distance);
}

bool Fragment::is_extended_by(const Fragment& other, Edge edge) const {
  return ends_near_boundary(edge) && get_signed_edge_coordinate(other.box(), edge) >
                                         get_signed_edge_coordinate(tile->rect, edge);
}

bool is_truncated(const Fragment& fragment, Edge edge, const Group& group, EdgeCoverage coverage) {
  const auto extends_beyond_boundary = [&](const Fragment* member) {
    const Tile& tile = *member->tile;
    if (coverage == EdgeCoverage::kFullExcludingFullImage && tile.is_full_image) return false;
    const auto covers_edge = [&](Edge adjacent) {
      return coverage == EdgeCoverage::kPartial ||
             get_signed_edge_coordinate(tile.rect, adjacent) >=
                 get_signed_edge_coordinate(fragment.box(), adjacent);
    };
    const Edge adjacent = get_next_edge(edge);
    return get_signed_edge_coordinate(tile.rect, edge) >
               get_signed_edge_coordinate(fragment.tile->rect, edge) &&
           covers_edge(adjacent) && covers_edge(get_opposite_edge(adjacent));
  };
  return fragment.ends_near_boundary(edge) && std::ranges::none_of(group, extends_beyond_boundary);
}

Group select_confident_members(Group group, bool keep_continuations) {
  std::ranges::stable_sort(group, std::greater(), &Fragment::score);
  Group confident;
  for (Fragment* candidate : group) {
    const auto needs_candidate = [&](const Fragment* member) {
      return std::ranges::any_of(kEdges, [&](Edge edge) {
        return member->is_extended_by(*candidate, edge) &&
               is_truncated(*member, edge, confident, EdgeCoverage::kPartial);
      });
    };
    if (!is_low_confidence(candidate->score, group[0]->score) ||
        (keep_continuations && std::ranges::any_of(confident, needs_candidate)))
      confident.push_back(candidate);
  }
  return confident;
}

Rect compute_group_box(const Group& group) {
  Rect box = group[0]->box();
  for (const Fragment* member : group) box = enclose_rects(box, member->box());
  return box;
}

}  // namespace nopad::detection::tile_merge
