#include <cmath>

#include <nopad/ops/boxes/yolo_decode/kernels.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

/// Computes in double, so that the result rounds to the same float on every device.
NOPAD_INLINE float portable_exp(float value) { return static_cast<float>(exp(double{value})); }
NOPAD_INLINE float sigmoid(float logit) { return 1 / (1 + portable_exp(-logit)); }

NOPAD_INLINE int64_t argmax(const float* values, int64_t count) {
  int64_t best = 0;
  for (int64_t i = 1; i < count; ++i) best = is_new_maximum(values[i], values[best]) ? i : best;
  return best;
}

/// Treats NaN as above `threshold`. This is a cheap prefilter: unlike `argmax`, it vectorizes.
NOPAD_INLINE bool is_any_above(const float* values, int64_t count, float threshold) {
  int result = 0;
  for (int64_t i = 0; i < count; ++i) result |= !(values[i] <= threshold);
  return result != 0;
}

/// Returns the expected bin index under softmax(`logits`), as in distribution focal loss (DFL).
NOPAD_INLINE float decode_distance(const float* logits, int64_t bin_count) {
  if (bin_count == 1) return logits[0];
  const float max_logit = logits[argmax(logits, bin_count)];
  float sum = 0, weighted_sum = 0;
  for (int64_t bin = 0; bin < bin_count; ++bin) {
    const float weight = portable_exp(logits[bin] - max_logit);
    sum += weight;
    weighted_sum += weight * static_cast<float>(bin);
  }
  return weighted_sum / sum;
}

/// A box's center and size in units of the stride, relative to the top left corner of its cell.
struct CellBox {
  float x, y, width, height;
};

NOPAD_INLINE CellBox decode_box(const DecodeYoloHead& args, const HeadFeatureMap& feature,
                                int64_t index, float angle) {
  const float* raw = feature.boxes + index * 4 * args.bin_count;
  if (args.encoding == BoxEncoding::kOffsets)
    return {raw[0], raw[1], portable_exp(raw[2]), portable_exp(raw[3])};
  if (args.encoding == BoxEncoding::kAnchors) {
    float xywh[4];
    for (int i = 0; i < 4; ++i) xywh[i] = 2 * sigmoid(raw[i]);
    const float* anchor = feature.anchors + 2 * (index % args.anchor_count);
    return {xywh[0] - 0.5F, xywh[1] - 0.5F, xywh[2] * xywh[2] * anchor[0] / feature.stride,
            xywh[3] * xywh[3] * anchor[1] / feature.stride};
  }
  float ltrb[4];
  for (int i = 0; i < 4; ++i) ltrb[i] = decode_distance(raw + i * args.bin_count, args.bin_count);
  const float dx = (ltrb[2] - ltrb[0]) / 2, dy = (ltrb[3] - ltrb[1]) / 2;
  const auto cosine = static_cast<float>(cos(double{angle})),
             sine = static_cast<float>(sin(double{angle}));
  return {dx * cosine - dy * sine + 0.5F, dx * sine + dy * cosine + 0.5F, ltrb[0] + ltrb[2],
          ltrb[1] + ltrb[3]};
}

/// Writes the box and its angle to geometry[0:5]. geometry[5:7] must hold the cell's x and y.
NOPAD_INLINE void write_box(const DecodeYoloHead& args, const HeadFeatureMap& feature,
                            int64_t index, float* geometry) {
  constexpr float kPi = 3.14159265358979F;
  const bool is_rotated = feature.angles != nullptr;
  float angle = is_rotated ? feature.angles[index] : 0;
  if (args.angle_uses_sigmoid) angle = (sigmoid(angle) - 0.25F) * kPi;
  const CellBox box = decode_box(args, feature, index, angle);
  const float x = (box.x + geometry[5]) * feature.stride,
              y = (box.y + geometry[6]) * feature.stride;
  const float width = box.width * feature.stride, height = box.height * feature.stride;
  geometry[0] = is_rotated ? x : x - width / 2;
  geometry[1] = is_rotated ? y : y - height / 2;
  geometry[2] = is_rotated ? width : x + width / 2;
  geometry[3] = is_rotated ? height : y + height / 2;
  geometry[4] = angle;
}

NOPAD_INLINE void decode_row(const DecodeYoloHead& args, int64_t row, float min_logit) {
  const HeadFeatureMap* features = args.features;
  const HeadFeatureMap& feature = features[partition_point(
      args.feature_count - 1, [=](int64_t i) { return features[i + 1].first_row <= row; })];
  const int64_t index = row - feature.first_row;
  const int64_t pixel = index / args.anchor_count, y = pixel / feature.width;
  float* geometry = args.geometry + row * kGeometryColumns;
  for (int i = 0; i < 5; ++i) geometry[i] = 0;
  geometry[5] = static_cast<float>(pixel - y * feature.width);
  geometry[6] = static_cast<float>(y);
  geometry[7] = feature.stride;
  float score = feature.objectness != nullptr ? sigmoid(feature.objectness[index]) : 1;
  int64_t label = 0;
  const float* logits = feature.classes + index * args.class_count;
  if (score > args.score_threshold && !is_any_above(logits, args.class_count, min_logit)) score = 0;
  if (score > args.score_threshold) {
    label = argmax(logits, args.class_count);
    score *= sigmoid(logits[label]);
  }
  if (score > args.score_threshold) {
    write_box(args, feature, index, geometry);
    // Sets the score to NaN if the box is not finite, so that a later threshold test drops it.
    score += (geometry[0] + geometry[1] + geometry[2] + geometry[3]) * 0;
  }
  args.scores[row] = score;
  args.indices[2 * row] = label;
  args.indices[2 * row + 1] = feature.first_head_row + index;
}

void run(const DecodeYoloHead& args, Workspace& workspace) {
  constexpr int64_t kRowsPerTask = 512;
  // `min_logit` is below the threshold's logit by a margin that exceeds any rounding error.
  const double probability = math::min(args.score_threshold, 0.99F);
  const auto min_logit = static_cast<float>(log(probability / (1 - probability)) - 0.01);
  for_each_index(
      workspace, args.row_count,
      [=] NOPAD_DEVICE(int64_t row) { decode_row(args, row, min_logit); }, kRowsPerTask);
}

}  // namespace

NOPAD_KERNEL(DecodeYoloHead)

}  // namespace nopad
