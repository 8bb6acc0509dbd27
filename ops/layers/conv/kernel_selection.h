#pragma once

#include <optional>

#include <nopad/ops/layers/conv/kernels.h>
#include <nopad/ops/precision.h>
#include <nopad/ops/runtime/cpu_features.h>

namespace nopad {

/// Layers with fewer outputs, such as box heads, would lose much accuracy and gain no speed.
inline constexpr int64_t kMinLowPrecisionOutputChannels = 24;

/// How many pixels a layer is expected to get. The fewer, the more its weights' bytes cost.
enum class MapSize : uint8_t { kTiny, kSmall, kLarge };

/// What the selection of a kernel depends on, besides the layer's shape.
struct ConvPreferences {
  Precision precision = Precision::kExact;
  std::optional<CpuFeatures> cpu_features{};  // overrides the detected features, for tests
  MapSize map_size = MapSize::kLarge;
};

/// Selects the algorithm and compute type. The result never depends on the batch or image sizes.
ConvKernelConfig select_kernel_config(const ConvShape& shape, bool is_depthwise,
                                      const ConvPreferences& preferences = {});

/// Returns whether a layer with the selected `shape.config` should read quantized activations.
bool prefers_quantized_input(const ConvShape& shape);

}  // namespace nopad
