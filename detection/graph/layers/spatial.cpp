#include <nopad/detection/graph/layers/layers.h>
#include <nopad/ops/layers/pool/kernels.h>
#include <nopad/ops/layers/pool/pool.h>
#include <nopad/ops/layers/preprocess/resized_rows.h>
#include <nopad/ops/runtime/per_image.h>
#include <nopad/ops/runtime/task_kernel.h>

namespace nopad::detection {
namespace {

/// A layer that computes one output row at a time.
class RowLayer : public Layer {
 public:
  void run(const LayerCall& call) const override {
    call.for_each_image([&](int64_t image, RowRange rows) {
      for (int64_t y = rows.begin; y < rows.end; ++y) run_row(call, image, y);
    });
  }

 private:
  virtual void run_row(const LayerCall& call, int64_t image, int64_t y) const = 0;
};

void copy_pixels(int64_t pixel_count, int64_t channels, StridedRows<const float> source,
                 StridedRows<float> destination) {
  run_task_kernel(Elementwise{{}, pixel_count, channels, source, {}, destination});
}

class PoolLayer : public RowLayer {
 public:
  PoolLayer(const ops::Window& window, bool is_average, int64_t channels, std::optional<Node> pad)
      : window_(window), is_average_(is_average), channels_(channels), pad_(std::move(pad)) {}

  Layout infer_layout(c10::ArrayRef<Layout> inputs) const override {
    return infer_pool_layout(is_average_ ? "avg_pool2d" : "max_pool2d",
                             pad_ ? compute_layout_after_pad(*pad_, inputs[0]) : inputs[0],
                             window_);
  }

  void run_on_gpu(c10::ArrayRef<ImageBatch> inputs, const ImageBatch& output) const override {
    WindowKernel(is_average_ ? WindowOp::kAveragePool : WindowOp::kMaxPool, window_)
        .run(inputs[0], output);
  }

  LayerCost estimate_cost() const override {
    return {30 + 0.12 * channels_ * window_.kernel.pixels()};
  }

  void prepare(LayerGeometry& geometry) const override {
    for (const Size& size : geometry.inputs[0].sizes()) {
      const auto [left, right, top, bottom] = pad_ ? compute_pad_sizes(*pad_, size) : PadSizes{};
      geometry.paddings.push_back({window_.padding.height + top, window_.padding.width + left});
    }
  }

  RowRange get_input_rows(const LayerGeometry& geometry, size_t /*index*/, int64_t image,
                          RowRange rows) const override {
    const int64_t padding = geometry.paddings[image].y, stride = window_.stride.height;
    return {rows.begin * stride - padding,
            (rows.end - 1) * stride - padding + window_.kernel.height};
  }

  bool reads_halo(size_t /*index*/) const override { return true; }

 private:
  void run_row(const LayerCall& call, int64_t image, int64_t y) const override {
    const Layout& input = call.geometry.inputs[0];
    run_task_kernel(
        PoolRow<float>{to_dim2(window_.kernel), to_dim2(window_.stride),
                       call.geometry.paddings[image], is_average_, channels_, call.inputs[0],
                       input.offsets()[image], to_dim2(input.sizes()[image]), y,
                       call.geometry.output.sizes()[image].width, call.get_output_row(image, y)});
  }

  ops::Window window_;
  bool is_average_;
  int64_t channels_;
  std::optional<Node> pad_;
};

class UpsampleLayer : public RowLayer {
 public:
  UpsampleLayer(int64_t factor, int64_t channels) : factor_(factor), channels_(channels) {}

  Layout infer_layout(c10::ArrayRef<Layout> inputs) const override {
    return scale_layout(inputs[0], factor_);
  }

  void run_on_gpu(c10::ArrayRef<ImageBatch> inputs, const ImageBatch& output) const override {
    WindowKernel(WindowOp::kUpsample, {.stride = {factor_, factor_}}).run(inputs[0], output);
  }

  LayerCost estimate_cost() const override { return {1 + 0.2 * channels_}; }

  RowRange get_input_rows(const LayerGeometry& /*geometry*/, size_t /*index*/, int64_t /*image*/,
                          RowRange rows) const override {
    return {rows.begin / factor_, ceil_div(rows.end, factor_)};
  }

 private:
  void run_row(const LayerCall& call, int64_t image, int64_t y) const override {
    const StridedRows<float> output = call.get_output_row(image, y);
    for (int64_t x = 0; x < factor_; ++x) {
      copy_pixels(call.geometry.inputs[0].sizes()[image].width, channels_,
                  call.get_input_row(0, image, y / factor_), {output[x], factor_ * output.stride});
    }
  }

  int64_t factor_, channels_;
};

class PixelShuffleLayer : public RowLayer {
 public:
  PixelShuffleLayer(const PixelShuffleGeometry& shuffle, int64_t fine_channels)
      : shuffle_(shuffle), channels_(fine_channels) {}

  Layout infer_layout(c10::ArrayRef<Layout> inputs) const override {
    return map_image_sizes(inputs[0],
                           [&](Size size) { return shuffle_.compute_output_size(size); });
  }

  void run_on_gpu(c10::ArrayRef<ImageBatch> inputs, const ImageBatch& output) const override {
    const WindowOp op =
        shuffle_.is_depth_to_space ? WindowOp::kDepthToSpace : WindowOp::kSpaceToDepth;
    WindowKernel(op, {.stride = {shuffle_.block_size, shuffle_.block_size}}).run(inputs[0], output);
  }

  LayerCost estimate_cost() const override {
    const int64_t block = shuffle_.is_depth_to_space ? 1 : shuffle_.block_size;
    return {block * (2 + 0.2 * block * channels_)};
  }

  RowRange get_input_rows(const LayerGeometry& /*geometry*/, size_t /*index*/, int64_t /*image*/,
                          RowRange rows) const override {
    const int64_t block = shuffle_.block_size;
    if (shuffle_.is_depth_to_space) return {rows.begin / block, ceil_div(rows.end, block)};
    return {rows.begin * block, rows.end * block};
  }

 private:
  void run_row(const LayerCall& call, int64_t image, int64_t y) const override {
    const int64_t block = shuffle_.block_size;
    // Calls `copy(fine_pixels, coarse_channel, channel_count)` to cover one row of the fine map.
    // Unless that map is a channel slice, the pixels of a block row are copied together.
    const auto for_each_part = [&](auto fine_row, int64_t row_in_block, const auto& copy) {
      const int64_t step = fine_row.stride == channels_ ? block : 1;
      for (int64_t x = 0; x < block; x += step) {
        copy(decltype(fine_row){fine_row[x], block * fine_row.stride},
             (row_in_block * block + x) * channels_, step * channels_);
      }
    };
    if (shuffle_.is_depth_to_space) {
      const StridedRows<const float> coarse = call.get_input_row(0, image, y / block);
      return for_each_part(call.get_output_row(image, y), y % block,
                           [&](StridedRows<float> fine, int64_t channel, int64_t count) {
                             copy_pixels(call.geometry.inputs[0].sizes()[image].width, count,
                                         {coarse.values + channel, coarse.stride}, fine);
                           });
    }
    const StridedRows<float> coarse = call.get_output_row(image, y);
    for (int64_t row = 0; row < block; ++row) {
      for_each_part(call.get_input_row(0, image, y * block + row), row,
                    [&](StridedRows<const float> fine, int64_t channel, int64_t count) {
                      copy_pixels(call.geometry.output.sizes()[image].width, count, fine,
                                  {coarse.values + channel, coarse.stride});
                    });
    }
  }

  PixelShuffleGeometry shuffle_;
  int64_t channels_;
};

class PreprocessLayer : public Layer {
 public:
  explicit PreprocessLayer(int64_t channels) : channels_(channels) {}

  LayerCost estimate_cost() const override { return {3.0 * channels_}; }

  void prepare(LayerGeometry& geometry) const override {
    const int64_t max_width = std::ranges::max(geometry.output.sizes(), {}, &Size::width).width;
    geometry.hints.scratch_bytes = ResizedRows::count_scratch_bytes(max_width * channels_);
  }

  void run(const LayerCall& call) const override {
    call.for_each_image([&](int64_t image, RowRange rows) {
      call.resized_images->write(image, rows, call.output, call.scratch);
    });
  }

 private:
  int64_t channels_;
};

}  // namespace

LayerPtr make_pool_layer(const ops::Window& window, bool is_average, int64_t channels,
                         std::optional<Node> pad) {
  return std::make_shared<PoolLayer>(window, is_average, channels, std::move(pad));
}

LayerPtr make_upsample_layer(int64_t factor, int64_t channels) {
  return std::make_shared<UpsampleLayer>(factor, channels);
}

LayerPtr make_pixel_shuffle_layer(const PixelShuffleGeometry& shuffle, int64_t fine_channels) {
  return std::make_shared<PixelShuffleLayer>(shuffle, fine_channels);
}

LayerPtr make_preprocess_layer(int64_t channels) {
  return std::make_shared<PreprocessLayer>(channels);
}

}  // namespace nopad::detection
