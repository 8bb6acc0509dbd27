#pragma once

#include <nopad/detection/graph/executor/schedule.h>

namespace nopad::detection {

/// Everything about running a subgraph that depends only on the image sizes and the thread count.
struct ExecutionPlan {
  struct Placement {
    enum Type : uint8_t {
      kTensor,  // a tensor of its own: an input, or on a GPU an output
      kBlock,   // at `offset` in the call's allocation
      kRing     // at `offset` in each thread's scratch memory
    };

    Type type = kTensor;
    int64_t offset = 0;
  };

  /// `graph` provides the names for error messages.
  ExecutionPlan(const Graph& graph, const Subgraph& subgraph, c10::ArrayRef<Layout> input_layouts,
                int thread_count);

  int thread_count;
  std::vector<Layout> layouts;  // for each buffer
  std::vector<LayerGeometry> geometries;
  std::vector<Stage> stages;
  Schedule schedule;  // empty on a GPU
  std::vector<Placement> placements;
  /// For each layer, the offset of its kernel's memory in a thread's scratch, after the rings.
  std::vector<int64_t> kernel_scratch_offsets;
  /// For each layer, whether a later layer of its stage reads its output.
  std::vector<bool> is_read_in_stage;

  // The call's allocation has the buffers, starting with the outputs, and then the scratch memory.
  int64_t output_bytes = 0, buffer_bytes = 0, thread_scratch_bytes = 0;

  int64_t total_bytes() const { return buffer_bytes + thread_count * thread_scratch_bytes; }

 private:
  void infer_geometries(const Graph& graph, const Subgraph& subgraph);
  /// Returns `MemoryPlan::completed_stage_counts`.
  std::vector<int64_t> place_buffers(const Subgraph& subgraph);
  void place_scratch(const Subgraph& subgraph);
};

/// Calls `function`, and prefixes the message of a c10::ValueError with the name of `node`.
void run_with_node_context(const Node& node, c10::function_ref<void()> function);

}  // namespace nopad::detection
