// Divides the stages of a subgraph into CPU tasks, and finds the rows that each task waits for.
#pragma once

#include <nopad/detection/graph/executor/chains.h>
#include <nopad/ops/runtime/task_graph.h>

namespace nopad::detection {

class Schedule {
 public:
  /// One call of a layer.
  struct Call {
    int64_t layer;
    TileRange range;
  };

  Schedule() = default;
  /// The tasks of stage i wait for all of the first `completed_stage_counts[i]` stages.
  Schedule(const SizedSubgraph& graph, c10::ArrayRef<Stage> stages,
           c10::IntArrayRef completed_stage_counts, int thread_count);

  const TaskGraph& tasks() const { return tasks_; }
  /// Returns the calls of `task`, in execution order.
  c10::ArrayRef<Call> get_calls(int64_t task) const {
    return c10::ArrayRef(calls_).slice(call_offsets_[task],
                                       call_offsets_[task + 1] - call_offsets_[task]);
  }
  /// Returns the number of rows that `buffer` needs as a ring buffer, or 0 if it is not one.
  int64_t get_ring_rows(int64_t buffer) const { return ring_rows_[buffer]; }

 private:
  class Builder;

  TaskGraph tasks_;
  std::vector<Call> calls_;
  std::vector<size_t> call_offsets_{0};
  std::vector<int64_t> ring_rows_;
};

}  // namespace nopad::detection
