#pragma once

#include <nopad/detection/graph/executor/conv_lowering.h>

namespace nopad::detection {

/// Converts consecutive nodes of an inference graph to the layers of a subgraph. The nodes must be
/// visited in execution order.
class Lowering {
 public:
  /// A subgraph, with the graph's values that it reads and those that later nodes read.
  struct Result {
    Subgraph subgraph;
    std::vector<ValueId> inputs, outputs;
  };

  /// `max_image_pixels` is the largest input that the graph is expected to get, if that is known.
  Lowering(const Graph& graph, Shapes shapes, ConstantFolder& constants,
           const at::TensorOptions& options, std::optional<int64_t> max_image_pixels);

  bool uses_cpu_kernels() const { return uses_cpu_kernels_; }

  /// Makes the current subgraph compute the "input" node `id` from the call's images. The value
  /// `sizes` must have their padded layout, and no channels.
  void add_preprocessing(ValueId id, ValueId sizes);

  /// Adds node `id` to the current subgraph. Returns false if no layer implements it.
  bool try_add(ValueId id);

  /// Returns whether the current subgraph is as large as the planner should get it.
  bool is_full() const;

  /// Ends the current subgraph before node `next`. Returns nothing if it is empty.
  std::optional<Result> finish(ValueId next);

 private:
  using Handle = SubgraphBuilder::Handle;

  const Node& get_node(ValueId id) const { return graph_->nodes[id]; }
  /// Returns the handle of a value, which becomes an input unless the subgraph computes it.
  Handle get_handle(ValueId id);
  void add_layer(ValueId id, LayerPtr layer, const std::vector<ValueId>& inputs);

  /// Returns the padding node that the consumers of `id` apply themselves, if `id` is one.
  std::optional<Node> get_folded_pad(ValueId id) const;
  /// Returns the first input of node `id`, or the input of a folded padding node there.
  ValueId get_unpadded_input(ValueId id) const;
  void find_folded_pads();
  bool is_pool_supported(ValueId id) const;
  bool has_kernel(WindowOp op) const;

  bool try_add_view(ValueId id);
  bool try_add_elementwise(ValueId id);
  bool try_add_cascaded_pool(ValueId id);
  bool try_add_spatial(ValueId id);
  bool try_add_mean(ValueId id);
  bool try_add_attention(ValueId id);
  bool try_add_layer_norm(ValueId id);
  void add_conv(ValueId id);

  const Graph* graph_;
  Shapes shapes_;
  ConstantFolder* constants_;
  at::ScalarType dtype_;
  c10::Device device_;
  bool uses_gpu_kernels_, uses_cpu_kernels_;
  ConvLowering convs_;
  std::optional<int64_t> forced_band_rows_;
  std::vector<bool> is_folded_pad_;
  std::vector<ValueId> last_uses_;  // An output's last use is the node count.

  // The state of the current subgraph.
  SubgraphBuilder builder_;
  std::map<ValueId, Handle> handles_;
  std::vector<ValueId> inputs_;
  std::map<ValueId, ValueId> centered_pools_;  // each value's latest max pool that keeps its size
};

}  // namespace nopad::detection
