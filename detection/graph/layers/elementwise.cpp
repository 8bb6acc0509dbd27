#include <nopad/detection/graph/layers/layers.h>
#include <nopad/ops/runtime/task_kernel.h>

namespace nopad::detection {
namespace {

class ElementwiseLayer : public Layer {
 public:
  ElementwiseLayer(ElementwiseOp op, int64_t channels, std::vector<ElementwiseOperand> operands)
      : op_(op), channels_(channels), operands_(std::move(operands)) {}

  Layout infer_layout(c10::ArrayRef<Layout> inputs) const override {
    const Layout* layout = nullptr;
    for (const Layout* input = inputs.begin(); const ElementwiseOperand& operand : operands_) {
      if (operand.constant.defined()) continue;
      check_equal("the batch size of each operand", input->size(), inputs.front().size());
      if (!operand.is_per_image && layout != nullptr) check_same_layout(*layout, *input);
      if (!operand.is_per_image) layout = input;
      ++input;
    }
    TORCH_INTERNAL_ASSERT(layout != nullptr);
    return *layout;
  }

  LayerCost estimate_cost() const override { return {1 + 0.25 * channels_}; }

  void run(const LayerCall& call) const override {
    const bool may_span_images = std::ranges::none_of(operands_, &ElementwiseOperand::is_per_image);
    call.for_each_pixel_run(may_span_images, [&](int64_t image, int64_t y, int64_t count) {
      std::array<StridedRows<const float>, 2> rows{};
      for (size_t i = 0, input = 0; i < operands_.size(); ++i) {
        if (operands_[i].constant.defined()) {
          rows[i] = {operands_[i].constant.const_data_ptr<float>(), 0};
        } else if (operands_[i].is_per_image) {
          rows[i] = {call.get_input_row(input++, image, 0).values, 0};
        } else {
          rows[i] = call.get_input_row(input++, image, y);
        }
      }
      run_task_kernel(
          Elementwise{op_, count, channels_, rows[0], rows[1], call.get_output_row(image, y)});
    });
  }

 private:
  ElementwiseOp op_;
  int64_t channels_;
  std::vector<ElementwiseOperand> operands_;
};

class CopyLayer : public ElementwiseLayer {
 public:
  explicit CopyLayer(int64_t channels) : ElementwiseLayer({}, channels, {ElementwiseOperand()}) {}

  void run_on_gpu(c10::ArrayRef<ImageBatch> inputs, const ImageBatch& output) const override {
    output.values().copy_(inputs[0].values());
  }
};

class RowSumLayer : public Layer {
 public:
  explicit RowSumLayer(int64_t channels) : channels_(channels) {}

  Layout infer_layout(c10::ArrayRef<Layout> inputs) const override {
    return map_image_sizes(inputs[0], [](Size size) { return Size{size.height, 1}; });
  }

  /// An output pixel is an input row, for which this assumes a typical width.
  LayerCost estimate_cost() const override { return {16.0 * channels_}; }

  void run(const LayerCall& call) const override {
    call.for_each_image([&](int64_t image, RowRange rows) {
      for (int64_t y = rows.begin; y < rows.end; ++y) {
        run_task_kernel(SumPixels{call.geometry.inputs[0].sizes()[image].width, channels_,
                                  call.get_input_row(0, image, y),
                                  reinterpret_cast<double*>(call.get_output_row(image, y).values)});
      }
    });
  }

 private:
  int64_t channels_;
};

class MeanLayer : public Layer {
 public:
  explicit MeanLayer(int64_t channels) : channels_(channels) {}

  Layout infer_layout(c10::ArrayRef<Layout> inputs) const override {
    return Layout(std::vector(inputs[0].size(), Size{1, 1}));
  }

  LayerCost estimate_cost() const override { return {32.0 * channels_}; }

  void prepare(LayerGeometry& geometry) const override {
    geometry.hints.scratch_bytes = channels_ * int64_t{sizeof(double)};
  }

  RowRange get_input_rows(const LayerGeometry& geometry, size_t index, int64_t image,
                          RowRange /*rows*/) const override {
    return {0, geometry.inputs[index].sizes()[image].height};
  }

  void run(const LayerCall& call) const override {
    const std::span totals(reinterpret_cast<double*>(call.scratch), channels_);
    call.for_each_image([&](int64_t image, RowRange /*rows*/) {
      const Size size = call.geometry.inputs[1].sizes()[image];
      std::ranges::fill(totals, 0);
      for (int64_t y = 0; y < size.height; ++y) {
        const auto* sums = reinterpret_cast<const double*>(call.get_input_row(0, image, y).values);
        for (int64_t c = 0; c < channels_; ++c) totals[c] += sums[c];
      }
      std::ranges::transform(totals, call.get_output_row(image, 0).values, [&](double total) {
        return static_cast<float>(total / static_cast<double>(size.pixels()));
      });
    });
  }

 private:
  int64_t channels_;
};

}  // namespace

LayerPtr make_elementwise_layer(ElementwiseOp op, int64_t channels,
                                std::vector<ElementwiseOperand> operands) {
  return std::make_shared<ElementwiseLayer>(op, channels, std::move(operands));
}

LayerPtr make_copy_layer(int64_t channels) { return std::make_shared<CopyLayer>(channels); }

LayerPtr make_row_sum_layer(int64_t channels) { return std::make_shared<RowSumLayer>(channels); }

LayerPtr make_mean_layer(int64_t channels) { return std::make_shared<MeanLayer>(channels); }

}  // namespace nopad::detection
