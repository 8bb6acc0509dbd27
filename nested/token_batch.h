// Shapes: N images, T tokens in the batch.
#pragma once

#include <iosfwd>

#include <nopad/nested/segment_batch.h>

namespace nopad {

/// The tokens of N images in one [T, channels, ...] tensor.
class TokenBatch : public SegmentBatch {
 public:
  TokenBatch(at::Tensor values, std::vector<int64_t> offsets);

  /// Copies one [tokens, ...] tensor per image.
  static TokenBatch from_list(at::TensorList tokens);
  /// Copies the first `counts[i]` tokens of image i from `padded` [N, tokens, ...].
  static TokenBatch from_padded(const at::Tensor& padded, c10::IntArrayRef counts);
  static TokenBatch cat(c10::ArrayRef<TokenBatch> batches);

  /// Returns the images at `indices`: a view if they are consecutive, otherwise a copy.
  TokenBatch select(c10::IntArrayRef indices) const;
  TokenBatch with_values(at::Tensor values) const { return {std::move(values), offsets()}; }
};

std::ostream& operator<<(std::ostream& out, const TokenBatch& batch);

}  // namespace nopad
