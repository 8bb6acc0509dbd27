#include <nopad/detection/graph/executor/execution_plan.h>
#include <nopad/detection/graph/executor/memory_plan.h>
#include <nopad/ops/layers/norm/errors.h>

namespace nopad::detection {

void run_with_node_context(const Node& node, c10::function_ref<void()> function) {
  try {
    function();
  } catch (const SingleValueStatisticsError& error) {
    throw SingleValueStatisticsError(node.module + ": " + error.msg());
  } catch (const c10::ValueError& error) {
    C10_THROW_ERROR(ValueError, node.module + " (" + node.op + "): " + get_error_message(error));
  }
}

ExecutionPlan::ExecutionPlan(const Graph& graph, const Subgraph& subgraph,
                             c10::ArrayRef<Layout> input_layouts, int thread_count)
    : thread_count(thread_count),
      layouts(input_layouts.vec()),
      placements(subgraph.buffers.size()) {
  infer_geometries(graph, subgraph);
  const SizedSubgraph sized{subgraph, geometries};
  stages = choose_stages(sized, thread_count);
  const std::vector<int64_t> completed_stage_counts = place_buffers(subgraph);
  if (!subgraph.uses_cpu_kernels) return;
  schedule = {sized, stages, completed_stage_counts, thread_count};
  place_scratch(subgraph);
}

void ExecutionPlan::infer_geometries(const Graph& graph, const Subgraph& subgraph) {
  const Layout empty;
  layouts.resize(subgraph.buffers.size(), empty);
  geometries.reserve(subgraph.layers.size());
  for (const auto& [index, layer] : std::views::enumerate(subgraph.layers)) {
    LayerGeometry& geometry = geometries.emplace_back(LayerGeometry{.output = empty});
    for (const BufferSlice& input : layer.inputs) geometry.inputs.push_back(layouts[input.buffer]);
    run_with_node_context(graph.nodes[layer.node],
                          [&] { geometry.output = layer.layer->infer_layout(geometry.inputs); });
    const Buffer& buffer = subgraph.buffers[layer.output.buffer];
    Layout& buffer_layout = layouts[layer.output.buffer];
    if (index == buffer.first_writer) buffer_layout = geometry.output;
    run_with_node_context(graph.nodes[buffer.node],
                          [&] { check_same_layout(buffer_layout, geometry.output); });
    if (!subgraph.uses_cpu_kernels) continue;
    geometry.tile_offsets.reserve(geometry.output.size() + 1);
    geometry.tile_offsets.push_back(0);
    for (const Size& size : geometry.output.sizes())
      geometry.tile_offsets.push_back(geometry.tile_offsets.back() +
                                      layer.layer->count_tiles(size));
    layer.layer->prepare(geometry);
  }
}

std::vector<int64_t> ExecutionPlan::place_buffers(const Subgraph& subgraph) {
  // A stage that overwrites the previous one's input must wait for all of that stage. For small
  // buffers, the wait costs more than the extra memory that avoids it.
  constexpr int64_t kMaxSmallBufferBytes = 2 << 20;
  std::vector<int64_t> layer_stages;
  for (const auto& [index, stage] : std::views::enumerate(stages))
    layer_stages.resize(stage.end_layer, index);
  std::vector<MemoryRequest> requests;
  std::vector<Placement*> requesters;
  for (auto [buffer, layout, placement] : std::views::zip(subgraph.buffers, layouts, placements)) {
    // A GPU's allocator cannot shrink a block, so an output there would keep all of it allocated.
    if (buffer.is_input() || (buffer.is_output && !subgraph.uses_cpu_kernels)) continue;
    const int64_t first_stage = layer_stages[buffer.first_writer];
    placement.type =
        stages[first_stage].has_ring_buffer(buffer) ? Placement::kRing : Placement::kBlock;
    if (placement.type == Placement::kRing) continue;
    const int64_t bytes = layout.pixels() * buffer.pixel_bytes();
    requests.push_back({bytes, first_stage,
                        buffer.is_output ? std::ssize(stages) : layer_stages[buffer.last_user],
                        thread_count > 1 && bytes <= kMaxSmallBufferBytes ? 1 : 0});
    requesters.push_back(&placement);
  }
  MemoryPlan memory(requests, std::ssize(stages));
  for (auto [placement, offset] : std::views::zip(requesters, memory.offsets))
    placement->offset = offset;
  output_bytes = memory.output_bytes;
  buffer_bytes = memory.total_bytes;
  return std::move(memory.completed_stage_counts);
}

void ExecutionPlan::place_scratch(const Subgraph& subgraph) {
  for (const Stage& stage : stages) {
    int64_t ring_bytes = 0, kernel_bytes = 0;
    for (int64_t index = stage.first_layer; index < stage.end_layer; ++index) {
      const SubgraphLayer& layer = subgraph.layers[index];
      kernel_bytes = std::max(kernel_bytes, geometries[index].hints.scratch_bytes);
      is_read_in_stage.push_back(!layer.readers.empty() && stage.contains(layer.readers[0].layer));
      const int64_t id = layer.output.buffer;
      const Buffer& buffer = subgraph.buffers[id];
      if (placements[id].type != Placement::kRing || index != buffer.first_writer) continue;
      const int64_t max_width = std::ranges::max(layouts[id].sizes(), {}, &Size::width).width;
      placements[id].offset = ring_bytes;
      ring_bytes +=
          round_up(schedule.get_ring_rows(id) * max_width * buffer.pixel_bytes(), kBufferAlignment);
    }
    kernel_scratch_offsets.resize(stage.end_layer, ring_bytes);
    thread_scratch_bytes =
        std::max(thread_scratch_bytes, round_up(ring_bytes + kernel_bytes, kBufferAlignment));
  }
}

}  // namespace nopad::detection
