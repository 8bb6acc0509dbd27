// Operators that create, concatenate and select tokens. Tensors are [tokens of all images, C].
#include <ATen/ops/cat.h>

#include <nopad/detection/graph/operators/tokens.h>
#include <nopad/ops/pipeline.h>
#include <nopad/ops/runtime/memory.h>
#include <nopad/ops/runtime/per_image.h>

namespace nopad::detection {

Shape make_token_shape(int64_t channels, int64_t token_count) {
  return Shape::make_nchw(Shape::kRagged, channels, {token_count, 1});
}

Layout make_token_layout(c10::IntArrayRef token_counts) {
  std::vector<Size> sizes;
  for (const int64_t count : token_counts) sizes.push_back({count, 1});
  return Layout(std::move(sizes));
}

at::Tensor gather_rows(const at::Tensor& input, c10::IntArrayRef row_indices) {
  return input.index_select(0, copy_to_device(row_indices, input.device()));
}

namespace {

constexpr int64_t kMaxQueries = 1 << 16;

/// Concatenates the tokens of all inputs, separately for each image.
Shape infer_concat_tokens_shape(const Node& /*node*/, Shapes inputs) {
  int64_t token_count = 0;
  for (const Shape& input : inputs) {
    check_ragged("each input", input);
    check_equal("the channel count of each input", input.channels(), inputs[0].channels());
    token_count += input.spatial_size().pixels();
  }
  return make_token_shape(inputs[0].channels(), token_count);
}

Value concat_tokens(Values inputs) {
  // CPU inference concatenates per-image slices. On a GPU or with autograd, one gather is faster.
  const bool use_slices = std::ranges::all_of(inputs, [&](const Value& input) {
    return is_cpu_inference({input.tensor}) && input.tensor.dtype() == inputs[0].tensor.dtype();
  });
  std::vector<at::Tensor> slices;
  std::vector<int64_t> row_indices, token_counts(inputs[0].ragged_layout().size());
  for (auto&& [image_index, token_count] : std::views::enumerate(token_counts)) {
    int64_t input_offset = 0;
    for (const Value& input : inputs) {
      const std::vector<int64_t>& offsets = input.ragged_layout().offsets();
      const int64_t begin = offsets.at(image_index), end = offsets.at(image_index + 1);
      if (use_slices) {
        slices.push_back(input.tensor.slice(0, begin, end));
      } else {
        for (int64_t token_index = begin; token_index < end; ++token_index)
          row_indices.push_back(input_offset + token_index);
      }
      token_count += end - begin;
      input_offset += offsets.back();
    }
  }
  const Layout layout = make_token_layout(token_counts);
  if (!slices.empty()) {
    at::Tensor output = allocate_output({layout.pixels(), slices[0].size(1)}, slices[0].options());
    return ImageBatch(at::cat_out(output, slices), layout);
  }
  const at::Tensor all_tokens =
      at::cat(inputs | std::views::transform(&Value::tensor) | std::ranges::to<std::vector>());
  // With one input or one image, the concatenation is already grouped by image.
  const bool is_in_order = inputs.size() == 1 || token_counts.size() == 1;
  return ImageBatch(is_in_order ? all_tokens : gather_rows(all_tokens, row_indices), layout);
}

/// Repeats a constant [queries, C] embedding for each image of the second input.
Shape infer_repeat_tokens_shape(const Node& /*node*/, Shapes inputs) {
  check_constant("the embedding", inputs[0], 2);
  check_ragged("the image batch", inputs[1]);
  check_range("the number of queries", inputs[0].sizes[0], 1, kMaxQueries);
  return make_token_shape(inputs[0].sizes[1], inputs[0].sizes[0]);
}

Value repeat_tokens(Values inputs) {
  const int64_t image_count = inputs[1].ragged_layout().size();
  return ImageBatch(inputs[0].tensor.repeat({image_count, 1}),
                    make_token_layout(std::vector(image_count, inputs[0].tensor.size(0))));
}

/// Takes (tokens, scores), and selects the `count` highest-scoring tokens of each image.
Shape infer_topk_tokens_shape(const Node& node, Shapes inputs) {
  check_ragged("tokens", inputs[0]);
  check_equal("scores", inputs[1], Shape::make_nchw(Shape::kRagged, 1, inputs[0].spatial_size()));
  check_range("count", node.get<int64_t>("count"), 1, kMaxQueries);
  return make_token_shape(inputs[0].channels(), node.get<int64_t>("count"));
}

Kernel make_topk_tokens_kernel(const Node& node) {
  return [k = node.get<int64_t>("count")](Values inputs) -> Value {
    const Layout& layout = inputs[0].ragged_layout();
    const at::Tensor& tokens = inputs[0].tensor;
    const Layout output_layout = make_token_layout(std::vector(layout.size(), k));
    if (tokens.is_meta())
      return ImageBatch(tokens.new_empty({output_layout.pixels(), tokens.size(1)}), output_layout);
    check_equal("the layout of the scores", inputs[1].ragged_layout(), layout);
    for (const Size& size : layout.sizes()) {
      TORCH_CHECK_VALUE(size.pixels() >= k, "an image has only ", size.pixels(),
                        " tokens after resizing, but the model selects ", k,
                        " queries from them: raise min_size or max_size");
    }
    const at::Tensor scores = inputs[1].tensor.detach().flatten();
    return ImageBatch(tokens.index_select(0, ops::segment_topk(scores, layout.offsets(), k).rows),
                      output_layout);
  };
}

/// Splits the channels into `groups`, and computes the softmax or top-k (k = "count") of each.
Shape infer_channel_group_shape(const Node& node, Shapes inputs) {
  Shape shape = inputs[0];
  check_ragged("input", shape);
  const auto groups = node.get<int64_t>("groups");
  check_divisible("input channels", shape.channels(), "groups", groups);
  if (node.op == "channel_topk") {
    check_range("count", node.get<int64_t>("count"), 1, shape.channels() / groups);
    shape.sizes[1] = groups * node.get<int64_t>("count");
  }
  return shape;
}

Kernel make_channel_group_kernel(const Node& node) {
  return [is_topk = node.op == "channel_topk", groups = node.get<int64_t>("groups"),
          k = node.get<int64_t>("count", 0)](Values inputs) {
    const at::Tensor grouped = inputs[0].tensor.unflatten(1, {groups, -1});
    const at::Tensor output = is_topk ? std::get<0>(grouped.topk(k)) : grouped.softmax(2);
    return inputs[0].with_tensor(output.flatten(1));
  };
}

}  // namespace

std::vector<OpDef> define_token_operators() {
  return {
      {"join_tokens", 1, kMaxVariadicInputs, infer_concat_tokens_shape,
       [](const Node&) { return concat_tokens; }},
      {"repeat_tokens", 2, 2, infer_repeat_tokens_shape, [](const Node&) { return repeat_tokens; }},
      {"best_tokens", 2, 2, infer_topk_tokens_shape, make_topk_tokens_kernel},
      {"channel_softmax", 1, 1, infer_channel_group_shape, make_channel_group_kernel},
      {"channel_topk", 1, 1, infer_channel_group_shape, make_channel_group_kernel}};
}

}  // namespace nopad::detection
