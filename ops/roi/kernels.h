// The arguments of the kernels that the ROI operators share. V is a scalar or a SIMD vector.
#pragma once

#include <nopad/ops/roi/geometry.h>

namespace nopad {

/// A quantized value q represents (q - zero_point) * scale.
struct RoiQuantization {
  float scale = 1;
  float zero_point = 0;

  template <typename V>
  NOPAD_INLINE V dequantize(V quantized) const {
    return (quantized - zero_point) * scale;
  }

  /// Rounds half to even, then adds the zero point, then saturates to the range of T.
  template <typename T, typename V>
  NOPAD_INLINE V quantize(V value) const {
    constexpr float kMin = std::is_signed_v<T> ? -128 : 0;
    // Floats near 1.5 * 2^23 are integers, so (x + kMagic) - kMagic rounds x to an integer.
    constexpr float kMagic = 12582912;
    const V rounded = (value / scale + kMagic) - kMagic;
    return math::clamp(rounded + zero_point, V{} + kMin, V{} + (kMin + 255));
  }
};

/// Writes each bin's weighted mean.
template <typename Sampler, typename T>
struct RoiMeanForward {
  Rois<T> rois;
  Sampler sampler;
  T* output;
  RoiQuantization input_quantization{}, output_quantization{};  // used only if T is an integer

  template <typename V>
  NOPAD_INLINE V convert_input(V value) const {
    if constexpr (std::is_integral_v<T>) return input_quantization.dequantize(value);
    return value;
  }

  template <typename V>
  NOPAD_INLINE V compute_mean(V sum, OpMath<T> divisor) const {
    // Integers need a true division: sum * (1 / divisor) could round an exact .5 the wrong way.
    if constexpr (std::is_integral_v<T>) return output_quantization.quantize<T>(sum / divisor);
    return sum * (1 / divisor);
  }
};

/// Writes grad_input to `rois.features`. Each pixel gathers from the boxes that overlap it, in
/// order and without atomics, so the result is bitwise deterministic.
template <typename Sampler, typename T>
struct RoiBackward {
  Rois<T> rois;
  Sampler sampler;
  const T* grad_output;
  const Bits<OpMath<T>>* argmax;  // for max pooling, the pixel of each maximum; otherwise null
};

}  // namespace nopad
