#pragma once

#include <cstdint>
#include <string_view>

namespace nopad {

/// The operand precision of convolutions and linear layers. Feature maps always stay float32.
enum class Precision : uint8_t {
  kExact,  ///< The dtype of the weights, with no quantization.
  /// The processor's fastest compute type whose error does not exceed that of bfloat16.
  kFast,
  /// Dynamic int8 quantization (no calibration) in layers where it is faster; otherwise kFast.
  kInt8
};

/// Parses "exact", "fast" or "int8". Any other name throws a c10::ValueError.
Precision precision_named(std::string_view name);

}  // namespace nopad
