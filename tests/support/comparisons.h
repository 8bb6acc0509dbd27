#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/randn.h>

#include <nopad/nested/image_batch.h>

namespace nopad {

inline double compute_relative_error(const at::Tensor& actual, const at::Tensor& expected) {
  return actual.to(at::kDouble).sub(expected).norm().div(expected.norm()).item<double>();
}

inline ImageBatch make_random_features(const Layout& layout, int64_t channels) {
  return {at::randn({layout.pixels(), channels}), layout};
}

/// Applies `layer` to each image as a float64 [1, C, H, W] tensor, and returns the packed values.
template <typename Layer>
at::Tensor apply_per_image(const ImageBatch& batch, const Layer& layer) {
  std::vector<at::Tensor> results;
  results.reserve(batch.size());
  for (int64_t i = 0; i < batch.size(); ++i)
    results.push_back(layer(batch[i].to(at::kDouble).unsqueeze(0)).squeeze(0));
  return ImageBatch::from_list(results).values();
}

}  // namespace nopad
