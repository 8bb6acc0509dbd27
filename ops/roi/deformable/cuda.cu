// grad_value needs no atomics: the sampling points are sorted by cell (the square between four
// pixel centers), and each pixel sums the points of its four adjacent cells in a fixed order.
#include <nopad/ops/roi/deformable/geometry.h>
#include <nopad/ops/runtime/cub.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

template <typename T>
NOPAD_INLINE int64_t find_image(const DeformableInputs<T>& inputs, int64_t query_head) {
  return find_segment(inputs.query_offsets, inputs.image_count, query_head / inputs.head_count);
}

/// Adjacent threads compute adjacent channels, so their loads are coalesced.
template <typename T>
NOPAD_INLINE T compute_output(const DeformableInputs<T>& inputs, int64_t index) {
  const int64_t query_head = index / inputs.head_dim, channel = index % inputs.head_dim;
  const T* value = inputs.value + query_head % inputs.head_count * inputs.head_dim + channel;
  T sum = 0;
  for_each_point(inputs, find_image(inputs, query_head), query_head,
                 [&](const ValueLevel& level, int64_t point, const BilinearSample<T>& sample) {
                   for (int k = 0; k < 4 && sample.is_valid; ++k) {
                     if (!sample.is_in_bounds(k, level.size)) continue;
                     sum += inputs.weights[point] * sample.get_weight(k) *
                            value[sample.get_row(k, level) * inputs.head_count * inputs.head_dim];
                   }
                 });
  return sum;
}

template <typename T>
void run(const DeformableForward<T>& args, Workspace& workspace) {
  const DeformableInputs<T> inputs = args.inputs;
  for_each_index(workspace, inputs.query_count * inputs.head_count * inputs.head_dim,
                 [=] NOPAD_DEVICE(int64_t i) { args.output[i] = compute_output(inputs, i); });
}

NOPAD_INLINE uint64_t make_cell_key(const ValueLevel& level, Dim2 top_left, int64_t head_count,
                                    int64_t head) {
  const int64_t cell = level.first_cell + (top_left.y + 1) * (level.size.x + 1) + top_left.x + 1;
  return cell * head_count + head;
}

/// Writes a point's grad_weights and grad_locations, and returns the sort key of its cell. An
/// invalid point sorts after all cells.
template <typename T>
NOPAD_INLINE uint64_t write_point_gradients(const DeformableBackward<T>& args, int64_t point) {
  const DeformableInputs<T>& inputs = args.inputs;
  const int64_t query_head = point / inputs.point_count, head = query_head % inputs.head_count;
  const int64_t level_index =
      find_segment(inputs.point_offsets, inputs.level_count, point % inputs.point_count);
  const ValueLevel level =
      inputs.levels[find_image(inputs, query_head) * inputs.level_count + level_index];
  const BilinearSample<T> sample(inputs.locations + 2 * point, level.size);
  T dots[4] = {};
  for (int k = 0; k < 4; ++k) {
    if (!sample.is_valid || !sample.is_in_bounds(k, level.size)) continue;
    const int64_t offset = (sample.get_row(k, level) * inputs.head_count + head) * inputs.head_dim;
    for (int64_t d = 0; d < inputs.head_dim; ++d) {
      dots[k] += inputs.value[offset + d] * args.grad_output[query_head * inputs.head_dim + d];
    }
  }
  sample.write_gradients(dots, inputs.weights[point], level.size, args.grad_weights + point,
                         args.grad_locations + 2 * point);
  return sample.is_valid ? make_cell_key(level, sample.top_left, inputs.head_count, head)
                         : static_cast<uint64_t>(inputs.cell_count * inputs.head_count);
}

/// `key_offsets[key]` is the first entry of `sorted_points` that has that cell key.
template <typename T>
NOPAD_INLINE T gather_grad_value(const DeformableBackward<T>& args, const int64_t* key_offsets,
                                 const int64_t* sorted_points, int64_t index) {
  const DeformableInputs<T>& inputs = args.inputs;
  const int64_t channel = index % inputs.head_dim,
                head = index / inputs.head_dim % inputs.head_count;
  const int64_t row = index / inputs.head_dim / inputs.head_count;
  const ValueLevel* levels = inputs.levels;
  const auto is_before = [=](int64_t i) { return levels[i + 1].first_row <= row; };
  const auto level = levels[partition_point(inputs.image_count * inputs.level_count, is_before)];
  const Dim2 pixel{(row - level.first_row) / level.size.x, (row - level.first_row) % level.size.x};
  T sum = 0;
  for (int k = 0; k < 4; ++k) {
    const uint64_t key =
        make_cell_key(level, {pixel.y - k / 2, pixel.x - k % 2}, inputs.head_count, head);
    for (int64_t i = key_offsets[key]; i < key_offsets[key + 1]; ++i) {
      const int64_t point = sorted_points[i];
      const BilinearSample<T> sample(inputs.locations + 2 * point, level.size);
      sum += inputs.weights[point] * sample.get_weight(k) *
             args.grad_output[point / inputs.point_count * inputs.head_dim + channel];
    }
  }
  return sum;
}

template <typename T>
void run(const DeformableBackward<T>& args, Workspace& workspace) {
  const DeformableInputs<T>& inputs = args.inputs;
  const int64_t total_points = inputs.query_count * inputs.head_count * inputs.point_count;
  const int64_t key_count = inputs.cell_count * inputs.head_count;
  const auto pairs = KeyValuePairs::allocate(workspace, total_points);
  for_each_index(workspace, total_points, [=] NOPAD_DEVICE(int64_t point) {
    pairs.keys[point] = write_point_gradients(args, point);
    pairs.values[point] = point;
  });
  const KeyValuePairs sorted = sort_pairs(workspace, pairs, total_points, key_count);
  auto* key_offsets = workspace.allocate<int64_t>(key_count + 1);
  for_each_index(workspace, key_count + 1, [=] NOPAD_DEVICE(int64_t key) {
    key_offsets[key] = partition_point(
        total_points, [=](int64_t i) { return sorted.keys[i] < static_cast<uint64_t>(key); });
  });
  for_each_index(workspace, inputs.row_count * inputs.head_count * inputs.head_dim,
                 [=] NOPAD_DEVICE(int64_t i) {
                   args.grad_value[i] = gather_grad_value(args, key_offsets, sorted.values, i);
                 });
}

}  // namespace

NOPAD_KERNEL(DeformableForward<float>)
NOPAD_KERNEL(DeformableForward<double>)
NOPAD_KERNEL(DeformableBackward<float>)
NOPAD_KERNEL(DeformableBackward<double>)

}  // namespace nopad
