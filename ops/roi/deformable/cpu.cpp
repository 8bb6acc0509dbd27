#include <nopad/ops/roi/deformable/geometry.h>
#include <nopad/ops/runtime/kernel.h>
#include <nopad/ops/runtime/simd.h>

namespace nopad {
namespace {

/// Calls `visit(V{}, vector_count, first_channel)` for blocks of channels that fit in registers.
template <typename T, typename Visit>
NOPAD_INLINE void for_each_register_block(int64_t head_dim, const Visit& visit) {
  constexpr int kVectorCount = 32 / kLanes<T> > 4 ? 4 : 32 / kLanes<T>;
  int64_t channel = 0;
  for (; channel + kVectorCount * kLanes<T> <= head_dim; channel += kVectorCount * kLanes<T>) {
    visit(Vec<T>{}, std::integral_constant<int, kVectorCount>{}, channel);
  }
  for_each_vector<T>(head_dim - channel, [&](auto vector, int64_t offset) {
    visit(vector, std::integral_constant<int, 1>{}, channel + offset);
  });
}

/// Calls `visit(k, row)` for each in-bounds corner k of `sample`. `row` is its pixel in `value`.
template <typename T, typename Visit>
NOPAD_INLINE void for_each_corner(const BilinearSample<T>& sample, const ValueLevel& level,
                                  const Visit& visit) {
  if (!sample.is_valid) return;
  const bool is_interior = sample.is_in_bounds(0, level.size) && sample.is_in_bounds(3, level.size);
#pragma GCC unroll 4
  for (int k = 0; k < 4; ++k) {
    if (is_interior || sample.is_in_bounds(k, level.size)) visit(k, sample.get_row(k, level));
  }
}

template <typename T>
[[gnu::flatten]] void compute_output(const DeformableForward<T>& args, int64_t image, int64_t query,
                                     int64_t head) {
  const DeformableInputs<T> inputs = args.inputs;
  const int64_t query_head = query * inputs.head_count + head;
  const int64_t row_stride = inputs.head_count * inputs.head_dim;
  for_each_register_block<T>(inputs.head_dim, [&]<typename V>(V, auto count, int64_t channel) {
    constexpr int64_t kWidth = std::is_same_v<V, T> ? 1 : kLanes<T>;
    const T* value = inputs.value + head * inputs.head_dim + channel;
    V acc[2][count] = {};  // two dependency chains hide the latency of the FMA
    for_each_point(inputs, image, query_head, [&](const auto& level, int64_t point, auto sample) {
      for_each_corner(sample, level, [&](int k, int64_t row) {
        const V weight = broadcast<V>(inputs.weights[point] * sample.get_weight(k));
        for (int i = 0; i < count; ++i) {
          V& sum = acc[k % 2][i];
          sum = multiply_add(weight, load<V>(value + row * row_stride + i * kWidth), sum);
        }
      });
    });
    T* output = args.output + query_head * inputs.head_dim + channel;
    for (int i = 0; i < count; ++i) store(output + i * kWidth, acc[0][i] + acc[1][i]);
  });
}

/// Prefetches the pixels that `query` samples, but only if there are few queries per pixel, as in
/// a decoder. With more queries, those pixels are usually cached already.
template <typename T>
NOPAD_INLINE void prefetch_samples(const DeformableInputs<T>& inputs, int64_t image, int64_t query,
                                   int64_t head) {
  constexpr int64_t kLineElements = 64 / sizeof(T);
  if (4 * inputs.query_count > inputs.row_count || query >= inputs.query_offsets[image + 1]) return;
  const int64_t query_head = query * inputs.head_count + head;
  for_each_point(inputs, image, query_head, [&](const ValueLevel& level, int64_t, auto sample) {
    for_each_corner(sample, level, [&](int, int64_t row) {
      const T* value = inputs.value + (row * inputs.head_count + head) * inputs.head_dim;
      for (int64_t d = 0; d < inputs.head_dim; d += kLineElements) __builtin_prefetch(value + d);
    });
  });
}

template <typename T>
void run(const DeformableForward<T>& args, Workspace& /*workspace*/) {
  // Adjacent queries read the same pixels, so a task processes one head of consecutive queries.
  constexpr int64_t kQueriesPerTask = 64;
  const DeformableInputs<T>& inputs = args.inputs;
  const int64_t task_count = ceil_div(inputs.query_count, kQueriesPerTask) * inputs.head_count;
  parallel_tasks(task_count, [&](int64_t task, int /*thread*/) {
    const int64_t begin = task / inputs.head_count * kQueriesPerTask;
    const int64_t end = math::min(begin + kQueriesPerTask, inputs.query_count);
    int64_t image = find_segment(inputs.query_offsets, inputs.image_count, begin);
    for (int64_t query = begin; query < end; ++query) {
      while (query >= inputs.query_offsets[image + 1]) ++image;
      prefetch_samples(inputs, image, query + 1, task % inputs.head_count);
      compute_output(args, image, query, task % inputs.head_count);
    }
  });
}

/// `acc` [rows, head_dim] accumulates this head's grad_value, starting at the image's `first_row`.
template <typename T>
[[gnu::flatten]] void compute_gradients(const DeformableBackward<T>& args, int64_t image,
                                        int64_t query, int64_t head, T* acc, int64_t first_row) {
  using V = Vec<T>;
  const DeformableInputs<T> inputs = args.inputs;
  const int64_t query_head = query * inputs.head_count + head, head_dim = inputs.head_dim;
  const T* grad_output = args.grad_output + query_head * head_dim;
  for_each_point(inputs, image, query_head, [&](const auto& level, int64_t point, auto sample) {
    const T weight = inputs.weights[point];
    V vector_dots[4] = {};
    T dots[4] = {};
    for_each_corner(sample, level, [&](int k, int64_t row) {
      const T* value = inputs.value + (row * inputs.head_count + head) * head_dim;
      T* sum = acc + (row - first_row) * head_dim;
      const T corner_weight = weight * sample.get_weight(k);
      for_each_vector<T>(head_dim, [&]<typename U>(U, int64_t d) {
        const U grad = load<U>(grad_output + d);
        store(sum + d, multiply_add(broadcast<U>(corner_weight), grad, load<U>(sum + d)));
        if constexpr (std::is_same_v<U, V>) {
          vector_dots[k] = multiply_add(grad, load<U>(value + d), vector_dots[k]);
        } else {
          dots[k] = multiply_add(grad, value[d], dots[k]);
        }
      });
    });
    for (int k = 0; k < 4; ++k) dots[k] += horizontal_sum(vector_dots[k]);
    sample.write_gradients(dots, weight, level.size, args.grad_weights + point,
                           args.grad_locations + 2 * point);
  });
}

/// Each task processes one head of an entire image, so the summation order is deterministic.
template <typename T>
void run(const DeformableBackward<T>& args, Workspace& workspace) {
  const DeformableInputs<T>& inputs = args.inputs;
  const auto get_first_row = [&](int64_t image) {
    return inputs.levels[image * inputs.level_count].first_row;
  };
  int64_t max_rows = 0;
  for (int64_t i = 0; i < inputs.image_count; ++i) {
    max_rows = math::max(max_rows, get_first_row(i + 1) - get_first_row(i));
  }
  const int64_t head_dim = inputs.head_dim;
  T* scratch = workspace.allocate<T>(max_rows * head_dim * get_thread_count());
  parallel_tasks(inputs.image_count * inputs.head_count, [&](int64_t task, int thread) {
    const int64_t image = task / inputs.head_count, head = task % inputs.head_count;
    const int64_t first_row = get_first_row(image),
                  row_count = get_first_row(image + 1) - first_row;
    T* acc = scratch + thread * max_rows * head_dim;
    memset(acc, 0, row_count * head_dim * sizeof(T));
    for (int64_t query = inputs.query_offsets[image]; query < inputs.query_offsets[image + 1];
         ++query) {
      prefetch_samples(inputs, image, query + 1, head);
      compute_gradients(args, image, query, head, acc, first_row);
    }
    for (int64_t row = 0; row < row_count; ++row) {
      T* grad_value = args.grad_value + ((first_row + row) * inputs.head_count + head) * head_dim;
      for_each_vector<T>(head_dim, [&]<typename V>(V, int64_t d) {
        store(grad_value + d, load<V>(acc + row * head_dim + d));
      });
    }
  });
}

}  // namespace

NOPAD_KERNEL(DeformableForward<float>)
NOPAD_KERNEL(DeformableForward<double>)
NOPAD_KERNEL(DeformableBackward<float>)
NOPAD_KERNEL(DeformableBackward<double>)

}  // namespace nopad
