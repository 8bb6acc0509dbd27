#include <algorithm>
#include <cmath>

#include <nopad/ops/layers/transpose/transpose.h>
#include <nopad/ops/roi/call.h>

namespace nopad {
namespace {

/// `tensor` is the first level of input in a forward pass, and grad_output in a backward pass.
void check_roi_arguments(const RoiArguments& arguments, const char* name,
                         const at::Tensor& tensor) {
  constexpr int64_t kMaxOutputSize = 1 << 15;
  const char* op = arguments.op;
  check_same_device(op, "boxes", arguments.boxes, name, tensor);
  check_floating(op, "boxes", arguments.boxes);
  if (arguments.box_offsets.empty()) {
    check_tensor_shape(op, "boxes with an image index column", arguments.boxes, {kAnySize, 5});
  } else {
    check_tensor_shape(op, "boxes", arguments.boxes, {kAnySize, 4});
  }
  TORCH_CHECK_VALUE(arguments.output_size.size() == 2, op,
                    ": output_size must be a height and a width, got ", arguments.output_size);
  for (const int64_t size : arguments.output_size)
    check_in_range(op, "output_size", size, 1, kMaxOutputSize);
  for (const double scale : arguments.scales) {
    TORCH_CHECK_VALUE(std::isfinite(scale) && scale > 0, op,
                      ": spatial_scale must be positive and finite, got ", scale);
  }
  const int64_t level_count = std::ssize(arguments.scales);
  TORCH_CHECK_VALUE(level_count > 0, op, ": scales must not be empty");
  const int64_t image_count = std::ssize(arguments.sizes) / (2 * level_count);
  check_list_length(op, "sizes", arguments.sizes,
                    level_count * (arguments.dense ? 3 : 2 * image_count));
}

int64_t count_inputs_per_output_channel(const RoiArguments& arguments) {
  return arguments.position_sensitive ? arguments.output_size[0] * arguments.output_size[1] : 1;
}

c10::SymIntArrayRef get_level_sizes(const RoiArguments& arguments, size_t level) {
  const size_t length = arguments.sizes.size() / arguments.scales.size();
  return arguments.sizes.slice(level * length, length);
}

Layout make_level_layout(const RoiArguments& arguments, size_t level, const at::Tensor& input) {
  const c10::IntArrayRef sizes = to_concrete_ints(get_level_sizes(arguments, level));
  if (arguments.dense) {
    check_tensor_shape(arguments.op, "input", input, {sizes[0], kAnySize, sizes[1], sizes[2]});
    return Layout(std::vector<Size>(sizes[0], {sizes[1], sizes[2]}));
  }
  Layout layout = Layout::from_flat(sizes);
  TORCH_CHECK_VALUE(layout.pixels() == input.size(0), arguments.op, ": sizes ", layout, " have ",
                    layout.pixels(), " pixels but input has ", input.size(0));
  return layout;
}

LevelMapper make_level_mapper(const RoiArguments& arguments) {
  const c10::ArrayRef<double> scales = arguments.scales;
  if (scales.size() == 1) return {};
  for (const auto& [finer, coarser] : std::views::pairwise(scales)) {
    TORCH_CHECK_VALUE(coarser == finer / 2, arguments.op,
                      ": each entry of scales must be half the previous one, got ", scales);
  }
  TORCH_CHECK_VALUE(arguments.canonical_scale > 0 && std::isfinite(arguments.canonical_scale),
                    arguments.op, ": canonical_scale must be positive and finite, got ",
                    arguments.canonical_scale);
  check_in_range(arguments.op, "canonical_level", arguments.canonical_level, -64, 64);
  // Level k has stride 2^k. Any other stride, such as 14, is rounded to a power of two.
  const int min_level = -static_cast<int>(std::lround(std::log2(scales.front())));
  return {static_cast<int>(scales.size()), min_level, static_cast<int>(arguments.canonical_level),
          arguments.canonical_scale};
}

/// Returns whether to read NCHW `input` in place. SIMD loads need channels-last data, but the
/// transpose costs more than it saves if the boxes read few pixels.
bool should_keep_nchw(const RoiArguments& arguments, const at::Tensor& input, int64_t pixel_count) {
  if (!arguments.dense || !input.is_cpu() || !input.is_contiguous()) return false;
  if (input.is_contiguous(at::MemoryFormat::ChannelsLast)) return false;
  const int64_t bin_count = arguments.output_size[0] * arguments.output_size[1];
  return arguments.position_sensitive || arguments.boxes.size(0) * bin_count < pixel_count / 8;
}

}  // namespace

at::Tensor RoiArguments::allocate_pooled_output(at::TensorList input) const {
  TORCH_CHECK_VALUE(!input.empty(), op, ": input must have at least one level, got 0");
  check_list_length(op, "scales", scales, std::ssize(input));
  const at::Tensor& first_level = input.front();
  check_roi_arguments(*this, "input", first_level);
  for (const at::Tensor& level : input) {
    TORCH_CHECK_VALUE(level.dim() == (dense ? 4 : 2), op, ": input must be ",
                      dense ? "[images, channels, height, width]" : "[pixels, channels]", ", got ",
                      level.sym_sizes());
    check_same_device(op, "a level of input", level, "the first level", first_level);
    TORCH_CHECK_VALUE(level.sym_size(1) == first_level.sym_size(1), op,
                      ": the levels of input must have equal channel counts, got ",
                      first_level.sym_size(1), " and ", level.sym_size(1));
    TORCH_CHECK_TYPE(level.dtype() == first_level.dtype(), op,
                     ": the levels of input must have equal dtypes, got ",
                     first_level.scalar_type(), " and ", level.scalar_type());
  }
  const c10::SymInt channels = first_level.sym_size(1);
  const int64_t inputs_per_output_channel = count_inputs_per_output_channel(*this);
  TORCH_CHECK_VALUE(channels % inputs_per_output_channel == 0, op, ": input has ", channels,
                    " channels, which is not a multiple of the ", inputs_per_output_channel,
                    " bins");
  return allocate_output({boxes.sym_size(0), output_size[0], output_size[1],
                          channels / inputs_per_output_channel},
                         first_level.options())
      .permute({0, 3, 1, 2});
}

std::vector<at::Tensor> RoiArguments::allocate_grad_input(const at::Tensor& grad_output) const {
  check_floating(op, "grad_output", grad_output);
  check_roi_arguments(*this, "grad_output", grad_output);
  check_tensor_shape(op, "grad_output", grad_output,
                     {boxes.sym_size(0), kAnySize, output_size[0], output_size[1]});
  const c10::SymInt channels = grad_output.sym_size(1) * count_inputs_per_output_channel(*this);
  std::vector<at::Tensor> grad_input;
  for (size_t level = 0; level < scales.size(); ++level) {
    const c10::SymIntArrayRef shape = get_level_sizes(*this, level);
    if (dense) {
      grad_input.push_back(
          allocate_output({shape[0], shape[1], shape[2], channels}, grad_output.options())
              .permute({0, 3, 1, 2}));
    } else {
      grad_input.push_back(allocate_output({count_pixels(shape), channels}, grad_output.options()));
    }
  }
  return grad_input;
}

RoiCall::RoiCall(const RoiArguments& arguments, at::TensorList features)
    : arguments_(arguments),
      workspace_(arguments.boxes.device()),
      level_mapper_(make_level_mapper(arguments)) {
  image_count_ =
      arguments.dense ? features[0].size(0) : std::ssize(get_level_sizes(arguments, 0)) / 2;
  channels_ = features[0].size(1) / count_inputs_per_output_channel(arguments);
  group_boxes_by_image();
  for (const auto& [level, input] : std::views::enumerate(features)) {
    const Layout layout = make_level_layout(arguments, level, input);
    TORCH_CHECK_VALUE(layout.size() == image_count_, arguments.op,
                      ": the levels of input must have equal image counts, got ", image_count_,
                      " and ", layout.size());
    const bool is_nchw = should_keep_nchw(arguments, input, layout.pixels());
    at::Tensor values = input;
    if (!is_nchw) values = arguments.dense ? to_channels_last(input) : input.contiguous();
    is_input_aligned_ &= !is_nchw && reinterpret_cast<uintptr_t>(values.data_ptr()) % 16 == 0;
    for (const Size& size : layout.sizes())
      max_pixel_count_ = std::max(max_pixel_count_, size.pixels());
    levels_.push_back({values, layout, arguments.scales[level], is_nchw});
  }
}

void RoiCall::group_boxes_by_image() {
  const char* op = arguments_.op;
  const int64_t box_count = arguments_.boxes.size(0);
  box_offsets_ = to_concrete_ints(arguments_.box_offsets).vec();
  if (!box_offsets_.empty()) {
    check_offsets(c10::str(op, ": box_offsets"), box_offsets_, box_count);
    // An empty list of boxes is valid for any number of images.
    if (box_offsets_.size() == 1) box_offsets_.resize(image_count_ + 1, 0);
    TORCH_CHECK_VALUE(std::ssize(box_offsets_) - 1 == image_count_, op, ": boxes has ",
                      box_offsets_.size() - 1, " images but input has ", image_count_);
    return;
  }
  // The boxes are [K, 5], so sort them by image index with a counting sort.
  const at::Tensor image_index_column =
      arguments_.boxes.select(1, 0).to(at::kCPU, at::kDouble).contiguous();
  const auto* image_indices = image_index_column.const_data_ptr<double>();
  std::vector<int64_t> counts(image_count_, 0);
  for (int64_t box_index = 0; box_index < box_count; ++box_index) {
    const double image = image_indices[box_index];
    TORCH_CHECK_VALUE(image >= 0 && image < image_count_ && image == std::floor(image), op,
                      ": row ", box_index, " of boxes has image index ", image, " but input has ",
                      image_count_, " images");
    ++counts[static_cast<int64_t>(image)];
  }
  box_offsets_ = counts_to_offsets(counts);
  std::vector<int64_t> next_index = box_offsets_;
  sorted_box_indices_.resize(box_count);
  for (int64_t box_index = 0; box_index < box_count; ++box_index) {
    sorted_box_indices_[next_index[static_cast<int64_t>(image_indices[box_index])]++] = box_index;
  }
}

at::Tensor to_channels_last(const at::Tensor& tensor) {
  const at::Tensor permuted = tensor.permute({0, 2, 3, 1});
  if (permuted.is_contiguous()) return tensor;
  if (tensor.is_contiguous()) {
    return transpose_matrices(tensor.flatten(2)).view(permuted.sizes()).permute({0, 3, 1, 2});
  }
  return allocate_output(permuted.sym_sizes(), tensor.options())
      .copy_(permuted)
      .permute({0, 3, 1, 2});
}

}  // namespace nopad
