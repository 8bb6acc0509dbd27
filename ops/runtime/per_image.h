// Helpers that the layers share: kernel selection, output sizes and the per-image ATen fallback.
#pragma once

#include <c10/util/FunctionRef.h>

#include <nopad/ops/layers.h>
#include <nopad/ops/runtime/scalar.h>

namespace nopad {

/// Calls `layer(image, index)` on a [1, C, H, W] channels-last view of each image, and concatenates
/// the results as [pixels, output_channels]. `output_layout` has their sizes.
at::Tensor map_images(const ImageBatch& input, const Layout& output_layout, int64_t output_channels,
                      c10::function_ref<at::Tensor(const at::Tensor&, int64_t)> layer);

/// Converts a dense [N, C, H, W] tensor to a batch, without a copy if it is channels-last.
ImageBatch from_dense(const at::Tensor& images);

/// Converts a batch whose images all have `size` to a dense [N, C, H, W] tensor.
at::Tensor to_dense(const ImageBatch& images, Size size);

/// Returns the size that all images share, or nothing if they differ or `layout` is empty.
std::optional<Size> find_common_size(const Layout& layout);

/// Returns the output layout of a convolution or pooling `window`. Errors name the operator `op`.
Layout infer_window_layout(const char* op, const Layout& input_layout, const ops::Window& window);

/// Returns whether all `operands` are CPU tensors outside autograd, autocast and tracing, so that a
/// kernel may write its result into a preallocated buffer.
bool is_cpu_inference(std::initializer_list<at::Tensor> operands);

/// Returns whether the CPU layer kernels support the device and dtype of `tensor`.
bool use_cpu_kernels(const at::Tensor& tensor);

/// Returns whether an operand is under forward-mode AD or `torch.func`, which need ATen's kernels.
bool is_under_func_transform(std::initializer_list<at::Tensor> operands);

/// Returns whether a layer runs the CUDA kernels, which process all images in one launch. The first
/// of `operands` is the layer's input.
bool use_cuda_kernels(std::initializer_list<at::Tensor> operands);

inline Dim2 to_dim2(Size size) { return {size.height, size.width}; }

inline std::array<int64_t, 2> to_int_array(Size size) { return {size.height, size.width}; }

/// Converts a (height, width) `pair` to a Size. Errors name the operator `op`.
Size parse_size(const char* op, c10::IntArrayRef pair);

}  // namespace nopad
