#pragma once

#include <mutex>

#include <nopad/detection/graph/executor/execution_plan.h>
#include <nopad/detection/graph/profile.h>

namespace nopad::detection {

/// What all subgraphs of one call of a Program share.
struct ExecutionContext {
  const Graph& graph;
  Shapes shapes;
  const ResizedRows* resized_images;  // null unless the program preprocesses its input
  Profile* profile;                   // may be null
};

/// Runs a subgraph. Any number of threads may call one Executor concurrently.
class Executor {
 public:
  explicit Executor(Subgraph subgraph) : subgraph_(std::move(subgraph)) {}

  std::vector<Value> run(Values inputs, const ExecutionContext& context) const;

 private:
  /// Returns the plan for `layouts`, from a cache of the most recently used ones if possible.
  std::shared_ptr<const ExecutionPlan> get_plan(const Graph& graph,
                                                c10::ArrayRef<Layout> layouts) const;

  Subgraph subgraph_;
  mutable std::mutex mutex_;
  mutable std::vector<std::shared_ptr<const ExecutionPlan>> plans_;  // the most recent first
};

}  // namespace nopad::detection
