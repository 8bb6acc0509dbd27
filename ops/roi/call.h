// The host code that the ROI operators share: argument checks, allocation and kernel arguments.
//
// Shapes: N images, C channels, P pixels in a level, K boxes, h x w bins.
//   input        one tensor per level: [P, C], or [N, C, H, W] if `dense`
//   sizes        per level, the H and W of every image, or N, H and W if `dense`
//   boxes        [K, 4] with N + 1 `box_offsets`, or [K, 5] with the image index in column 0 and
//                empty `box_offsets`
//   output       [K, C, h, w], channels-last
#pragma once

#include <ranges>

#include <nopad/nested/box_batch.h>
#include <nopad/nested/image_batch.h>
#include <nopad/ops/boxes/arguments.h>
#include <nopad/ops/roi/kernels.h>

namespace nopad {

/// The schema arguments that every ROI operator takes after `input` or `grad_output`.
inline constexpr const char* kRoiSchemaArguments =
    "SymInt[] sizes, bool dense, Tensor boxes, SymInt[] box_offsets, int[2] output_size";

struct RoiArguments {
  const char* op;
  c10::SymIntArrayRef sizes;
  bool dense;  // whether input is NCHW instead of ragged
  const at::Tensor& boxes;
  c10::SymIntArrayRef box_offsets;
  c10::IntArrayRef output_size;
  c10::ArrayRef<double> scales;  // the spatial_scale (1 / stride) of each level
  bool position_sensitive = false;
  double canonical_scale = 224;  // a box of this size in pixels is pooled from `canonical_level`
  int64_t canonical_level = 4;

  /// These validate the arguments, then allocate the output or the gradient of each level.
  at::Tensor allocate_pooled_output(at::TensorList input) const;
  std::vector<at::Tensor> allocate_grad_input(const at::Tensor& grad_output) const;
};

/// Validates the feature maps and boxes of one operator call, and builds its kernel arguments.
class RoiCall {
 public:
  /// `features` is the input of a forward pass or the grad_input of a backward pass.
  RoiCall(const RoiArguments& arguments, at::TensorList features);

  Workspace& workspace() { return workspace_; }

  template <typename T>
  Rois<T> upload_rois() {
    std::vector<FeatureMap<T>> features;
    int64_t pixel_count = 0;
    for (const auto& [values, layout, scale, is_nchw] : levels_) {
      for (const auto& [image, size] : std::views::enumerate(layout.sizes())) {
        features.push_back({values.data_ptr<T>() + layout.offsets()[image] * values.size(1),
                            is_nchw ? 1 : values.size(1), is_nchw ? size.pixels() : 1, pixel_count,
                            box_offsets_[image], box_offsets_[image + 1],
                            static_cast<int>(size.height), static_cast<int>(size.width),
                            static_cast<OpMath<T>>(scale)});
        pixel_count += size.pixels();
      }
    }
    return {.features = workspace_.upload(features),
            .pixel_count = pixel_count,
            .image_count = image_count_,
            .level_mapper = level_mapper_,
            .boxes = workspace_.get_boxes<OpMath<T>>(arguments_.boxes.slice(1, -4)),
            .rows = workspace_.upload(sorted_box_indices_),
            .box_count = arguments_.boxes.size(0),
            .channels = channels_,
            .bins_y = static_cast<int>(arguments_.output_size[0]),
            .bins_x = static_cast<int>(arguments_.output_size[1]),
            .position_sensitive = arguments_.position_sensitive,
            .is_input_aligned = is_input_aligned_};
  }

  /// Returns H * W of the largest feature map.
  int64_t max_pixel_count() const { return max_pixel_count_; }

 private:
  struct Level {
    at::Tensor values;
    Layout layout;
    double scale;
    bool is_nchw;  // otherwise channels-last
  };

  void group_boxes_by_image();

  RoiArguments arguments_;
  TensorWorkspace workspace_;
  LevelMapper level_mapper_;
  std::vector<Level> levels_;
  std::vector<int64_t> box_offsets_, sorted_box_indices_;
  int64_t image_count_ = 0, channels_ = 0, max_pixel_count_ = 0;
  bool is_input_aligned_ = true;
};

/// Returns a 4-D tensor in channels-last memory format, copying it only if necessary.
at::Tensor to_channels_last(const at::Tensor& tensor);

/// Runs a forward pass. `launch(call, output)` is called unless the output is empty or meta.
template <typename Launch>
at::Tensor run_roi_forward(const RoiArguments& arguments, at::TensorList input,
                           const Launch& launch) {
  at::Tensor output = arguments.allocate_pooled_output(input);
  if (output.is_meta()) return output;
  RoiCall call(arguments, input);
  if (output.numel() > 0) launch(call, output);
  return output;
}

template <typename Sampler>
at::Tensor run_roi_average_pooling(const RoiArguments& arguments, at::TensorList input,
                                   Sampler sampler) {
  for (const at::Tensor& level : input) check_floating(arguments.op, "input", level);
  return run_roi_forward(arguments, input, [&](RoiCall& call, const at::Tensor& output) {
    dispatch_float_type(output.scalar_type(), [&]<typename T>(T) {
      call.workspace().run(
          RoiMeanForward<Sampler, T>{call.upload_rois<T>(), sampler, output.data_ptr<T>()});
    });
  });
}

template <typename Sampler>
std::vector<at::Tensor> run_roi_backward(const RoiArguments& arguments,
                                         const at::Tensor& grad_output, Sampler sampler,
                                         const void* argmax = nullptr) {
  std::vector<at::Tensor> grad_input = arguments.allocate_grad_input(grad_output);
  if (grad_output.is_meta()) return grad_input;
  RoiCall call(arguments, grad_input);
  if (grad_input.front().numel() == 0) return grad_input;
  const at::Tensor channels_last = to_channels_last(grad_output);
  dispatch_float_type(grad_output.scalar_type(), [&]<typename T>(T) {
    call.workspace().run(RoiBackward<Sampler, T>{call.upload_rois<T>(), sampler,
                                                 channels_last.const_data_ptr<T>(),
                                                 static_cast<const Bits<OpMath<T>>*>(argmax)});
  });
  return grad_input;
}

template <auto implementation, typename... Options>
at::Tensor call_roi_operator(const char* name, const ImageBatch& input, const BoxBatch& boxes,
                             Size output_size, Options... options) {
  return call_operator<implementation>(
      name, input.values(), to_sym_ints(input.layout().flat()), /*dense=*/false, boxes.values(),
      to_sym_ints(boxes.offsets()), std::array{output_size.height, output_size.width}, options...);
}

}  // namespace nopad
