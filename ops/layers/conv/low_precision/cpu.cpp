// Entry points of the 16-bit and 8-bit convolution kernels.
#include <nopad/ops/layers/conv/kernels.h>
#include <nopad/ops/runtime/kernel.h>

#if defined(__AVX2__) || defined(__aarch64__)
#include <nopad/ops/layers/conv/low_precision/direct.h>
#ifdef __aarch64__
#include <nopad/ops/layers/conv/low_precision/neon_dot.h>
#include <nopad/ops/layers/conv/low_precision/neon_mmla.h>
#else
#include <nopad/ops/layers/conv/low_precision/avx_int8.h>
#include <nopad/ops/layers/conv/low_precision/winograd.h>
#endif
#ifdef __AVX512F__
#include <nopad/ops/layers/conv/low_precision/amx.h>
#include <nopad/ops/layers/conv/low_precision/amx_int8.h>
#endif

namespace nopad {
namespace {

/// Calls `body.operator()<Gemm>()` with the direct convolution's GEMM for `compute_type`.
template <typename Body>
void dispatch_gemm(ComputeType compute_type, const Body& body) {
  switch (compute_type) {
#ifdef __aarch64__
    case ComputeType::kFloat16:
      return body.template operator()<SimdGemm<Float16Format>>();
    case ComputeType::kBfloat16Mmla:
      return body.template operator()<SimdGemm<Bfloat16MmlaFormat>>();
    case ComputeType::kInt8Dot:
      return body.template operator()<SimdGemm<DotFormat>>();
    default:
      return body.template operator()<SimdGemm<Int8MmlaFormat>>();
#else
#ifdef __AVX512F__
    case ComputeType::kBfloat16Amx:
      return body.template operator()<AmxBfloat16Gemm>();
    case ComputeType::kInt8Amx:
      return body.template operator()<AmxInt8Gemm>();
#else
    case ComputeType::kInt16:
      return body.template operator()<SimdGemm<Int16Format<false>>>();
    case ComputeType::kInt8:
      return body.template operator()<SimdGemm<Int8Avx2Format>>();
#endif
    case ComputeType::kInt8Vnni:
      return body.template operator()<SimdGemm<Int8VnniFormat>>();
    default:
      return body.template operator()<SimdGemm<Int16Format<true>>>();
#endif
  }
}

void run(const LowPrecision<PackWeight<float>>& args, Workspace& workspace) {
  dispatch_gemm(args.shape.config.compute_type, [&]<typename Gemm>() {
    pack_quantized_weight<typename Gemm::Format>(args, workspace);
  });
}

void run(const QuantizePixels& args) {
  dispatch_gemm(args.compute_type, [&]<typename Gemm>() {
    if constexpr (Gemm::kReadsInPlace) quantize_pixels<typename Gemm::Format>(args);
  });
}

void run(const LowPrecision<Convolve<float>>& args) {
  const ConvShape& shape = args.plan.shape;
#ifdef __AVX2__
  if (shape.uses_winograd()) {
    return dispatch_stride(shape, [&](auto stride) {
#ifndef __AVX512F__
      if (shape.config.compute_type == ComputeType::kInt16)
        return convolve_in_blocks<WinogradConv<Int16WinogradGemm<false, stride>, stride, float>>(
            args);
#endif
      convolve_in_blocks<WinogradConv<Int16WinogradGemm<true, stride>, stride, float>>(args);
    });
  }
#endif
  dispatch_gemm(shape.config.compute_type,
                [&]<typename Gemm>() { convolve_in_blocks<LowPrecisionDirectConv<Gemm>>(args); });
}

}  // namespace

NOPAD_KERNEL(LowPrecision<PackWeight<float>>)
NOPAD_TASK_KERNEL(LowPrecision<Convolve<float>>)
NOPAD_TASK_KERNEL(QuantizePixels)

}  // namespace nopad
#endif
