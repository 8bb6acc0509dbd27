#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>
#include <numeric>

#include <nopad/ops/attention.h>
#include <nopad/ops/layers/attention/call.h>
#include <nopad/ops/layers/attention/kernels.h>
#include <nopad/ops/runtime/device.h>
#include <nopad/ops/runtime/operator.h>

namespace nopad {
namespace {

using OptionalTensor = std::optional<at::Tensor>;
using TensorPair = std::tuple<at::Tensor, at::Tensor>;
using Offsets = c10::SymIntArrayRef;  // [images + 1]: index of the first token of each image
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Converts the tensors in `call` in place to contiguous type T. The result points into them.
template <typename T>
AttentionInputs<T> make_kernel_inputs(AttentionCall& call, Workspace& workspace) {
  const auto to_pointer = [](at::Tensor& tensor) {
    tensor = to_contiguous<T>(tensor);
    return tensor.const_data_ptr<T>();
  };
  return {to_pointer(call.query),
          to_pointer(call.key),
          to_pointer(call.value),
          workspace.upload(to_concrete_ints(call.query_offsets)),
          workspace.upload(to_concrete_ints(call.key_offsets)),
          call.segment_count(),
          call.heads,
          call.query.size(1) / call.heads,
          static_cast<T>(call.scale),
          call.bias ? to_pointer(*call.bias) : nullptr,
          workspace.upload(call.bias_tables),
          call.bias ? call.bias->size(1) : 1};
}

/// Runs the FlashAttention-style CPU kernel. Returns the output and the softmax statistics,
/// [queries, heads, 2]. Image i adds `bias[bias_tables[i]]` to its attention scores.
TensorPair blocked_attention(const at::Tensor& query, const at::Tensor& key,
                             const at::Tensor& value, Offsets query_offsets, Offsets key_offsets,
                             int64_t heads, double scale, const OptionalTensor& bias,
                             c10::IntArrayRef bias_tables) {
  AttentionCall call{query, key,   value, query_offsets, key_offsets,
                     heads, scale, bias,  bias_tables};
  call.check();
  const at::Tensor output = allocate_output(query.sym_sizes(), get_opmath_options(query));
  const at::Tensor softmax_stats = allocate_output({query.sym_size(0), heads, 2}, output.options());
  if (output.is_meta()) return {output, softmax_stats};

  Workspace workspace(query.device());
  dispatch_opmath_type(output.scalar_type(), [&]<typename T>(T) {
    workspace.run(AttentionForward<T>{make_kernel_inputs<T>(call, workspace), output.data_ptr<T>(),
                                      softmax_stats.data_ptr<T>()});
  });
  return {output, softmax_stats};
}

/// Returns the gradients of query, key and value and, if `needs_grad_scores`, of the scores.
std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> blocked_attention_backward(
    const at::Tensor& grad_output, const at::Tensor& output, const at::Tensor& softmax_stats,
    bool needs_grad_scores, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
    Offsets query_offsets, Offsets key_offsets, int64_t heads, double scale,
    const OptionalTensor& bias, c10::IntArrayRef bias_tables) {
  AttentionCall call{query, key,   value, query_offsets, key_offsets,
                     heads, scale, bias,  bias_tables};
  call.check();
  TORCH_CHECK_VALUE(grad_output.sym_sizes() == query.sym_sizes() &&
                        output.sym_sizes() == query.sym_sizes() &&
                        softmax_stats.sym_numel() == query.sym_size(0) * heads * 2,
                    "blocked_attention_backward: the shapes of grad_output ",
                    grad_output.sym_sizes(), ", output ", output.sym_sizes(), " and softmax_stats ",
                    softmax_stats.sym_sizes(), " must match query ", query.sym_sizes());
  const at::TensorOptions options = get_opmath_options(query);
  const at::Tensor grad_query = allocate_output(query.sym_sizes(), options);
  const at::Tensor grad_key = allocate_output(key.sym_sizes(), options);
  const at::Tensor grad_value = allocate_output(value.sym_sizes(), options);
  const bool has_grad_scores = needs_grad_scores && bias;
  std::vector<c10::SymInt> scores_shape{0};
  if (has_grad_scores)
    scores_shape = {call.segment_count(), heads, bias->sym_size(2), bias->sym_size(3)};
  const at::Tensor grad_scores = allocate_output(scores_shape, options);
  if (query.is_meta()) return {grad_query, grad_key, grad_value, grad_scores};

  Workspace workspace(query.device());
  dispatch_opmath_type(query.scalar_type(), [&]<typename T>(T) {
    const at::Tensor output_contiguous = to_contiguous<T>(output),
                     stats_contiguous = to_contiguous<T>(softmax_stats),
                     grad_output_contiguous = to_contiguous<T>(grad_output);
    workspace.run(AttentionBackward<T>{
        make_kernel_inputs<T>(call, workspace), output_contiguous.const_data_ptr<T>(),
        stats_contiguous.const_data_ptr<T>(), grad_output_contiguous.const_data_ptr<T>(),
        grad_query.data_ptr<T>(), grad_key.data_ptr<T>(), grad_value.data_ptr<T>(),
        has_grad_scores ? grad_scores.data_ptr<T>() : nullptr});
  });
  return {grad_query, grad_key, grad_value, grad_scores};
}

/// Returns the bias gradient: entry t sums `grad_scores[i]` where `bias_indices[i] == t`.
at::Tensor sum_bias_grad(const at::Tensor& grad_scores, c10::IntArrayRef bias_indices,
                         int64_t bias_count) {
  std::vector<at::Tensor> sums(bias_count, grad_scores.slice(0, 0, 0).sum(0));
  for (size_t first = 0, end = 0; first < bias_indices.size(); first = end) {
    while (end < bias_indices.size() && bias_indices[end] == bias_indices[first]) ++end;
    sums[bias_indices[first]] =
        sums[bias_indices[first]].add(grad_scores.slice(0, first, end).sum(0));
  }
  return at::stack(sums);
}

struct AttentionFunction : torch::autograd::Function<AttentionFunction> {
  static variable_list forward(AutogradContext* context, const at::Tensor& query,
                               const at::Tensor& key, const at::Tensor& value,
                               const OptionalTensor& bias, Offsets query_offsets,
                               Offsets key_offsets, int64_t heads, double scale,
                               c10::IntArrayRef bias_tables) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    auto [output, softmax_stats] = call_operator<&blocked_attention>(
        "nopad::blocked_attention", query, key, value, query_offsets, key_offsets, heads, scale,
        bias, bias_tables);
    context->mark_non_differentiable({softmax_stats});
    context->save_for_backward(
        {query, key, value, bias.value_or(at::Tensor()), output, softmax_stats});
    context->saved_data = {{"query_offsets", query_offsets},
                           {"key_offsets", key_offsets},
                           {"heads", heads},
                           {"scale", scale},
                           {"bias_tables", bias_tables}};
    return {output, softmax_stats};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_output) {
    const variable_list saved = context->get_saved_variables();
    auto& saved_data = context->saved_data;
    const auto &query = saved[0], &key = saved[1], &value = saved[2], &bias = saved[3],
               &output = saved[4], &softmax_stats = saved[5];
    const bool needs_grad_scores = bias.defined() && context->needs_input_grad(3);
    const std::vector<int64_t> bias_indices = saved_data["bias_tables"].toIntVector();
    variable_list gradients(9);  // one for each argument of `forward`
    at::Tensor grad_scores;
    std::tie(gradients[0], gradients[1], gradients[2], grad_scores) =
        call_operator<&blocked_attention_backward>(
            "nopad::blocked_attention_backward", grad_output[0], output, softmax_stats,
            needs_grad_scores, query, key, value, saved_data["query_offsets"].toSymIntVector(),
            saved_data["key_offsets"].toSymIntVector(), saved_data["heads"].toInt(),
            saved_data["scale"].toDouble(), bias.defined() ? OptionalTensor(bias) : std::nullopt,
            bias_indices);
    if (needs_grad_scores) {
      if (bias.sym_size(1) == 1) grad_scores = grad_scores.sum(1, /*keepdim=*/true);
      gradients[3] =
          sum_bias_grad(grad_scores, bias_indices, bias.sym_size(0).guard_int(__FILE__, __LINE__));
    }
    return gradients;
  }
};

TensorPair blocked_attention_autograd(const at::Tensor& query, const at::Tensor& key,
                                      const at::Tensor& value, Offsets query_offsets,
                                      Offsets key_offsets, int64_t heads, double scale,
                                      const OptionalTensor& bias, c10::IntArrayRef bias_tables) {
  const variable_list results = AttentionFunction::apply(query, key, value, bias, query_offsets,
                                                         key_offsets, heads, scale, bias_tables);
  return {results[0], results[1]};
}

at::Tensor dispatch_attention(const at::Tensor& query, const at::Tensor& key,
                              const at::Tensor& value, Offsets query_offsets, Offsets key_offsets,
                              int64_t heads, std::optional<double> scale,
                              const OptionalTensor& bias, c10::IntArrayRef bias_tables,
                              double dropout) {
  TORCH_CHECK_VALUE(dropout >= 0 && dropout <= 1, "attention: dropout must be in [0, 1], got ",
                    dropout);
  std::vector<int64_t> bias_indices = bias_tables.vec();
  if (bias && bias->dim() > 0 && bias_indices.empty() && !query_offsets.empty()) {
    if (bias->sym_size(0) == 1) {
      bias_indices.assign(query_offsets.size() - 1, 0);
    } else {
      bias_indices.resize(bias->sym_size(0).guard_int(__FILE__, __LINE__));
      std::ranges::iota(bias_indices, 0);
    }
  }
  AttentionCall call{query, key, value, query_offsets, key_offsets, heads, 0, bias, bias_indices};
  call.check();
  call.scale =
      scale.value_or(1 / std::sqrt(query.sym_size(1).guard_int(__FILE__, __LINE__) / heads));
  if (!query.is_meta() && (select_backend(query.device()) == Backend::kCuda || dropout > 0)) {
    call.key = key.to(query.dtype());
    call.value = value.to(query.dtype());
    return attend_with_aten(call, dropout).to(query.dtype());
  }
  return std::get<0>(call_operator<&blocked_attention>("nopad::blocked_attention", query, key,
                                                       value, query_offsets, key_offsets, heads,
                                                       call.scale, bias, bias_indices))
      .to(query.dtype());
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  const std::string common_arguments =
      "Tensor query, Tensor key, Tensor value, SymInt[] query_offsets, SymInt[] key_offsets, "
      "int heads, ";
  const std::string arguments = common_arguments + "float scale, Tensor? bias, int[] bias_tables";
  define_operator(library, "blocked_attention(" + arguments + ") -> (Tensor, Tensor)",
                  blocked_attention, torch::CppFunction(blocked_attention_autograd));
  define_operator(
      library,
      "blocked_attention_backward(Tensor grad_output, Tensor output, Tensor softmax_stats, "
      "bool needs_grad_scores, " +
          arguments + ") -> (Tensor, Tensor, Tensor, Tensor)",
      blocked_attention_backward);
  library.def(("attention(" + common_arguments +
               "float? scale, Tensor? bias, int[] bias_tables, float dropout) -> Tensor")
                  .c_str(),
              dispatch_attention);
}

}  // namespace

TokenBatch ops::attention(const TokenBatch& query, const TokenBatch& key, const TokenBatch& value,
                          const AttentionOptions& options) {
  TORCH_CHECK_VALUE(key.offsets() == value.offsets(),
                    "attention: key and value must have the same offsets, got ", key, " and ",
                    value);
  return query.with_values(call_operator<&dispatch_attention>(
      "nopad::attention", query.values(), key.values(), value.values(),
      to_sym_ints(query.offsets()), to_sym_ints(key.offsets()), options.heads, options.scale,
      options.bias, options.bias_tables, options.dropout));
}

}  // namespace nopad
