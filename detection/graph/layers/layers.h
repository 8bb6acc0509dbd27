// Constructs each type of Layer. All need float32 on the CPU, unless they say otherwise.
#pragma once

#include <memory>

#include <nopad/detection/graph/layers/layer.h>
#include <nopad/detection/graph/operators/spatial.h>
#include <nopad/ops/layers/conv/packed_conv.h>
#include <nopad/ops/layers/elementwise/kernels.h>
#include <nopad/ops/layers/sliding_window/sliding_window.h>

namespace nopad::detection {

using LayerPtr = std::shared_ptr<const Layer>;

// attention.cpp

/// The inputs are the query, key and value of an "attention" `node` without a mask or groups.
LayerPtr make_attention_layer(const Node& node, int64_t key_channels, int64_t value_channels);
/// `weight` and `bias` are contiguous [C] tensors.
LayerPtr make_layer_norm_layer(at::Tensor weight, at::Tensor bias, double eps);

// convolution.cpp. The inputs of a convolution are the feature map and an optional residual.

/// `pad` is a "pad" or "pad_same" node of zeros that precedes the conv2d `node`.
LayerPtr make_cpu_conv_layer(const Node& node, const Shape& weight_shape,
                             std::shared_ptr<const PackedConv> conv, std::optional<Node> pad);
/// Uses nopad's own kernel on a GPU.
LayerPtr make_gpu_conv_layer(const Node& node, const Shape& weight_shape, WindowKernel kernel);
/// Uses cuDNN or cuBLAS, in the dtype of `weight` unless `use_bf16`.
LayerPtr make_cudnn_conv_layer(const Node& node, const at::Tensor& weight,
                               const std::optional<at::Tensor>& bias, bool use_bf16);
LayerPtr make_quantize_layer(QuantizedFormat format);

// elementwise.cpp

/// An operand of an elementwise layer: a [C] `constant` if that is defined, or the next input.
struct ElementwiseOperand {
  at::Tensor constant{};
  bool is_per_image = false;  // whether the input has one pixel for each image
};

LayerPtr make_elementwise_layer(ElementwiseOp op, int64_t channels,
                                std::vector<ElementwiseOperand> operands);
/// It also runs on a GPU, in any dtype.
LayerPtr make_copy_layer(int64_t channels);
/// The first layer sums each row of its input in float64, and the second completes the mean of each
/// image. The second also takes the first one's input, for its sizes.
LayerPtr make_row_sum_layer(int64_t channels);
LayerPtr make_mean_layer(int64_t channels);

// spatial.cpp. All but the last also run on a GPU, in any dtype.

/// `pad` is a "pad" or "pad_same" node of -infinity that precedes a max pool.
LayerPtr make_pool_layer(const ops::Window& window, bool is_average, int64_t channels,
                         std::optional<Node> pad);
/// Repeats each pixel `factor` times along both axes.
LayerPtr make_upsample_layer(int64_t factor, int64_t channels);
/// `fine_channels` is the channel count at the higher resolution.
LayerPtr make_pixel_shuffle_layer(const PixelShuffleGeometry& shuffle, int64_t fine_channels);
/// Resizes and normalizes the program's images. Its input provides only the padded sizes.
LayerPtr make_preprocess_layer(int64_t channels);

}  // namespace nopad::detection
