// Shapes: N images, K boxes in the batch. A box is (x1, y1, x2, y2).
#pragma once

#include <iosfwd>

#include <nopad/nested/segment_batch.h>

namespace nopad {

/// The boxes of N images in one [K, 4] tensor. Any dtype but float64 is converted to float32.
class BoxBatch : public SegmentBatch {
 public:
  BoxBatch(const at::Tensor& values, std::vector<int64_t> offsets);

  /// Copies one [boxes, 4] tensor per image. An empty 1-D tensor means that an image has no boxes.
  static BoxBatch from_list(at::TensorList boxes);
  /// Copies the first `counts[i]` boxes of image i from `padded` [N, boxes, 4].
  static BoxBatch from_padded(const at::Tensor& padded, c10::IntArrayRef counts);
  static BoxBatch cat(c10::ArrayRef<BoxBatch> batches);

  /// Returns the images at `indices`: a view if they are consecutive, otherwise a copy.
  BoxBatch select(c10::IntArrayRef indices) const;
  BoxBatch with_values(const at::Tensor& values) const { return {values, offsets()}; }
  BoxBatch to(at::TensorOptions options, bool non_blocking = false) const;
  BoxBatch pin_memory() const { return with_values(values().pin_memory()); }
};

/// Returns the dtype of boxes for features of `dtype`: float64 for float64, otherwise float32.
inline at::ScalarType box_dtype(at::ScalarType dtype) {
  return dtype == at::kDouble ? at::kDouble : at::kFloat;
}

std::ostream& operator<<(std::ostream& out, const BoxBatch& batch);

}  // namespace nopad
