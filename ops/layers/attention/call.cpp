#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/pad.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/tensor.h>

#include <nopad/nested/segments.h>
#include <nopad/ops/layers/attention/call.h>
#include <nopad/ops/runtime/device.h>
#include <nopad/ops/runtime/operator.h>

namespace nopad {
namespace {

bool are_all_equal(c10::IntArrayRef counts) {
  return std::ranges::adjacent_find(counts, std::not_equal_to()) == counts.end();
}

void check_bias(const AttentionCall& call, const at::Tensor& bias) {
  check_floating("attention", "bias", bias);
  check_same_device("attention", "bias", bias, "query", call.query);
  TORCH_CHECK_VALUE(bias.dim() == 4 && (bias.sym_size(1) == 1 || bias.sym_size(1) == call.heads),
                    "attention: bias must be [tables, ", call.heads, " or 1, queries, keys], got ",
                    bias.sym_sizes());
  TORCH_CHECK_VALUE(std::ssize(call.bias_tables) == call.segment_count(),
                    "attention: bias must have one table, or one for each of the ",
                    call.segment_count(), " images, got ", call.bias_tables.size());
  for (int64_t i = 0; i < call.segment_count(); ++i) {
    const c10::SymInt query_count = call.query_offsets[i + 1] - call.query_offsets[i];
    const c10::SymInt key_count = call.key_offsets[i + 1] - call.key_offsets[i];
    TORCH_CHECK_VALUE(query_count == bias.sym_size(2) && key_count == bias.sym_size(3),
                      "attention: image ", i, " has ", query_count, " queries and ", key_count,
                      " keys, but bias has shape ", bias.sym_sizes());
    TORCH_CHECK_VALUE(call.bias_tables[i] >= 0 && bias.sym_size(0) > call.bias_tables[i],
                      "attention: bias_tables[", i, "] must be in [0, ", bias.sym_size(0),
                      "), got ", call.bias_tables[i]);
  }
}

at::Tensor upload_int32_impl(const at::Tensor& like, c10::SymIntArrayRef values) {
  if (like.is_meta()) return like.new_empty({std::ssize(values)}, at::kInt);
  return copy_to_device(at::tensor(to_concrete_ints(values), at::kInt), like.device());
}

/// Copies `values` to `like`'s device as int32, through an operator that torch.compile can trace.
at::Tensor upload_int32(const at::Tensor& like, c10::SymIntArrayRef values) {
  return call_operator<&upload_int32_impl>("nopad::upload_integers", like.detach(), values);
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  define_operator(library, "upload_integers(Tensor like, SymInt[] values) -> Tensor",
                  upload_int32_impl);
}

/// The fused CUDA kernels use 16-byte loads, so `tokens` must be contiguous with storage offset 0.
at::Tensor make_aligned(const at::Tensor& tokens) {
  return tokens.is_contiguous() && tokens.sym_storage_offset() == 0
             ? tokens
             : tokens.clone(at::MemoryFormat::Contiguous);
}

/// Computes attention for `image_count` images that share one query count and one key count.
at::Tensor attend_dense(const AttentionCall& call, int64_t image_count, double dropout) {
  if (call.query.sym_numel() == 0 || call.key.sym_numel() == 0) {
    // The result is zeros that stay connected to all three inputs in the autograd graph.
    return call.query.mul(0).add(call.key.sum(0).add(call.value.sum(0)).mul(0));
  }
  const auto split_heads = [&](const at::Tensor& tokens) {
    return make_aligned(tokens)
        .view_symint({image_count, -1, call.heads, tokens.sym_size(1) / call.heads})
        .transpose(1, 2);
  };
  std::optional<at::Tensor> bias = call.bias;
  if (bias && bias->sym_size(0) > 1) {
    bias = bias->index_select(0, upload_int32(*bias, to_sym_ints(call.bias_tables)));
  }
  if (bias) bias = bias->to(call.query.dtype());
  // torch saves tensors for its backward pass only if query, key or value requires a gradient.
  const bool must_force_query_grad = bias && bias->requires_grad() && !call.query.requires_grad();
  const at::Tensor query =
      must_force_query_grad ? call.query.detach().requires_grad_() : call.query;
  return at::scaled_dot_product_attention(split_heads(query), split_heads(call.key),
                                          split_heads(call.value), bias, dropout,
                                          /*is_causal=*/false, call.scale)
      .transpose(1, 2)
      .reshape_symint(call.query.sym_sizes());
}

/// Computes attention for all images in one launch, with the kernel of torch's jagged tensors.
at::Tensor attend_varlen(const AttentionCall& call, int64_t max_queries, int64_t max_keys) {
  // The kernel requires `head_dim` to be a multiple of 8. Zero padding changes no dot product.
  const int64_t head_dim = (call.query.sym_size(1) / call.heads).guard_int(__FILE__, __LINE__);
  const auto split_heads = [&](const at::Tensor& tokens) {
    const at::Tensor per_head_tokens =
        make_aligned(tokens).view_symint({1, tokens.sym_size(0), call.heads, -1});
    return head_dim % 8 == 0 ? per_head_tokens : at::pad(per_head_tokens, {0, 8 - head_dim % 8});
  };
  const bool needs_backward =
      call.query.requires_grad() || call.key.requires_grad() || call.value.requires_grad();
  return std::get<0>(at::_efficient_attention_forward(
                         split_heads(call.query), split_heads(call.key), split_heads(call.value),
                         /*bias=*/std::nullopt, upload_int32(call.query, call.query_offsets),
                         upload_int32(call.query, call.key_offsets), max_queries, max_keys,
                         /*dropout_p=*/0, /*custom_mask_type=*/0, needs_backward, call.scale))
      .slice(3, 0, head_dim)
      .reshape_symint(call.query.sym_sizes());
}

}  // namespace

void AttentionCall::check() const {
  for (const auto& [name, tokens] :
       {std::pair("query", query), std::pair("key", key), std::pair("value", value)}) {
    check_floating("attention", name, tokens);
    check_same_device("attention", name, tokens, "query", query);
    TORCH_CHECK_VALUE(
        tokens.dim() == 2 && tokens.sym_size(1) == query.sym_size(1), "attention: ", name,
        " must be [tokens, channels] with the query's channels, got ", tokens.sym_sizes());
  }
  TORCH_CHECK_VALUE(heads >= 1, "attention: heads must be positive, got ", heads);
  TORCH_CHECK_VALUE(query.sym_size(1) > 0 && query.sym_size(1) % heads == 0,
                    "attention: query channels (", query.sym_size(1),
                    ") must be a positive multiple of heads (", heads, ")");
  TORCH_CHECK_VALUE(key.sym_size(0) == value.sym_size(0), "attention: key has ", key.sym_size(0),
                    " tokens but value has ", value.sym_size(0));
  TORCH_CHECK_VALUE(segment_count() >= 0 && key_offsets.size() == query_offsets.size(),
                    "attention: query has ", segment_count(), " images but key has ",
                    std::ssize(key_offsets) - 1);
  if (bias) check_bias(*this, *bias);
  const auto is_concrete = [](const c10::SymInt& offset) { return !offset.is_heap_allocated(); };
  if (query.is_meta() || query.unsafeGetTensorImpl()->has_symbolic_sizes_strides() ||
      !std::ranges::all_of(query_offsets, is_concrete))
    return;
  check_offsets("attention: query offsets", to_concrete_ints(query_offsets), query.size(0));
  check_offsets("attention: key offsets", to_concrete_ints(key_offsets), key.size(0));
}

at::Tensor attend_with_aten(const AttentionCall& call, double dropout) {
  const std::vector<int64_t> query_counts = offsets_to_counts(to_concrete_ints(call.query_offsets));
  const std::vector<int64_t> key_counts = offsets_to_counts(to_concrete_ints(call.key_offsets));
  constexpr int64_t kMaxImagesPerLaunch = 65'535;  // CUDA's limit on gridDim.y and gridDim.z
  const bool is_within_grid_limit = call.segment_count() <= kMaxImagesPerLaunch;
  const bool has_uniform_lengths = are_all_equal(query_counts) && are_all_equal(key_counts);
  if (has_uniform_lengths && is_within_grid_limit)
    return attend_dense(call, call.segment_count(), dropout);
  const at::ScalarType dtype = call.query.scalar_type();
  if (call.query.is_cuda() && is_within_grid_limit && !call.bias && dtype != at::kDouble &&
      (dtype != at::kBFloat16 || supports_bfloat16_gemm(call.query.device())) && dropout == 0 &&
      std::ranges::min(query_counts) > 0 && std::ranges::min(key_counts) > 0) {
    return attend_varlen(call, std::ranges::max(query_counts), std::ranges::max(key_counts));
  }
  const int64_t images_per_chunk = has_uniform_lengths ? kMaxImagesPerLaunch : 1;
  std::vector<at::Tensor> results;
  for (int64_t first_image = 0; first_image < call.segment_count();
       first_image += images_per_chunk) {
    const int64_t image_count = std::min(images_per_chunk, call.segment_count() - first_image);
    const auto slice_tokens = [&](const at::Tensor& tokens, c10::SymIntArrayRef offsets) {
      return tokens.slice_symint(0, offsets[first_image], offsets[first_image + image_count]);
    };
    AttentionCall chunk = call;
    chunk.query = slice_tokens(call.query, call.query_offsets);
    chunk.key = slice_tokens(call.key, call.key_offsets);
    chunk.value = slice_tokens(call.value, call.key_offsets);
    if (call.bias) chunk.bias_tables = call.bias_tables.slice(first_image, image_count);
    results.push_back(attend_dense(chunk, image_count, dropout));
  }
  return at::cat(results);
}

}  // namespace nopad
