#include <numeric>

#include <nopad/ops/layers/conv/gradients.h>
#include <nopad/ops/layers/conv/kernel_selection.h>
#include <nopad/ops/layers/conv/packed_conv.h>
#include <nopad/ops/runtime/operator.h>
#include <nopad/ops/runtime/task_kernel.h>

namespace nopad {
namespace {

/// One axis of the input gradient (dgrad) of a strided layer. The input pixels `phase + i * stride`
/// use the same kernel taps, so their gradient is a stride-1 convolution with those taps reversed.
struct DgradPhase {
  int64_t tap_count = 0, last_tap = 0, tap_stride, dilation, padding = 0;

  DgradPhase(const ConvShape& forward_shape, int64_t Dim2::* axis, int64_t phase) {
    const int64_t stride = forward_shape.stride.*axis,
                  forward_dilation = forward_shape.dilation.*axis;
    tap_stride = stride / std::gcd(stride, forward_dilation);
    dilation = forward_dilation / std::gcd(stride, forward_dilation);
    for (int64_t tap = 0; tap < forward_shape.kernel.*axis; ++tap) {
      const int64_t offset = tap * forward_dilation - phase - forward_shape.padding.*axis;
      if (offset % stride != 0) continue;
      ++tap_count;
      last_tap = tap;
      padding = offset / stride;
    }
  }
};

template <typename T>
void compute_phase_gradient(const ImageBatch& grad_output, const at::Tensor& weight,
                            const ConvGroups::Partition& partition, bool is_depthwise, Dim2 phase,
                            const ImageBatch& grad_input) {
  const ConvShape& forward_shape = partition.shape;
  const DgradPhase y(forward_shape, &Dim2::y, phase.y), x(forward_shape, &Dim2::x, phase.x);
  if (y.tap_count == 0 || x.tap_count == 0) return;
  ConvShape shape{forward_shape.output_channels,
                  forward_shape.input_channels,
                  {y.tap_count, x.tap_count},
                  /*stride=*/{1, 1},
                  {y.padding, x.padding},
                  {y.dilation, x.dilation}};
  shape.config = select_kernel_config(shape, is_depthwise);
  const ConvTable table(shape, grad_output.layout(), grad_input.layout(), grad_input.layout(),
                        {phase, forward_shape.stride});
  if (table.tile_count == 0) return;
  Workspace workspace(weight.device());
  const WeightView<T> flipped_weight{
      weight.const_data_ptr<T>() + y.last_tap * weight.stride(2) + x.last_tap * weight.stride(3),
      weight.stride(is_depthwise ? 0 : 1),
      weight.stride(0),
      {-y.tap_stride * weight.stride(2), -x.tap_stride * weight.stride(3)}};
  T* packed = workspace.allocate<T>(shape.packed_weight_size());
  workspace.run(PackWeight<T>{shape, flipped_weight, packed});
  const Convolve<T> args{
      table.make_plan(shape),
      view_features<const T>(grad_output.values()).slice_from(partition.first_output_channel),
      packed, view_features<T>(grad_input.values()).slice_from(partition.first_input_channel)};
  TaskHints hints;
  Convolve<T> query = args;
  query.hints = &hints;
  run_task_kernel(query);
  run_parallel_tiles(table.tile_count, hints, [&](const TileRange& range, std::byte* scratch) {
    Convolve<T> task = args;
    task.range = range;
    task.scratch = scratch;
    run_task_kernel(task);
  });
}

}  // namespace

void compute_conv_input_gradient(const ImageBatch& grad_output, const at::Tensor& weight,
                                 const ops::ConvOptions& options, const ImageBatch& grad_input) {
  const ConvGroups groups(weight.sizes(), options);
  const ConvShape& forward_shape = groups.partitions().front().shape;
  const auto has_phases_without_taps = [&](int64_t Dim2::* axis) {
    return forward_shape.kernel.*axis < forward_shape.stride.*axis ||
           std::gcd(forward_shape.stride.*axis, forward_shape.dilation.*axis) > 1;
  };
  if (has_phases_without_taps(&Dim2::y) || has_phases_without_taps(&Dim2::x))
    grad_input.values().zero_();
  Dim2 phase_count{0, 0};  // min(stride, largest image size)
  for (const Size& size : grad_input.layout().sizes()) {
    phase_count = {math::clamp(size.height, phase_count.y, forward_shape.stride.y),
                   math::clamp(size.width, phase_count.x, forward_shape.stride.x)};
  }
  for (const ConvGroups::Partition& partition : groups.partitions()) {
    const at::Tensor filters = groups.extract_weight(partition, weight);
    dispatch_opmath_type(weight.scalar_type(), [&]<typename T>(T) {
      for (int64_t y = 0; y < phase_count.y; ++y) {
        for (int64_t x = 0; x < phase_count.x; ++x) {
          compute_phase_gradient<T>(grad_output, filters, partition, groups.is_depthwise(), {y, x},
                                    grad_input);
        }
      }
    });
  }
}

void compute_conv_weight_gradient(const ImageBatch& grad_output, const ImageBatch& input,
                                  const ops::ConvOptions& options, const at::Tensor& grad_weight) {
  if (input.size() == 0) {
    grad_weight.zero_();
    return;
  }
  const at::Tensor grad_weight_oihw = grad_weight.permute({3, 2, 0, 1});
  const ConvGroups groups(grad_weight_oihw.sizes(), options);
  const bool writes_in_place = options.groups == 1 || groups.is_depthwise();
  for (const ConvGroups::Partition& partition : groups.partitions()) {
    ConvShape shape = partition.shape;
    shape.config = select_kernel_config(shape, groups.is_depthwise());
    // The Winograd weight gradient supports only stride 1.
    if (shape.domain().stride > 1) shape.config = {Algorithm::kDirect};
    const at::Tensor result =
        writes_in_place ? grad_weight
                        : grad_weight.new_empty({shape.kernel.y, shape.kernel.x,
                                                 shape.input_channels, shape.output_channels});
    Workspace workspace(result.device());
    const ConvTable table(shape, input.layout(), grad_output.layout(), grad_output.layout());
    dispatch_opmath_type(result.scalar_type(), [&]<typename T>(T) {
      const auto view_channels = [](const at::Tensor& values, int64_t first_channel) {
        return StridedRows<const T>{values.const_data_ptr<T>() + first_channel, values.stride(0)};
      };
      workspace.run(WeightGradient<T>{
          table.make_plan(shape), view_channels(input.values(), partition.first_input_channel),
          view_channels(grad_output.values(), partition.first_output_channel),
          result.data_ptr<T>()});
    });
    if (!writes_in_place)
      groups.insert_weight(partition, result.permute({3, 2, 0, 1}), grad_weight_oihw);
  }
}

}  // namespace nopad
