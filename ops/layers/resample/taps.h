// The 1-D filters of ATen's resizing, averaging and padding layers, and of ONNX's Resize.
#pragma once

#include <vector>

#include <nopad/ops/layers/resample/kernels.h>

namespace nopad {

/// Each filter takes up to kAxisParameterCount parameters per axis, listed above its group.
enum class Filter : uint8_t {
  // 1 / scale factor, or 0 to use the size ratio; align_corners; quantize_weights.
  kNearest,
  kNearestExact,
  kBilinear,
  kBicubic,
  kAntialiasBilinear,
  kAntialiasBicubic,
  // Kernel size; stride; padding; a divisor, kExcludePadding or kIncludePadding.
  kAverage,
  kAdaptiveAverage,
  // The top or left padding.
  kZeros,
  kReflect,
  kReplicate,
  kCircular,
  // Scale factor; OnnxCoordinates; OnnxRounding; cubic coefficient.
  kOnnxNearest,
  kOnnxLinear,
  kOnnxCubic,
};

/// Resize's `coordinate_transformation_mode` and `nearest_mode`.
enum class OnnxCoordinates : uint8_t { kHalfPixel, kPytorchHalfPixel, kAsymmetric, kAlignCorners };
enum class OnnxRounding : uint8_t { kPreferFloor, kPreferCeil, kFloor, kCeil };

inline constexpr int64_t kAxisParameterCount = 4;
/// Sentinel divisors of kAverage, for count_include_pad = false and true.
inline constexpr double kExcludePadding = 0, kIncludePadding = 0.5;

/// The tap list of each output index, in compressed sparse row form.
template <typename T>
struct TapLists {
  std::vector<int64_t> offsets{0};
  std::vector<Tap<T>> taps;

  /// Appends the lists of one axis or, if `is_transposed`, those of its backward pass.
  void append(Filter filter, const double* parameters, int64_t input_size, int64_t output_size,
              bool is_transposed);
};

}  // namespace nopad
