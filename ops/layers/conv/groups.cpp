#include <nopad/ops/layers/conv/groups.h>
#include <nopad/ops/runtime/device.h>
#include <nopad/ops/runtime/per_image.h>

namespace nopad {
namespace {

/// Returns the diagonal blocks of `weight` as a view, [groups, C_out, C_in, height, width].
at::Tensor view_diagonal_blocks(const at::Tensor& weight, int64_t groups) {
  return weight.unflatten(1, {groups, -1})
      .unflatten(0, {groups, -1})
      .diagonal(/*offset=*/0, /*dim1=*/0, /*dim2=*/2)
      .movedim(-1, 0);
}

}  // namespace

ConvGroups::ConvGroups(c10::IntArrayRef weight_shape, const ops::ConvOptions& options)
    : outputs_per_group_(weight_shape[0] / options.groups),
      is_depthwise_(options.groups > 1 && outputs_per_group_ == 1 && weight_shape[1] == 1) {
  const int64_t target_partition_channels = select_backend(c10::kCPU) == Backend::kAvx512 ? 32 : 16;
  const int64_t inputs_per_group = weight_shape[1];
  const int64_t channels_per_group = std::max(inputs_per_group, outputs_per_group_);
  const int64_t groups_per_partition =
      is_depthwise_ ? options.groups
                    : std::max<int64_t>(target_partition_channels / channels_per_group, 1);
  for (int64_t first_group = 0; first_group < options.groups; first_group += groups_per_partition) {
    const int64_t group_count = std::min(groups_per_partition, options.groups - first_group);
    const ConvShape shape{group_count * inputs_per_group,     group_count * outputs_per_group_,
                          {weight_shape[2], weight_shape[3]}, to_dim2(options.stride),
                          to_dim2(options.padding),           to_dim2(options.dilation)};
    partitions_.push_back(
        {shape, first_group * inputs_per_group, first_group * outputs_per_group_});
  }
}

int64_t ConvGroups::count_groups(const Partition& partition) const {
  return is_depthwise_ ? 1 : partition.shape.output_channels / outputs_per_group_;
}

at::Tensor ConvGroups::extract_weight(const Partition& partition, const at::Tensor& weight) const {
  const int64_t output_channels = partition.shape.output_channels, groups = count_groups(partition);
  at::Tensor filters = weight.narrow(0, partition.first_output_channel, output_channels);
  if (groups == 1) return filters;
  at::Tensor block_diagonal = weight.new_zeros(
      {output_channels, partition.shape.input_channels, weight.size(2), weight.size(3)});
  view_diagonal_blocks(block_diagonal, groups).copy_(filters.unflatten(0, {groups, -1}));
  return block_diagonal;
}

void ConvGroups::insert_weight(const Partition& partition, const at::Tensor& source,
                               const at::Tensor& weight) const {
  const int64_t groups = count_groups(partition);
  weight.narrow(0, partition.first_output_channel, partition.shape.output_channels)
      .unflatten(0, {groups, -1})
      .copy_(view_diagonal_blocks(source, groups));
}

}  // namespace nopad
