#pragma once

#include <nopad/ops/layers/attention/blocks.h>

namespace nopad {
namespace {

/// The running maximum and sum of a softmax whose scores arrive one block of keys at a time.
template <typename T>
struct OnlineSoftmax {
  using V = Vec<T>;

  OnlineSoftmax() {
    for (V& lanes : maxima) lanes = broadcast<V>(-kMaxFinite<T>);
  }

  /// Replaces `scores` by exp(scores - new maximum), and sets `rescale` to exp(old maximum - new
  /// maximum), the correction factor for the sums over earlier key blocks.
  void update(T* scores, int64_t key_count) {
    V new_maxima[kQueryVectorCount], block_sums[kQueryVectorCount] = {};
    const auto for_each_score = [&](const auto& visit) {
      for (T* row = scores; row < scores + key_count * kQueryBlockSize<T>;
           row += kQueryBlockSize<T>) {
#pragma GCC unroll 4
        for (int i = 0; i < kQueryVectorCount; ++i) visit(i, row + int64_t{i} * kLanes<T>);
      }
    };
    for (int i = 0; i < kQueryVectorCount; ++i) new_maxima[i] = maxima[i];
    for_each_score([&](int i, const T* address) {
      new_maxima[i] = math::max(new_maxima[i], load<V>(address));
    });
    for_each_score([&](int i, T* address) {
      const V weight = vector_exp(load<V>(address) - new_maxima[i]);
      block_sums[i] += weight;
      store(address, weight);
    });
    for (int i = 0; i < kQueryVectorCount; ++i) {
      rescale[i] = vector_exp(maxima[i] - new_maxima[i]);
      sums[i] = multiply_add(sums[i], rescale[i], block_sums[i]);
      maxima[i] = new_maxima[i];
    }
  }

  T get_inverse_sum(int64_t lane) const {
    const T sum = sums[lane / kLanes<T>][lane % kLanes<T>];
    return sum == 0 ? 0 : 1 / sum;
  }

  V maxima[kQueryVectorCount], sums[kQueryVectorCount] = {}, rescale[kQueryVectorCount] = {};
};

/// One head's keys and values, whose rows and columns are padded to kGemmTileRows, and the buffers
/// for one block of queries.
template <typename T>
struct ForwardOperands {
  StridedRows<const T> keys, values;
  int64_t key_count, key_dim, value_dim;
  T scale;
  T *query_transposed, *output_acc, *scores;
};

/// Writes the results of up to kQueryBlockSize queries. `adjust_scores(keys)` may add a bias.
template <typename T, typename AdjustScores>
OnlineSoftmax<T> attend_queries(const ForwardOperands<T>& operands, StridedRows<const T> query,
                                int64_t query_count, StridedRows<T> output,
                                const AdjustScores& adjust_scores) {
  constexpr int64_t kQueries = kQueryBlockSize<T>;
  T *output_acc = operands.output_acc, *scores = operands.scores;
  pack_transposed(query.values, query.stride, query_count, operands.key_dim,
                  operands.query_transposed, operands.scale);
  memset(output_acc, 0, round_up(operands.value_dim, kGemmTileRows) * kQueries * sizeof(T));
  OnlineSoftmax<T> softmax;
  for (int64_t first = 0; first < operands.key_count; first += kKeyBlockSize) {
    const TokenRange keys{first, math::min(kKeyBlockSize, operands.key_count - first)};
    multiply_keys<T>({operands.keys[first], operands.keys.stride}, keys.count, operands.key_dim,
                     operands.query_transposed, scores);
    adjust_scores(keys);
    softmax.update(scores, keys.count);
    gemm(LhsView<T>{operands.values[first], 1, operands.values.stride}, operands.value_dim, scores,
         kQueries, keys.count, [=, rescale = softmax.rescale](int64_t d, int64_t lane, Vec<T> acc) {
           T* address = output_acc + d * kQueries + lane;
           store(address, multiply_add(load<Vec<T>>(address), rescale[lane / kLanes<T>], acc));
         });
  }
  for (int64_t lane = 0; lane < query_count; ++lane) {
    const T inverse_sum = softmax.get_inverse_sum(lane);
    for (int64_t d = 0; d < operands.value_dim; ++d)
      output[lane][d] = output_acc[d * kQueries + lane] * inverse_sum;
  }
  return softmax;
}

inline void run(const AttendQueries& args) {
  constexpr int64_t kQueries = kQueryBlockSize<float>;
  const int64_t key_capacity = round_up(args.key_count, kGemmTileRows);
  const int64_t value_stride = round_up(args.value_dim, kGemmTileRows);
  ScratchAllocator scratch(args.scratch);
  auto* keys = scratch.allocate<float>(key_capacity * args.key_dim);
  auto* values = scratch.allocate<float>(args.key_count * value_stride);
  const ForwardOperands<float> operands{{keys, args.key_dim},
                                        {values, value_stride},
                                        args.key_count,
                                        args.key_dim,
                                        args.value_dim,
                                        args.scale,
                                        scratch.allocate<float>(args.key_dim * kQueries),
                                        scratch.allocate<float>(value_stride * kQueries),
                                        scratch.allocate<float>(kKeyBlockSize * kQueries)};
  if (args.hints != nullptr) {
    // Each task copies the keys and values again.
    *args.hints = {.tile_multiple = kQueries,
                   .min_tiles = 4 * kQueries,
                   .tasks_per_thread = 2,
                   .scratch_bytes = scratch.size()};
    return;
  }
  // The padding never affects the result, but uninitialized subnormals would be slow.
  memset(keys + args.key_count * args.key_dim, 0,
         (key_capacity - args.key_count) * args.key_dim * sizeof(float));
  if (value_stride > args.value_dim)
    memset(values, 0, args.key_count * value_stride * sizeof(float));
  copy_rows(args.key.values, args.key.stride, args.key_count, args.key_dim, keys, args.key_dim);
  copy_rows(args.value.values, args.value.stride, args.key_count, args.value_dim, values,
            value_stride);
  for (int64_t first = 0; first < args.query_count; first += kQueries) {
    attend_queries(operands, {args.query[first], args.query.stride},
                   math::min(kQueries, args.query_count - first),
                   {args.output[first], args.output.stride}, [](TokenRange /*keys*/) {});
  }
}

template <typename T>
void attend_block(const AttentionForward<T>& args, const AttentionHead<T>& head, TokenRange queries,
                  const PackedHead<T>& packed, HeadScratch<T> scratch) {
  constexpr int64_t kQueries = kQueryBlockSize<T>;
  const AttentionInputs<T>& inputs = args.inputs;
  const ForwardOperands<T> operands{{packed.keys, packed.padded_dim},
                                    {packed.values, packed.padded_dim},
                                    head.key_count,
                                    inputs.head_dim,
                                    inputs.head_dim,
                                    inputs.scale,
                                    scratch.allocate(packed.padded_dim * kQueries),
                                    scratch.allocate(packed.padded_dim * kQueries),
                                    scratch.allocate(kKeyBlockSize * kQueries)};
  const int64_t offset = head.query_offset(queries.first);
  const OnlineSoftmax<T> softmax =
      attend_queries(operands, {inputs.query + offset, head.stride}, queries.count,
                     {args.output + offset, head.stride},
                     [&](TokenRange keys) { add_bias(head, queries, keys, operands.scores); });
  for (int64_t lane = 0; lane < queries.count; ++lane) {
    T* stats = args.softmax_stats + 2 * head.flat_index(queries.first + lane);
    stats[0] = softmax.maxima[lane / kLanes<T>][lane % kLanes<T>];
    stats[1] = softmax.get_inverse_sum(lane);
  }
}

template <typename T>
void run(const AttentionForward<T>& args, Workspace& workspace) {
  constexpr int64_t kQueries = kQueryBlockSize<T>;
  const AttentionInputs<T>& inputs = args.inputs;
  auto* task_offsets = workspace.allocate<int64_t>(inputs.segment_count + 1);
  task_offsets[0] = 0;
  for (int64_t i = 0; i < inputs.segment_count; ++i) {
    task_offsets[i + 1] =
        task_offsets[i] +
        inputs.head_count * ceil_div(AttentionHead(inputs, i, 0).query_count, kQueries);
  }
  const int64_t padded_dim = HeadScratch<T>::pad_head_dim(inputs.head_dim),
                key_capacity = compute_key_capacity(inputs);
  const HeadScratch<T> scratch(
      workspace, 2 * padded_dim * (kQueries + key_capacity) + kKeyBlockSize * kQueries);
  // Each thread skips repacking the head that it packed last. A head's ID is its first task index.
  auto* packed_head_ids = workspace.allocate<int64_t>(get_thread_count());
  for (int thread = 0; thread < get_thread_count(); ++thread) packed_head_ids[thread] = -1;
  parallel_tasks(task_offsets[inputs.segment_count], [&](int64_t task, int thread) {
    const int64_t segment = find_segment(task_offsets, inputs.segment_count, task);
    const int64_t block_count =
        (task_offsets[segment + 1] - task_offsets[segment]) / inputs.head_count;
    const AttentionHead head(inputs, segment, (task - task_offsets[segment]) / block_count);
    const int64_t block = (task - task_offsets[segment]) % block_count, first = block * kQueries;
    HeadScratch<T> thread_scratch = scratch.for_thread(thread);
    const PackedHead<T> packed(thread_scratch, key_capacity, padded_dim);
    if (packed_head_ids[thread] != task - block) packed.pack(head);
    packed_head_ids[thread] = task - block;
    attend_block(args, head, {first, math::min(kQueries, head.query_count - first)}, packed,
                 thread_scratch);
  });
}

}  // namespace
}  // namespace nopad
