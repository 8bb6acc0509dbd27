#include <ATen/ops/empty.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <ranges>

#include <nopad/detection/graph/executor/executor.h>
#include <nopad/detection/graph/executor/lowering.h>
#include <nopad/detection/graph/passes/rewriter.h>
#include <nopad/detection/graph/program.h>
#include <nopad/ops/layers/preprocess/resized_rows.h>

namespace nopad::detection {

/// Eliminates dead code: only nodes that an output or a side effect depends on are kept.
Program::Program(const CheckedGraph& optimized) {
  const auto& [nodes, outputs] = optimized.graph();
  std::vector<bool> is_live(nodes.size());
  for (const Graph::Output& output : outputs) is_live[output.value] = true;
  for (const auto& [id, node] : std::views::enumerate(nodes) | std::views::reverse) {
    if (!is_live[id] && !optimized.has_side_effects(node)) continue;
    is_live[id] = true;
    for (const ValueId input : node.non_null_inputs()) is_live[input] = true;
  }
  std::vector<ValueId> new_ids(nodes.size());
  for (const auto& [id, node] : std::views::enumerate(nodes)) {
    if (!is_live[id]) continue;
    has_side_effects_.push_back(optimized.has_side_effects(node));
    shapes_.push_back(optimized.shape(id));
    new_ids[id] = graph_.add(node);
    for (ValueId& input : graph_.nodes.back().non_null_inputs()) input = new_ids[input];
    if (node.op == "input")
      input_node_indices_.emplace_back(new_ids[id], node.get<int64_t>("index"));
  }
  for (const auto& [name, id] : outputs) {
    TORCH_CHECK_VALUE(optimized.shape(id).is_batched(), "output \"", name,
                      "\" must depend on the input, got ", optimized.shape(id));
    graph_.outputs.push_back({name, new_ids[id]});
    output_shapes_.push_back(optimized.shape(id));
  }
}

Program Program::for_training(const Graph& graph, std::vector<Shape> input_shapes,
                              const Weights& weights) {
  Program program(optimize_graph(graph, std::move(input_shapes), weights));
  for (const auto& [id, node] : std::views::enumerate(program.graph_.nodes)) {
    if (node.op == "weight") {
      program.weight_ids_.push_back(id);
      program.weight_keys_.push_back(node.get<std::string>("key"));
    } else if (node.op != "input") {
      with_error_context(node.error_context(), [&] {
        program.add_kernel_step(id, find_operator(node.op).make_kernel(node));
      });
    }
  }
  program.foreach_groups_ =
      group_foreach_ops(program.graph_, program.shapes_, program.has_side_effects_);
  program.compute_values_to_free();
  return program;
}

Program Program::for_inference(const Graph& graph, std::vector<Shape> input_shapes,
                               const Weights& weights, const at::TensorOptions& options,
                               Precision precision, std::optional<int64_t> max_image_pixels) {
  Program program(optimize_graph(graph, std::move(input_shapes), weights));
  for (const auto& [node, has_side_effects] :
       std::views::zip(program.graph_.nodes, program.has_side_effects_)) {
    TORCH_CHECK_VALUE(!has_side_effects, node.error_context(),
                      ": an inference graph must not use random numbers, buffer updates or batch "
                      "statistics");
  }
  if (options.device().is_meta()) return program;
  ConstantFolder constants(program.graph_, weights, options, precision);
  Lowering lowering(program.graph_, program.shapes_, constants, options, max_image_pixels);
  program.options_ = options;
  program.preprocesses_rows_ = max_image_pixels && lowering.uses_cpu_kernels();
  for (const auto& [id, node] : std::views::enumerate(program.graph_.nodes)) {
    if (lowering.is_full()) program.add_subgraph_step(lowering, id);
    Kernel kernel;
    with_error_context(node.error_context(), [&] {
      if (node.op == "input") {
        if (program.preprocesses_rows_)
          lowering.add_preprocessing(id, program.get_image_sizes_id());
      } else if (!program.shapes_[id].is_batched()) {
        constants.evaluate_constant(id);
      } else if (!lowering.try_add(id)) {
        kernel = constants.make_kernel(id);
      }
    });
    if (!kernel) continue;
    program.add_subgraph_step(lowering, id);
    program.add_kernel_step(id, std::move(kernel));
  }
  program.add_subgraph_step(lowering, std::ssize(program.graph_.nodes));
  program.compute_values_to_free();
  return program;
}

void Program::add_kernel_step(ValueId id, Kernel kernel) {
  const Node& node = graph_.nodes[id];
  steps_.push_back({node.inputs, {id}, std::move(kernel)});
  steps_.back().inputs.resize(get_kernel_arity(node), kNoValue);
}

void Program::add_subgraph_step(Lowering& lowering, ValueId next) {
  if (std::optional<Lowering::Result> result = lowering.finish(next)) {
    steps_.push_back({.inputs = std::move(result->inputs),
                      .outputs = std::move(result->outputs),
                      .executor = std::make_shared<Executor>(std::move(result->subgraph))});
  }
}

void Program::compute_values_to_free() {
  std::vector<bool> is_used_later(get_image_sizes_id() + 1);
  for (const Graph::Output& output : graph_.outputs) is_used_later[output.value] = true;
  for (Step& step : std::views::reverse(steps_)) {
    for (const ValueId input : step.inputs) {
      if (input == kNoValue || is_used_later[input]) continue;
      is_used_later[input] = true;
      step.values_to_free.push_back(input);
    }
  }
}

std::vector<bool> Program::run_foreach_groups(std::vector<Value>& values) const {
  std::vector<bool> is_computed(values.size());
  if (weight_ids_.empty() || !values[weight_ids_[0]].tensor.is_cuda()) return is_computed;
  const auto get_node_id = [](const Step& step) { return step.outputs.front(); };
  for (const ForeachGroup& group : foreach_groups_) {
    const bool is_fused = try_run_foreach(graph_, group, values);
    for (const ValueId id : group) {
      is_computed[id] = true;
      if (!is_fused)
        run_kernel_step(*std::ranges::lower_bound(steps_, id, {}, get_node_id), values);
    }
  }
  return is_computed;
}

c10::SmallVector<Value, 4> Program::Step::gather_inputs(const std::vector<Value>& values) const {
  c10::SmallVector<Value, 4> arguments;
  for (const ValueId id : inputs) arguments.push_back(id == kNoValue ? Value() : values[id]);
  return arguments;
}

void Program::run_kernel_step(const Step& step, std::vector<Value>& values) const {
  const Node& node = graph_.nodes[step.outputs.front()];
  RECORD_USER_SCOPE(node.module);
  Profile* profile = Profile::active();
  const auto start = profile != nullptr ? Profile::Clock::now() : Profile::Clock::time_point();
  const auto inputs = step.gather_inputs(values);
  Value& output = values[step.outputs.front()];
  run_with_node_context(node, [&] { output = step.kernel(inputs); });
  if (profile != nullptr && find_operator(node.op).trait != OpTrait::kView)
    profile->record_kernel(node, shapes_, start, inputs, output);
}

std::vector<Value> Program::run_steps(std::vector<Value> values,
                                      const ResizedRows* resized_images) const {
  const ExecutionContext context{graph_, shapes_, resized_images, Profile::active()};
  const std::vector<bool> is_computed = run_foreach_groups(values);
  for (const Step& step : steps_) {
    if (step.executor) {
      std::vector<Value> outputs = step.executor->run(step.gather_inputs(values), context);
      for (auto [id, output] : std::views::zip(step.outputs, outputs))
        values[id] = std::move(output);
    } else if (!is_computed[step.outputs.front()]) {
      run_kernel_step(step, values);
    }
    for (const ValueId id : step.values_to_free) values[id] = {};
  }
  std::vector<Value> outputs;
  outputs.reserve(graph_.outputs.size());
  for (const Graph::Output& output : graph_.outputs) outputs.push_back(values[output.value]);
  return outputs;
}

std::vector<Value> Program::operator()(std::vector<Value> inputs, at::TensorList weights) const {
  TORCH_INTERNAL_ASSERT(!preprocesses_rows_);
  TORCH_CHECK(weights.size() == weight_ids_.size(), "expected ", weight_ids_.size(),
              " weights, got ", weights.size());
  std::vector<Value> values(get_image_sizes_id() + 1);
  for (const auto& [id, index] : input_node_indices_) values[id] = inputs.at(index);
  inputs.clear();
  for (const auto& [id, weight] : std::views::zip(weight_ids_, weights)) values[id] = weight;
  return run_steps(std::move(values), nullptr);
}

std::vector<Value> Program::run_on_images(const ResizeJob& images) const {
  if (!preprocesses_rows_) return (*this)({run_resize_job(images, options_)});
  std::vector<Value> values(get_image_sizes_id() + 1);
  values.back() = ImageBatch(at::empty({images.padded.pixels(), 0}, options_), images.padded);
  const ResizedRows rows(images);
  return run_steps(std::move(values), &rows);
}

}  // namespace nopad::detection
