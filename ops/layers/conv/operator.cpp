// Defines `conv2d`, which selects a backend, and `packed_conv2d`, the CPU kernels with autograd.
// Batches are passed as [total pixels, channels] values and flat `sizes` (height, width, ...).
#include <ATen/autocast_mode.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/relu6.h>
#include <ATen/ops/threshold_backward.h>
#include <ATen/ops/upsample_nearest2d_backward.h>

#include <nopad/ops/layers/conv/dispatch.h>
#include <nopad/ops/layers/conv/gradients.h>
#include <nopad/ops/layers/conv/packed_conv.h>
#include <nopad/ops/layers/silu/silu.h>
#include <nopad/ops/runtime/custom_autograd.h>
#include <nopad/ops/runtime/operator.h>
#include <nopad/ops/runtime/per_image.h>
#include <nopad/ops/statistics.h>

namespace nopad {
namespace {

using OptionalTensor = std::optional<at::Tensor>;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

ImageBatch make_image_batch(const at::Tensor& values, c10::SymIntArrayRef sizes) {
  return {values, Layout::from_flat(to_concrete_ints(sizes))};
}

/// Returns the weight's concrete shape. Under torch.compile, this adds a guard on each dimension.
std::vector<int64_t> get_concrete_shape(const at::Tensor& weight) {
  std::vector<int64_t> weight_shape;
  for (const c10::SymInt& size : weight.sym_sizes())
    weight_shape.push_back(size.guard_int(__FILE__, __LINE__));
  return weight_shape;
}

ops::ConvOptions parse_conv_options(c10::IntArrayRef stride, c10::IntArrayRef padding,
                                    c10::IntArrayRef dilation, int64_t groups) {
  return {parse_size("conv2d", stride), parse_size("conv2d", padding),
          parse_size("conv2d", dilation), groups};
}

ConvEpilogue parse_epilogue(const OptionalTensor& residual, c10::SymIntArrayRef sizes, bool relu) {
  return {residual ? std::optional(make_image_batch(*residual, sizes)) : std::nullopt,
          relu ? Activation::kRelu : Activation::kNone};
}

at::Tensor dispatch_conv2d(const at::Tensor& input, c10::SymIntArrayRef sizes,
                           const at::Tensor& weight, const OptionalTensor& bias,
                           c10::IntArrayRef stride, c10::IntArrayRef padding,
                           c10::IntArrayRef dilation, int64_t groups,
                           const OptionalTensor& residual, c10::SymIntArrayRef residual_sizes,
                           bool relu) {
  return convolve(make_image_batch(input, sizes), weight, bias,
                  parse_conv_options(stride, padding, dilation, groups),
                  parse_epilogue(residual, residual_sizes, relu))
      .values();
}

at::Tensor packed_conv2d(const at::Tensor& input, c10::SymIntArrayRef sizes,
                         const at::Tensor& weight, const OptionalTensor& bias,
                         c10::IntArrayRef stride, c10::IntArrayRef padding,
                         c10::IntArrayRef dilation, int64_t groups, const OptionalTensor& residual,
                         c10::SymIntArrayRef residual_sizes, bool relu) {
  const ImageBatch batch = make_image_batch(input, sizes);
  const ops::ConvOptions options = parse_conv_options(stride, padding, dilation, groups);
  const std::vector<int64_t> weight_shape = get_concrete_shape(weight);
  const Layout output_layout = infer_conv_layout(batch.layout(), weight_shape, options);
  check_matches_weight("input", input, weight);
  if (residual) check_matches_weight("residual", *residual, weight);
  if (bias) check_matches_weight("bias", *bias, weight);
  check_conv_bias(bias, weight_shape[0]);
  if (input.is_meta()) return input.new_empty({output_layout.pixels(), weight_shape[0]});
  const ConvEpilogue epilogue = parse_epilogue(residual, residual_sizes, relu);
  return PackedConv(weight, bias, options)(batch, epilogue).values();
}

/// Returns the gradient with respect to the weight if `wrt_weight`, and otherwise to the input.
at::Tensor packed_conv2d_backward(const at::Tensor& grad_output, const at::Tensor& input,
                                  c10::SymIntArrayRef sizes, const at::Tensor& weight,
                                  c10::IntArrayRef stride, c10::IntArrayRef padding,
                                  c10::IntArrayRef dilation, int64_t groups, bool wrt_weight) {
  const ImageBatch batch = make_image_batch(input, sizes);
  const ops::ConvOptions options = parse_conv_options(stride, padding, dilation, groups);
  const std::vector<int64_t> weight_shape = get_concrete_shape(weight);
  const ImageBatch grad_conv_output(grad_output.contiguous(),
                                    infer_conv_layout(batch.layout(), weight_shape, options));
  check_conv_input(batch, weight_shape, options, {});
  check_matches_weight("input", input, weight);
  check_matches_weight("grad_output", grad_output, weight);
  TORCH_CHECK_VALUE(grad_conv_output.channels() == weight_shape[0],
                    "conv2d: grad_output must have ", weight_shape[0], " channels, got ",
                    grad_conv_output.channels());
  if (wrt_weight) {
    const at::Tensor result = allocate_output(
        {weight_shape[2], weight_shape[3], weight_shape[1], weight_shape[0]}, input.options());
    if (!result.is_meta())
      compute_conv_weight_gradient(grad_conv_output, batch.with_values(input.contiguous()), options,
                                   result);
    return result.permute({3, 2, 0, 1});
  }
  at::Tensor result = allocate_output(input.sym_sizes(), input.options());
  if (!result.is_meta())
    compute_conv_input_gradient(grad_conv_output, weight, options, batch.with_values(result));
  return result;
}

/// Calls `conv2d` or `packed_conv2d`, which have the same signature, through the dispatcher.
template <auto entry>
at::Tensor call_conv_operator(const char* name, const ImageBatch& input, const at::Tensor& weight,
                              const OptionalTensor& bias, const ops::ConvOptions& options,
                              const std::optional<ImageBatch>& residual, bool relu) {
  return call_operator<entry>(
      name, input.values(), to_sym_ints(input.layout().flat()), weight, bias,
      to_int_array(options.stride), to_int_array(options.padding), to_int_array(options.dilation),
      options.groups, residual ? OptionalTensor(residual->values()) : std::nullopt,
      to_sym_ints(residual ? residual->layout().flat() : std::vector<int64_t>()), relu);
}

at::Tensor compute_relu_gradient(const at::Tensor& grad_output, const at::Tensor& output) {
  if (!is_cpu_inference({grad_output, output}))
    return at::threshold_backward(grad_output, output, 0);
  at::Tensor result = allocate_output(output.sym_sizes(), output.options());
  return at::threshold_backward_out(result, grad_output, output, 0);
}

at::Tensor compute_residual_gradient(const ImageBatch& grad_conv_output,
                                     const Layout& residual_layout) {
  if (grad_conv_output.layout() == residual_layout) return grad_conv_output.values();
  return map_images(grad_conv_output, residual_layout, grad_conv_output.channels(),
                    [&](const at::Tensor& image, int64_t i) {
                      const Size size = residual_layout.sizes()[i];
                      return at::upsample_nearest2d_backward(
                          image, to_int_array(grad_conv_output.layout().sizes()[i]),
                          {1, grad_conv_output.channels(), size.height, size.width});
                    });
}

struct PackedConvFunction : torch::autograd::Function<PackedConvFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            c10::SymIntArrayRef sizes, const at::Tensor& weight,
                            const OptionalTensor& bias, c10::IntArrayRef stride,
                            c10::IntArrayRef padding, c10::IntArrayRef dilation, int64_t groups,
                            const OptionalTensor& residual, c10::SymIntArrayRef residual_sizes,
                            bool relu) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    at::Tensor output =
        call_operator<&packed_conv2d>("nopad::packed_conv2d", input, sizes, weight, bias, stride,
                                      padding, dilation, groups, residual, residual_sizes, relu);
    context->save_for_backward({input, weight, relu ? output : at::Tensor()});
    context->saved_data = {{"sizes", to_concrete_ints(sizes)},
                           {"stride", stride},
                           {"padding", padding},
                           {"dilation", dilation},
                           {"groups", groups},
                           {"residual_sizes", to_concrete_ints(residual_sizes)},
                           {"bias_needs_grad", bias && bias->requires_grad()},
                           {"residual_needs_grad", residual && residual->requires_grad()}};
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    constexpr size_t kInput = 0, kWeight = 2, kBias = 3, kResidual = 8, kArgumentCount = 11;
    const auto saved = context->get_saved_variables();
    const auto &input = saved[0], &weight = saved[1], &relu_output = saved[2];
    auto& saved_data = context->saved_data;
    const auto sizes = saved_data["sizes"].toIntVector();
    const auto stride = saved_data["stride"].toIntVector();
    const auto padding = saved_data["padding"].toIntVector();
    const auto dilation = saved_data["dilation"].toIntVector();
    const int64_t groups = saved_data["groups"].toInt();
    const at::Tensor grad_conv_output = relu_output.defined()
                                            ? compute_relu_gradient(grad_outputs[0], relu_output)
                                            : grad_outputs[0].contiguous();
    variable_list grad_inputs(kArgumentCount);
    for (const bool wrt_weight : {false, true}) {
      // `needs_input_grad` counts only the tensor arguments.
      if (!context->needs_input_grad(wrt_weight ? 1 : 0)) continue;
      grad_inputs[wrt_weight ? kWeight : kInput] = call_operator<&packed_conv2d_backward>(
          "nopad::packed_conv2d_backward", grad_conv_output, input, to_sym_ints(sizes), weight,
          stride, padding, dilation, groups, wrt_weight);
    }
    const Layout output_layout =
        infer_conv_layout(Layout::from_flat(sizes), get_concrete_shape(weight),
                          parse_conv_options(stride, padding, dilation, groups));
    if (saved_data["bias_needs_grad"].toBool()) {
      grad_inputs[kBias] =
          ops::segment_sums(grad_conv_output, {0, output_layout.pixels()}).squeeze(0);
    }
    if (saved_data["residual_needs_grad"].toBool()) {
      grad_inputs[kResidual] =
          compute_residual_gradient({grad_conv_output, output_layout},
                                    Layout::from_flat(saved_data["residual_sizes"].toIntVector()));
    }
    return grad_inputs;
  }
};

/// Double backward. grad_input is bilinear in (grad_output, weight), and grad_weight in
/// (grad_output, input), so their derivatives are again `packed_conv2d` and its backward.
struct ConvGradientFunction : torch::autograd::Function<ConvGradientFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& grad_output,
                            const at::Tensor& input, c10::SymIntArrayRef sizes,
                            const at::Tensor& weight, c10::IntArrayRef stride,
                            c10::IntArrayRef padding, c10::IntArrayRef dilation, int64_t groups,
                            bool wrt_weight) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    context->save_for_backward({grad_output, input, weight});
    context->saved_data = {{"sizes", sizes},       {"stride", stride}, {"padding", padding},
                           {"dilation", dilation}, {"groups", groups}, {"wrt_weight", wrt_weight}};
    return call_operator<&packed_conv2d_backward>("nopad::packed_conv2d_backward", grad_output,
                                                  input, sizes, weight, stride, padding, dilation,
                                                  groups, wrt_weight);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_grad_outputs) {
    constexpr size_t kGradOutput = 0, kInput = 1, kWeight = 3, kArgumentCount = 9;
    const auto saved = context->get_saved_variables();
    auto& saved_data = context->saved_data;
    const bool wrt_weight = saved_data["wrt_weight"].toBool();
    const auto sizes = saved_data["sizes"].toSymIntVector();
    const auto stride = saved_data["stride"].toIntVector();
    const auto padding = saved_data["padding"].toIntVector();
    const auto dilation = saved_data["dilation"].toIntVector();
    const int64_t groups = saved_data["groups"].toInt();
    const at::Tensor& input = wrt_weight ? saved[1] : grad_grad_outputs[0];
    const at::Tensor& weight = wrt_weight ? grad_grad_outputs[0] : saved[2];
    variable_list grad_inputs(kArgumentCount);
    grad_inputs[kGradOutput] = call_operator<&packed_conv2d>(
        "nopad::packed_conv2d", input, sizes, weight, /*bias=*/std::nullopt, stride, padding,
        dilation, groups, /*residual=*/std::nullopt, c10::SymIntArrayRef(), /*relu=*/false);
    grad_inputs[wrt_weight ? kInput : kWeight] = call_operator<&packed_conv2d_backward>(
        "nopad::packed_conv2d_backward", saved[0], input, sizes, weight, stride, padding, dilation,
        groups, !wrt_weight);
    return grad_inputs;
  }
};

at::Tensor convolve_with_aten(const ImageBatch& input, const Layout& output_layout,
                              const at::Tensor& weight, const OptionalTensor& bias,
                              const ops::ConvOptions& options, const ConvEpilogue& epilogue) {
  ImageBatch output = is_pointwise(weight.sizes(), options)
                          ? input.with_values(at::linear(input.values(), weight.flatten(1), bias))
                          : convolve_per_image(input, output_layout, weight, bias, options);
  if (epilogue.residual) output = ops::upsample_add(output, *epilogue.residual);
  if (epilogue.activation != Activation::kRelu) return output.values();
  return is_cpu_inference({output.values()}) ? output.values().relu_() : output.values().relu();
}

at::Tensor apply_unfused_activation(const at::Tensor& values, Activation activation) {
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return values.relu();
    case Activation::kRelu6:
      return at::relu6(values);
    case Activation::kHardswish:
      return at::hardswish(values);
    case Activation::kSilu:
      return apply_silu(values);
    case Activation::kGelu:
      return at::gelu(values);
  }
  return values;
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  const std::string signature =
      "(Tensor input, SymInt[] sizes, Tensor weight, Tensor? bias, int[2] stride, int[2] padding, "
      "int[2] dilation, int groups, Tensor? residual=None, SymInt[] residual_sizes=[], "
      "bool relu=False) -> Tensor";
  library.def(("conv2d" + signature).c_str(), dispatch_conv2d);
  define_operator(library, "packed_conv2d" + signature, packed_conv2d,
                  make_autograd_kernel<PackedConvFunction>(packed_conv2d));
  define_operator(
      library,
      "packed_conv2d_backward(Tensor grad_output, Tensor input, SymInt[] sizes, Tensor weight, "
      "int[2] stride, int[2] padding, int[2] dilation, int groups, bool wrt_weight) -> Tensor",
      packed_conv2d_backward, make_autograd_kernel<ConvGradientFunction>(packed_conv2d_backward));
}

}  // namespace

ConvBackend select_conv_backend(std::initializer_list<at::Tensor> operands,
                                const ops::ConvOptions& options) {
  if (use_cuda_kernels(operands)) return ConvBackend::kGpu;
  const at::Tensor& weight = operands.begin()[1];
  const bool is_autocast =
      at::autocast::is_autocast_enabled(at::kCPU) && weight.scalar_type() != at::kDouble;
  const bool needs_aten =
      (options.groups > 1 || options.dilation != Size{1, 1}) && is_under_func_transform(operands);
  return use_cpu_kernels(weight) && !is_autocast && !needs_aten ? ConvBackend::kCpu
                                                                : ConvBackend::kAten;
}

ImageBatch convolve(const ImageBatch& input, const at::Tensor& weight, const OptionalTensor& bias,
                    const ops::ConvOptions& options, const ConvEpilogue& epilogue,
                    const GpuGemmOptions& gemm_options) {
  const Layout output_layout = infer_conv_layout(input.layout(), weight.sizes(), options);
  check_conv_input(input, weight.sizes(), options, epilogue.residual);
  check_same_device("conv2d", "weight", weight, "input", input.values());
  check_conv_bias(bias, weight.size(0));
  const std::initializer_list<at::Tensor> operands{
      input.values(), weight, bias.value_or(at::Tensor()),
      epilogue.residual ? epilogue.residual->values() : at::Tensor()};
  const ConvBackend backend = select_conv_backend(operands, options);

  // Only relu(conv + residual) has a fused backward, so other epilogues are fused only in
  // inference.
  const bool has_fused_backward =
      epilogue.activation <= Activation::kRelu && !epilogue.residual_after_activation;
  const bool needs_grad =
      c10::GradMode::is_enabled() && std::ranges::any_of(operands, &at::Tensor::requires_grad);
  const bool dtypes_match = std::ranges::all_of(operands, [&](const at::Tensor& operand) {
    return !operand.defined() || operand.dtype() == weight.dtype();
  });
  if (backend == ConvBackend::kGpu && (has_fused_backward || !needs_grad))
    return convolve_on_gpu(input, output_layout, weight, bias, options, epilogue, gemm_options);
  if (backend == ConvBackend::kCpu && has_fused_backward) {
    return {call_conv_operator<&packed_conv2d>("nopad::packed_conv2d", input, weight, bias, options,
                                               epilogue.residual,
                                               epilogue.activation == Activation::kRelu),
            output_layout};
  }
  if (backend == ConvBackend::kCpu && dtypes_match && is_cpu_inference(operands))
    return PackedConv(weight, bias, options)(input, epilogue);
  if (has_fused_backward)
    return {convolve_with_aten(input, output_layout, weight, bias, options, epilogue),
            output_layout};

  const bool fuses_activation = epilogue.activation <= Activation::kRelu;
  const ConvEpilogue fused{epilogue.residual_after_activation ? std::nullopt : epilogue.residual,
                           fuses_activation ? epilogue.activation : Activation::kNone};
  ImageBatch output = convolve(input, weight, bias, options, fused, gemm_options);
  if (!fuses_activation)
    output = output.with_values(apply_unfused_activation(output.values(), epilogue.activation));
  if (!epilogue.residual || !epilogue.residual_after_activation) return output;
  return ops::upsample_add(output, *epilogue.residual);
}

ImageBatch ops::conv2d(const ImageBatch& input, const at::Tensor& weight,
                       const OptionalTensor& bias, const ConvOptions& options,
                       const ConvFusion& fusion) {
  return {call_conv_operator<&dispatch_conv2d>("nopad::conv2d", input, weight, bias, options,
                                               fusion.addend, fusion.relu),
          infer_conv_layout(input.layout(), weight.sizes(), options)};
}

}  // namespace nopad
