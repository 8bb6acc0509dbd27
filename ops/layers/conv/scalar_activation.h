// The convolution's activations on one value, for host and device code.
#pragma once

#include <cmath>

#include <nopad/ops/layers/conv/kernels.h>

namespace nopad {

NOPAD_INLINE float scalar_exp(float x) { return expf(x); }
NOPAD_INLINE double scalar_exp(double x) { return exp(x); }
NOPAD_INLINE float scalar_erf(float x) { return erff(x); }
NOPAD_INLINE double scalar_erf(double x) { return erf(x); }

/// Every activation propagates NaN.
template <typename T>
NOPAD_INLINE T apply_activation(T x, Activation activation) {
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return math::max<T>(x, 0);
    case Activation::kRelu6:
      return math::clamp<T>(x, 0, 6);
    case Activation::kHardswish:
      return x * math::clamp<T>(x + 3, 0, 6) * (T{1} / 6);
    case Activation::kSilu:
      return x / (1 + scalar_exp(-x));
    case Activation::kGelu:
      return x * T{0.5} * (1 + scalar_erf(x * static_cast<T>(0.70710678118654752)));
  }
  return x;
}

}  // namespace nopad
