#include <ATen/ops/full.h>
#include <c10/util/env.h>

#include <bit>
#include <charconv>
#include <cmath>
#include <set>

#include <nopad/detection/graph/executor/lowering.h>
#include <nopad/detection/graph/operators/activations.h>
#include <nopad/ops/layers/sliding_window/self_check.h>
#include <nopad/ops/runtime/task_kernel.h>

namespace nopad::detection {
namespace {

std::optional<int64_t> read_forced_band_rows() {
  const std::optional<std::string> text = c10::utils::get_env("NOPAD_BAND_ROWS");
  if (!text || text->empty()) return {};
  uint16_t rows = 0;
  const char* text_end = text->data() + text->size();
  const auto [end, error] = std::from_chars(text->data(), text_end, rows);
  TORCH_CHECK_VALUE(error == std::errc() && end == text_end,
                    "NOPAD_BAND_ROWS must be an integer from 0 to 65535, got ", *text);
  return rows;
}

std::optional<ElementwiseOp> parse_elementwise_op(const Node& node) {
  using enum ElementwiseOp::Type;
  const auto make_unary = [](ElementwiseOp::Type type, double alpha = 0, double beta = 0) {
    return ElementwiseOp{type, Activation::kNone, static_cast<float>(alpha),
                         static_cast<float>(beta)};
  };
  if (node.op == "add" && node.get("alpha", 1.0) == 1) return ElementwiseOp{kAdd};
  if (node.op == "sub" && node.get("alpha", 1.0) == 1) return ElementwiseOp{kSubtract};
  if (node.op == "mul") return ElementwiseOp{kMultiply};
  if (node.op == "div") return ElementwiseOp{kDivide};
  if (node.op == "sigmoid") return ElementwiseOp{kSigmoid};
  if (node.op == "hardsigmoid") return ElementwiseOp{kHardsigmoid};
  if (node.op == "leaky_relu") return make_unary(kLeakyRelu, node.get("negative_slope", 0.01));
  if (node.op == "clamp")
    return make_unary(kClamp, node.get("min", -HUGE_VAL), node.get("max", HUGE_VAL));
  if (const std::optional<std::string> name = get_fusable_activation_name(node))
    return ElementwiseOp{kActivation, parse_activation(*name)};
  return {};
}

/// Returns the factor of a nearest-neighbor upsampling by a power of two, or 0 for any other node.
/// For other factors, ATen's rounding can select other pixels than integer division does.
int64_t parse_upsampling_factor(const Node& node) {
  if (node.op != "interpolate" || node.get<std::string>("mode") != "nearest" ||
      node.input(1) != kNoValue || node.attributes.contains("size")) {
    return 0;
  }
  const auto [scale_y, scale_x] = node.get<std::array<double, 2>>("scale_factor");
  const auto factor = static_cast<uint32_t>(scale_y);
  return scale_y == factor && scale_x == factor && std::has_single_bit(factor) ? factor : 0;
}

}  // namespace

Lowering::Lowering(const Graph& graph, Shapes shapes, ConstantFolder& constants,
                   const at::TensorOptions& options, std::optional<int64_t> max_image_pixels)
    : graph_(&graph),
      shapes_(shapes),
      constants_(&constants),
      dtype_(options.dtype().toScalarType()),
      device_(options.device()),
      uses_gpu_kernels_(device_.is_cuda() || get_cpu_backend() == Backend::kCuda),
      uses_cpu_kernels_(device_.is_cpu() && dtype_ == at::kFloat && !uses_gpu_kernels_),
      convs_(graph, shapes, constants, options, uses_gpu_kernels_, max_image_pixels),
      forced_band_rows_(read_forced_band_rows()),
      is_folded_pad_(graph.nodes.size()),
      last_uses_(graph.nodes.size()) {
  if (uses_cpu_kernels_) find_folded_pads();
  for (const auto& [id, node] : std::views::enumerate(graph.nodes)) {
    for (const ValueId input : node.non_null_inputs())
      last_uses_[is_folded_pad_[input] ? get_node(input).inputs[0] : input] = id;
  }
  for (const Graph::Output& output : graph.outputs)
    last_uses_[output.value] = std::ssize(graph.nodes);
}

bool Lowering::is_pool_supported(ValueId id) const {
  const Node& node = get_node(id);
  if ((node.op != "max_pool2d" && node.op != "avg_pool2d") || !shapes_[id].is_batched())
    return false;
  const ops::Window window = parse_pool_params(node);
  if (window.dilation != Size{1, 1}) return false;
  if (node.op == "max_pool2d") return has_kernel(WindowOp::kMaxPool);
  return window.padding == Size{0, 0} && !node.attributes.contains("divisor_override") &&
         has_kernel(WindowOp::kAveragePool);
}

bool Lowering::has_kernel(WindowOp op) const {
  return uses_cpu_kernels_ || is_window_kernel_usable(op, device_, dtype_);
}

/// A padding node is folded if all its users treat pixels outside the image as its fill value.
void Lowering::find_folded_pads() {
  for (const auto& [id, node] : std::views::enumerate(graph_->nodes)) {
    for (const auto& [index, input] : std::views::enumerate(node.inputs)) {
      if (input == kNoValue || !is_folded_pad_[input]) continue;
      const std::optional<double> fill_value = parse_pad_fill_value(get_node(input));
      is_folded_pad_[input] =
          index == 0 &&
          ((node.op == "conv2d" && fill_value == 0) ||
           (node.op == "max_pool2d" && is_pool_supported(id) && fill_value == -HUGE_VAL));
    }
    is_folded_pad_[id] = shapes_[id].is_batched() &&
                         (node.op == "pad_same" ||
                          (node.op == "pad" && std::ranges::min(node.get<PadSizes>("pad")) >= 0));
  }
  for (const Graph::Output& output : graph_->outputs) is_folded_pad_[output.value] = false;
}

std::optional<Node> Lowering::get_folded_pad(ValueId id) const {
  return is_folded_pad_[id] ? std::optional(get_node(id)) : std::nullopt;
}

ValueId Lowering::get_unpadded_input(ValueId id) const {
  const ValueId input = get_node(id).inputs[0];
  return is_folded_pad_[input] ? get_node(input).inputs[0] : input;
}

Lowering::Handle Lowering::get_handle(ValueId id) {
  const auto [entry, is_new] = handles_.try_emplace(id);
  if (is_new) {
    inputs_.push_back(id);
    entry->second =
        builder_.add_input(id, id < std::ssize(shapes_) ? shapes_[id].channels() : 0, dtype_);
  }
  return entry->second;
}

void Lowering::add_layer(ValueId id, LayerPtr layer, const std::vector<ValueId>& inputs) {
  std::vector<Handle> handles;
  handles.reserve(inputs.size());
  for (const ValueId input : inputs) handles.push_back(get_handle(input));
  handles_[id] =
      builder_.add_layer(id, std::move(layer), std::move(handles), shapes_[id].channels(), dtype_);
}

void Lowering::add_preprocessing(ValueId id, ValueId sizes) {
  const int64_t channels = shapes_[id].channels();
  handles_[id] = builder_.add_layer(id, make_preprocess_layer(channels), {get_handle(sizes)},
                                    channels, dtype_, /*accepts_slice=*/false);
}

bool Lowering::try_add(ValueId id) {
  if ((!uses_cpu_kernels_ && !uses_gpu_kernels_) || shapes_[id].rank() != 4) return false;
  if (is_folded_pad_[id] || try_add_view(id)) return true;
  if (get_node(id).op == "conv2d") {
    add_conv(id);
    return true;
  }
  if (try_add_cascaded_pool(id) || try_add_spatial(id)) return true;
  return uses_cpu_kernels_ && (try_add_elementwise(id) || try_add_mean(id) ||
                               try_add_attention(id) || try_add_layer_norm(id));
}

bool Lowering::try_add_view(ValueId id) {
  const Node& node = get_node(id);
  if (shapes_[id].type != Shape::kRagged) return false;
  if (node.op == "narrow") {
    handles_[id] = builder_.add_slice(get_handle(node.inputs[0]), node.get<int64_t>("start"),
                                      shapes_[id].channels());
    return true;
  }
  if (node.op != "cat") return false;
  // On a GPU, each input that must be copied takes a launch, and ATen's `cat` takes one in all.
  const auto needs_copy = [&](ValueId input) {
    return !handles_.contains(input) || !builder_.can_place(handles_.at(input));
  };
  if (uses_gpu_kernels_ && std::ranges::count_if(node.inputs, needs_copy) > 1) return false;
  constexpr size_t kMaxInputs = 16;  // Each input may take a layer, with its own tables.
  if (node.inputs.size() > kMaxInputs) return false;
  std::vector<Handle> inputs;
  inputs.reserve(node.inputs.size());
  for (const ValueId input : node.inputs) inputs.push_back(get_handle(input));
  handles_[id] = builder_.add_cat(id, std::move(inputs));
  return true;
}

bool Lowering::try_add_elementwise(ValueId id) {
  const Node& node = get_node(id);
  const std::optional<ElementwiseOp> op = parse_elementwise_op(node);
  const Shape& output = shapes_[id];
  const int64_t channels = output.channels();
  if (channels > kMaxChannels) return false;  // A constant operand is expanded to all channels.
  const auto is_supported = [&](ValueId input) {
    const Shape& shape = shapes_[input];
    const bool has_one_pixel = shape.sizes == std::vector<int64_t>{1, channels, 1, 1};
    if (shape.is_batched())
      return shape == output || (shape.type == Shape::kDense && has_one_pixel);
    return has_one_pixel || count_elements(shape.sizes) == 1;
  };
  const auto has_output_shape = [&](ValueId input) { return shapes_[input] == output; };
  if (!op || !std::ranges::all_of(node.inputs, is_supported) ||
      std::ranges::none_of(node.inputs, has_output_shape)) {
    return false;
  }
  const std::vector<Value> constants = constants_->convert(id, constants_->take_inputs(id));
  std::vector<ElementwiseOperand> operands;
  std::vector<ValueId> inputs;
  for (const auto& [input, constant] : std::views::zip(node.inputs, constants)) {
    if (constant.tensor.defined()) {
      operands.push_back(
          {constant.tensor.to(at::kFloat).flatten().expand({channels}).contiguous()});
    } else {
      operands.push_back({.is_per_image = !has_output_shape(input)});
      inputs.push_back(input);
    }
  }
  add_layer(id, make_elementwise_layer(*op, channels, std::move(operands)), inputs);
  return true;
}

/// Spatial pyramid pooling applies windows of 5, 9 and 13 to one value. Each of those equals a
/// window of 5 on the previous one's result.
bool Lowering::try_add_cascaded_pool(ValueId id) {
  const Node& node = get_node(id);
  if (node.op != "max_pool2d" || !is_pool_supported(id) || is_folded_pad_[node.inputs[0]])
    return false;
  const auto make_centered_window = [](int64_t height_radius, int64_t width_radius) {
    return ops::Window{.kernel = {2 * height_radius + 1, 2 * width_radius + 1},
                       .padding = {height_radius, width_radius}};
  };
  const ops::Window window = parse_pool_params(node);
  const auto [height_radius, width_radius] = window.padding;
  if (window.stride != Size{1, 1} ||
      window.kernel != make_centered_window(height_radius, width_radius).kernel)
    return false;
  const auto [entry, is_first] = centered_pools_.try_emplace(node.inputs[0], id);
  const ValueId previous = std::exchange(entry->second, id);
  const Size covered = parse_pool_params(get_node(previous)).padding;
  if (is_first || covered.height > height_radius || covered.width > width_radius) return false;
  const ops::Window remainder =
      make_centered_window(height_radius - covered.height, width_radius - covered.width);
  add_layer(id, make_pool_layer(remainder, /*is_average=*/false, shapes_[id].channels(), {}),
            {previous});
  return true;
}

bool Lowering::try_add_spatial(ValueId id) {
  const Node& node = get_node(id);
  const int64_t channels = shapes_[id].channels();
  LayerPtr layer;
  if (is_pool_supported(id)) {
    layer = make_pool_layer(parse_pool_params(node), node.op == "avg_pool2d", channels,
                            get_folded_pad(node.inputs[0]));
  } else if (const int64_t factor = parse_upsampling_factor(node);
             factor > 0 && has_kernel(WindowOp::kUpsample)) {
    layer = make_upsample_layer(factor, channels);
  } else if ((node.op == "space_to_depth" && has_kernel(WindowOp::kSpaceToDepth)) ||
             (node.op == "depth_to_space" && has_kernel(WindowOp::kDepthToSpace))) {
    layer = make_pixel_shuffle_layer(PixelShuffleGeometry(node),
                                     std::min(channels, shapes_[node.inputs[0]].channels()));
  } else {
    return false;
  }
  add_layer(id, std::move(layer), {get_unpadded_input(id)});
  return true;
}

bool Lowering::try_add_mean(ValueId id) {
  const Node& node = get_node(id);
  if (node.op != "mean" || shapes_[node.inputs[0]].type != Shape::kRagged ||
      node.get<std::set<int64_t>>("dim") != std::set<int64_t>{2, 3}) {
    return false;
  }
  const int64_t channels = shapes_[id].channels();
  const Handle input = get_handle(node.inputs[0]);
  const Handle sums = builder_.add_layer(id, make_row_sum_layer(channels), {input}, channels,
                                         at::kDouble, /*accepts_slice=*/false);
  handles_[id] = builder_.add_layer(id, make_mean_layer(channels),
                                    {sums, builder_.add_slice(input, 0, 0)}, channels, dtype_);
  return true;
}

bool Lowering::try_add_attention(ValueId id) {
  const Node& node = get_node(id);
  if (node.op != "attention" || node.input(3) != kNoValue || node.get("groups", 1) != 1)
    return false;
  add_layer(id,
            make_attention_layer(node, shapes_[node.inputs[1]].channels(), shapes_[id].channels()),
            {node.inputs[0], node.inputs[1], node.inputs[2]});
  return true;
}

bool Lowering::try_add_layer_norm(ValueId id) {
  const Node& node = get_node(id);
  if (node.op != "layer_norm" || shapes_[id].type != Shape::kRagged ||
      shapes_[id].channels() > kMaxChannels)
    return false;
  const std::vector<Value> constants = constants_->convert(id, constants_->take_inputs(id));
  const auto get_parameter = [&](size_t index, float default_value) {
    const at::Tensor& tensor = constants[index].tensor;
    return tensor.defined() ? tensor.contiguous()
                            : at::full({shapes_[id].channels()}, default_value, at::kFloat);
  };
  add_layer(id,
            make_layer_norm_layer(get_parameter(1, 1), get_parameter(2, 0), node.get("eps", 0.0)),
            {node.inputs[0]});
  return true;
}

void Lowering::add_conv(ValueId id) {
  const Node& node = get_node(id);
  std::vector<ValueId> inputs{get_unpadded_input(id)};
  if (node.input(3) != kNoValue) inputs.push_back(node.input(3));
  add_layer(id, nullptr, inputs);
  convs_.add(builder_, id, handles_.at(inputs[0]), handles_.at(id), get_folded_pad(node.inputs[0]));
}

bool Lowering::is_full() const {
  constexpr size_t kMaxValues = 1024;  // The memory plan takes quadratic time.
  return builder_.size() >= kMaxValues;
}

std::optional<Lowering::Result> Lowering::finish(ValueId next) {
  if (builder_.size() == 0) return {};
  std::vector<ValueId> output_ids;
  std::vector<std::pair<Handle, bool>> outputs;
  for (const auto& [id, handle] : handles_) {
    if (std::ranges::contains(inputs_, id) || last_uses_[id] < next) continue;
    output_ids.push_back(id);
    outputs.emplace_back(handle, shapes_[id].type == Shape::kDense);
  }
  convs_.finish(builder_, outputs);
  Result result{builder_.build(outputs), std::exchange(inputs_, {}), std::move(output_ids)};
  result.subgraph.device = device_;
  result.subgraph.uses_cpu_kernels = uses_cpu_kernels_;
  result.subgraph.forced_band_rows = forced_band_rows_;
  builder_ = {};
  handles_.clear();
  centered_pools_.clear();
  return result;
}

}  // namespace nopad::detection
