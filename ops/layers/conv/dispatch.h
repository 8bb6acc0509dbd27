// Selects how a convolution runs. Every backend applies the entire epilogue.
#pragma once

#include <nopad/ops/layers/conv/gpu.h>

namespace nopad {

enum class ConvBackend : uint8_t {
  kCpu,  // nopad's kernels, among which `select_kernel_config` chooses
  kGpu,  // cuDNN or cuBLAS on halo tiles
  kAten  // ATen on each image: for 16-bit dtypes and autocast on the CPU, and for `torch.func`
};

/// `operands` are the input, the weight, and any other tensors of the layer.
ConvBackend select_conv_backend(std::initializer_list<at::Tensor> operands,
                                const ops::ConvOptions& options);

/// Runs a differentiable convolution.
ImageBatch convolve(const ImageBatch& input, const at::Tensor& weight,
                    const std::optional<at::Tensor>& bias, const ops::ConvOptions& options,
                    const ConvEpilogue& epilogue, const GpuGemmOptions& gemm_options = {});

}  // namespace nopad
