#pragma once

#include <cmath>

#include <nopad/detection/graph/constant_folder.h>
#include <nopad/detection/graph/executor/subgraph_builder.h>

namespace nopad::detection {

/// Selects the kernels of a graph's convolutions, and packs their weights. A convolution waits for
/// the end of its subgraph if the format of its input is not known before.
class ConvLowering {
 public:
  using Handle = SubgraphBuilder::Handle;

  ConvLowering(const Graph& graph, Shapes shapes, ConstantFolder& constants,
               const at::TensorOptions& options, bool uses_gpu_kernels,
               std::optional<int64_t> max_image_pixels);

  /// Sets the layer of `output` to the conv2d node `id`, now or in `finish`. `pad` is a folded
  /// padding node before it.
  void add(SubgraphBuilder& builder, ValueId id, Handle input, Handle output,
           std::optional<Node> pad);

  /// Chooses the formats of the subgraph's values, and sets the remaining layers.
  void finish(SubgraphBuilder& builder, SubgraphBuilder::Outputs outputs);

 private:
  struct Conv {
    ValueId id;
    Handle input, output;
    std::optional<Node> pad;
    ConstantFolder::Inputs constants;
  };

  const Node& get_node(const Conv& conv) const { return graph_->nodes[conv.id]; }
  const Shape& get_weight_shape(const Conv& conv) const {
    return shapes_[get_node(conv).inputs[1]];
  }
  ConvPreferences get_preferences(const Conv& conv) const;

  void set_cpu_layer(SubgraphBuilder& builder, const Conv& conv, Handle input,
                     const std::string& format_key, const std::optional<QuantizedFormat>& format);
  /// Inserts one layer that quantizes the common input of `convs`.
  void set_quantized_layers(SubgraphBuilder& builder, ComputeType type, c10::ArrayRef<Conv> convs);

  bool uses_bfloat16_activations() const;
  LayerPtr make_gpu_layer(const Conv& conv, at::ScalarType input_dtype,
                          at::ScalarType output_dtype);
  void set_gpu_layer(SubgraphBuilder& builder, const Conv& conv);

  const Graph* graph_;
  Shapes shapes_;
  ConstantFolder* constants_;
  at::TensorOptions options_;
  bool uses_gpu_kernels_;
  double max_pixels_per_inferred_pixel_ = HUGE_VAL;
  // These two let several calls of one module share its packed weights.
  std::map<std::string, std::shared_ptr<const PackedConv>> packed_convs_;
  std::map<std::string, LayerPtr> gpu_layers_;

  /// The current subgraph's CPU convolutions that read each value in each low-precision format.
  std::map<std::pair<Handle, ComputeType>, std::vector<Conv>> pending_cpu_convs_;
  std::vector<Conv> pending_gpu_convs_;
};

}  // namespace nopad::detection
