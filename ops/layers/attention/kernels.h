#pragma once

#include <cstddef>

#include <nopad/ops/runtime/task_grid.h>

namespace nopad {

/// `query`, `key` and `value` are [tokens, head_count * head_dim]. A segment is one image's tokens.
template <typename T>
struct AttentionInputs {
  const T *query, *key, *value;
  const int64_t *query_offsets, *key_offsets;
  int64_t segment_count, head_count, head_dim;
  T scale;
  const T* bias;               // [tables, bias_head_count, queries, keys], or null
  const int64_t* bias_tables;  // Segment i uses `bias[bias_tables[i]]`.
  int64_t bias_head_count;
};

template <typename T>
struct AttentionForward {
  AttentionInputs<T> inputs;
  T* output;
  /// [queries, heads, 2]: the maximum score, and 1 / sum(exp(score - maximum)). A single
  /// log-sum-exp would lose the sum to rounding when all scores have a mask of -1e9.
  T* softmax_stats;
};

/// Inference for some queries of one head in one image. See Note [Task kernels].
struct AttendQueries {
  int64_t key_dim, value_dim;
  float scale;
  int64_t query_count = 0, key_count = 0;
  StridedRows<const float> query{}, key{}, value{};
  StridedRows<float> output{};
  std::byte* scratch = nullptr;
  TaskHints* hints = nullptr;  // if not null, the kernel only fills this in, for `key_count` keys
};

template <typename T>
struct AttentionBackward {
  AttentionInputs<T> inputs;
  const T *output, *softmax_stats, *grad_output;
  T *grad_query, *grad_key, *grad_value;
  T* grad_scores;  // [segments, heads, queries, keys], or null
};

}  // namespace nopad
