#include <ATen/ops/silu.h>
#include <torch/csrc/autograd/custom_function.h>

#include <nopad/ops/layers/silu/kernels.h>
#include <nopad/ops/layers/silu/silu.h>
#include <nopad/ops/runtime/operator.h>
#include <nopad/ops/runtime/per_image.h>

namespace nopad {
namespace {

/// Runs the forward pass if `grad_output` is undefined, and otherwise the backward pass.
at::Tensor run_silu(const at::Tensor& rows, const at::Tensor& grad_output) {
  const at::Tensor input = make_channels_contiguous(rows);
  const at::Tensor grad_rows =
      grad_output.defined() ? make_channels_contiguous(grad_output) : input;
  at::Tensor output = allocate_output(rows.sym_sizes(), rows.options());
  Workspace(rows.device())
      .run(SiluRows{rows.size(0),
                    rows.size(1),
                    {input.const_data_ptr<float>(), input.stride(0)},
                    {grad_output.defined() ? grad_rows.const_data_ptr<float>() : nullptr,
                     grad_rows.stride(0)},
                    {output.data_ptr<float>(), rows.size(1)}});
  return output;
}

struct SiluFunction : torch::autograd::Function<SiluFunction> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& rows) {
    context->save_for_backward({rows});
    return run_silu(rows, {});
  }

  static torch::autograd::variable_list backward(
      torch::autograd::AutogradContext* context,
      const torch::autograd::variable_list& grad_output) {
    const at::Tensor rows = context->get_saved_variables()[0];
    if (is_cpu_inference({rows, grad_output[0]})) return {run_silu(rows, grad_output[0])};
    // This fallback is differentiable, for second derivatives.
    const at::Tensor sigmoid = rows.sigmoid();
    return {sigmoid.neg().add(1).mul(rows).add(1).mul(sigmoid).mul(grad_output[0])};
  }
};

}  // namespace

at::Tensor apply_silu(const at::Tensor& rows) {
  const bool is_supported = rows.scalar_type() == at::kFloat && rows.numel() > 0 &&
                            use_cpu_kernels(rows) && !is_under_func_transform({rows}) &&
                            is_cpu_inference({rows.detach()});
  return is_supported ? SiluFunction::apply(rows) : at::silu(rows);
}

}  // namespace nopad
