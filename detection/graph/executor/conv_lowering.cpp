#include <nopad/detection/graph/executor/conv_lowering.h>
#include <nopad/detection/graph/operators/convolution.h>
#include <nopad/ops/layers/conv/gpu.h>
#include <nopad/ops/layers/sliding_window/self_check.h>

namespace nopad::detection {

ConvLowering::ConvLowering(const Graph& graph, Shapes shapes, ConstantFolder& constants,
                           const at::TensorOptions& options, bool uses_gpu_kernels,
                           std::optional<int64_t> max_image_pixels)
    : graph_(&graph),
      shapes_(shapes),
      constants_(&constants),
      options_(options),
      uses_gpu_kernels_(uses_gpu_kernels) {
  constexpr int64_t kDefaultImagePixels = 1 << 20;
  for (const auto& [node, shape] : std::views::zip(graph.nodes, shapes)) {
    if (node.op != "input" || shape.rank() != 4) continue;
    max_pixels_per_inferred_pixel_ = std::min(
        max_pixels_per_inferred_pixel_,
        1.0 * max_image_pixels.value_or(kDefaultImagePixels) / shape.spatial_size().pixels());
  }
}

void ConvLowering::add(SubgraphBuilder& builder, ValueId id, Handle input, Handle output,
                       std::optional<Node> pad) {
  Conv conv{id, input, output, std::move(pad), constants_->take_inputs(id)};
  if (uses_gpu_kernels_) return pending_gpu_convs_.push_back(std::move(conv));
  const ComputeType input_type = PackedConv::select_input_type(
      get_weight_shape(conv).sizes, ConvAttributes(get_node(conv)).options, get_preferences(conv));
  if (input_type == ComputeType::kExact) return set_cpu_layer(builder, conv, input, "", {});
  pending_cpu_convs_[{input, input_type}].push_back(std::move(conv));
}

void ConvLowering::finish(SubgraphBuilder& builder, SubgraphBuilder::Outputs outputs) {
  for (; !pending_cpu_convs_.empty(); pending_cpu_convs_.erase(pending_cpu_convs_.begin())) {
    const auto& [key, convs] = *pending_cpu_convs_.begin();
    set_quantized_layers(builder, key.second, convs);
  }
  if (pending_gpu_convs_.empty()) return;
  if (uses_bfloat16_activations()) {
    // A narrow last layer, such as a box head, reads float32, and so runs in the more exact TF32.
    auto float32_values = std::views::keys(outputs) | std::ranges::to<std::vector>();
    for (const Conv& conv : pending_gpu_convs_) {
      if (shapes_[conv.id].channels() < kMinLowPrecisionOutputChannels &&
          std::ranges::contains(std::views::keys(outputs), conv.output))
        float32_values.push_back(conv.input);
    }
    builder.set_internal_dtype(at::kBFloat16, float32_values);
  }
  for (const Conv& conv : std::exchange(pending_gpu_convs_, {}))
    with_error_context(get_node(conv).error_context(), [&] { set_gpu_layer(builder, conv); });
}

ConvPreferences ConvLowering::get_preferences(const Conv& conv) const {
  constexpr int64_t kMaxTinyPixels = 40, kMaxSmallPixels = 1700;
  const double pixels = shapes_[conv.id].spatial_size().pixels() * max_pixels_per_inferred_pixel_;
  ConvPreferences preferences{.precision = conv.constants.precision};
  if (pixels <= kMaxSmallPixels) preferences.map_size = MapSize::kSmall;
  if (pixels <= kMaxTinyPixels) preferences.map_size = MapSize::kTiny;
  return preferences;
}

void ConvLowering::set_cpu_layer(SubgraphBuilder& builder, const Conv& conv, Handle input,
                                 const std::string& format_key,
                                 const std::optional<QuantizedFormat>& format) {
  const Node& node = get_node(conv);
  const ConvPreferences preferences = get_preferences(conv);
  std::shared_ptr<const PackedConv>& packed = packed_convs_[c10::str(
      conv.constants.key, format_key, " size ", static_cast<int>(preferences.map_size))];
  if (!packed) {
    const std::vector<Value> values = constants_->convert(conv.id, conv.constants);
    packed = std::make_shared<const PackedConv>(values[1].tensor, values[2].optional_tensor(),
                                                ConvAttributes(node).options, preferences, format);
  }
  builder.set_layer(conv.output,
                    make_cpu_conv_layer(node, get_weight_shape(conv), packed, conv.pad), input);
}

void ConvLowering::set_quantized_layers(SubgraphBuilder& builder, ComputeType type,
                                        c10::ArrayRef<Conv> convs) {
  std::vector<at::Tensor> weights;
  std::string format_key;
  for (const Conv& conv : convs) {
    weights.push_back(conv.constants.values[1].tensor);
    format_key += c10::str(' ', get_node(conv).inputs[1]);
  }
  const QuantizedFormat format(type, weights);
  const Handle quantized =
      builder.insert_layer(make_quantize_layer(format), convs.front().input, convs.front().output,
                           format.get_record_words(), at::kInt);
  for (const Conv& conv : convs) {
    with_error_context(get_node(conv).error_context(),
                       [&] { set_cpu_layer(builder, conv, quantized, format_key, format); });
  }
}

/// bfloat16 has the range of float32, so unlike float16 it adds no overflow.
bool ConvLowering::uses_bfloat16_activations() const {
  return constants_->precision() != Precision::kExact && !is_cudnn_requested() &&
         is_window_kernel_usable(WindowOp::kConv, options_.device(), at::kBFloat16);
}

LayerPtr ConvLowering::make_gpu_layer(const Conv& conv, at::ScalarType input_dtype,
                                      at::ScalarType output_dtype) {
  const Node& node = get_node(conv);
  const ops::ConvOptions options = ConvAttributes(node).options;
  const Shape& weight_shape = get_weight_shape(conv);
  const std::vector<Value> values = constants_->convert(conv.id, conv.constants);
  const bool is_exact = conv.constants.precision == Precision::kExact;
  const std::optional<WindowOp> op = WindowKernel::find_conv_op(weight_shape.sizes, options);
  const bool would_use_tf32 = op == WindowOp::kConv && input_dtype == at::kFloat;
  if (op && !(is_exact && would_use_tf32) && !is_cudnn_requested() &&
      is_window_kernel_usable(*op, options_.device(), input_dtype)) {
    // The unconverted constants keep the bias in float32 in a 16-bit model.
    const std::vector<Value>& constants = conv.constants.values;
    return make_gpu_conv_layer(node, weight_shape,
                               {constants[1].tensor, constants[2].optional_tensor(), options,
                                options_.dtype(input_dtype)});
  }
  const bool is_wide = weight_shape.sizes[0] / options.groups >= kMinLowPrecisionOutputChannels;
  return make_cudnn_conv_layer(
      node, values[1].tensor, values[2].optional_tensor(),
      !is_exact && (is_wide || input_dtype == at::kBFloat16 || output_dtype == at::kBFloat16));
}

void ConvLowering::set_gpu_layer(SubgraphBuilder& builder, const Conv& conv) {
  const at::ScalarType input_dtype = builder.get_dtype(conv.input);
  const at::ScalarType output_dtype = builder.get_dtype(conv.output);
  LayerPtr& layer = gpu_layers_[c10::str(conv.constants.key, ' ', input_dtype, output_dtype)];
  if (!layer) layer = make_gpu_layer(conv, input_dtype, output_dtype);
  builder.set_layer(conv.output, layer, conv.input);
}

}  // namespace nopad::detection
