// Convolution on a GPU through cuDNN or cuBLAS. See Note [Halo tiles] in halo_tiles/kernels.h.
#pragma once

#include <nopad/ops/layers/conv/geometry.h>

namespace nopad {

struct GpuGemmOptions {
  /// The layer is an nn.Linear run as a 1x1 convolution, so torch's matmul TF32 flag applies.
  bool is_linear = false;
  /// The weight is bfloat16. The float32 input is cast to match, and the output is float32.
  bool use_bf16 = false;
};

/// Like `at::convolution`, but it also follows at::NoTF32Guard. The convolution is transposed if
/// `output_padding` is set.
at::Tensor convolve_dense(const at::Tensor& input, const at::Tensor& weight,
                          const std::optional<at::Tensor>& bias, const ops::ConvOptions& options,
                          std::optional<Size> output_padding = {});

/// Like `at::linear`, but it also follows at::NoTF32Guard.
at::Tensor apply_linear(const at::Tensor& input, const at::Tensor& weight,
                        const std::optional<at::Tensor>& bias);

/// Returns whether NOPAD_GPU_CONV is set, which selects cuDNN for all convolutions.
bool is_cudnn_requested();

/// Calls `convolve_dense` for each image, or once if all images have one size, as ROI features do.
ImageBatch convolve_per_image(const ImageBatch& input, const Layout& output_layout,
                              const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                              const ops::ConvOptions& options);

/// Does not validate its arguments. It writes to `output`, which may be a channel slice, if that is
/// defined. Otherwise it is differentiable if `scatter_halo_tiles` is.
ImageBatch convolve_on_gpu(const ImageBatch& input, const Layout& output_layout,
                           const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                           const ops::ConvOptions& options, const ConvEpilogue& epilogue,
                           const GpuGemmOptions& gemm_options, at::Tensor output = {});

}  // namespace nopad
