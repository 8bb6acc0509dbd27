#include <ATen/ThreadLocalState.h>
#include <ATen/record_function.h>

#include <nopad/detection/graph/executor/executor.h>
#include <nopad/ops/runtime/arena.h>
#include <nopad/ops/runtime/memory.h>
#include <nopad/ops/runtime/parallel.h>
#include <nopad/ops/runtime/per_image.h>

namespace nopad::detection {
namespace {

/// The memory of one run of a subgraph, and the loops that call its layers.
class SubgraphRun {
 public:
  SubgraphRun(const Subgraph& subgraph, const ExecutionPlan& plan, const ExecutionContext& context,
              std::vector<at::Tensor> inputs)
      : subgraph_(&subgraph), plan_(&plan), context_(&context), tensors_(std::move(inputs)) {
    const at::TensorOptions bytes = at::dtype(at::kByte).device(subgraph.device);
    const int64_t size = round_up(plan.total_bytes(), sizeof(double));
    if (subgraph.uses_cpu_kernels) block_ = Arena::try_allocate({size}, bytes);
    is_in_arena_ = block_.defined();
    if (!is_in_arena_) block_ = allocate_unpooled({size}, bytes);
    tensors_.resize(subgraph.buffers.size());
    for (size_t id = subgraph.input_count; id < tensors_.size(); ++id) {
      if (plan.placements[id].type != Placement::kTensor) continue;
      const Buffer& buffer = subgraph.buffers[id];
      tensors_[id] =
          allocate_output({plan.layouts[id].pixels(), buffer.channels}, bytes.dtype(buffer.dtype));
    }
  }

  void run_on_gpu() const {
    for (const SubgraphLayer& layer : subgraph_->layers) {
      RECORD_USER_SCOPE(context_->graph.nodes[layer.node].module);
      c10::SmallVector<ImageBatch, 2> inputs;
      for (const BufferSlice& input : layer.inputs) inputs.push_back(view_slice(input));
      layer.layer->run_on_gpu(inputs, view_slice(layer.output));
    }
  }

  void run_on_cpu() const {
    const size_t layer_count = subgraph_->layers.size();
    std::vector<double> seconds(context_->profile != nullptr ? plan_->thread_count * layer_count
                                                             : 0);
    // torch's profiler is thread-local, and this lets it see the layers on all threads.
    std::optional<at::ThreadLocalState> profiler_state;
    if (at::hasCallbacks()) profiler_state.emplace();
    plan_->schedule.tasks().run([&](int64_t task, int thread) {
      std::optional<at::ThreadLocalStateGuard> guard;
      if (profiler_state) guard.emplace(*profiler_state);
      for (const Schedule::Call& call : plan_->schedule.get_calls(task)) {
        if (seconds.empty()) {
          run_call(call, thread);
          continue;
        }
        const auto start = Profile::Clock::now();
        run_call(call, thread);
        seconds[thread * layer_count + call.layer] +=
            std::chrono::duration<double>(Profile::Clock::now() - start).count();
      }
    });
    if (!seconds.empty()) record_profile(seconds);
  }

  /// Returns the outputs, and frees all other memory.
  std::vector<Value> take_outputs() const {
    if (is_in_arena_) {
      Arena::shrink_block(block_, plan_->output_bytes);
    } else if (subgraph_->uses_cpu_kernels) {
      release_pages(get_block() + plan_->output_bytes, plan_->total_bytes() - plan_->output_bytes);
    }
    std::vector<Value> outputs;
    for (const auto& [slice, is_dense] : subgraph_->outputs) {
      const ImageBatch batch = view_slice(slice);
      outputs.push_back(is_dense ? Value(to_dense(batch, batch.layout().sizes().front())) : batch);
    }
    return outputs;
  }

 private:
  using Placement = ExecutionPlan::Placement;

  std::byte* get_block() const { return static_cast<std::byte*>(block_.data_ptr()); }

  ImageBatch view_slice(const BufferSlice& slice) const {
    const Layout& layout = plan_->layouts[slice.buffer];
    if (const at::Tensor& tensor = tensors_[slice.buffer]; tensor.defined())
      return {tensor.narrow(1, slice.first_channel, slice.channels), layout};
    const Buffer& buffer = subgraph_->buffers[slice.buffer];
    const at::Tensor elements = block_.view(buffer.dtype);
    return {elements.as_strided({layout.pixels(), slice.channels}, {buffer.channels, 1},
                                plan_->placements[slice.buffer].offset / elements.element_size() +
                                    slice.first_channel),
            layout};
  }

  FeatureView<float> locate_slice(const BufferSlice& slice, std::byte* scratch) const {
    if (const at::Tensor& tensor = tensors_[slice.buffer]; tensor.defined())
      return FeatureView{tensor.data_ptr<float>(), tensor.stride(0)}.slice_from(
          slice.first_channel);
    const auto [type, offset] = plan_->placements[slice.buffer];
    std::byte* start = (type == Placement::kRing ? scratch : get_block()) + offset;
    return {reinterpret_cast<float*>(start) + slice.first_channel,
            subgraph_->buffers[slice.buffer].pixel_bytes() / int64_t{sizeof(float)},
            plan_->schedule.get_ring_rows(slice.buffer)};
  }

  void run_call(const Schedule::Call& call, int thread) const {
    const SubgraphLayer& layer = subgraph_->layers[call.layer];
    RECORD_USER_SCOPE(context_->graph.nodes[layer.node].module);
    std::byte* scratch = get_block() + plan_->buffer_bytes + thread * plan_->thread_scratch_bytes;
    LayerCall arguments{plan_->geometries[call.layer],
                        {},
                        locate_slice(layer.output, scratch),
                        call.range,
                        scratch + plan_->kernel_scratch_offsets[call.layer],
                        is_in_arena_ && !plan_->is_read_in_stage[call.layer],
                        context_->resized_images};
    for (const BufferSlice& input : layer.inputs)
      arguments.inputs.push_back(locate_slice(input, scratch));
    layer.layer->run(arguments);
  }

  /// `seconds` is [threads, layers].
  void record_profile(c10::ArrayRef<double> seconds) const {
    for (const auto& [index, layer] : std::views::enumerate(subgraph_->layers)) {
      const Node& node = context_->graph.nodes[layer.node];
      if (node.op == "input") continue;  // Preprocessing is outside the network.
      const auto count_bytes = [&](const BufferSlice& slice) {
        return plan_->layouts[slice.buffer].pixels() * subgraph_->count_pixel_bytes(slice);
      };
      Profile::Sample sample{.bytes = count_bytes(layer.output)};
      for (const BufferSlice& input : layer.inputs) sample.bytes += count_bytes(input);
      for (size_t i = index; i < seconds.size(); i += subgraph_->layers.size())
        sample.thread_seconds += seconds[i];
      if (layer.cost.weight_bytes > 0)
        sample.conv_pixels = plan_->geometries[index].output.pixels();
      context_->profile->record_layer(node, context_->shapes, sample);
    }
  }

  const Subgraph* subgraph_;
  const ExecutionPlan* plan_;
  const ExecutionContext* context_;
  std::vector<at::Tensor> tensors_;  // for each buffer; undefined unless it is a kTensor
  at::Tensor block_;
  bool is_in_arena_;
};

}  // namespace

std::shared_ptr<const ExecutionPlan> Executor::get_plan(const Graph& graph,
                                                        c10::ArrayRef<Layout> layouts) const {
  constexpr size_t kMaxPlans = 16;
  const int thread_count = subgraph_.uses_cpu_kernels ? get_thread_count() : 1;
  {
    const std::scoped_lock lock(mutex_);
    const auto match = std::ranges::find_if(plans_, [&](const auto& plan) {
      return plan->thread_count == thread_count &&
             std::ranges::equal(layouts, std::views::take(plan->layouts, layouts.size()));
    });
    if (match != plans_.end()) {
      std::rotate(plans_.begin(), match, match + 1);
      return plans_.front();
    }
  }
  auto plan = std::make_shared<const ExecutionPlan>(graph, subgraph_, layouts, thread_count);
  const std::scoped_lock lock(mutex_);
  if (plans_.size() == kMaxPlans) plans_.pop_back();
  plans_.insert(plans_.begin(), plan);
  return plan;
}

std::vector<Value> Executor::run(Values inputs, const ExecutionContext& context) const {
  std::vector<at::Tensor> tensors;
  std::vector<Layout> layouts;
  for (const auto& [input, buffer] : std::views::zip(inputs, subgraph_.buffers)) {
    const ImageBatch batch = input.to_image_batch();
    TORCH_CHECK_VALUE(batch.channels() == buffer.channels, "expected an input of ", buffer.channels,
                      " channels, got ", batch);
    // Only a residual on a GPU can have another dtype, and its kernel converts it.
    const at::Tensor& values = batch.values();
    tensors.push_back(
        make_channels_contiguous(subgraph_.uses_cpu_kernels ? values.to(buffer.dtype) : values));
    layouts.push_back(batch.layout());
  }
  const std::shared_ptr<const ExecutionPlan> plan = get_plan(context.graph, layouts);
  const SubgraphRun run(subgraph_, *plan, context, std::move(tensors));
  if (subgraph_.uses_cpu_kernels) {
    run.run_on_cpu();
  } else {
    run.run_on_gpu();
  }
  return run.take_outputs();
}

}  // namespace nopad::detection
