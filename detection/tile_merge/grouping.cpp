// Steps 1 and 2 of tile merging: decides which fragments (per-tile detections) are one object.
// A "continuation" is a fragment that extends another beyond the tile boundary that truncates it.
#include <utility>

#include <nopad/detection/tile_merge/fragments.h>

namespace nopad::detection::tile_merge {
namespace {

/// Two fragments are duplicates if their IoU, within the overlap of their tiles, exceeds this.
constexpr float kDuplicateIou = 0.5;
/// The fraction of a fragment, within the overlap of two tiles, that its continuation must cover.
/// It is low because the boxes of a diagonal object overlap only at their corners.
constexpr float kMinContinuationOverlap = 0.15F;
/// Two groups with at least this IoU are one object. A truncated group with at least this fraction
/// of its area inside another group is dropped.
constexpr float kMinGroupOverlap = 0.8F;

/// Evidence that fragments `a` and `b`, of different tiles, belong to the same object.
struct FragmentMatch {
  float priority;
  Fragment *a, *b;
  Edge edge = kLeft;  // in a continuation, the boundary at which `a` ends and `b` continues
};

struct FragmentMatches {
  std::vector<FragmentMatch> duplicates, continuations;
};

/// The result has zero area if `a` and `b` are disjoint.
Rect intersect_rects(const Rect& a, const Rect& b) {
  const float left = std::max(a.x1, b.x1), top = std::max(a.y1, b.y1);
  return {left, top, std::max(left, std::min(a.x2, b.x2)), std::max(top, std::min(a.y2, b.y2))};
}

void match_fragments(Fragment& a, Fragment& b, const Rect& tile_overlap, FragmentMatches& matches) {
  // Matches are merged greedily by descending priority, so high-scoring pairs are merged first.
  const float confidence = a.score * b.score;
  const float overlap_iou =
      iou(intersect_rects(a.box(), tile_overlap), intersect_rects(b.box(), tile_overlap));
  if (overlap_iou > kDuplicateIou) matches.duplicates.push_back({overlap_iou * confidence, &a, &b});
  for (const auto& [fragment, other] : {std::pair(&a, &b), std::pair(&b, &a)}) {
    const Rect clipped = intersect_rects(fragment->box(), tile_overlap);
    const float overlap = intersect_rects(clipped, other->box()).area() / clipped.area();
    if (overlap < kMinContinuationOverlap || is_low_confidence(other->score, fragment->score))
      continue;
    for (const Edge edge : kEdges) {
      if (fragment->is_extended_by(*other, edge))
        matches.continuations.push_back({overlap * confidence, fragment, other, edge});
    }
  }
}

/// Matches the overlapping fragments of two tiles, and updates their `is_inside_other_tile`.
void match_tiles(Tile& first, Tile& second, bool is_class_agnostic, FragmentMatches& matches) {
  const Rect tile_overlap = intersect_rects(first.rect, second.rect);
  if (tile_overlap.area() == 0) return;
  for (const auto& [tile, other] : {std::pair(&first, &second), std::pair(&second, &first)}) {
    if (other->is_full_image) continue;
    for (Fragment& fragment : tile->fragments)
      fragment.is_inside_other_tile |= other->contains(fragment.box());
  }
  for (Fragment& a : first.fragments) {
    const Rect clipped = intersect_rects(a.box(), tile_overlap);
    if (clipped.area() == 0) continue;
    for (Fragment& b : second.fragments) {
      if ((is_class_agnostic || a.label == b.label) && intersect_rects(clipped, b.box()).area() > 0)
        match_fragments(a, b, tile_overlap, matches);
    }
  }
}

/// Merges the two groups of `match`, unless each has a fragment from the same tile: two detections
/// of one tile are always different objects.
void merge_groups(const FragmentMatch& match) {
  Group &target = *match.a->group, &source = *match.b->group;
  const auto get_tile = &Fragment::tile;
  if (std::ranges::find_first_of(target, source, {}, get_tile, get_tile) != target.end()) return;
  for (Fragment* member : std::exchange(source, {})) {
    member->group = &target;
    target.push_back(member);
  }
}

/// Returns whether the entire group of `fragment` is cut off at that fragment's `edge`.
bool is_group_truncated(const Fragment* fragment, Edge edge, EdgeCoverage coverage) {
  const Group confident = select_confident_members(*fragment->group);
  return std::ranges::contains(confident, fragment) &&
         !is_boundary_false_positive(*fragment->group) &&
         is_truncated(*fragment, edge, confident, coverage);
}

Rect compute_confident_box(const Fragment* fragment) {
  return compute_group_box(select_confident_members(*fragment->group));
}

/// Merges two groups with nearly the same box, such as the joined fragments of a diagonal object
/// and its detection in the full image. Otherwise drops a truncated group that is inside the other.
void resolve_overlapping_groups(const FragmentMatch& match) {
  if (match.a->group == match.b->group || match.a->group->empty() || match.b->group->empty())
    return;
  const Rect box = compute_confident_box(match.a), other_box = compute_confident_box(match.b);
  if (iou(box, other_box) >= kMinGroupOverlap) merge_groups(match);
  // In a crowd, a large box often contains another object's fragment. kPartial reports fewer
  // fragments as truncated, so fewer are dropped. That caution is needless if `match.b` comes from
  // the full image, where no box is truncated.
  const EdgeCoverage coverage =
      match.b->tile->is_full_image ? EdgeCoverage::kFull : EdgeCoverage::kPartial;
  if (match.a->group != match.b->group && is_group_truncated(match.a, match.edge, coverage) &&
      intersect_rects(box, other_box).area() >= kMinGroupOverlap * box.area())
    match.a->group->clear();
}

}  // namespace

void group_fragments(std::vector<Tile>& tiles, bool is_class_agnostic) {
  FragmentMatches matches;
  // Tiles are in row-major order, so the inner loop stops at the first row below tile `a`.
  for (size_t a = 0; a < tiles.size(); ++a) {
    for (size_t b = a + 1; b < tiles.size() && tiles[b].rect.y1 < tiles[a].rect.y2; ++b)
      match_tiles(tiles[a], tiles[b], is_class_agnostic, matches);
  }
  // Step 1: merge duplicates.
  std::ranges::stable_sort(matches.duplicates, std::greater(), &FragmentMatch::priority);
  for (const FragmentMatch& match : matches.duplicates) merge_groups(match);
  // Step 2: merge groups that are truncated at facing edges, and then resolve remaining overlaps.
  std::ranges::stable_sort(matches.continuations, std::greater(), &FragmentMatch::priority);
  for (const FragmentMatch& match : matches.continuations) {
    if (is_group_truncated(match.a, match.edge, EdgeCoverage::kFull) &&
        is_group_truncated(match.b, get_opposite_edge(match.edge),
                           EdgeCoverage::kFullExcludingFullImage))
      merge_groups(match);
  }
  for (const FragmentMatch& match : matches.continuations) resolve_overlapping_groups(match);
}

}  // namespace nopad::detection::tile_merge
