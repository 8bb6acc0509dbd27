#include <nopad/detection/graph/layers/layers.h>
#include <nopad/detection/graph/operators/attention.h>
#include <nopad/ops/layers/attention/kernels.h>
#include <nopad/ops/layers/layer_norm/kernels.h>
#include <nopad/ops/runtime/task_kernel.h>

namespace nopad::detection {
namespace {

/// A tile is one query, and a chunk is one head.
class AttentionLayer : public Layer {
 public:
  AttentionLayer(const Node& node, int64_t key_channels, int64_t value_channels)
      : head_count_(node.get<int64_t>("heads")),
        key_dim_(key_channels / head_count_),
        value_dim_(value_channels / head_count_),
        scale_(static_cast<float>(node.get<double>("scale"))) {}

  Layout infer_layout(c10::ArrayRef<Layout> inputs) const override {
    const Layout &query = inputs[0], &key = inputs[1], &value = inputs[2];
    check_equal("the image count of key", key.size(), query.size());
    TORCH_CHECK_VALUE(key.offsets() == value.offsets(),
                      "key and value must have equally many tokens, got ", key, " and ", value);
    for (const auto& [query_size, key_size] : std::views::zip(query.sizes(), key.sizes()))
      check_query_key_pair_count(query_size, key_size, /*group_count=*/1);
    return query;
  }

  /// This assumes a few hundred keys.
  LayerCost estimate_cost() const override {
    return {30.0 * head_count_ * (key_dim_ + value_dim_)};
  }

  void prepare(LayerGeometry& geometry) const override {
    AttendQueries query = make_args();
    query.key_count = std::ranges::max(geometry.inputs[1].sizes(), {}, &Size::pixels).pixels();
    query.hints = &geometry.hints;
    run_task_kernel(query);
    geometry.hints.chunk_count = head_count_;
  }

  int64_t count_tiles(Size size) const override { return size.pixels(); }

  RowRange get_input_rows(const LayerGeometry& geometry, size_t index, int64_t image,
                          RowRange rows) const override {
    return index == 0 ? rows : RowRange{0, geometry.inputs[index].sizes()[image].height};
  }

  bool can_join_chain() const override { return false; }

  void run(const LayerCall& call) const override {
    call.for_each_image([&](int64_t image, RowRange queries) {
      const auto locate = [](auto pixels, int64_t first_pixel, int64_t first_channel) {
        return decltype(pixels){pixels[first_pixel] + first_channel, pixels.stride};
      };
      AttendQueries args = make_args();
      args.query_count = queries.size();
      args.key_count = call.geometry.inputs[1].sizes()[image].pixels();
      args.scratch = call.scratch;
      for (int64_t head = call.range.first_chunk; head < call.range.end_chunk; ++head) {
        args.query = locate(call.get_input_row(0, image, 0), queries.begin, head * key_dim_);
        args.key = locate(call.get_input_row(1, image, 0), 0, head * key_dim_);
        args.value = locate(call.get_input_row(2, image, 0), 0, head * value_dim_);
        args.output = locate(call.get_output_row(image, 0), queries.begin, head * value_dim_);
        run_task_kernel(args);
      }
    });
  }

 private:
  AttendQueries make_args() const { return {key_dim_, value_dim_, scale_}; }

  int64_t head_count_, key_dim_, value_dim_;
  float scale_;
};

class LayerNormLayer : public Layer {
 public:
  LayerNormLayer(at::Tensor weight, at::Tensor bias, double eps)
      : weight_(std::move(weight)), bias_(std::move(bias)), eps_(static_cast<float>(eps)) {}

  LayerCost estimate_cost() const override { return {60 + 0.8 * weight_.numel()}; }

  void run(const LayerCall& call) const override {
    call.for_each_pixel_run(/*may_span_images=*/true, [&](int64_t image, int64_t y, int64_t count) {
      run_task_kernel(LayerNormRows{count, weight_.numel(), call.get_input_row(0, image, y),
                                    weight_.const_data_ptr<float>(), bias_.const_data_ptr<float>(),
                                    eps_, call.get_output_row(image, y)});
    });
  }

 private:
  at::Tensor weight_, bias_;
  float eps_;
};

}  // namespace

LayerPtr make_attention_layer(const Node& node, int64_t key_channels, int64_t value_channels) {
  return std::make_shared<AttentionLayer>(node, key_channels, value_channels);
}

LayerPtr make_layer_norm_layer(at::Tensor weight, at::Tensor bias, double eps) {
  return std::make_shared<LayerNormLayer>(std::move(weight), std::move(bias), eps);
}

}  // namespace nopad::detection
