#pragma once

#include <nopad/detection/graph/checked_graph.h>
#include <nopad/detection/graph/foreach_fusion.h>

namespace nopad {
struct ResizeJob;
class ResizedRows;
}  // namespace nopad

namespace nopad::detection {

class Executor;
class Lowering;

/// An optimized graph with its kernels. Any number of threads may call one Program concurrently.
class Program {
 public:
  /// Builds a differentiable program that receives the weights in each call. Only the shapes of
  /// `weights` are read here. `input_shapes` are for a batch of one image or one ROI.
  static Program for_training(const Graph& graph, std::vector<Shape> input_shapes,
                              const Weights& weights);

  /// Builds a program whose constants are folded and prepacked for the dtype and device of
  /// `options`. On the meta device, the graph is only validated. With `max_image_pixels`, the
  /// program must be called with a ResizeJob, and its kernels are chosen for images of that size.
  static Program for_inference(const Graph& graph, std::vector<Shape> input_shapes,
                               const Weights& weights, const at::TensorOptions& options,
                               Precision precision, std::optional<int64_t> max_image_pixels = {});

  /// `inputs` must contain at least one image or ROI, and `weights` are in the order of
  /// `weight_keys`. Each intermediate value is freed after its last use.
  std::vector<Value> operator()(std::vector<Value> inputs, at::TensorList weights = {}) const;

  /// Runs the program on the result of `images`. On the CPU, that result is computed a few rows at
  /// a time, as the first layers need them.
  std::vector<Value> run_on_images(const ResizeJob& images) const;

  const Graph& graph() const { return graph_; }
  const std::vector<Shape>& output_shapes() const { return output_shapes_; }
  const std::vector<std::string>& weight_keys() const { return weight_keys_; }

 private:
  /// Either a call of one node's `kernel`, which allocates its output, or a planned subgraph.
  struct Step {
    std::vector<ValueId> inputs, outputs;
    Kernel kernel{};
    std::shared_ptr<const Executor> executor{};
    std::vector<ValueId> values_to_free{};

    c10::SmallVector<Value, 4> gather_inputs(const std::vector<Value>& values) const;
  };

  explicit Program(const CheckedGraph& optimized);
  void add_kernel_step(ValueId id, Kernel kernel);
  void add_subgraph_step(Lowering& lowering, ValueId next);
  void compute_values_to_free();
  /// Returns the index of an extra value, which has the padded sizes of a ResizeJob.
  ValueId get_image_sizes_id() const { return std::ssize(graph_.nodes); }

  /// On CUDA, runs the at::_foreach_* calls. Returns which `values` were computed.
  std::vector<bool> run_foreach_groups(std::vector<Value>& values) const;
  void run_kernel_step(const Step& step, std::vector<Value>& values) const;
  std::vector<Value> run_steps(std::vector<Value> values, const ResizedRows* resized_images) const;

  Graph graph_;
  std::vector<Shape> shapes_, output_shapes_;
  std::vector<bool> has_side_effects_;
  std::vector<Step> steps_;
  std::vector<ForeachGroup> foreach_groups_;
  std::vector<std::pair<ValueId, int64_t>> input_node_indices_;  // (node id, index in `inputs`)
  std::vector<ValueId> weight_ids_;
  std::vector<std::string> weight_keys_;
  at::TensorOptions options_;
  bool preprocesses_rows_ = false;  // whether a layer computes the input from a ResizeJob
};

}  // namespace nopad::detection
