// In training, each frozen batch norm needs five elementwise operations on [C] vectors. On CUDA
// they are grouped across layers into `at::_foreach_*` calls to reduce the launch count.
#pragma once

#include <nopad/detection/graph/operator_registry.h>

namespace nopad::detection {

/// Mutually independent nodes with the same operator.
using ForeachGroup = std::vector<ValueId>;

/// Groups the elementwise operations and reshapes on constant vectors. The groups are in dependency
/// order, and can all run before the rest of the graph.
std::vector<ForeachGroup> group_foreach_ops(const Graph& graph, Shapes shapes,
                                            const std::vector<bool>& has_side_effects);

/// Sets `values[id]` for each id in `group` with one call. Returns false if that is not possible.
bool try_run_foreach(const Graph& graph, const ForeachGroup& group, std::vector<Value>& values);

}  // namespace nopad::detection
