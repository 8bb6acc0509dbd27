#include <ATen/ops/avg_pool2d.h>
#include <ATen/ops/max_pool2d.h>

#include <cmath>

#include <nopad/ops/layers/halo_tiles/tiling.h>
#include <nopad/ops/layers/pool/kernels.h>
#include <nopad/ops/layers/pool/pool.h>
#include <nopad/ops/layers/resample/resample.h>
#include <nopad/ops/runtime/operator.h>
#include <nopad/ops/runtime/parallel.h>
#include <nopad/ops/runtime/per_image.h>
#include <nopad/ops/runtime/task_kernel.h>

namespace nopad {
namespace {

at::Tensor pool_cpu_inference(const ImageBatch& input, const Layout& output_layout,
                              const ops::Window& window, bool is_average) {
  std::vector<int64_t> row_offsets{0};
  for (const Size& size : output_layout.sizes())
    row_offsets.push_back(row_offsets.back() + size.height);
  const at::Tensor values = make_channels_contiguous(input.values());
  const int64_t channels = input.channels();
  at::Tensor output = allocate_output({output_layout.pixels(), channels}, values.options());
  dispatch_opmath_type(values.scalar_type(), [&]<typename T>(T) {
    const FeatureView<const T> source{values.const_data_ptr<T>(), values.stride(0)};
    const FeatureView<T> destination{output.data_ptr<T>(), channels};
    parallel_tasks(row_offsets.back(), [&](int64_t row, int /*thread*/) {
      const int64_t image = find_segment(row_offsets.data(), input.size(), row);
      const int64_t y = row - row_offsets[image], width = output_layout.sizes()[image].width;
      run_task_kernel(PoolRow<T>{
          to_dim2(window.kernel), to_dim2(window.stride), to_dim2(window.padding), is_average,
          channels, source, input.layout().offsets()[image], to_dim2(input.layout().sizes()[image]),
          y, width, destination.get_row(output_layout.offsets()[image], y, width)});
    });
  });
  return output;
}

at::Tensor max_pool_halo_tiles(const ImageBatch& input, const Layout& output_layout,
                               const ops::Window& window) {
  const LayerTiling tiling(output_layout, window);
  at::Tensor tiles = gather_halo_tiles(input, tiling.input, /*fill=*/-HUGE_VAL);
  if (window.kernel != Size{1, 1}) {
    // In float64, ATen's channels-last CUDA kernel fails with a misaligned address on some shapes.
    if (tiles.scalar_type() == at::kDouble) tiles = tiles.contiguous();
    tiles = at::max_pool2d(tiles, to_int_array(window.kernel), to_int_array(tiling.stride),
                           /*padding=*/{0, 0}, to_int_array(window.dilation))
                .contiguous(at::MemoryFormat::ChannelsLast);
  }
  return scatter_halo_tiles(tiles, output_layout, tiling.output).values();
}

at::Tensor max_pool_images(const at::Tensor& input, c10::SymIntArrayRef sizes,
                           c10::IntArrayRef kernel, c10::IntArrayRef stride,
                           c10::IntArrayRef padding, c10::IntArrayRef dilation, bool ceil_mode) {
  const char* op = "max_pool2d";
  const ImageBatch batch(input, Layout::from_flat(to_concrete_ints(sizes)));
  const ops::Window window{parse_size(op, kernel), parse_size(op, stride), parse_size(op, padding),
                           parse_size(op, dilation), ceil_mode};
  const Layout output_layout = infer_pool_layout(op, batch.layout(), window);
  if (use_cuda_kernels({input})) return max_pool_halo_tiles(batch, output_layout, window);
  if (use_cpu_kernels(input) && is_cpu_inference({input}) && window.dilation == Size{1, 1}) {
    return pool_cpu_inference(batch, output_layout, window, /*is_average=*/false);
  }
  return map_images(batch, output_layout, batch.channels(), [&](const at::Tensor& image, int64_t) {
    return at::max_pool2d(image, kernel, stride, padding, dilation, ceil_mode);
  });
}

at::Tensor avg_pool_images(const at::Tensor& input, c10::SymIntArrayRef sizes,
                           c10::IntArrayRef kernel, c10::IntArrayRef stride,
                           c10::IntArrayRef padding, bool ceil_mode, bool count_include_pad,
                           std::optional<int64_t> divisor_override) {
  const char* op = "avg_pool2d";
  const ImageBatch batch(input, Layout::from_flat(to_concrete_ints(sizes)));
  const ops::Window window{
      parse_size(op, kernel), parse_size(op, stride), parse_size(op, padding), {1, 1}, ceil_mode};
  const Layout output_layout = infer_pool_layout(op, batch.layout(), window);
  TORCH_CHECK_VALUE(divisor_override != 0, op, ": divisor_override must not be 0");
  if (use_cuda_kernels({input})) {
    return Resampler::average(batch.layout(), output_layout, window, count_include_pad,
                              divisor_override)(input)
        .values();
  }
  if (use_cpu_kernels(input) && is_cpu_inference({input}) && window.padding == Size{0, 0} &&
      !divisor_override) {
    return pool_cpu_inference(batch, output_layout, window, /*is_average=*/true);
  }
  return map_images(batch, output_layout, batch.channels(), [&](const at::Tensor& image, int64_t) {
    // In torch 2.11, CUDA's channels-last gradient ignores the padding.
    const bool needs_contiguous = image.is_cuda() && window.padding != Size{0, 0};
    return at::avg_pool2d(needs_contiguous ? image.contiguous() : image, kernel, stride, padding,
                          ceil_mode, count_include_pad, divisor_override);
  });
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  library.def(
      "max_pool2d(Tensor input, SymInt[] sizes, int[2] kernel_size, int[2] stride, int[2] padding, "
      "int[2] dilation, bool ceil_mode) -> Tensor",
      max_pool_images);
  library.def(
      "avg_pool2d(Tensor input, SymInt[] sizes, int[2] kernel_size, int[2] stride, int[2] padding, "
      "bool ceil_mode, bool count_include_pad, int? divisor_override) -> Tensor",
      avg_pool_images);
}

}  // namespace

Layout infer_pool_layout(const char* op, const Layout& input_layout, const ops::Window& window) {
  Layout layout = infer_window_layout(op, input_layout, window);
  TORCH_CHECK_VALUE(2 * window.padding.height <= window.kernel.height &&
                        2 * window.padding.width <= window.kernel.width,
                    op, ": padding must be at most half of kernel_size ", window.kernel, ", got ",
                    window.padding);
  return layout;
}

ImageBatch ops::max_pool2d(const ImageBatch& input, const Window& window) {
  return {call_operator<&max_pool_images>(
              "nopad::max_pool2d", input.values(), to_sym_ints(input.layout().flat()),
              to_int_array(window.kernel), to_int_array(window.stride),
              to_int_array(window.padding), to_int_array(window.dilation), window.ceil_mode),
          infer_window_layout("max_pool2d", input.layout(), window)};
}

ImageBatch ops::avg_pool2d(const ImageBatch& input, const Window& window, bool count_include_pad,
                           std::optional<int64_t> divisor_override) {
  TORCH_CHECK_VALUE((window.dilation == Size{1, 1}), "avg_pool2d: dilation must be 1x1, got ",
                    window.dilation);
  return {call_operator<&avg_pool_images>(
              "nopad::avg_pool2d", input.values(), to_sym_ints(input.layout().flat()),
              to_int_array(window.kernel), to_int_array(window.stride),
              to_int_array(window.padding), window.ceil_mode, count_include_pad, divisor_override),
          infer_window_layout("avg_pool2d", input.layout(), window)};
}

}  // namespace nopad
