// Shapes: N images, C channels, H x W pixels in one image, P pixels in the batch.
#pragma once

#include <ATen/core/Tensor.h>

#include <iosfwd>
#include <vector>

#include <nopad/nested/layout.h>

namespace nopad {

/// Images of different sizes, concatenated in one [P, C] tensor with pixels in row-major order.
/// Every method is differentiable.
class ImageBatch {
 public:
  ImageBatch(at::Tensor values, Layout layout);

  /// Copies [C, H, W] images. An empty list gives an empty float32 RGB batch.
  static ImageBatch from_list(at::TensorList images);
  /// Copies `padded[i, :, :height, :width]` for each size in `layout`. `padded` is [N, C, H, W].
  static ImageBatch from_padded(const at::Tensor& padded, const Layout& layout);
  static ImageBatch cat(c10::ArrayRef<ImageBatch> batches);

  const at::Tensor& values() const { return values_; }
  const Layout& layout() const { return layout_; }
  int64_t size() const { return layout_.size(); }
  int64_t channels() const { return values_.size(1); }

  /// Returns a [C, H, W] view of image `index`.
  at::Tensor operator[](int64_t index) const;
  std::vector<at::Tensor> unbind() const;
  /// Returns the images at `indices`: a view if they are consecutive, otherwise a copy.
  ImageBatch select(c10::IntArrayRef indices) const;

  /// Returns [N, C, maximum H, maximum W], with `fill` below and to the right of each image.
  at::Tensor to_padded(double fill = 0) const;
  ImageBatch with_values(at::Tensor values) const { return {std::move(values), layout_}; }
  ImageBatch to(at::TensorOptions options, bool non_blocking = false) const;
  ImageBatch pin_memory() const { return with_values(values_.pin_memory()); }

 private:
  at::Tensor values_;
  Layout layout_;
};

std::ostream& operator<<(std::ostream& out, const ImageBatch& batch);

}  // namespace nopad
