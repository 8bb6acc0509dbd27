// Builds a Graph, and evaluates each new node with ATen in float64 on each image separately.
#pragma once

#include <ATen/ops/cat.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/scalar_tensor.h>

#include <cmath>

#include <nopad/detection/graph/checked_graph.h>

namespace nopad::detection {

/// A value of the graph, with its expected result.
struct Feature {
  ValueId id;
  std::vector<at::Tensor> images;  // float64 [1, C, H, W]; a constant has one entry for all images
  /// The operators that changed the image sizes since the input. Features with equal keys have
  /// equal sizes for any input.
  std::string size_key{};

  int64_t channels() const { return images.front().size(1); }

  /// Returns `images` as float64 [pixels, C].
  at::Tensor pack_values() const {
    std::vector<at::Tensor> rows;
    rows.reserve(images.size());
    for (const at::Tensor& image : images) rows.push_back(image[0].flatten(1).t());
    return at::cat(rows);
  }
};

struct ConvSpec {
  int64_t channels;
  Size kernel{1, 1};
  int64_t stride = 1, dilation = 1, groups = 1;
  std::optional<Size> padding{};  // By default, an odd kernel outputs ceil(size / stride) pixels.
};

class ReferenceGraph {
 public:
  using ReferenceFunction = c10::function_ref<at::Tensor(at::TensorList)>;

  const Graph& graph() const { return graph_; }
  const Weights& weights() const { return weights_; }
  const std::vector<Feature>& outputs() const { return outputs_; }
  int64_t conv_count() const { return conv_count_; }

  Feature add_input(const ImageBatch& batch) {
    Feature input{graph_.add({"input", {}, {{"index", 0}}}), {}};
    for (const at::Tensor& image : batch.unbind())
      input.images.push_back(image.to(at::kDouble).unsqueeze(0).contiguous());
    return input;
  }

  void add_output(const Feature& feature) {
    graph_.outputs.push_back({std::to_string(outputs_.size()), feature.id});
    outputs_.push_back(feature);
  }

  /// `weight` is float32.
  Feature add_weight(const at::Tensor& weight) {
    const std::string key = std::to_string(weights_.size());
    weights_[key] = weight;
    return {graph_.add({"weight", {}, {{"key", key}}}), {weight.to(at::kDouble)}};
  }

  Feature add_number(double value) {
    return {graph_.add({"number", {}, {{"value", value}}}),
            {at::scalar_tensor(value, at::kDouble)}};
  }

  /// Adds a node whose image sizes are the first input's, transformed by `size_change`.
  Feature add_node(const std::string& op, const std::vector<Feature>& inputs,
                   const nlohmann::json& attributes, ReferenceFunction reference,
                   const std::string& size_change = "") {
    Node node{op,
              {},
              attributes.is_null() ? nlohmann::json::object() : attributes,
              c10::str("node", graph_.nodes.size())};
    size_t image_count = 0;
    for (const Feature& input : inputs) {
      node.inputs.push_back(input.id);
      image_count = std::max(image_count, input.images.size());
    }
    Feature output{graph_.add(std::move(node)), {}, inputs.front().size_key + size_change};
    if (output.size_key.ends_with("*2/2")) output.size_key.resize(output.size_key.size() - 4);
    for (size_t image = 0; image < image_count; ++image) {
      std::vector<at::Tensor> operands;
      operands.reserve(inputs.size());
      for (const Feature& input : inputs)
        operands.push_back(input.images[input.images.size() == 1 ? 0 : image]);
      output.images.push_back(reference(operands));
    }
    return output;
  }

  /// Returns a `size_change` that no other node has.
  std::string make_unique_size_change() const { return c10::str('#', graph_.nodes.size()); }
  /// Returns the `size_change` to ceil(size / stride).
  static std::string format_stride(int64_t stride) {
    return stride == 1 ? "" : c10::str('/', stride);
  }

  /// The weights are scaled so that the output has a magnitude of about 1 at any depth.
  Feature add_conv(const Feature& input, const ConvSpec& spec) {
    ++conv_count_;
    const auto [height, width] = spec.kernel;
    const Size padding =
        spec.padding.value_or(Size{height / 2 * spec.dilation, width / 2 * spec.dilation});
    const int64_t group_channels = input.channels() / spec.groups;
    const double mean_square = input.pack_values().square().mean().item<double>() + 0.01;
    const Feature weight =
        add_weight(at::randn({spec.channels, group_channels, height, width})
                       .div(std::sqrt(mean_square * group_channels * spec.kernel.pixels())));
    const Feature bias = add_weight(at::randn({spec.channels}).mul(0.3));
    return add_node(
        "conv2d", {input, weight, bias},
        {{"stride", {spec.stride, spec.stride}},
         {"padding", {padding.height, padding.width}},
         {"dilation", {spec.dilation, spec.dilation}},
         {"groups", spec.groups}},
        [&](at::TensorList x) {
          return at::conv2d(x[0], x[1], x[2], spec.stride, {padding.height, padding.width},
                            spec.dilation, spec.groups);
        },
        spec.padding ? make_unique_size_change() : format_stride(spec.stride));
  }

 private:
  Graph graph_;
  Weights weights_;
  std::vector<Feature> outputs_;
  int64_t conv_count_ = 0;
};

}  // namespace nopad::detection
