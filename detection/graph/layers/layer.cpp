#include <nopad/detection/graph/layers/layer.h>
#include <nopad/ops/runtime/interpolation.h>

namespace nopad::detection {

StridedRows<const float> LayerCall::get_input_row(size_t index, int64_t image, int64_t y) const {
  const Layout& layout = geometry.inputs[index];
  return inputs[index].get_row(layout.offsets()[image], y, layout.sizes()[image].width);
}

StridedRows<float> LayerCall::get_output_row(int64_t image, int64_t y) const {
  return output.get_row(geometry.output.offsets()[image], y, geometry.output.sizes()[image].width);
}

void LayerCall::for_each_image(c10::function_ref<void(int64_t, RowRange)> visit) const {
  const std::vector<int64_t>& offsets = geometry.tile_offsets;
  const int64_t end = range.first_tile + range.tile_count;
  for (int64_t image = find_segment(offsets.data(), geometry.output.size(), range.first_tile);
       offsets[image] < end; ++image) {
    visit(image, {std::max(range.first_tile, offsets[image]) - offsets[image],
                  std::min(end, offsets[image + 1]) - offsets[image]});
  }
}

void LayerCall::for_each_pixel_run(bool may_span_images,
                                   c10::function_ref<void(int64_t, int64_t, int64_t)> visit) const {
  // A call on ring buffers covers one image, so only the others merge their runs.
  struct {
    int64_t image = 0, y = 0, pixel_count = 0;
  } run;
  for_each_image([&](int64_t image, RowRange rows) {
    for (int64_t y = rows.begin, end = 0; y < rows.end; y = end) {
      end = rows.end;
      const auto stop_at_wraparound = [&](int64_t ring_rows) {
        if (ring_rows > 0) end = std::min(end, round_up(y + 1, ring_rows));
      };
      stop_at_wraparound(output.ring_rows);
      for (const FeatureView<const float>& input : inputs) stop_at_wraparound(input.ring_rows);
      if (run.pixel_count == 0 || !may_span_images || y > 0) {
        if (run.pixel_count > 0) visit(run.image, run.y, run.pixel_count);
        run = {image, y, 0};
      }
      run.pixel_count += (end - y) * geometry.output.sizes()[image].width;
    }
  });
  visit(run.image, run.y, run.pixel_count);
}

void Layer::run_on_gpu(c10::ArrayRef<ImageBatch> /*inputs*/, const ImageBatch& /*output*/) const {
  TORCH_INTERNAL_ASSERT(false, "the layer has no GPU kernel");
}

void Layer::run(const LayerCall& /*call*/) const {
  TORCH_INTERNAL_ASSERT(false, "the layer has no CPU kernel");
}

RowRange Layer::get_input_rows(const LayerGeometry& geometry, size_t index, int64_t image,
                               RowRange rows) const {
  const int64_t input_height = geometry.inputs[index].sizes()[image].height;
  const int64_t output_height = geometry.output.sizes()[image].height;
  return {compute_nearest_index(rows.begin, input_height, output_height),
          compute_nearest_index(rows.end - 1, input_height, output_height) + 1};
}

}  // namespace nopad::detection
