// Convolutions, linear layers, and the weight transforms that rewrite rules emit for them. A ragged
// input is a batch of images of different sizes, and a dense input is an ordinary tensor.
#include <ATen/ops/pad.h>

#include <nopad/detection/graph/operators/activations.h>
#include <nopad/detection/graph/operators/convolution.h>
#include <nopad/detection/graph/operators/spatial.h>
#include <nopad/ops/layers/conv/dispatch.h>
#include <nopad/ops/layers/conv_transpose/conv_transpose.h>
#include <nopad/ops/runtime/per_image.h>

namespace nopad::detection {
namespace {

constexpr int64_t kMaxLinearFeatures = 1 << 18;

ops::ConvOptions parse_conv_options(const Node& node) {
  const ops::Window params = parse_sliding_window(node, Size{1, 1});
  return {params.stride, params.padding, params.dilation, node.get<int64_t>("groups", 1)};
}

Shape infer_conv_shape(const Node& node, Shapes inputs) {
  const Shape &input = inputs[0], &weight = inputs[1], &bias = inputs[2], &residual = inputs[3];
  check_rank("input", input, 4);
  check_constant("weight", weight, 4);
  get_fused_activation(node);  // Validates the attribute.
  const int64_t groups = parse_conv_options(node).groups, out_channels = weight.sizes[0];
  check_divisible("output channels", out_channels, "groups", groups);
  // The lower_linear pass turns a linear layer into a convolution on 1x1 images.
  const bool is_linear = input.type == Shape::kDense && input.spatial_size() == Size{1, 1};
  check_limit("the output channel count", out_channels,
              is_linear ? kMaxLinearFeatures : kMaxChannels);
  check_equal("input channels", input.channels(), weight.sizes[1] * groups);
  check_optional_weight("bias", bias, out_channels);
  if (residual.type != Shape::kAbsent) {
    check_rank("residual", residual, 4);
    check_equal("residual channels", residual.channels(), out_channels);
    TORCH_CHECK_VALUE(residual.type == input.type,
                      "input and residual must both be ragged or both be dense, got ", input,
                      " and ", residual);
  }
  return infer_sliding_window_output_shape(input, out_channels,
                                           parse_sliding_window(node, weight.spatial_size()));
}

Kernel make_conv_kernel(const Node& node) {
  return [attributes = ConvAttributes(node)](Values inputs) {
    std::optional<ImageBatch> residual;
    if (inputs[3].tensor.defined()) residual = inputs[3].to_image_batch();
    const ImageBatch output =
        convolve(inputs[0].to_image_batch(), inputs[1].tensor, inputs[2].optional_tensor(),
                 attributes.options, attributes.make_epilogue(residual),
                 {.is_linear = attributes.is_linear});
    if (residual) attributes.check_residual_layout(output.layout(), residual->layout());
    return inputs[0].with_image_batch(output);
  };
}

/// Only 16-bit dtypes on the CPU use this kernel, since a Layer implements all other convolutions.
Kernel prepack_conv(const Node& node, Values constants) {
  return [kernel = make_conv_kernel(node), bias = constants[2],
          weight = Value(constants[1].tensor.contiguous(at::MemoryFormat::ChannelsLast))](
             Values inputs) { return kernel({inputs[0], weight, bias, inputs[3]}); };
}

struct ConvTranspose {
  explicit ConvTranspose(const Node& node)
      : options(parse_conv_options(node)), output_padding(node.get("output_padding", Size{0, 0})) {}

  Size compute_output_size(Size size, c10::IntArrayRef weight_sizes) const {
    const auto compute_output_length = [&](int64_t Size::* axis, int64_t kernel_size) {
      return (size.*axis - 1) * options.stride.*axis - 2 * options.padding.*axis +
             options.dilation.*axis * (kernel_size - 1) + output_padding.*axis + 1;
    };
    return {compute_output_length(&Size::height, weight_sizes.at(2)),
            compute_output_length(&Size::width, weight_sizes.at(3))};
  }

  Value operator()(Values inputs) const {
    const at::Tensor& weight = inputs[1].tensor;
    return apply_nchw_function(
        inputs[0], weight.size(1) * options.groups,
        [&](Size size) { return compute_output_size(size, weight.sizes()); },
        [&](const at::Tensor& images) {
          return convolve_dense(images, weight, inputs[2].optional_tensor(), options,
                                output_padding);
        });
  }

  static Shape infer_shape(const Node& node, Shapes inputs) {
    const Shape &input = inputs[0], &weight = inputs[1], &bias = inputs[2];
    const ConvTranspose op(node);
    check_rank("input", input, 4);
    check_constant("weight", weight, 4);
    check_size_range("stride", op.options.stride, 1, kMaxUpscaleFactor);
    check_sliding_window_limits(parse_sliding_window(node, weight.spatial_size()));
    check_size_range("output_padding", op.output_padding, 0, kMaxKernelSize);
    check_equal("input channels", input.channels(), weight.sizes[0]);
    check_divisible("input channels", input.channels(), "groups", op.options.groups);
    const int64_t out_channels = weight.sizes[1] * op.options.groups;
    check_limit("the output channel count", out_channels, kMaxChannels);
    check_optional_weight("bias", bias, out_channels);
    const Size output_size = op.compute_output_size(input.spatial_size(), weight.sizes);
    return make_nchw_shape_like(input, out_channels, output_size);
  }

  /// ATen's summation order depends on the thread count, so CPU inference uses nopad's kernel.
  static Kernel prepack(const Node& node, Values constants) {
    const ConvTranspose op(node);
    const Value &weight = constants[1], &bias = constants[2];
    Kernel fallback = [op, weight, bias](Values inputs) { return op({inputs[0], weight, bias}); };
    if (!use_cpu_kernels(weight.tensor)) return fallback;
    PackedTransposedConv packed_conv(weight.tensor, bias.optional_tensor(), op.options);
    return [=, packed_conv = std::move(packed_conv)](Values inputs) {
      if (inputs[0].tensor.numel() == 0) return fallback(inputs);
      const ImageBatch input = inputs[0].to_image_batch();
      const auto output_size = [&](Size size) {
        return op.compute_output_size(size, weight.tensor.sizes());
      };
      return inputs[0].with_image_batch(
          packed_conv(input, map_image_sizes(input.layout(), output_size)));
    };
  }

  ops::ConvOptions options;
  Size output_padding;
};

/// The feature dimension is dimension 1 of a ragged input, and the last dimension otherwise.
Shape infer_linear_shape(const Node& /*node*/, Shapes inputs) {
  const Shape &input = inputs[0], &weight = inputs[1], &bias = inputs[2];
  check_constant("weight", weight, 2);
  const int64_t dim = input.type == Shape::kRagged ? 1 : input.rank() - 1;
  TORCH_CHECK_VALUE(dim >= (input.is_batched() ? 1 : 0),
                    "input must have a feature dimension, got ", input);
  check_limit("out_features", weight.sizes[0], kMaxLinearFeatures);
  check_equal("in_features", input.sizes[dim], weight.sizes[1]);
  check_optional_weight("bias", bias, weight.sizes[0]);
  Shape output = input;
  output.sizes[dim] = weight.sizes[0];
  return output;
}

Kernel make_linear_kernel(const Node& /*node*/) {
  return [](Values inputs) -> Value {
    const Value& input = inputs[0];
    const at::Tensor& weight = inputs[1].tensor;
    const std::optional<at::Tensor> bias = inputs[2].optional_tensor();
    if (!input.layout || weight.dim() != 2)
      return input.with_tensor(apply_linear(input.tensor, weight, bias));
    return convolve(input.to_image_batch(), weight.unsqueeze(2).unsqueeze(3), bias, {}, {});
  };
}

/// A transposed convolution that upsamples by exactly `stride` equals a convolution with one set of
/// output channels per sub-pixel position. "subpixel_weight" converts the [in, out, k, k] weight to
/// [stride^2 * out, in, kernel_size, kernel_size], after zero-padding it by `weight_padding`.
struct SubpixelGeometry {
  SubpixelGeometry(const Node& node, int64_t transposed_kernel_size)
      : stride(node.get<int64_t>("stride")) {
    check_range("stride", stride, 1, std::min(transposed_kernel_size, kMaxUpscaleFactor));
    const int64_t padding = (transposed_kernel_size - stride) / 2;
    const int64_t kernel_radius = (padding + stride - 1) / stride;
    weight_padding = kernel_radius * stride - padding;
    kernel_size = 2 * kernel_radius + 1;
  }

  int64_t stride, weight_padding, kernel_size;
};

Shape infer_subpixel_weight_shape(const Node& node, Shapes inputs) {
  const Shape& weight = inputs[0];
  check_rank("weight", weight, 4);
  const auto [stride, weight_padding, kernel_size] = SubpixelGeometry(node, weight.sizes[2]);
  return {weight.type,
          {stride * stride * weight.sizes[1], weight.sizes[0], kernel_size, kernel_size}};
}

Kernel make_subpixel_weight_kernel(const Node& node) {
  return [node](Values inputs) -> Value {
    const at::Tensor& weight = inputs[0].tensor;
    const auto [stride, weight_padding, kernel_size] = SubpixelGeometry(node, weight.size(2));
    // Per axis, output[i][k] = padded_weight[i + stride * (kernel_size - 1 - k)] for sub-pixel i.
    return at::pad(weight, {weight_padding, weight_padding, weight_padding, weight_padding})
        .reshape({weight.size(0), weight.size(1), kernel_size, stride, kernel_size, stride})
        .flip({2, 4})
        .permute({3, 5, 1, 0, 2, 4})
        .flatten(0, 2);
  };
}

/// Converts [C] scales to the weight of a grouped 1x1 convolution that scales each channel.
Shape infer_diagonal_weight_shape(const Node& node, Shapes inputs) {
  check_constant("scales", inputs[0], 1);
  const int64_t channels = inputs[0].sizes[0], groups = node.get<int64_t>("groups");
  check_divisible("channels", channels, "groups", groups);
  return {Shape::kConstant, {channels, channels / groups, 1, 1}};
}

Kernel make_diagonal_weight_kernel(const Node& node) {
  return [groups = node.get<int64_t>("groups")](Values inputs) -> Value {
    const at::Tensor& scales = inputs[0].tensor;
    return scales.reshape({groups, -1}).diag_embed().reshape({scales.size(0), -1, 1, 1});
  };
}

}  // namespace

ConvAttributes::ConvAttributes(const Node& node)
    : options(parse_conv_options(node)),
      activation(get_fused_activation(node)),
      residual_after_activation(node.get("residual_after_activation", false)),
      accepts_any_residual_size(node.get("resize_residual", false)),
      upsamples_residual_2x(node.get("upsample_residual_2x", false)),
      is_linear(node.get("is_linear", false)) {}

void ConvAttributes::check_residual_layout(const Layout& output, const Layout& residual) const {
  check_equal("the residual's image count", residual.size(), output.size());
  if (accepts_any_residual_size) return;
  check_same_layout(output, upsamples_residual_2x ? scale_layout(residual, 2) : residual);
}

std::vector<OpDef> define_convolution_operators() {
  return {{"conv2d", 2, 4, infer_conv_shape, make_conv_kernel, OpTrait::kNone, prepack_conv},
          {"conv_transpose2d", 2, 3, ConvTranspose::infer_shape, construct_kernel<ConvTranspose>,
           OpTrait::kNone, ConvTranspose::prepack},
          {"linear", 2, 3, infer_linear_shape, make_linear_kernel},
          {"subpixel_weight", 1, 1, infer_subpixel_weight_shape, make_subpixel_weight_kernel},
          {"diagonal_weight", 1, 1, infer_diagonal_weight_shape, make_diagonal_weight_kernel}};
}

}  // namespace nopad::detection
