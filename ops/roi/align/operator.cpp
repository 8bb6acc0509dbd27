// roi_align and its quantized and position-sensitive variants, which share a sampler.
#include <cmath>

#include <nopad/ops/roi.h>
#include <nopad/ops/roi/align/geometry.h>
#include <nopad/ops/roi/call.h>
#include <nopad/ops/runtime/linear_autograd.h>

namespace nopad {
namespace {

RoiAlignSampler make_align_sampler(const char* op, int64_t sampling_ratio, bool aligned) {
  constexpr int64_t kMaxSamplingRatio = 1024;
  TORCH_CHECK_VALUE(sampling_ratio <= kMaxSamplingRatio, op, ": sampling_ratio must be at most ",
                    kMaxSamplingRatio, ", got ", sampling_ratio);
  return {static_cast<int>(std::max<int64_t>(sampling_ratio, 0)), aligned};
}

/// Runs the forward pass if `input_or_grad` is the list of levels, and the backward pass if it is
/// the grad_output tensor.
template <typename Operand>
auto run_roi_align(Operand input_or_grad, c10::SymIntArrayRef sizes, bool dense,
                   const at::Tensor& boxes, c10::SymIntArrayRef box_offsets,
                   c10::IntArrayRef output_size, c10::ArrayRef<double> scales,
                   int64_t sampling_ratio, bool aligned, double canonical_scale,
                   int64_t canonical_level) {
  const RoiArguments arguments{
      "roi_align",     sizes,          dense,  boxes,
      box_offsets,     output_size,    scales, /*position_sensitive=*/false,
      canonical_scale, canonical_level};
  const RoiAlignSampler sampler = make_align_sampler(arguments.op, sampling_ratio, aligned);
  if constexpr (std::is_same_v<Operand, at::TensorList>) {
    return run_roi_average_pooling(arguments, input_or_grad, sampler);
  } else {
    return run_roi_backward(arguments, input_or_grad, sampler);
  }
}

/// `input_or_grad` is input, or grad_output if `is_backward`.
template <bool is_backward>
at::Tensor run_ps_roi_align(const at::Tensor& input_or_grad, c10::SymIntArrayRef sizes, bool dense,
                            const at::Tensor& boxes, c10::SymIntArrayRef box_offsets,
                            c10::IntArrayRef output_size, double spatial_scale,
                            int64_t sampling_ratio) {
  const RoiArguments arguments{
      "ps_roi_align", sizes,       dense,         boxes,
      box_offsets,    output_size, spatial_scale, /*position_sensitive=*/true};
  const auto sampler = make_align_sampler(arguments.op, sampling_ratio, /*aligned=*/true);
  return is_backward ? run_roi_backward(arguments, input_or_grad, sampler).front()
                     : run_roi_average_pooling(arguments, input_or_grad, sampler);
}

at::Tensor run_quantized_roi_align(const at::Tensor& input, c10::SymIntArrayRef sizes, bool dense,
                                   const at::Tensor& boxes, c10::SymIntArrayRef box_offsets,
                                   c10::IntArrayRef output_size, double spatial_scale,
                                   int64_t sampling_ratio, bool aligned, double scale,
                                   int64_t zero_point, std::optional<double> output_scale,
                                   std::optional<int64_t> output_zero_point) {
  const char* op = "quantized_roi_align";
  const RoiArguments arguments{op, sizes, dense, boxes, box_offsets, output_size, spatial_scale};
  const RoiAlignSampler sampler = make_align_sampler(op, sampling_ratio, aligned);
  const at::ScalarType dtype = input.scalar_type();
  TORCH_CHECK_TYPE(dtype == at::kChar || dtype == at::kByte, op,
                   ": input must have dtype int8 or uint8, got ", dtype);
  const double result_scale = output_scale.value_or(scale);
  const int64_t result_zero_point = output_zero_point.value_or(zero_point);
  for (const auto& [name, value] : {std::pair("scale", scale), {"output_scale", result_scale}}) {
    TORCH_CHECK_VALUE(value > 0 && std::isnormal(static_cast<float>(value)), op, ": ", name,
                      " must be a positive float32, got ", value);
  }
  const int64_t quant_min = dtype == at::kChar ? -128 : 0;
  check_in_range(op, "zero_point", zero_point, quant_min, quant_min + 255);
  check_in_range(op, "output_zero_point", result_zero_point, quant_min, quant_min + 255);
  // The kernel sums (q - zero_point) unscaled, so output_scale == scale adds no rounding error.
  const RoiQuantization dequantization{1, static_cast<float>(zero_point)};
  const RoiQuantization requantization{
      static_cast<float>(std::clamp(result_scale / scale, 1e-30, 1e30)),
      static_cast<float>(result_zero_point)};
  return run_roi_forward(arguments, input, [&](RoiCall& call, const at::Tensor& output) {
    const auto launch = [&]<typename T>(T* data) {
      call.workspace().run(RoiMeanForward<RoiAlignSampler, T>{call.upload_rois<T>(), sampler, data,
                                                              dequantization, requantization});
    };
    if (dtype == at::kChar) return launch(output.data_ptr<int8_t>());
    launch(output.data_ptr<uint8_t>());
  });
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  const std::string multi_level_schema = std::string(kRoiSchemaArguments) +
                                         ", float[] scales, int sampling_ratio, bool aligned, "
                                         "float canonical_scale=224., int canonical_level=4)";
  define_operator(library, "roi_align(Tensor[] input, " + multi_level_schema + " -> Tensor",
                  run_roi_align<at::TensorList>, make_linear_autograd());
  define_operator(library,
                  "roi_align_backward(Tensor grad_output, " + multi_level_schema + " -> Tensor[]",
                  run_roi_align<const at::Tensor&>, make_linear_autograd());

  const std::string single_level_schema =
      std::string(kRoiSchemaArguments) + ", float spatial_scale, int sampling_ratio";
  define_operator(library, "ps_roi_align(Tensor input, " + single_level_schema + ") -> Tensor",
                  run_ps_roi_align<false>, make_linear_autograd());
  define_operator(
      library, "ps_roi_align_backward(Tensor grad_output, " + single_level_schema + ") -> Tensor",
      run_ps_roi_align<true>, make_linear_autograd());
  define_operator(library,
                  "quantized_roi_align(Tensor input, " + single_level_schema +
                      ", bool aligned, float scale, int zero_point, float? output_scale=None, "
                      "int? output_zero_point=None) -> Tensor",
                  run_quantized_roi_align);
}

}  // namespace

at::Tensor ops::roi_align(const ImageBatch& input, const BoxBatch& boxes, Size output_size,
                          double spatial_scale, const RoiAlignOptions& options) {
  return multi_scale_roi_align(input, boxes, output_size, spatial_scale, options);
}

at::Tensor ops::multi_scale_roi_align(c10::ArrayRef<ImageBatch> input, const BoxBatch& boxes,
                                      Size output_size, c10::ArrayRef<double> scales,
                                      const RoiAlignOptions& options) {
  std::vector<at::Tensor> values;
  std::vector<int64_t> sizes;
  for (const ImageBatch& level : input) {
    TORCH_CHECK_VALUE(level.size() == input.front().size(),
                      "roi_align: the levels of input must have equal image counts, got ",
                      input.front().size(), " and ", level.size());
    values.push_back(level.values());
    sizes.append_range(level.layout().flat());
  }
  return call_operator<&run_roi_align<at::TensorList>>(
      "nopad::roi_align", values, to_sym_ints(sizes), /*dense=*/false, boxes.values(),
      to_sym_ints(boxes.offsets()), std::array{output_size.height, output_size.width}, scales,
      options.sampling_ratio, options.aligned, options.canonical_scale, options.canonical_level);
}

at::Tensor ops::quantized_roi_align(const ImageBatch& input,
                                    QuantizationParameters input_parameters, const BoxBatch& boxes,
                                    Size output_size, double spatial_scale,
                                    const RoiAlignOptions& options,
                                    std::optional<QuantizationParameters> output_parameters) {
  const QuantizationParameters output = output_parameters.value_or(input_parameters);
  return call_roi_operator<&run_quantized_roi_align>(
      "nopad::quantized_roi_align", input, boxes, output_size, spatial_scale,
      options.sampling_ratio, options.aligned, input_parameters.scale, input_parameters.zero_point,
      output.scale, output.zero_point);
}

at::Tensor ops::ps_roi_align(const ImageBatch& input, const BoxBatch& boxes, Size output_size,
                             double spatial_scale, int64_t sampling_ratio) {
  return call_roi_operator<&run_ps_roi_align<false>>("nopad::ps_roi_align", input, boxes,
                                                     output_size, spatial_scale, sampling_ratio);
}

}  // namespace nopad
