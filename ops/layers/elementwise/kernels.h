// Task kernels that process runs of float32 pixels, for inference. See Note [Task kernels].
#pragma once

#include <nopad/ops/layers/conv/kernels.h>

namespace nopad {

struct ElementwiseOp {
  /// The types up to kDivide are binary. The others use `alpha` and `beta` as described.
  enum Type : uint8_t {
    kAdd,
    kSubtract,
    kMultiply,
    kDivide,
    kActivation,  // applies `activation`; with kNone, it copies
    kClamp,       // to [alpha, beta]
    kLeakyRelu,   // with the slope alpha
    kSigmoid,
    kHardsigmoid
  };

  Type type = kActivation;
  Activation activation = Activation::kNone;
  float alpha = 0, beta = 0;
};

/// An operand with a stride of 0 is the same for all pixels.
struct Elementwise {
  ElementwiseOp op;
  int64_t pixel_count, channels;
  StridedRows<const float> first, second;
  StridedRows<float> output;
};

/// Sets `sums`, [channels], to the sum of the pixels. See Note [Long sums].
struct SumPixels {
  int64_t pixel_count, channels;
  StridedRows<const float> input;
  double* sums;
};

}  // namespace nopad
