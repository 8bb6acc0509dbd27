// Shapes: T anchors in the batch.
#pragma once

#include <nopad/detection/stages/transform.h>

namespace nopad::detection {

/// All anchors of a batch, ordered by image, then by level, then by grid cell.
struct Anchors {
  BoxBatch boxes;
  std::vector<int64_t> level_offsets;  // [images * levels + 1]: each level's start in `boxes`
};

/// Checks that `outputs` has one feature map for each level, with `values_per_anchor` channels for
/// each anchor and the spatial sizes of `reference`. `name` identifies `outputs` in errors.
void check_head_outputs(const char* name, c10::ArrayRef<ImageBatch> outputs,
                        int64_t values_per_anchor, c10::ArrayRef<ImageBatch> reference,
                        const PreparedImages& images, const Config& config);

/// Returns each level's anchors at every pixel of that level of `features`.
Anchors generate_anchors(c10::ArrayRef<ImageBatch> features, const PreparedImages& images,
                         const Config& config);

/// Concatenates a head's `outputs` to [T, values_per_anchor], in the order of the anchors.
at::Tensor flatten_by_anchor(c10::ArrayRef<ImageBatch> outputs, int64_t values_per_anchor);

/// Returns `level_offsets[::level_count]`: the start index of each image.
std::vector<int64_t> merge_level_offsets(c10::IntArrayRef level_offsets, size_t level_count);

}  // namespace nopad::detection
