// The run-time values of a graph, and their static shapes.
#pragma once

#include <array>
#include <iosfwd>
#include <optional>

#include <nopad/nested/image_batch.h>

namespace nopad::detection {

inline constexpr std::array kSpatialAxes{&Size::height, &Size::width};

/// The inferred shape of a value, for a batch of one image or one ROI.
struct Shape {
  /// kAbsent is an omitted input, kConstant depends only on weights, kDense is an [N, ...] tensor,
  /// and kRagged has a separate H and W per image. Broadcasting yields the greater of two types.
  enum Type : uint8_t { kAbsent, kConstant, kDense, kRagged };

  Type type = kAbsent;
  std::vector<int64_t> sizes{};  // Dense and ragged values start with a batch dimension of 1.

  int64_t rank() const { return std::ssize(sizes); }
  int64_t channels() const { return sizes.at(1); }
  Size spatial_size() const { return {sizes.at(2), sizes.at(3)}; }
  bool is_batched() const { return type == kDense || type == kRagged; }
  bool operator==(const Shape&) const = default;

  static Shape make_nchw(Type type, int64_t channels, Size size) {
    return {type, {1, channels, size.height, size.width}};
  }
};

std::ostream& operator<<(std::ostream& out, const Shape& shape);

/// Either a ragged batch, which is a [pixels, C] `tensor` with a `layout` of image sizes, or a
/// dense `tensor` with no `layout`. The `tensor` of an omitted input is undefined.
struct Value {
  at::Tensor tensor;
  std::optional<Layout> layout{};

  Value() = default;
  Value(at::Tensor dense) : tensor(std::move(dense)) {}
  Value(const ImageBatch& batch) : tensor(batch.values()), layout(batch.layout()) {}

  std::optional<at::Tensor> optional_tensor() const;
  /// Throws if this value is dense.
  const Layout& ragged_layout() const;
  /// Returns the shape of the first image or ROI.
  Shape first_sample_shape() const;
  /// Returns `new_tensor` with this value's layout, if any.
  Value with_tensor(at::Tensor new_tensor) const;

  /// Converts a dense [N, C, H, W] to N images, and any other [N, C, ...] to N images of width 1.
  ImageBatch to_image_batch() const;
  /// Inverts `to_image_batch` for a layer's `output`: the result is dense if this value is.
  Value with_image_batch(const ImageBatch& output) const;
};

}  // namespace nopad::detection
