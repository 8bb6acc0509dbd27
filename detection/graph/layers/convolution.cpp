#include <nopad/detection/graph/layers/layers.h>
#include <nopad/detection/graph/operators/convolution.h>
#include <nopad/ops/layers/conv/gpu.h>

namespace nopad::detection {
namespace {

class ConvLayer : public Layer {
 public:
  Layout infer_layout(c10::ArrayRef<Layout> inputs) const override {
    Layout layout = infer_conv_layout(pad_ ? compute_layout_after_pad(*pad_, inputs[0]) : inputs[0],
                                      weight_sizes_, attributes_.options);
    if (inputs.size() > 1) attributes_.check_residual_layout(layout, inputs[1]);
    return layout;
  }

 protected:
  ConvLayer(const Node& node, std::vector<int64_t> weight_sizes, std::optional<Node> pad)
      : attributes_(node), weight_sizes_(std::move(weight_sizes)), pad_(std::move(pad)) {}

  ConvEpilogue make_epilogue(c10::ArrayRef<ImageBatch> inputs) const {
    return attributes_.make_epilogue(inputs.size() > 1 ? std::optional(inputs[1]) : std::nullopt);
  }

  ConvAttributes attributes_;
  std::vector<int64_t> weight_sizes_;
  std::optional<Node> pad_;
};

class CpuConvLayer : public ConvLayer {
 public:
  CpuConvLayer(const Node& node, const Shape& weight_shape, std::shared_ptr<const PackedConv> conv,
               std::optional<Node> pad)
      : ConvLayer(node, weight_shape.sizes, std::move(pad)), conv_(std::move(conv)) {}

  LayerCost estimate_cost() const override {
    const ConvShape& shape = conv_->shape();
    double multiplications = count_elements(weight_sizes_);
    if (shape.uses_winograd()) multiplications *= shape.span_count() / 144.0;
    const double per_cycle = shape.config.compute_type == ComputeType::kExact ? 14 : 22;
    const double transform_cycles =
        shape.uses_winograd() ? shape.stride.y * shape.stride.y * weight_sizes_[1] : 0;
    return {multiplications / per_cycle + transform_cycles + weight_sizes_[0],
            conv_->count_weight_bytes()};
  }

  void prepare(LayerGeometry& geometry) const override {
    const Layout& input = geometry.inputs.front();
    geometry.conv_table = {conv_->shape(), input, geometry.output,
                           geometry.inputs.size() > 1 ? geometry.inputs[1] : geometry.output};
    if (pad_) {
      for (auto [image, size] : std::views::zip(geometry.conv_table.images, input.sizes())) {
        const auto [left, right, top, bottom] = compute_pad_sizes(*pad_, size);
        image.padding = {image.padding.y + top, image.padding.x + left};
      }
    }
    geometry.hints = conv_->get_task_hints<float>(geometry.conv_table.make_plan(conv_->shape()));
  }

  int64_t count_tiles(Size size) const override {
    return conv_->shape().count_tiles(&Dim2::y, size.height) *
           conv_->shape().count_tiles(&Dim2::x, size.width);
  }

  int64_t get_row_alignment() const override {
    return conv_->shape().uses_winograd() ? kWinogradTileSize * conv_->shape().dilation.y : 1;
  }

  RowRange get_input_rows(const LayerGeometry& geometry, size_t index, int64_t image,
                          RowRange rows) const override {
    if (index > 0) return Layer::get_input_rows(geometry, index, image, rows);
    const ConvShape& shape = conv_->shape();
    const int64_t padding = geometry.conv_table.images[image].padding.y;
    // A Winograd tile reads its entire window, even where it extends past the output.
    const int64_t last_row = round_up(rows.end, get_row_alignment()) - 1;
    return {rows.begin * shape.stride.y - padding,
            last_row * shape.stride.y - padding + (shape.kernel.y - 1) * shape.dilation.y + 1};
  }

  bool reads_halo(size_t index) const override {
    return index == 0 && (conv_->shape().kernel.y > 1 || conv_->shape().stride.y > 1);
  }

  void run(const LayerCall& call) const override {
    conv_->run_task(Convolve<float>{
        .plan = call.geometry.conv_table.make_plan(conv_->shape()),
        .input = call.inputs[0],
        .packed_weight = nullptr,
        .output = call.output,
        .residual = call.inputs.size() > 1 ? call.inputs[1] : FeatureView<const float>(),
        .activation = attributes_.activation,
        .residual_after_activation = attributes_.residual_after_activation,
        .use_nontemporal_stores =
            call.may_bypass_cache &&
            conv_->prefers_nontemporal_stores(call.output, call.geometry.output.pixels()),
        .range = call.range,
        .scratch = call.scratch});
  }

 private:
  std::shared_ptr<const PackedConv> conv_;
};

class GpuConvLayer : public ConvLayer {
 public:
  GpuConvLayer(const Node& node, const Shape& weight_shape, WindowKernel kernel)
      : ConvLayer(node, weight_shape.sizes, {}), kernel_(std::move(kernel)) {}

  void run_on_gpu(c10::ArrayRef<ImageBatch> inputs, const ImageBatch& output) const override {
    kernel_.run(inputs[0], output, make_epilogue(inputs));
  }

 private:
  WindowKernel kernel_;
};

class CudnnConvLayer : public ConvLayer {
 public:
  CudnnConvLayer(const Node& node, const at::Tensor& weight, std::optional<at::Tensor> bias,
                 bool use_bf16)
      : ConvLayer(node, weight.sizes().vec(), {}),
        gemm_options_{.is_linear = attributes_.is_linear, .use_bf16 = use_bf16},
        weight_((gemm_options_.use_bf16 ? weight.to(at::kBFloat16) : weight)
                    .contiguous(at::MemoryFormat::ChannelsLast)),
        bias_(std::move(bias)) {}

  void run_on_gpu(c10::ArrayRef<ImageBatch> inputs, const ImageBatch& output) const override {
    convolve_on_gpu(inputs[0], output.layout(), weight_, bias_, attributes_.options,
                    make_epilogue(inputs), gemm_options_, output.values());
  }

 private:
  GpuGemmOptions gemm_options_;
  at::Tensor weight_;
  std::optional<at::Tensor> bias_;
};

class QuantizeLayer : public Layer {
 public:
  explicit QuantizeLayer(QuantizedFormat format) : format_(std::move(format)) {}

  LayerCost estimate_cost() const override { return {8 + 0.4 * format_.channel_scales().numel()}; }

  void run(const LayerCall& call) const override {
    call.for_each_pixel_run(/*may_span_images=*/true, [&](int64_t image, int64_t y, int64_t count) {
      format_.quantize(count, call.get_input_row(0, image, y), call.get_output_row(image, y));
    });
  }

 private:
  QuantizedFormat format_;
};

}  // namespace

LayerPtr make_cpu_conv_layer(const Node& node, const Shape& weight_shape,
                             std::shared_ptr<const PackedConv> conv, std::optional<Node> pad) {
  return std::make_shared<CpuConvLayer>(node, weight_shape, std::move(conv), std::move(pad));
}

LayerPtr make_gpu_conv_layer(const Node& node, const Shape& weight_shape, WindowKernel kernel) {
  return std::make_shared<GpuConvLayer>(node, weight_shape, std::move(kernel));
}

LayerPtr make_cudnn_conv_layer(const Node& node, const at::Tensor& weight,
                               const std::optional<at::Tensor>& bias, bool use_bf16) {
  return std::make_shared<CudnnConvLayer>(node, weight, bias, use_bf16);
}

LayerPtr make_quantize_layer(QuantizedFormat format) {
  return std::make_shared<QuantizeLayer>(std::move(format));
}

}  // namespace nopad::detection
