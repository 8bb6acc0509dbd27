// Tiled detection in large images. docs/tiles.md describes the method.
#pragma once

#include <c10/util/FunctionRef.h>

#include <nopad/detection/stages/detection_batch.h>

namespace nopad::detection {

/// A rectangle in an image, in pixels.
struct TileRect {
  int64_t y, x;
  Size size;
};

/// Returns the full image and, if that is larger than `tile_size`, its tiles in row-major order.
/// Tiles overlap by a quarter of `tile_size`. Their size is `tile_size` if `use_full_size`, and
/// otherwise the smallest that covers the image with the same number of tiles.
std::vector<TileRect> compute_tile_rects(Size image, int64_t tile_size, bool use_full_size = false);

/// Merges the `detections` of each of `rects`, which are in its local coordinates, into one list in
/// image coordinates, by descending score. With `is_class_agnostic`, different classes merge too.
std::vector<Detection> merge_tile_detections(const std::vector<TileRect>& rects,
                                             std::vector<std::vector<Detection>> detections,
                                             int64_t tile_size, bool is_class_agnostic = false);

struct TiledDetections {
  std::vector<std::vector<Detection>> per_image;
  /// Any tile's result. `to_tensors` takes the shapes of the masks and keypoints from it.
  Detections shape_template;

  std::vector<Detections> to_tensors(const Layout& image_sizes, c10::Device device,
                                     bool compact_masks) const;
};

/// Resizes each of `crops` to its size in `resized`, and returns detections with `box_masks`.
using DetectCrops = c10::function_ref<std::vector<Detections>(c10::ArrayRef<ops::SourceImage> crops,
                                                              const Layout& resized)>;

/// Returns each image's `max_detections` highest-scoring detections. `transform.tile_size` must be
/// positive.
TiledDetections detect_in_tiles(c10::ArrayRef<ops::SourceImage> images,
                                const TransformConfig& transform, DetectCrops detect_crops,
                                int64_t max_detections = INT64_MAX, bool is_class_agnostic = false);

}  // namespace nopad::detection
