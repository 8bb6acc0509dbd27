#pragma once

#include <nopad/ops/runtime/scalar.h>

namespace nopad {

/// One box if V is a scalar type, or one box per lane if V is a SIMD vector.
template <typename V>
struct Box {
  V x1, y1, x2, y2;

  NOPAD_INLINE V area() const { return (x2 - x1) * (y2 - y1); }
};

/// Returns the intersection over union, which is 0 or NaN for an empty, inverted or non-finite box.
/// The operations are in torchvision's order, so threshold comparisons give the same result.
template <typename V>
NOPAD_INLINE V iou(const Box<V>& a, const Box<V>& b) {
  const V width = math::max(V{}, math::min(a.x2, b.x2) - math::max(a.x1, b.x1));
  const V height = math::max(V{}, math::min(a.y2, b.y2) - math::max(a.y1, b.y1));
  const V intersection = width * height;
  return intersection / (a.area() + b.area() - intersection);
}

}  // namespace nopad
