#include <nopad/detection/graph/passes/rules.h>

namespace nopad::detection {
namespace {

/// Returns n if the first n `inputs` are slices of a tensor x, and cat(inputs[:n], dim) == x.
/// Returns 0 if there is no such n.
size_t count_covering_slices(const Rewriter& graph, c10::ArrayRef<ValueId> inputs, int64_t dim) {
  const ValueId sliced_tensor = graph.node(inputs[0]).input(0);
  int64_t covered_length = 0;
  for (const auto& [index, input] : std::views::enumerate(inputs)) {
    const Node& slice = graph.node(input);
    if (slice.op != "narrow" || slice.inputs[0] != sliced_tensor ||
        slice.get<int64_t>("dim") != dim || slice.get<int64_t>("start") != covered_length) {
      break;
    }
    covered_length += slice.get<int64_t>("length");
    if (covered_length == graph.shape(sliced_tensor).sizes[dim]) return index + 1;
  }
  return 0;
}

}  // namespace

/// Rewrites cat(*chunk(x), y) to cat(x, y), so that x can be written into the buffer of the `cat`.
Replacement eliminate_split_concat(Rewriter& graph, const Node& node) {
  if (node.op != "cat") return {};
  Node cat = node;
  cat.inputs.clear();
  for (c10::ArrayRef<ValueId> remaining_inputs = node.inputs; !remaining_inputs.empty();) {
    const size_t slice_count =
        count_covering_slices(graph, remaining_inputs, node.get<int64_t>("dim"));
    cat.inputs.push_back(slice_count > 0 ? graph.node(remaining_inputs[0]).inputs[0]
                                         : remaining_inputs[0]);
    remaining_inputs = remaining_inputs.slice(std::max<size_t>(slice_count, 1));
  }
  return cat.inputs == node.inputs ? Replacement() : graph.add(std::move(cat));
}

}  // namespace nopad::detection
