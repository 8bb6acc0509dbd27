#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace nopad {

/// The base of BoxBatch and TokenBatch. Image i has the boxes or tokens in rows [offsets[i],
/// offsets[i + 1]) of `values`. The offsets are on the host. Every method is differentiable.
class SegmentBatch {
 public:
  const at::Tensor& values() const { return values_; }
  const std::vector<int64_t>& offsets() const { return offsets_; }
  std::vector<int64_t> counts() const;
  int64_t size() const { return static_cast<int64_t>(offsets_.size()) - 1; }

  /// Returns a view of the rows of image `index`.
  at::Tensor operator[](int64_t index) const;
  std::vector<at::Tensor> unbind() const { return values_.split_with_sizes(counts()); }
  /// Returns [N, maximum row count, ...], with `fill` after the rows of each image.
  at::Tensor to_padded(double fill = 0) const;

 protected:
  SegmentBatch(at::Tensor values, std::vector<int64_t> offsets)
      : values_(std::move(values)), offsets_(std::move(offsets)) {}

 private:
  at::Tensor values_;
  std::vector<int64_t> offsets_;
};

}  // namespace nopad
