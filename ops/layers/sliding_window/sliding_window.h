// The tensor interface of the kernels in Note [Sliding windows on a GPU]. Not differentiable.
#pragma once

#include <nopad/ops/layers/conv/geometry.h>
#include <nopad/ops/layers/sliding_window/kernels.h>

namespace nopad {

GpuCapabilities query_gpu_capabilities(c10::Device device);

/// A layer that is one CUDA kernel. Its operands are float32, float16 or bfloat16.
class WindowKernel {
 public:
  /// A pooling layer, an upsampling or a pixel shuffle.
  WindowKernel(WindowOp op, const ops::Window& window) : op_(op), window_(window) {}

  /// A convolution, for which `find_conv_op` must have a result. It packs `weight` and `bias`, and
  /// copies them to the device of `input_options`.
  WindowKernel(const at::Tensor& weight, const std::optional<at::Tensor>& bias,
               const ops::ConvOptions& options, const at::TensorOptions& input_options);

  /// Returns the kernel that computes such a convolution, if there is one.
  static std::optional<WindowOp> find_conv_op(c10::IntArrayRef weight_shape,
                                              const ops::ConvOptions& options);

  /// Writes `output`, which may be a channel slice, and must have the layer's output sizes. Only a
  /// convolution has an `epilogue`. `tile_index` overrides the choice among kGemmTiles.
  void run(const ImageBatch& input, const ImageBatch& output, const ConvEpilogue& epilogue = {},
           std::optional<int> tile_index = {}) const;

 private:
  int select_tile(int64_t pixel_count) const;

  WindowOp op_;
  ops::Window window_;
  std::optional<at::Tensor> weight_, bias_;
  int multiprocessor_count_ = 1;
};

}  // namespace nopad
