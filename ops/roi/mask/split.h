#pragma once

#include <ranges>

#include <nopad/nested/box_batch.h>
#include <nopad/nested/layout.h>

namespace nopad {

/// Splits the flat tensor `masks` into one [boxes, 1, H, W] view per image.
inline std::vector<at::Tensor> split_masks(const at::Tensor& masks, const BoxBatch& boxes,
                                           const Layout& images) {
  std::vector<at::Tensor> views;
  int64_t offset = 0;
  for (const auto& [count, size] : std::views::zip(boxes.counts(), images.sizes())) {
    views.push_back(
        masks.narrow(0, offset, count * size.pixels()).view({count, 1, size.height, size.width}));
    offset += views.back().numel();
  }
  return views;
}

}  // namespace nopad
