// The differentiable operators `gather_halo_tiles` and `scatter_halo_tiles`, which convert between
// a ragged batch, [total pixels, channels], and equal-sized tiles. See Note [Halo tiles].
#include <ATen/ops/threshold_backward.h>

#include <utility>

#include <nopad/ops/layers/halo_tiles/tiling.h>
#include <nopad/ops/layers/resample/resample.h>
#include <nopad/ops/runtime/custom_autograd.h>
#include <nopad/ops/runtime/operator.h>
#include <nopad/ops/runtime/per_image.h>

namespace nopad {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

HaloTilePlan make_halo_tile_plan(Workspace& workspace, const Layout& layout,
                                 const HaloTiling& tiling, const Layout& residual_layout) {
  std::vector<HaloTiledImage> images;
  int64_t tile_count = 0;
  for (int64_t i = 0; i < layout.size(); ++i) {
    const Size tile_grid = tiling.tile_count > 0 ? tiling.grids[i] : Size();
    images.push_back({tile_count, layout.offsets()[i], residual_layout.offsets()[i],
                      to_dim2(layout.sizes()[i]), to_dim2(tile_grid),
                      to_dim2(residual_layout.sizes()[i])});
    tile_count += tile_grid.pixels();
  }
  return {tiling.y, tiling.x, workspace.upload(images), layout.size()};
}

at::Tensor gather_tiles_impl(const at::Tensor& input, c10::SymIntArrayRef sizes,
                             c10::IntArrayRef flat_tiling, double fill) {
  check_floating("gather_halo_tiles", "input", input);
  const Layout layout = Layout::from_flat(to_concrete_ints(sizes));
  const HaloTiling tiling = HaloTiling::from_flat(flat_tiling, layout.size());
  TORCH_CHECK_VALUE(input.dim() == 2 && input.sym_size(0) == layout.pixels(),
                    "gather_halo_tiles: input must be [", layout.pixels(), ", channels], got ",
                    input.sym_sizes());
  at::Tensor output = allocate_output({tiling.pixels(), input.sym_size(1)}, input.options());
  if (output.is_meta()) return output;

  Workspace workspace(input.device());
  const at::Tensor values = make_channels_contiguous(input);
  dispatch_float_type(input.scalar_type(), [&]<typename T>(T) {
    workspace.run(GatherHaloTiles<T>{make_halo_tile_plan(workspace, layout, tiling, layout),
                                     output.size(1),
                                     output.size(0),
                                     {values.const_data_ptr<T>(), values.stride(0)},
                                     static_cast<OpMath<T>>(fill),
                                     output.data_ptr<T>()});
  });
  return output;
}

void scatter_tiles_into_impl(const at::Tensor& output, const at::Tensor& input,
                             c10::SymIntArrayRef sizes, c10::IntArrayRef flat_tiling,
                             const std::optional<at::Tensor>& bias,
                             const std::optional<at::Tensor>& residual,
                             c10::SymIntArrayRef residual_sizes, int64_t activation,
                             bool residual_after_activation) {
  const char* op = "scatter_halo_tiles";
  check_floating(op, "input", input);
  const Layout layout = Layout::from_flat(to_concrete_ints(sizes));
  const Layout residual_layout =
      residual ? Layout::from_flat(to_concrete_ints(residual_sizes)) : layout;
  const HaloTiling tiling = HaloTiling::from_flat(flat_tiling, layout.size());
  const bool is_tiled = tiling.tile_count > 0;
  const auto check_matrix_shape = [&](const char* name, const at::Tensor& matrix,
                                      int64_t row_count) {
    check_same_device(op, name, matrix, "input", input);
    TORCH_CHECK_VALUE(matrix.dim() == 2, op, ": ", name, " must be 2-D, got ", matrix.sym_sizes());
    TORCH_CHECK_VALUE(matrix.sym_size(0) == row_count && matrix.sym_size(1) == input.sym_size(1),
                      op, ": ", name, " must have ", row_count, " rows of ", input.sym_size(1),
                      " channels, got ", matrix.sym_sizes());
  };
  check_matrix_shape("input", input, is_tiled ? tiling.pixels() : layout.pixels());
  check_matrix_shape("output", output, layout.pixels());
  if (bias) check_matrix_shape("bias[None]", bias->unsqueeze(0), 1);
  if (residual) check_matrix_shape("residual", *residual, residual_layout.pixels());
  TORCH_CHECK_VALUE(residual_layout.size() == layout.size(), op, ": residual must have ",
                    layout.size(), " images, got ", residual_layout.size());
  constexpr int64_t kMaxActivation = std::to_underlying(Activation::kGelu);
  TORCH_CHECK_VALUE(activation >= 0 && activation <= kMaxActivation, op,
                    ": activation must be in [0, ", kMaxActivation, "], got ", activation);
  TORCH_CHECK_TYPE(
      output.dtype() == input.dtype() || output.dtype() == get_opmath_options(input).dtype(), op,
      ": output must have the input's dtype, or float32 for a 16-bit input, got ", output.dtype(),
      " and ", input.dtype());
  if (output.is_meta()) return;
  TORCH_CHECK_VALUE(output.size(1) <= 1 || output.stride(1) == 1, op,
                    ": the channels of output must be contiguous, got strides ", output.strides());

  Workspace workspace(input.device());
  const auto launch = [&]<typename Input, typename T>(Input, T) {
    const at::Tensor values = input.contiguous();
    const at::Tensor bias_values = bias ? to_contiguous<OpMath<T>>(*bias) : at::Tensor();
    at::Tensor residual_values;
    StridedRows<const T> residual_rows{};
    if (residual) {
      residual_values = make_channels_contiguous(residual->to(output.dtype()));
      residual_rows = {residual_values.const_data_ptr<T>(), residual_values.stride(0)};
    }
    workspace.run(ScatterHaloTiles<Input, T>{
        make_halo_tile_plan(workspace, layout, tiling, residual_layout), is_tiled, output.size(1),
        output.size(0), values.const_data_ptr<Input>(),
        bias ? bias_values.const_data_ptr<OpMath<T>>() : nullptr, residual_rows,
        static_cast<Activation>(activation), residual_after_activation, output.data_ptr<T>(),
        output.stride(0)});
  };
  dispatch_float_type(input.scalar_type(), [&]<typename Input>(Input) {
    if (output.dtype() != input.dtype()) return launch(Input{}, OpMath<Input>{});
    launch(Input{}, Input{});
  });
}

at::Tensor scatter_tiles_impl(const at::Tensor& input, c10::SymIntArrayRef sizes,
                              c10::IntArrayRef flat_tiling, const std::optional<at::Tensor>& bias,
                              const std::optional<at::Tensor>& residual,
                              c10::SymIntArrayRef residual_sizes, int64_t activation,
                              bool upcast_output) {
  TORCH_CHECK_VALUE(input.dim() == 2, "scatter_halo_tiles: input must be 2-D, got ",
                    input.sym_sizes());
  at::Tensor output =
      allocate_output({Layout::from_flat(to_concrete_ints(sizes)).pixels(), input.sym_size(1)},
                      upcast_output ? get_opmath_options(input) : input.options());
  scatter_tiles_into_impl(output, input, sizes, flat_tiling, bias, residual, residual_sizes,
                          activation,
                          /*residual_after_activation=*/false);
  return output;
}

at::Tensor flatten_tiles(const at::Tensor& input) {
  return input.dim() == 4 ? input.permute({0, 2, 3, 1}).flatten(0, 2) : input;
}

struct GatherTilesFunction : torch::autograd::Function<GatherTilesFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            c10::SymIntArrayRef sizes, c10::IntArrayRef tiling, double fill) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    context->saved_data = {{"sizes", to_concrete_ints(sizes)}, {"tiling", tiling}};
    return call_operator<&gather_tiles_impl>("nopad::gather_halo_tiles", input, sizes, tiling,
                                             fill);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    auto& saved_data = context->saved_data;
    const Layout layout = Layout::from_flat(saved_data["sizes"].toIntVector());
    const auto tiling = HaloTiling::from_flat(saved_data["tiling"].toIntVector(), layout.size());
    return {scatter_halo_tiles(grad_outputs[0], layout, tiling).values(), {}, {}, {}};
  }
};

struct ScatterTilesFunction : torch::autograd::Function<ScatterTilesFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            c10::SymIntArrayRef sizes, c10::IntArrayRef tiling,
                            const std::optional<at::Tensor>& bias,
                            const std::optional<at::Tensor>& residual,
                            c10::SymIntArrayRef residual_sizes, int64_t activation,
                            bool upcast_output) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    at::Tensor output =
        call_operator<&scatter_tiles_impl>("nopad::scatter_halo_tiles", input, sizes, tiling, bias,
                                           residual, residual_sizes, activation, upcast_output);
    context->save_for_backward({activation != 0 ? output : at::Tensor()});
    context->saved_data = {{"sizes", to_concrete_ints(sizes)},
                           {"tiling", tiling},
                           {"residual_sizes", to_concrete_ints(residual_sizes)},
                           {"activation", activation},
                           {"bias_needs_grad", bias && bias->requires_grad()},
                           {"residual_needs_grad", residual && residual->requires_grad()}};
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    constexpr size_t kInput = 0, kBias = 3, kResidual = 4, kArgumentCount = 8;
    auto& saved_data = context->saved_data;
    const int64_t activation = saved_data["activation"].toInt();
    TORCH_CHECK(static_cast<Activation>(activation) <= Activation::kRelu,
                "scatter_halo_tiles: backward needs activation 0 (none) or 1 (ReLU), got ",
                activation);
    const at::Tensor output = context->get_saved_variables()[0];
    const at::Tensor gradient = output.defined()
                                    ? at::threshold_backward(grad_outputs[0], output, 0)
                                    : grad_outputs[0].contiguous();
    const auto sizes = saved_data["sizes"].toIntVector(),
               tiling = saved_data["tiling"].toIntVector();
    const Layout layout = Layout::from_flat(sizes);
    variable_list grad_inputs(kArgumentCount);
    if (context->needs_input_grad(kInput)) {
      grad_inputs[kInput] =
          tiling.empty() ? gradient
                         : call_operator<&gather_tiles_impl>("nopad::gather_halo_tiles", gradient,
                                                             to_sym_ints(sizes), tiling, 0);
    }
    if (saved_data["bias_needs_grad"].toBool()) {
      grad_inputs[kBias] =
          gradient.sum(0, /*keepdim=*/false, get_opmath_options(gradient).dtype().toScalarType());
    }
    if (saved_data["residual_needs_grad"].toBool()) {
      const Layout residual_layout = Layout::from_flat(saved_data["residual_sizes"].toIntVector());
      grad_inputs[kResidual] =
          residual_layout == layout
              ? gradient
              : Resampler::interpolation(residual_layout, layout, "nearest").backward(gradient);
    }
    return grad_inputs;
  }
};

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  define_operator(
      library,
      "gather_halo_tiles(Tensor input, SymInt[] sizes, int[] tiling, float fill) -> Tensor",
      gather_tiles_impl, make_autograd_kernel<GatherTilesFunction>(gather_tiles_impl));
  define_operator(
      library,
      "scatter_halo_tiles(Tensor input, SymInt[] sizes, int[] tiling, Tensor? bias, "
      "Tensor? residual, SymInt[] residual_sizes, int activation, bool upcast_output) -> Tensor",
      scatter_tiles_impl, make_autograd_kernel<ScatterTilesFunction>(scatter_tiles_impl));
  define_operator(library,
                  "scatter_halo_tiles_into(Tensor(a!) output, Tensor input, SymInt[] sizes, "
                  "int[] tiling, Tensor? bias, Tensor? residual, SymInt[] residual_sizes, "
                  "int activation, bool residual_after_activation) -> ()",
                  scatter_tiles_into_impl);
}

}  // namespace

at::Tensor gather_halo_tiles(const ImageBatch& input, const HaloTiling& tiling, double fill) {
  return call_operator<&gather_tiles_impl>("nopad::gather_halo_tiles", input.values(),
                                           to_sym_ints(input.layout().flat()), tiling.flat(), fill)
      .view({tiling.tile_count, tiling.y.size, tiling.x.size, input.channels()})
      .permute({0, 3, 1, 2});
}

void scatter_halo_tiles_into(const ImageBatch& output, const at::Tensor& input,
                             const HaloTiling& tiling, const std::optional<at::Tensor>& bias,
                             const ConvEpilogue& epilogue) {
  const std::optional<ImageBatch>& residual = epilogue.residual;
  call_operator<&scatter_tiles_into_impl>(
      "nopad::scatter_halo_tiles_into", output.values(), flatten_tiles(input),
      to_sym_ints(output.layout().flat()), tiling.flat(), bias,
      residual ? std::optional(residual->values()) : std::nullopt,
      to_sym_ints(residual ? residual->layout().flat() : std::vector<int64_t>()),
      static_cast<int64_t>(epilogue.activation), epilogue.residual_after_activation);
}

ImageBatch scatter_halo_tiles(const at::Tensor& input, const Layout& layout,
                              const HaloTiling& tiling, const std::optional<at::Tensor>& bias,
                              const ConvEpilogue& epilogue, bool upcast_output) {
  const std::optional<ImageBatch>& residual = epilogue.residual;
  at::Tensor pixels = flatten_tiles(input);
  // The output dtype follows torch's type promotion for `input + residual`.
  upcast_output |= residual && residual->values().dtype() != pixels.dtype();
  if (residual && residual->values().scalar_type() == at::kDouble) pixels = pixels.to(at::kDouble);
  if (epilogue.residual_after_activation) {
    const ImageBatch output(
        allocate_output({layout.pixels(), pixels.size(1)},
                        upcast_output ? get_opmath_options(pixels) : pixels.options()),
        layout);
    scatter_halo_tiles_into(output, pixels, tiling, bias, epilogue);
    return output;
  }
  return {call_operator<&scatter_tiles_impl>(
              "nopad::scatter_halo_tiles", pixels, to_sym_ints(layout.flat()), tiling.flat(), bias,
              residual ? std::optional(residual->values()) : std::nullopt,
              to_sym_ints(residual ? residual->layout().flat() : std::vector<int64_t>()),
              static_cast<int64_t>(epilogue.activation), upcast_output),
          layout};
}

}  // namespace nopad
