// Differentiable layers on ragged batches, equal to torch's dense layers applied to each image.
#pragma once

#include <optional>
#include <string_view>

#include <nopad/nested/image_batch.h>

namespace nopad::ops {

struct ConvOptions {
  Size stride{1, 1};
  Size padding{0, 0};
  Size dilation{1, 1};
  int64_t groups = 1;
};

/// Operations fused into the convolution's output store.
struct ConvFusion {
  /// The residual, added before `relu`. A smaller `addend` is upsampled as in `upsample_add`.
  std::optional<ImageBatch> addend;
  bool relu = false;
};

/// `weight` is [output channels, input channels / groups, kernel height, kernel width].
ImageBatch conv2d(const ImageBatch& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias = {}, const ConvOptions& options = {},
                  const ConvFusion& fusion = {});

/// The geometry of a sliding window, as in pooling.
struct Window {
  Size kernel{1, 1};
  Size stride{1, 1};
  Size padding{0, 0};
  Size dilation{1, 1};
  bool ceil_mode = false;
};

ImageBatch max_pool2d(const ImageBatch& input, const Window& window);

ImageBatch avg_pool2d(const ImageBatch& input, const Window& window, bool count_include_pad = true,
                      std::optional<int64_t> divisor_override = {});

/// `mode` is "nearest", "nearest-exact", "bilinear" or "bicubic".
ImageBatch resize(const ImageBatch& input, const Layout& output, std::string_view mode = "nearest",
                  bool align_corners = false);

/// Returns `fine` plus `coarse` resized to it by nearest neighbor: the top-down step of an FPN.
ImageBatch upsample_add(const ImageBatch& fine, const ImageBatch& coarse);

}  // namespace nopad::ops
