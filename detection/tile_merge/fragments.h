// Types for merging the detections of overlapping tiles. docs/tiles.md numbers the steps:
//   1, 2  grouping.cpp    groups the fragments of each object
//   3     merge.cpp       drops false positives at boundaries, and runs all steps
//   4, 5  stitching.cpp   reduces each group to one detection
// A "boundary" is an edge of a tile that is not an edge of the image.
#pragma once

#include <algorithm>
#include <array>

#include <nopad/detection/detections.h>
#include <nopad/ops/runtime/box.h>

namespace nopad::detection::tile_merge {

using Rect = Box<float>;

enum Edge : uint8_t { kLeft, kTop, kRight, kBottom };
inline constexpr std::array kEdges{kLeft, kTop, kRight, kBottom};

/// Returns the next edge clockwise.
inline Edge get_next_edge(Edge edge) { return kEdges[(edge + 1) % kEdges.size()]; }
inline Edge get_opposite_edge(Edge edge) { return get_next_edge(get_next_edge(edge)); }

/// Returns the coordinate of `edge`, negated for the left and the top, so that it grows outward.
inline float get_signed_edge_coordinate(const Rect& rect, Edge edge) {
  return std::array{-rect.x1, -rect.y1, rect.x2, rect.y2}[edge];
}

/// Returns the width of `rect` for the left and right edges, and otherwise its height.
inline float get_axis_length(const Rect& rect, Edge edge) {
  return get_signed_edge_coordinate(rect, edge) +
         get_signed_edge_coordinate(rect, get_opposite_edge(edge));
}

inline Rect enclose_rects(const Rect& a, const Rect& b) {
  return {std::min(a.x1, b.x1), std::min(a.y1, b.y1), std::max(a.x2, b.x2), std::max(a.y2, b.y2)};
}

/// Returns whether `score` is less than half of `reference`.
inline bool is_low_confidence(float score, float reference) { return 2 * score < reference; }

struct Tile;
struct Fragment;
/// The fragments of one object. A group is empty once it has been merged into another, or dropped.
using Group = std::vector<Fragment*>;

/// One tile's detection, in image coordinates. It may cover only a part of its object.
struct Fragment : Detection {
  const Tile* tile;
  Group* group;
  bool is_inside_other_tile = false;  // whether another tile `contains` this box

  Rect box() const { return {x1, y1, x2, y2}; }
  /// Returns whether this box ends close enough to its tile's boundary to have been cut off there.
  bool ends_near_boundary(Edge edge) const;
  /// Returns whether this box ends near its tile's boundary at `edge`, and `other` crosses it.
  bool is_extended_by(const Fragment& other, Edge edge) const;
};

/// A tile, or the full image, with its detections.
struct Tile {
  Rect rect, image_rect;  // the bounds of the tile and of the full image
  float margin_pixels;    // a box within this many pixels of a boundary counts as touching it
  bool is_full_image;
  std::vector<Fragment> fragments{};

  /// Returns whether `edge` of this tile is a boundary, and `box` is within `distance` of it.
  bool is_near_boundary(const Rect& box, Edge edge, float distance) const;
  /// Returns whether `box` is inside this tile, and touches none of its boundaries.
  bool contains(const Rect& box) const;
};

/// How much of a fragment's box edge another tile must contain to show that it is not truncated.
enum class EdgeCoverage : uint8_t {
  kPartial,                // any length of the edge
  kFull,                   // the entire edge
  kFullExcludingFullImage  // like kFull, but ignores the full image, whose boxes are imprecise
};

/// Returns whether `fragment` ends near its tile's boundary at `edge`, and no member of `group` has
/// a tile that extends beyond that boundary with the required `coverage`.
bool is_truncated(const Fragment& fragment, Edge edge, const Group& group, EdgeCoverage coverage);

/// Returns the members of `group` with at least half of its top score, by descending score. With
/// `keep_continuations`, a lower score is kept too if its box extends a truncated member.
Group select_confident_members(Group group, bool keep_continuations = false);

Rect compute_group_box(const Group& group);

/// Steps 1 and 2: merges the groups of fragments that belong to the same object.
void group_fragments(std::vector<Tile>& tiles, bool is_class_agnostic);
/// Step 3: returns whether every member touches a boundary and is fully inside another tile.
bool is_boundary_false_positive(const Group& group);
/// Steps 4 and 5: returns the best fragment that shows the entire object, or else their union.
Detection merge_group_to_detection(const Group& group);

}  // namespace nopad::detection::tile_merge
