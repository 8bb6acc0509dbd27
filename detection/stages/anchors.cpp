#include <ATen/ops/cat.h>

#include <ranges>

#include <nopad/detection/stages/anchors.h>
#include <nopad/nested/segments.h>
#include <nopad/ops/runtime/memory.h>

namespace nopad::detection {

void check_head_outputs(const char* name, c10::ArrayRef<ImageBatch> outputs,
                        int64_t values_per_anchor, c10::ArrayRef<ImageBatch> reference,
                        const PreparedImages& images, const Config& config) {
  TORCH_CHECK_VALUE(outputs.size() == config.levels.size(), name,
                    " must have a feature map for each of the ", config.levels.size(),
                    " anchor levels, got ", outputs.size());
  for (const auto& [level, output] : std::views::enumerate(outputs)) {
    const int64_t channels = values_per_anchor * std::ssize(config.levels[level].anchors);
    TORCH_CHECK_VALUE(output.channels() == channels && output.size() == images.original.size(),
                      name, " must have ", channels, " channels for each of ",
                      images.original.size(), " images at level ", level, ", got ", output);
    TORCH_CHECK_VALUE(output.layout() == reference.at(level).layout(), name,
                      " must have the sizes of the scores at level ", level, ", ", reference[level],
                      ", got ", output);
  }
}

Anchors generate_anchors(c10::ArrayRef<ImageBatch> features, const PreparedImages& images,
                         const Config& config) {
  std::vector<double> coordinates;
  std::vector<int64_t> level_anchor_starts;
  for (const Config::Level& level : config.levels) {
    level_anchor_starts.push_back(std::ssize(coordinates) / 4);
    for (const auto& anchor : level.anchors) coordinates.append_range(anchor);
  }
  std::vector<ops::AnchorGrid> grids;
  std::vector<int64_t> level_offsets{0};
  for (const auto& [image, padded_size] : std::views::enumerate(images.padded.sizes())) {
    for (const auto& [index, level] : std::views::enumerate(config.levels)) {
      const Size feature_size = features[index].layout().sizes()[image];
      // torchvision's floor division needs padded sizes: 1333 / 334 gives a stride of 3, not 4.
      const Size stride = config.anchors_at_true_strides
                              ? level.stride
                              : Size{padded_size.height / feature_size.height,
                                     padded_size.width / feature_size.width};
      grids.push_back(
          {feature_size, stride, level_anchor_starts[index], std::ssize(level.anchors)});
      level_offsets.push_back(level_offsets.back() +
                              feature_size.pixels() * std::ssize(level.anchors));
    }
  }
  const at::Tensor cell_anchors = copy_to_device(coordinates, images.options.device())
                                      .view({-1, 4})
                                      .to(box_dtype(images.options.dtype().toScalarType()));
  return {{ops::grid_anchors(cell_anchors, grids),
           merge_level_offsets(level_offsets, config.levels.size())},
          level_offsets};
}

at::Tensor flatten_by_anchor(c10::ArrayRef<ImageBatch> outputs, int64_t values_per_anchor) {
  std::vector<at::Tensor> slices(outputs.size() * outputs.front().size());
  for (const auto& [level, output] : std::views::enumerate(outputs)) {
    const std::vector<at::Tensor> per_image =
        output.values().contiguous().split_with_sizes(offsets_to_counts(output.layout().offsets()));
    for (const auto& [image, values] : std::views::enumerate(per_image))
      slices[image * outputs.size() + level] = values.flatten();
  }
  const at::Tensor flat = slices.empty() ? outputs.front().values().flatten() : at::cat(slices);
  return flat.view({flat.numel() / values_per_anchor, values_per_anchor});
}

std::vector<int64_t> merge_level_offsets(c10::IntArrayRef level_offsets, size_t level_count) {
  return level_offsets | std::views::stride(level_count) | std::ranges::to<std::vector>();
}

}  // namespace nopad::detection
