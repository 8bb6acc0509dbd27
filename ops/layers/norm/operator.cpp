// Batch, group and instance normalization. A segment is a range of pixels that share statistics.
// `moments` is float64 [segments, groups, 2]: (mean, variance). Frozen moments are running
// statistics, which are used instead of the statistics of the input.
#include <ATen/autocast_mode.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/custom_function.h>

#include <nopad/nested/segments.h>
#include <nopad/ops/layers/norm/errors.h>
#include <nopad/ops/layers/norm/kernels.h>
#include <nopad/ops/layers/segment_reduce/chunk_plan.h>
#include <nopad/ops/runtime/operator.h>
#include <nopad/ops/statistics.h>

namespace nopad {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using OptionalTensor = std::optional<at::Tensor>;
using TensorPair = std::tuple<at::Tensor, at::Tensor>;

void check_channel_parameter(const char* name, const OptionalTensor& parameter,
                             const at::Tensor& input) {
  if (!parameter) return;
  check_same_device("normalize", name, *parameter, "input", input);
  check_floating("normalize", name, *parameter);
  TORCH_CHECK_VALUE(parameter->dim() == 1 && parameter->sym_size(0) == input.sym_size(1),
                    "normalize: ", name, " must be [", input.sym_size(1), "], got ",
                    parameter->sym_sizes());
}

void check_norm_arguments(const at::Tensor& input, c10::SymIntArrayRef offsets, int64_t groups,
                          const OptionalTensor& moments) {
  check_floating("normalize", "input", input);
  TORCH_CHECK_VALUE(input.dim() == 2, "normalize: input must be [rows, channels], got ",
                    input.sym_sizes());
  TORCH_CHECK_VALUE(!offsets.empty(), "normalize: offsets must not be empty");
  TORCH_CHECK_VALUE(groups > 0 && input.sym_size(1) % groups == 0, "normalize: input channels (",
                    input.sym_size(1), ") must be divisible by groups (", groups, ")");
  if (!input.is_meta())
    check_offsets("normalize: offsets", to_concrete_ints(offsets), input.size(0));
  if (!moments) return;
  check_same_device("normalize", "a running statistic", *moments, "input", input);
  const std::vector<c10::SymInt> shape{std::ssize(offsets) - 1, groups, 2};
  TORCH_CHECK_VALUE(moments->scalar_type() == at::kDouble && moments->sym_sizes().equals(shape),
                    "normalize: moments must be float64 ", c10::SymIntArrayRef(shape), ", got ",
                    moments->sym_sizes());
}

/// Runs the kernels of kernels.h for one call, and owns their temporary buffers.
template <typename T>
class NormKernelRunner {
 public:
  NormKernelRunner(const at::Tensor& input, c10::IntArrayRef offsets)
      : workspace_(input.device()),
        plan_(workspace_, offsets, input.size(1)),
        input_(input.contiguous()) {
    const int64_t coefficient_count = plan_.chunks().segment_count * input.size(1);
    OpMath<T>* affine = workspace_.allocate<OpMath<T>>(4 * coefficient_count);
    affine_ = {affine, affine + coefficient_count, affine + 2 * coefficient_count,
               affine + 3 * coefficient_count};
  }

  /// Returns the two per-channel sums of `SumDeviations` as float64 [segments, 2 * channels].
  at::Tensor sum_deviations(const T* grad_output) {
    const at::Tensor deviation_sums = allocate_output(
        {plan_.chunks().chunk_count, 2 * input_.size(1)}, input_.options().dtype(at::kDouble));
    workspace_.run(SumDeviations<T>{plan_.chunks(), input_.const_data_ptr<T>(), grad_output,
                                    deviation_sums.data_ptr<double>()});
    return plan_.reduce_chunk_sums(deviation_sums);
  }

  const OpMath<T>* convert_parameter(const OptionalTensor& parameter) {
    if (!parameter) return nullptr;
    return parameters_.emplace_back(to_contiguous<OpMath<T>>(*parameter))
        .template data_ptr<OpMath<T>>();
  }

  NormParams<T> make_params(const at::Tensor& moments, bool is_frozen,
                            const at::Tensor& deviation_sums, const OptionalTensor& weight,
                            double eps) {
    return {plan_.chunks(),
            moments.size(1),
            input_.const_data_ptr<T>(),
            convert_parameter(weight),
            eps,
            is_frozen,
            moments.data_ptr<double>(),
            deviation_sums.defined() ? deviation_sums.data_ptr<double>() : nullptr,
            affine_};
  }

  void apply_affine(const T* grad_output, const at::Tensor& output) {
    workspace_.run(ApplyChannelAffine<T>{plan_.chunks(), affine_, input_.const_data_ptr<T>(),
                                         grad_output, output.data_ptr<T>()});
  }

  Workspace& workspace() { return workspace_; }

 private:
  Workspace workspace_;
  ChunkPlan plan_;
  at::Tensor input_;
  std::vector<at::Tensor> parameters_;
  ChannelAffine<OpMath<T>> affine_;
};

TensorPair normalize(const at::Tensor& input, c10::SymIntArrayRef offsets, int64_t groups,
                     const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                     const OptionalTensor& frozen_moments) {
  check_norm_arguments(input, offsets, groups, frozen_moments);
  check_channel_parameter("weight", weight, input);
  check_channel_parameter("bias", bias, input);
  const at::Tensor output = allocate_output(input.sym_sizes(), input.options());
  const at::Tensor moments =
      allocate_output({std::ssize(offsets) - 1, groups, 2}, input.options().dtype(at::kDouble));
  if (output.is_meta()) return {output, moments};

  if (frozen_moments) moments.copy_(*frozen_moments);
  dispatch_float_type(input.scalar_type(), [&]<typename T>(T) {
    NormKernelRunner<T> kernels(input, to_concrete_ints(offsets));
    const at::Tensor deviation_sums =
        frozen_moments ? at::Tensor() : kernels.sum_deviations(/*grad_output=*/nullptr);
    kernels.workspace().run(ComputeNormAffine<T>{
        kernels.make_params(moments, frozen_moments.has_value(), deviation_sums, weight, eps),
        kernels.convert_parameter(bias)});
    kernels.apply_affine(/*grad_output=*/nullptr, output);
  });
  return {output, moments};
}

/// Returns the input's gradient, and the bias and weight gradients as float64 [2, channels].
TensorPair normalize_backward(const at::Tensor& grad_output, const at::Tensor& input,
                              c10::SymIntArrayRef offsets, const at::Tensor& moments,
                              bool is_frozen, const OptionalTensor& weight, double eps) {
  check_norm_arguments(input, offsets, moments.sym_size(1).guard_int(__FILE__, __LINE__), moments);
  check_channel_parameter("weight", weight, input);
  check_same_device("normalize", "grad_output", grad_output, "input", input);
  TORCH_CHECK_VALUE(
      grad_output.sym_sizes() == input.sym_sizes() && grad_output.dtype() == input.dtype(),
      "normalize_backward: grad_output must be ", input.dtype(), " ", input.sym_sizes(), ", got ",
      grad_output.dtype(), " ", grad_output.sym_sizes());
  const at::Tensor grad_input = allocate_output(input.sym_sizes(), input.options());
  if (input.is_meta())
    return {grad_input, allocate_output({2, input.sym_size(1)}, moments.options())};

  const at::Tensor grad_contiguous = grad_output.contiguous();
  const at::Tensor moments_contiguous = moments.contiguous();
  at::Tensor grad_bias_and_weight;
  dispatch_float_type(input.scalar_type(), [&]<typename T>(T) {
    NormKernelRunner<T> kernels(input, to_concrete_ints(offsets));
    const at::Tensor deviation_sums = kernels.sum_deviations(grad_contiguous.const_data_ptr<T>());
    kernels.workspace().run(ComputeNormBackwardAffine<T>{
        kernels.make_params(moments_contiguous, is_frozen, deviation_sums, weight, eps)});
    kernels.apply_affine(grad_contiguous.const_data_ptr<T>(), grad_input);
    grad_bias_and_weight = ChunkPlan(kernels.workspace(), {0, deviation_sums.size(0)},
                                     deviation_sums.size(1), /*remaining_passes=*/1)
                               .sum(deviation_sums);
  });
  return {grad_input, grad_bias_and_weight.view({2, input.size(1)})};
}

/// Computes `normalize_backward` with differentiable operators, for second derivatives.
TensorPair normalize_backward_composite(const at::Tensor& grad_output, const at::Tensor& input,
                                        c10::IntArrayRef offsets, const at::Tensor& moments,
                                        bool is_frozen, const OptionalTensor& weight, double eps) {
  const int64_t groups = moments.size(1);
  const auto broadcast_to_pixels = [&](const at::Tensor& per_group) {
    return ops::segment_broadcast(per_group.repeat_interleave(input.size(1) / groups, 1), offsets);
  };
  const auto compute_group_mean = [&](const at::Tensor& rows) {
    return broadcast_to_pixels(
        ops::segment_means(rows, offsets).unflatten(1, {groups, -1}).mean(2));
  };
  const at::Tensor values = input.to(at::kDouble), grad_values = grad_output.to(at::kDouble);
  const at::Tensor centered = values.sub(is_frozen ? broadcast_to_pixels(moments.select(2, 0))
                                                   : compute_group_mean(values));
  const at::Tensor variance =
      is_frozen ? broadcast_to_pixels(moments.select(2, 1)) : compute_group_mean(centered.square());
  const at::Tensor inverse_std = variance.add(eps).rsqrt(), normalized = centered.mul(inverse_std);
  at::Tensor grad = weight ? grad_values.mul(*weight) : grad_values;
  if (!is_frozen)
    grad = grad.sub(compute_group_mean(grad))
               .sub(normalized.mul(compute_group_mean(grad.mul(normalized))));
  return {grad.mul(inverse_std).to(input.scalar_type()),
          at::stack({grad_values.sum(0), grad_values.mul(normalized).sum(0)})};
}

struct NormFunction : torch::autograd::Function<NormFunction> {
  static variable_list forward(AutogradContext* context, const at::Tensor& input,
                               const OptionalTensor& weight, const OptionalTensor& bias,
                               c10::SymIntArrayRef offsets, int64_t groups, double eps,
                               const OptionalTensor& frozen_moments) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    auto [output, moments] = call_operator<&normalize>("nopad::normalize", input, offsets, groups,
                                                       weight, bias, eps, frozen_moments);
    context->mark_non_differentiable({moments});
    context->save_for_backward({input, moments, weight.value_or(at::Tensor())});
    context->saved_data = {{"offsets", offsets},
                           {"eps", eps},
                           {"is_frozen", frozen_moments.has_value()},
                           {"has_bias", bias.has_value()}};
    return {output, moments};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_output) {
    const auto saved = context->get_saved_variables();
    const auto &input = saved[0], &moments = saved[1];
    const OptionalTensor weight = saved[2].defined() ? OptionalTensor(saved[2]) : std::nullopt;
    auto& saved_data = context->saved_data;
    const std::vector<c10::SymInt> offsets = saved_data["offsets"].toSymIntVector();
    const bool is_frozen = saved_data["is_frozen"].toBool();
    const double eps = saved_data["eps"].toDouble();
    const auto [grad_input, grad_bias_and_weight] =
        c10::GradMode::is_enabled()
            ? normalize_backward_composite(grad_output[0], input, to_concrete_ints(offsets),
                                           moments, is_frozen, weight, eps)
            : call_operator<&normalize_backward>("nopad::normalize_backward", grad_output[0], input,
                                                 offsets, moments, is_frozen, weight, eps);
    variable_list gradients(7);  // one for each argument of `forward`
    gradients[0] = grad_input;
    if (weight) gradients[1] = grad_bias_and_weight[1];
    if (saved_data["has_bias"].toBool()) gradients[2] = grad_bias_and_weight[0];
    return gradients;
  }
};

TensorPair normalize_autograd(const at::Tensor& input, c10::SymIntArrayRef offsets, int64_t groups,
                              const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                              const OptionalTensor& frozen_moments) {
  const auto results =
      NormFunction::apply(input, weight, bias, offsets, groups, eps, frozen_moments);
  return {results[0], results[1]};
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  define_operator(library,
                  "normalize(Tensor input, SymInt[] offsets, int groups, Tensor? weight, "
                  "Tensor? bias, float eps, Tensor? frozen_moments) -> (Tensor, Tensor)",
                  normalize, torch::CppFunction(normalize_autograd));
  define_operator(library,
                  "normalize_backward(Tensor grad_output, Tensor input, SymInt[] offsets, "
                  "Tensor moments, bool is_frozen, Tensor? weight, float eps) -> (Tensor, Tensor)",
                  normalize_backward);
}

/// Returns the output and the float64 moments [segments, groups, 2]. Batch, group and instance norm
/// differ only in the `offsets` and `groups` that they pass.
TensorPair normalize_segments(const at::Tensor& input, c10::IntArrayRef offsets, int64_t groups,
                              const ops::NormOptions& options,
                              const OptionalTensor& frozen_moments = {}) {
  return call_operator<&normalize>("nopad::normalize", input, to_sym_ints(offsets), groups,
                                   options.weight, options.bias, options.eps, frozen_moments);
}

void check_running_statistics(const char* op, const ops::RunningStatistics& running_stats,
                              int64_t channels) {
  TORCH_CHECK_VALUE(running_stats.mean.has_value() == running_stats.variance.has_value(), op,
                    ": running_mean and running_var must be both given or both None");
  for (const auto& buffer : {running_stats.mean, running_stats.variance}) {
    if (!buffer) continue;
    TORCH_CHECK_VALUE(buffer->dim() == 1 && buffer->size(0) == channels, op,
                      ": running_mean and running_var must be [", channels, "], got ",
                      buffer->sizes());
    TORCH_CHECK_VALUE(!buffer->requires_grad() || !c10::GradMode::is_enabled(), op,
                      ": running_mean and running_var must not require a gradient");
  }
}

/// Normalizes each channel per segment if `use_input_stats`, and otherwise with `running_stats`.
ImageBatch normalize_channels(const char* op, const ImageBatch& input, c10::IntArrayRef offsets,
                              const ops::RunningStatistics& running_stats, bool use_input_stats,
                              const ops::NormOptions& options) {
  check_running_statistics(op, running_stats, input.channels());
  const auto& [mean, variance, momentum] = running_stats;
  if (!use_input_stats) {
    TORCH_CHECK_VALUE(mean && variance, op,
                      ": running_mean and running_var are required in eval mode");
    const at::Tensor frozen_moments = at::stack({*mean, *variance}, 1).to(at::kDouble).unsqueeze(0);
    return input.with_values(std::get<0>(normalize_segments(
        input.values(), {0, input.layout().pixels()}, input.channels(), options, frozen_moments)));
  }
  std::vector<double> bessel_factors;
  for (const int64_t pixel_count : offsets_to_counts(offsets)) {
    if (pixel_count == 1) {
      throw SingleValueStatisticsError(
          c10::str(op, ": expected more than one pixel per channel, got ", input));
    }
    bessel_factors.push_back(static_cast<double>(pixel_count) /
                             static_cast<double>(pixel_count - 1));
  }
  const auto [output, moments] =
      normalize_segments(input.values(), offsets, input.channels(), options);
  if (mean && variance && input.size() > 0) {
    const c10::NoGradGuard no_grad;
    const at::Tensor device_bessel_factors =
        copy_to_device(bessel_factors, moments.device()).unsqueeze(1);
    // As in torch, `tensor_data` avoids a version counter bump: no backward pass reads `buffer`.
    const auto update_running_stat = [&](const at::Tensor& buffer, const at::Tensor& statistic) {
      buffer.tensor_data().copy_(
          buffer.to(at::kDouble).lerp(statistic.mean(0), running_stats.momentum));
    };
    update_running_stat(*mean, moments.select(2, 0));
    update_running_stat(*variance, moments.select(2, 1).mul(device_bessel_factors));
  }
  return input.with_values(output);
}

}  // namespace

ImageBatch ops::group_norm(const ImageBatch& input, int64_t groups, const NormOptions& options) {
  at::Tensor values = input.values();
  // torch's autocast runs group_norm in float32, but only on CUDA.
  if (values.is_cuda() && values.element_size() == 2 &&
      at::autocast::is_autocast_enabled(at::kCUDA)) {
    values = values.to(at::kFloat);
  }
  return input.with_values(
      std::get<0>(normalize_segments(values, input.layout().offsets(), groups, options)));
}

ImageBatch ops::batch_norm(const ImageBatch& input, const RunningStatistics& running_stats,
                           bool use_input_stats, const NormOptions& options) {
  return normalize_channels("batch_norm", input, {0, input.layout().pixels()}, running_stats,
                            use_input_stats, options);
}

ImageBatch ops::instance_norm(const ImageBatch& input, const RunningStatistics& running_stats,
                              bool use_input_stats, const NormOptions& options) {
  return normalize_channels("instance_norm", input, input.layout().offsets(), running_stats,
                            use_input_stats, options);
}

}  // namespace nopad
