// The registry of graph operators. An untrusted model file can invoke only these operators.
#pragma once

#include <functional>
#include <map>

#include <nopad/detection/graph/graph.h>
#include <nopad/detection/graph/shape_checks.h>
#include <nopad/ops/precision.h>

namespace nopad::detection {

using Shapes = c10::ArrayRef<Shape>;
using Values = c10::ArrayRef<Value>;

/// A kernel receives `get_kernel_arity(node)` values. Omitted inputs are undefined.
using Kernel = std::function<Value(Values)>;

/// The `max_inputs` of a variadic operator.
inline constexpr int kMaxVariadicInputs = 1024;

enum class OpTrait : uint8_t {
  kNone,              // The operator needs no special handling.
  kView,              // The output may alias the first input.
  kSideEffects,       // The operator consumes random numbers or mutates a buffer.
  kFloat32Constants,  // Constant inputs stay in float32 when the activations are 16-bit.
};

/// The definition of one graph operator.
struct OpDef {
  std::string name;
  int min_inputs = 1, max_inputs = 1;
  /// Returns the output shape, and throws if an attribute or an input shape is invalid.
  std::function<Shape(const Node&, Shapes)> infer_shape;
  /// Returns a differentiable kernel.
  std::function<Kernel(const Node&)> make_kernel;
  OpTrait trait = OpTrait::kNone;
  /// If set, replaces `make_kernel` in inference where no Layer implements the node. It may pack
  /// the constant inputs once.
  std::function<Kernel(const Node&, Values)> prepack{};
};

/// Implements `OpDef::make_kernel` for a functor class that is constructed from the node.
template <typename Functor>
Kernel construct_kernel(const Node& node) {
  return Functor(node);
}

const std::map<std::string, OpDef>& get_operator_registry();
const OpDef& find_operator(const std::string& name);

/// Returns the number of kernel arguments: `max_inputs`, or the node's input count if variadic.
size_t get_kernel_arity(const Node& node);

/// Runs one node eagerly. With `check_shapes`, shape inference validates the node first, and treats
/// dense inputs as constants. Without it, the kernel must validate its own arguments.
Value run_node(Node node, std::vector<Value> inputs, bool check_shapes);

// Each file in operators/ defines one of these.
std::vector<OpDef> define_attention_operators();
std::vector<OpDef> define_convolution_operators();
std::vector<OpDef> define_normalization_operators();
std::vector<OpDef> define_pointwise_operators();
std::vector<OpDef> define_position_embedding_operators();
std::vector<OpDef> define_reduction_operators();
std::vector<OpDef> define_shape_operators();
std::vector<OpDef> define_shuffle_operators();
std::vector<OpDef> define_spatial_operators();
std::vector<OpDef> define_token_operators();
std::vector<OpDef> define_window_partition_operators();

/// The torch signature of a pointwise function: the tensor operands, followed by the attributes.
struct PointwiseSignature {
  std::string name;
  int operand_count;
  std::vector<std::string> attribute_names;
};
std::vector<PointwiseSignature> get_pointwise_signatures();

// Limits that several operators share. docs/limits.md lists them.
inline constexpr int64_t kMaxChannels = 1 << 13;
inline constexpr int64_t kMaxKernelSize = 64;  // In pixels. Also limits stride and padding.
inline constexpr int64_t kMaxUpscaleFactor = 4;

}  // namespace nopad::detection
