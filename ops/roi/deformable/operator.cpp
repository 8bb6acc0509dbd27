#include <torch/csrc/autograd/custom_function.h>

#include <nopad/ops/attention.h>
#include <nopad/ops/boxes/arguments.h>
#include <nopad/ops/roi/deformable/kernels.h>
#include <nopad/ops/runtime/per_image.h>

namespace nopad {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct DeformableArguments {
  at::Tensor value;           // [pixels, heads * head_dim]
  at::Tensor locations;       // [queries, heads, points, 2]
  at::Tensor weights;         // [queries, heads, points]
  c10::SymIntArrayRef sizes;  // [images, levels, 2]: height and width
  c10::SymIntArrayRef query_offsets;
  c10::IntArrayRef points_per_level;

  void validate() const {
    const char* op = "deformable_attention";
    for (const auto& [name, tensor] :
         {std::pair("value", value), {"locations", locations}, {"weights", weights}}) {
      check_floating(op, name, tensor);
      check_same_device(op, name, tensor, "value", value);
    }
    check_tensor_shape(op, "value", value, {kAnySize, kAnySize});
    check_tensor_shape(op, "locations", locations, {kAnySize, kAnySize, kAnySize, 2});
    const c10::SymIntArrayRef shape = locations.sym_sizes();
    check_tensor_shape(op, "weights", weights, {shape[0], shape[1], shape[2]});
    TORCH_CHECK_VALUE(shape[1] > 0 && value.sym_size(1) % shape[1] == 0, op, ": value channels (",
                      value.sym_size(1), ") must be divisible by heads (", shape[1], ")");
    TORCH_CHECK_VALUE(!points_per_level.empty(), op,
                      ": points must have at least one level, got 0");
    for (const int64_t count : points_per_level) check_in_range(op, "points", count, 0, INT32_MAX);
    TORCH_CHECK_VALUE(shape[2] == counts_to_offsets(points_per_level).back(), op,
                      ": the levels have ", points_per_level, " points, but locations has ",
                      shape[2]);
    check_list_length(op, "sizes", sizes,
                      2 * std::ssize(points_per_level) * (std::ssize(query_offsets) - 1));
  }

  template <typename T>
  DeformableInputs<T> make_kernel_inputs(TensorWorkspace& workspace) const {
    const Layout layout = Layout::from_flat(to_concrete_ints(sizes));
    check_tensor_shape("deformable_attention", "value", value, {layout.pixels(), kAnySize});
    std::vector<ValueLevel> levels;
    int64_t cell_count = 0;  // a cell is the square between four adjacent pixel centers
    for (const Size& size : layout.sizes()) {
      levels.push_back({layout.offsets()[levels.size()], cell_count, to_dim2(size)});
      cell_count += (size.height + 1) * (size.width + 1);
    }
    levels.push_back({layout.pixels(), cell_count, {0, 0}});
    return {.value = workspace.get_data<T>(value),
            .locations = workspace.get_data<T>(locations),
            .weights = workspace.get_data<T>(weights),
            .levels = workspace.upload(levels),
            .query_offsets = workspace.upload_offsets("deformable_attention: query_offsets",
                                                      query_offsets, locations),
            .point_offsets = workspace.upload(counts_to_offsets(points_per_level)),
            .image_count = std::ssize(query_offsets) - 1,
            .level_count = std::ssize(points_per_level),
            .row_count = value.size(0),
            .cell_count = cell_count,
            .query_count = locations.size(0),
            .head_count = locations.size(1),
            .head_dim = value.size(1) / locations.size(1),
            .point_count = locations.size(2)};
  }
};

at::Tensor run_deformable_attention(const at::Tensor& value, const at::Tensor& locations,
                                    const at::Tensor& weights, c10::SymIntArrayRef sizes,
                                    c10::SymIntArrayRef query_offsets,
                                    c10::IntArrayRef points_per_level) {
  const DeformableArguments arguments{value, locations,     weights,
                                      sizes, query_offsets, points_per_level};
  arguments.validate();
  const at::Tensor output =
      allocate_output({locations.sym_size(0), value.sym_size(1)}, get_opmath_options(value));
  if (!output.is_meta()) {
    TensorWorkspace workspace(value.device());
    dispatch_opmath_type(value.scalar_type(), [&]<typename T>(T) {
      workspace.run(
          DeformableForward<T>{arguments.make_kernel_inputs<T>(workspace), output.data_ptr<T>()});
    });
  }
  return output.to(value.dtype());
}

/// Returns the gradients in float32 or float64; autograd casts them to the dtypes of the inputs.
std::tuple<at::Tensor, at::Tensor, at::Tensor> run_deformable_attention_backward(
    const at::Tensor& grad_output, const at::Tensor& value, const at::Tensor& locations,
    const at::Tensor& weights, c10::SymIntArrayRef sizes, c10::SymIntArrayRef query_offsets,
    c10::IntArrayRef points_per_level) {
  const char* op = "deformable_attention_backward";
  const DeformableArguments arguments{value, locations,     weights,
                                      sizes, query_offsets, points_per_level};
  arguments.validate();
  check_same_device(op, "grad_output", grad_output, "value", value);
  check_tensor_shape(op, "grad_output", grad_output, {locations.sym_size(0), value.sym_size(1)});
  const at::TensorOptions options = get_opmath_options(value);
  const at::Tensor grad_value = allocate_output(value.sym_sizes(), options);
  const at::Tensor grad_locations = allocate_output(locations.sym_sizes(), options);
  const at::Tensor grad_weights = allocate_output(weights.sym_sizes(), options);
  if (value.is_meta()) return {grad_value, grad_locations, grad_weights};

  TensorWorkspace workspace(value.device());
  dispatch_opmath_type(value.scalar_type(), [&]<typename T>(T) {
    workspace.run(DeformableBackward<T>{
        arguments.make_kernel_inputs<T>(workspace), workspace.get_data<T>(grad_output),
        grad_value.data_ptr<T>(), grad_locations.data_ptr<T>(), grad_weights.data_ptr<T>()});
  });
  return {grad_value, grad_locations, grad_weights};
}

struct DeformableFunction : torch::autograd::Function<DeformableFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& value,
                            const at::Tensor& locations, const at::Tensor& weights,
                            c10::SymIntArrayRef sizes, c10::SymIntArrayRef query_offsets,
                            c10::IntArrayRef points_per_level) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    context->save_for_backward({value, locations, weights});
    context->saved_data = {
        {"sizes", sizes}, {"query_offsets", query_offsets}, {"points", points_per_level}};
    return call_operator<&run_deformable_attention>("nopad::deformable_attention", value, locations,
                                                    weights, sizes, query_offsets,
                                                    points_per_level);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_output) {
    const variable_list saved = context->get_saved_variables();
    auto& data = context->saved_data;
    const auto [grad_value, grad_locations, grad_weights] =
        call_operator<&run_deformable_attention_backward>(
            "nopad::deformable_attention_backward", grad_output[0], saved[0], saved[1], saved[2],
            data["sizes"].toSymIntVector(), data["query_offsets"].toSymIntVector(),
            data["points"].toIntVector());
    return {grad_value, grad_locations, grad_weights, {}, {}, {}};
  }
};

at::Tensor run_deformable_autograd(const at::Tensor& value, const at::Tensor& locations,
                                   const at::Tensor& weights, c10::SymIntArrayRef sizes,
                                   c10::SymIntArrayRef query_offsets,
                                   c10::IntArrayRef points_per_level) {
  return DeformableFunction::apply(value, locations, weights, sizes, query_offsets,
                                   points_per_level);
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  const std::string arguments =
      "Tensor value, Tensor locations, Tensor weights, SymInt[] sizes, SymInt[] query_offsets, "
      "int[] points";
  define_operator(library, "deformable_attention(" + arguments + ") -> Tensor",
                  run_deformable_attention, torch::CppFunction(run_deformable_autograd));
  define_operator(library,
                  "deformable_attention_backward(Tensor grad_output, " + arguments +
                      ") -> (Tensor, Tensor, Tensor)",
                  run_deformable_attention_backward);
}

}  // namespace

TokenBatch ops::deformable_attention(const TokenBatch& value, c10::ArrayRef<Layout> levels,
                                     const TokenBatch& locations, const at::Tensor& weights,
                                     c10::IntArrayRef points_per_level) {
  std::vector<int64_t> sizes;
  for (int64_t image = 0; image < value.size(); ++image) {
    int64_t pixel_count = 0;
    for (const Layout& level : levels) {
      TORCH_CHECK_VALUE(level.size() == value.size(), "deformable_attention: value has ",
                        value.size(), " images but a level has ", level.size());
      const Size size = level.sizes()[image];
      sizes.insert(sizes.end(), {size.height, size.width});
      pixel_count += size.pixels();
    }
    const int64_t token_count = value.offsets()[image + 1] - value.offsets()[image];
    TORCH_CHECK_VALUE(pixel_count == token_count, "deformable_attention: the levels of image ",
                      image, " have ", pixel_count, " pixels but value has ", token_count,
                      " tokens");
  }
  return locations.with_values(call_operator<&run_deformable_attention>(
      "nopad::deformable_attention", value.values(), locations.values(), weights,
      to_sym_ints(sizes), to_sym_ints(locations.offsets()), points_per_level));
}

}  // namespace nopad
