#include <ATen/ops/binary_cross_entropy_with_logits.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/conv2d.h>

#include <nopad/detection/rcnn/box_stage.h>
#include <nopad/detection/rcnn/rpn_loss.h>
#include <nopad/detection/stages/box_ops.h>
#include <nopad/ops/runtime/memory.h>

namespace nopad::detection {
namespace {

/// The receptive field of each of the S sampled anchors, ordered by level. A cell has A anchors.
struct AnchorPatches {
  at::Tensor features;        // [S, C, size, size]
  at::Tensor is_padding;      // [S, 1, size, size]: true outside the feature map
  at::Tensor output_indices;  // [S]: patch index * A + the anchor's index within its cell
};

AnchorPatches gather_anchor_patches(const RpnOutput& output, const AnchorSample& sample,
                                    const std::vector<ImageBatch>& features,
                                    int64_t anchors_per_cell, int64_t radius_in_cells) {
  const std::vector<int64_t>& anchor_indices = sample.host_indices;
  const std::vector<int64_t>& offsets = output.level_offsets;
  const c10::Device device = output.logits.device();
  std::vector<at::Tensor> per_level;
  std::vector<int64_t> is_padding, output_indices(anchor_indices.size());
  int64_t patch_count = 0;
  for (size_t level = 0; level < features.size(); ++level) {
    const Layout& layout = features[level].layout();
    std::vector<int64_t> pixel_indices;
    for (int64_t image = 0; image < layout.size(); ++image) {
      const size_t image_level_index = image * features.size() + level;
      const auto [height, width] = layout.sizes()[image];
      for (auto sampled_anchor =
               std::ranges::lower_bound(anchor_indices, offsets[image_level_index]);
           sampled_anchor != anchor_indices.end() &&
           *sampled_anchor < offsets[image_level_index + 1];
           ++sampled_anchor) {
        const auto [cell, anchor] =
            std::div(*sampled_anchor - offsets[image_level_index], anchors_per_cell);
        output_indices[sampled_anchor - anchor_indices.begin()] =
            patch_count++ * anchors_per_cell + anchor;
        for (int64_t y = cell / width - radius_in_cells; y <= cell / width + radius_in_cells; ++y) {
          for (int64_t x = cell % width - radius_in_cells; x <= cell % width + radius_in_cells;
               ++x) {
            const bool is_inside = y >= 0 && y < height && x >= 0 && x < width;
            is_padding.push_back(is_inside ? 0 : 1);
            pixel_indices.push_back(layout.offsets()[image] + (is_inside ? y * width + x : cell));
          }
        }
      }
    }
    per_level.push_back(
        features[level].values().index_select(0, copy_to_device(pixel_indices, device)));
  }
  const int64_t patch_size = 2 * radius_in_cells + 1;
  return {at::cat(per_level)
              .view({patch_count, patch_size, patch_size, features[0].channels()})
              .permute({0, 3, 1, 2}),
          copy_to_device(is_padding, device)
              .to(at::kBool)
              .view({patch_count, 1, patch_size, patch_size}),
          copy_to_device(output_indices, device)};
}

}  // namespace

AnchorSample sample_anchors(const RpnOutput& output, const Targets& targets,
                            const at::Tensor& random_keys, const RcnnConfig& config) {
  const SamplerConfig& sampler = config.rpn.sampler;
  const at::Tensor matches =
      ops::match_boxes(output.anchors, targets.boxes, sampler.background_iou,
                       sampler.foreground_iou, /*allow_low_quality_matches=*/true);
  const SampledBoxes sample = sample_boxes(matches.ge(0), matches.eq(ops::kBackground), random_keys,
                                           output.anchors.offsets(), sampler);
  const at::Tensor positive_anchor_indices =
      sample.selection.rows.index_select(0, sample.positive_indices);
  return {sample, matches.index_select(0, sample.selection.rows).ge(0),
          output.anchors.values().index_select(0, positive_anchor_indices),
          targets.boxes.values().index_select(0, matches.index_select(0, positive_anchor_indices))};
}

AnchorPredictions gather_predictions(const RpnOutput& output, const AnchorSample& sample) {
  const at::Tensor& anchor_indices = sample.selection.rows;
  return {output.logits.index_select(0, anchor_indices),
          output.deltas.index_select(0, anchor_indices)};
}

AnchorPredictions recompute_predictions(const RpnOutput& output, const AnchorSample& sample,
                                        const std::vector<ImageBatch>& features,
                                        const std::vector<ConvWeights>& head) {
  const int64_t hidden_layer_count = std::ssize(head) - 2;
  const ConvWeights& objectness = head.at(hidden_layer_count);
  const AnchorPatches patches = gather_anchor_patches(
      output, sample, features, objectness.weight.size(0), hidden_layer_count);
  at::Tensor hidden = patches.features, is_padding = patches.is_padding;
  for (int64_t i = 0; i < hidden_layer_count; ++i) {
    // Zeroing the positions outside the feature map reproduces each layer's zero padding.
    hidden = at::conv2d(hidden.masked_fill(is_padding, 0), head[i].weight, head[i].bias).relu();
    is_padding = is_padding.slice(2, 1, -1).slice(3, 1, -1);
  }
  const auto run_output_layer = [&](const ConvWeights& layer, int64_t values_per_anchor) {
    const at::Tensor values = at::conv2d(hidden, layer.weight, layer.bias);
    return values.reshape({values.numel() / values_per_anchor, values_per_anchor})
        .index_select(0, patches.output_indices);
  };
  return {run_output_layer(objectness, 1).squeeze(1), run_output_layer(head.back(), 4)};
}

std::pair<at::Tensor, at::Tensor> compute_rpn_losses(const AnchorPredictions& predictions,
                                                     const AnchorSample& sample,
                                                     const RcnnConfig& config) {
  const at::Tensor logits = to_compute_dtype(predictions.logits);
  const at::Tensor objectness_loss = at::binary_cross_entropy_with_logits(
      logits, sample.is_positive.to(logits.scalar_type()), {}, {}, at::Reduction::Sum);
  const at::Tensor box_loss =
      compute_regression_loss(predictions.deltas.index_select(0, sample.positive_indices),
                              sample.positive_anchors, sample.gt_boxes, config.rpn.box_coder);
  const int64_t sample_count = std::max<int64_t>(logits.numel(), 1);
  return {objectness_loss.div(sample_count), box_loss.div(sample_count)};
}

}  // namespace nopad::detection
