// Python bindings for building and running graphs.
#include <ranges>

#include <nopad/detection/graph/program.h>

#include "bindings.h"
#include "casters.h"

namespace nopad {
namespace {

namespace py = pybind11;
using namespace detection;
using ReleaseGil = py::call_guard<py::gil_scoped_release>;

Program make_training_program(const std::string& graph_json,
                              const std::vector<Value>& example_inputs, const Weights& weights) {
  const Graph graph =
      with_error_context("the graph", [&] { return Graph::from_json(parse_json(graph_json)); });
  return Program::for_training(
      graph, {std::from_range, std::views::transform(example_inputs, &Value::first_sample_shape)},
      weights);
}

/// Runs shape inference for the ONNX importer, one node at a time.
struct GraphBuilder {
  GraphBuilder(int64_t channels, Size size)
      : graph({Shape::make_nchw(Shape::kRagged, channels, size)}, weights) {}

  /// Returns the node's index, whether its output is ragged, and the output's shape.
  std::tuple<ValueId, bool, std::vector<int64_t>> add(const std::string& op,
                                                      std::vector<ValueId> inputs,
                                                      const std::string& attributes_json,
                                                      const std::string& module) {
    const ValueId id = graph.add({op, std::move(inputs), parse_json(attributes_json), module});
    return {id, graph.shape(id).type == Shape::kRagged, graph.shape(id).sizes};
  }

  void add_weight(const std::string& key, const at::Tensor& weight) { weights[key] = weight; }

  Weights weights;
  CheckedGraph graph;
};

}  // namespace

void bind_graphs(py::module_& module) {
  py::class_<GraphBuilder>(module, "GraphBuilder")
      .def(py::init<int64_t, Size>())
      .def("add", &GraphBuilder::add)
      .def("add_weight", &GraphBuilder::add_weight);
  py::class_<Program>(module, "Program")
      .def(py::init(&make_training_program), ReleaseGil())
      .def(
          "__call__",
          [](const Program& program, std::vector<Value> inputs,
             const std::vector<at::Tensor>& weights) {
            return program(std::move(inputs), weights);
          },
          ReleaseGil())
      .def("__str__", [](const Program& program) { return c10::str(program.graph()); })
      .def("weight_keys", &Program::weight_keys);
  module.def(
      "run_node",
      [](const std::string& op, const std::string& attributes_json, std::vector<Value> inputs,
         bool check_shapes) {
        return run_node({op, {}, parse_json(attributes_json)}, std::move(inputs), check_shapes);
      },
      py::arg("op"), py::arg("attributes_json"), py::arg("inputs"), py::arg("check_shapes") = true,
      ReleaseGil());
  py::class_<PointwiseSignature>(module, "PointwiseSignature")
      .def_readonly("name", &PointwiseSignature::name)
      .def_readonly("operand_count", &PointwiseSignature::operand_count)
      .def_readonly("attribute_names", &PointwiseSignature::attribute_names);
  module.def("get_operator_names", [] {
    return std::ranges::to<std::vector>(std::views::keys(get_operator_registry()));
  });
  module.def("get_pointwise_signatures", &get_pointwise_signatures);
}

}  // namespace nopad
