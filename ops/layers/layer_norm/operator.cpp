#include <ATen/ops/layer_norm.h>

#include <nopad/ops/layers/layer_norm/kernels.h>
#include <nopad/ops/layers/layer_norm/layer_norm.h>
#include <nopad/ops/runtime/operator.h>
#include <nopad/ops/runtime/parallel.h>
#include <nopad/ops/runtime/per_image.h>
#include <nopad/ops/runtime/task_kernel.h>

namespace nopad {

at::Tensor apply_layer_norm(const at::Tensor& input, const ops::NormOptions& options) {
  const int64_t channels = input.size(-1);
  const auto is_supported = [&](const std::optional<at::Tensor>& tensor) {
    return !tensor || (tensor->scalar_type() == at::kFloat && tensor->size(-1) == channels &&
                       is_cpu_inference({*tensor}));
  };
  if (!use_cpu_kernels(input) || input.numel() == 0 || !is_supported(input) ||
      !is_supported(options.weight) || !is_supported(options.bias)) {
    return at::layer_norm(input, {channels}, options.weight, options.bias, options.eps);
  }
  const at::Tensor rows = input.contiguous();
  const at::Tensor weight = options.weight ? options.weight->contiguous() : rows.new_ones(channels);
  const at::Tensor bias = options.bias ? options.bias->contiguous() : rows.new_zeros(channels);
  at::Tensor output = allocate_output(rows.sym_sizes(), rows.options());
  constexpr int64_t kTaskElements = 1 << 15;
  const int64_t row_count = rows.numel() / channels, task_rows = ceil_div(kTaskElements, channels);
  const StridedRows<const float> source{rows.const_data_ptr<float>(), channels};
  const StridedRows<float> destination{output.data_ptr<float>(), channels};
  parallel_tasks(ceil_div(row_count, task_rows), [&](int64_t task, int /*thread*/) {
    const int64_t first = task * task_rows;
    run_task_kernel(LayerNormRows{std::min(task_rows, row_count - first),
                                  channels,
                                  {source[first], channels},
                                  weight.const_data_ptr<float>(),
                                  bias.const_data_ptr<float>(),
                                  static_cast<float>(options.eps),
                                  {destination[first], channels}});
  });
  return output;
}

}  // namespace nopad
