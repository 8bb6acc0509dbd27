// roi_pool and its position-sensitive variant, which share a sampler.
#include <torch/csrc/autograd/custom_function.h>

#include <nopad/ops/roi.h>
#include <nopad/ops/roi/call.h>
#include <nopad/ops/roi/pool/geometry.h>
#include <nopad/ops/runtime/linear_autograd.h>

namespace nopad {
namespace {

at::Tensor run_roi_pool(const at::Tensor& input, c10::SymIntArrayRef sizes, bool dense,
                        const at::Tensor& boxes, c10::SymIntArrayRef box_offsets,
                        c10::IntArrayRef output_size, double spatial_scale) {
  const char* op = "roi_pool";
  const RoiArguments arguments{op, sizes, dense, boxes, box_offsets, output_size, spatial_scale};
  check_floating(op, "input", input);
  return run_roi_forward(arguments, input, [](RoiCall& call, const at::Tensor& output) {
    dispatch_float_type(output.scalar_type(), [&]<typename T>(T) {
      call.workspace().run(
          RoiMaxForward<T>{call.upload_rois<T>(), output.data_ptr<T>(), /*argmax=*/nullptr});
    });
  });
}

/// Recomputes the argmax, so that the forward pass need not store a second output-sized tensor.
at::Tensor run_roi_pool_backward(const at::Tensor& grad_output, const at::Tensor& input,
                                 c10::SymIntArrayRef sizes, bool dense, const at::Tensor& boxes,
                                 c10::SymIntArrayRef box_offsets, c10::IntArrayRef output_size,
                                 double spatial_scale) {
  const char* op = "roi_pool";
  const RoiArguments arguments{op, sizes, dense, boxes, box_offsets, output_size, spatial_scale};
  check_floating(op, "input", input);
  const at::Tensor output = arguments.allocate_pooled_output(input);
  TORCH_CHECK_VALUE(grad_output.sym_sizes() == output.sym_sizes(), op,
                    ": grad_output must have shape ", output.sym_sizes(), ", got ",
                    grad_output.sym_sizes());
  TORCH_CHECK_VALUE(grad_output.dtype() == output.dtype(), op, ": grad_output must have dtype ",
                    output.scalar_type(), ", got ", grad_output.scalar_type());
  if (output.is_meta()) return arguments.allocate_grad_input(grad_output).front();
  RoiCall call(arguments, input);
  check_in_range("roi_pool_backward", "the pixel count of a feature map", call.max_pixel_count(), 0,
                 UINT32_MAX);
  const void* argmax = nullptr;
  dispatch_float_type(output.scalar_type(), [&]<typename T>(T) {
    if (output.numel() == 0) return;
    auto* indices = call.workspace().allocate<Bits<OpMath<T>>>(output.numel());
    call.workspace().run(RoiMaxForward<T>{call.upload_rois<T>(), /*output=*/nullptr, indices});
    argmax = indices;
  });
  return run_roi_backward(arguments, grad_output, RoiPoolSampler{}, argmax).front();
}

struct RoiPoolFunction : torch::autograd::Function<RoiPoolFunction> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            c10::SymIntArrayRef sizes, bool dense, const at::Tensor& boxes,
                            c10::SymIntArrayRef box_offsets, c10::IntArrayRef output_size,
                            double spatial_scale) {
    context->save_for_backward({input, boxes});
    context->saved_data = {{"sizes", sizes},
                           {"dense", dense},
                           {"box_offsets", box_offsets},
                           {"output_size", output_size},
                           {"spatial_scale", spatial_scale}};
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return call_operator<&run_roi_pool>("nopad::roi_pool", input, sizes, dense, boxes, box_offsets,
                                        output_size, spatial_scale);
  }

  static torch::autograd::variable_list backward(
      torch::autograd::AutogradContext* context,
      const torch::autograd::variable_list& grad_output) {
    const auto saved = context->get_saved_variables();
    auto& data = context->saved_data;
    torch::autograd::variable_list grad_input(7);  // one entry for each argument of `forward`
    grad_input.front() = call_operator<&run_roi_pool_backward>(
        "nopad::roi_pool_backward", grad_output.front(), saved[0], data["sizes"].toSymIntVector(),
        data["dense"].toBool(), saved[1], data["box_offsets"].toSymIntVector(),
        data["output_size"].toIntVector(), data["spatial_scale"].toDouble());
    return grad_input;
  }
};

at::Tensor run_roi_pool_autograd(const at::Tensor& input, c10::SymIntArrayRef sizes, bool dense,
                                 const at::Tensor& boxes, c10::SymIntArrayRef box_offsets,
                                 c10::IntArrayRef output_size, double spatial_scale) {
  return RoiPoolFunction::apply(input, sizes, dense, boxes, box_offsets, output_size,
                                spatial_scale);
}

/// `input_or_grad` is input, or grad_output if `is_backward`.
template <bool is_backward>
at::Tensor run_ps_roi_pool(const at::Tensor& input_or_grad, c10::SymIntArrayRef sizes, bool dense,
                           const at::Tensor& boxes, c10::SymIntArrayRef box_offsets,
                           c10::IntArrayRef output_size, double spatial_scale) {
  const RoiArguments arguments{
      "ps_roi_pool", sizes,       dense,         boxes,
      box_offsets,   output_size, spatial_scale, /*position_sensitive=*/true};
  const RoiPoolSampler sampler{.position_sensitive = true};
  return is_backward ? run_roi_backward(arguments, input_or_grad, sampler).front()
                     : run_roi_average_pooling(arguments, input_or_grad, sampler);
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  const std::string schema_suffix =
      std::string(kRoiSchemaArguments) + ", float spatial_scale) -> Tensor";
  define_operator(library, "roi_pool(Tensor input, " + schema_suffix, run_roi_pool,
                  torch::CppFunction(run_roi_pool_autograd));
  define_operator(library, "roi_pool_backward(Tensor grad_output, Tensor input, " + schema_suffix,
                  run_roi_pool_backward);
  define_operator(library, "ps_roi_pool(Tensor input, " + schema_suffix, run_ps_roi_pool<false>,
                  make_linear_autograd());
  define_operator(library, "ps_roi_pool_backward(Tensor grad_output, " + schema_suffix,
                  run_ps_roi_pool<true>, make_linear_autograd());
}

}  // namespace

at::Tensor ops::roi_pool(const ImageBatch& input, const BoxBatch& boxes, Size output_size,
                         double spatial_scale) {
  return call_roi_operator<&run_roi_pool>("nopad::roi_pool", input, boxes, output_size,
                                          spatial_scale);
}

at::Tensor ops::ps_roi_pool(const ImageBatch& input, const BoxBatch& boxes, Size output_size,
                            double spatial_scale) {
  return call_roi_operator<&run_ps_roi_pool<false>>("nopad::ps_roi_pool", input, boxes, output_size,
                                                    spatial_scale);
}

}  // namespace nopad
