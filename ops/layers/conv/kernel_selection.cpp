#include <c10/util/Exception.h>

#include <algorithm>
#include <array>

#include <nopad/ops/layers/conv/kernel_selection.h>
#include <nopad/ops/runtime/device.h>

namespace nopad {
namespace {

bool is_winograd_faster(const ConvShape& shape, MapSize map_size) {
  const auto both_axes_equal = [](Dim2 pair, int64_t n) { return pair.y == n && pair.x == n; };
  const int64_t input_channels = shape.input_channels, output_channels = shape.output_channels;
  if (!both_axes_equal(shape.kernel, 3) || map_size == MapSize::kTiny) return false;
  // With fewer channels, the transforms cost more than they save.
  if (both_axes_equal(shape.stride, 1)) return std::min(input_channels, output_channels) >= 8;
  // At stride 2 the transformed weights are 9x larger, so many channels or few pixels make it
  // memory bound.
  return map_size == MapSize::kLarge && both_axes_equal(shape.stride, 2) &&
         both_axes_equal(shape.dilation, 1) && output_channels >= 32 && input_channels % 16 == 0 &&
         input_channels * output_channels <= 1 << 16;
}

/// Returns whether an integer GEMM saves more time on x86 than quantizing its input costs.
bool is_integer_gemm_faster(const ConvShape& shape, bool is_winograd, bool has_vnni) {
  const int64_t gemm_k = shape.input_channels * (is_winograd ? 1 : shape.kernel.y * shape.kernel.x);
  if (has_vnni) return gemm_k * shape.output_channels >= (is_winograd ? 32 * 64 : 64 * 64);
  // Without VNNI, integers are no faster than float32 on AVX-512, and about twice as fast on AVX2.
  if (select_backend(c10::kCPU) != Backend::kAvx2) return false;
  return is_winograd ? std::min(gemm_k, shape.output_channels) >= 64
                     : gemm_k * shape.output_channels >= 2048;
}

/// Selects the compute type with the fewest instructions. float32 Winograd needs as few as `sdot`
/// or `bfmmla` at stride 1, and nearly as few as float16 at stride 2. `smmla` needs half as many,
/// which outweighs the cost of quantization from 64 output channels up.
ComputeType select_arm_compute_type(const ConvShape& shape, bool is_winograd, bool allows_int8,
                                    CpuFeatures features) {
  const bool is_stride1_winograd = is_winograd && shape.stride.y == 1;
  if (allows_int8 && features.i8mm && (!is_stride1_winograd || shape.output_channels >= 64))
    return ComputeType::kInt8Mmla;
  if (is_stride1_winograd) return ComputeType::kExact;
  if (allows_int8 && features.dotprod) return ComputeType::kInt8Dot;
  if (features.bf16) return ComputeType::kBfloat16Mmla;
  return is_winograd ? ComputeType::kExact : ComputeType::kFloat16;
}

}  // namespace

Precision precision_named(std::string_view name) {
  if (name == "fast") return Precision::kFast;
  if (name == "int8") return Precision::kInt8;
  TORCH_CHECK_VALUE(name == "exact", "precision must be exact, fast or int8, got \"", name, "\"");
  return Precision::kExact;
}

bool prefers_quantized_input(const ConvShape& shape) {
  using enum ComputeType;
  // AMX and MMLA need their rows in a layout of their own. A 16-bit format gains too little from
  // its smaller activations to pay for writing them.
  constexpr std::array kInPlaceTypes{kInt8, kInt8Vnni, kInt8Dot};
  // Each kernel tap has its own scale, which costs more than it saves if the taps are short.
  constexpr int64_t kMinTapChannels = 128;
  return std::ranges::contains(kInPlaceTypes, shape.config.compute_type) &&
         (shape.kernel.y * shape.kernel.x == 1 || shape.input_channels >= kMinTapChannels);
}

ConvKernelConfig select_kernel_config(const ConvShape& shape, bool is_depthwise,
                                      const ConvPreferences& preferences) {
  const Precision precision = preferences.precision;
  if (is_depthwise) return {Algorithm::kDepthwise};
  const bool is_winograd = is_winograd_faster(shape, preferences.map_size);
  const Algorithm algorithm = is_winograd ? Algorithm::kWinograd : Algorithm::kDirect;
  const int64_t weights_per_filter = shape.kernel.y * shape.kernel.x * shape.input_channels;
  if (precision == Precision::kExact || weights_per_filter < 32 ||
      shape.output_channels < kMinLowPrecisionOutputChannels) {
    return {algorithm};
  }

  const CpuFeatures features =
      preferences.cpu_features ? *preferences.cpu_features : get_cpu_features();
  const bool is_strided = shape.stride.y > 1;
  // A network's first layer takes small differences of large pixel values, which int8 would lose.
  const bool allows_int8 = precision == Precision::kInt8 && shape.input_channels >= 16;
  if (features.fp16) {  // every Arm CPU with dotprod, bf16 or i8mm also has fp16
    const ComputeType type = select_arm_compute_type(shape, is_winograd, allows_int8, features);
    return {type == ComputeType::kExact ? algorithm : Algorithm::kDirect, type};
  }
  // int16 Winograd needs half the instructions of direct int8 at stride 1, but no fewer at
  // stride 2.
  if (allows_int8 && (!is_winograd || is_strided) &&
      is_integer_gemm_faster(shape, /*is_winograd=*/false, features.vnni)) {
    if (features.amx) return {Algorithm::kDirect, ComputeType::kInt8Amx};
    return {Algorithm::kDirect, features.vnni ? ComputeType::kInt8Vnni : ComputeType::kInt8};
  }
  // At stride 1, int16 Winograd is as fast as AMX and more accurate.
  const bool supports_int16 = !is_winograd || shape.input_channels % 16 == 0;
  if (features.amx && (!is_winograd || is_strided || !supports_int16))
    return {Algorithm::kDirect, ComputeType::kBfloat16Amx};
  if (!supports_int16 || !is_integer_gemm_faster(shape, is_winograd, features.vnni))
    return {algorithm};
  return {algorithm, features.vnni ? ComputeType::kInt16Vnni : ComputeType::kInt16};
}

}  // namespace nopad
