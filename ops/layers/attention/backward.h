// The CPU backward pass of attention. One task handles an entire head, so every sum has a fixed
// order. The softmax probabilities are recomputed from `softmax_stats`.
#pragma once

#include <nopad/ops/layers/attention/blocks.h>

namespace nopad {
namespace {

template <typename T>
class HeadBackward {
  using V = Vec<T>;
  static constexpr int64_t kQueries = kQueryBlockSize<T>;

 public:
  static int64_t compute_scratch_size(int64_t head_dim, int64_t key_capacity) {
    const int64_t padded_dim = HeadScratch<T>::pad_head_dim(head_dim);
    return padded_dim * (5 * kQueries + 4 * key_capacity) + kQueries * (2 * kKeyBlockSize + 3);
  }

  HeadBackward(const AttentionBackward<T>& args, const AttentionHead<T>& head, int64_t key_capacity,
               HeadScratch<T> scratch)
      : args_(args),
        head_(head),
        head_dim_(args.inputs.head_dim),
        padded_dim_(HeadScratch<T>::pad_head_dim(head_dim_)),
        packed_(scratch, key_capacity, padded_dim_) {
    packed_.pack(head);
    for (T** buffer : {&query_transposed_, &grad_output_transposed_, &query_rows_,
                       &grad_output_rows_, &grad_query_}) {
      *buffer = scratch.allocate(padded_dim_ * kQueries);
    }
    for (T** buffer : {&probs_, &grad_scores_})
      *buffer = scratch.allocate(kKeyBlockSize * kQueries);
    for (T** buffer : {&maxima_, &inverse_sums_, &deltas_}) *buffer = scratch.allocate(kQueries);
    for (T** buffer : {&grad_key_, &grad_value_}) {
      *buffer = scratch.allocate(key_capacity * padded_dim_);
      memset(*buffer, 0, key_capacity * padded_dim_ * sizeof(T));
    }
  }

  void compute() {
    for (int64_t first = 0; first < head_.query_count; first += kQueries) {
      const TokenRange queries{first, math::min(kQueries, head_.query_count - first)};
      load_query_block(queries);
      for (int64_t key = 0; key < head_.key_count; key += kKeyBlockSize) {
        process_key_block(queries, {key, math::min(kKeyBlockSize, head_.key_count - key)});
      }
      for (int64_t lane = 0; lane < queries.count; ++lane) {
        T* row = args_.grad_query + head_.query_offset(first + lane);
        for (int64_t d = 0; d < head_dim_; ++d) {
          row[d] = grad_query_[d * kQueries + lane] * args_.inputs.scale;
        }
      }
    }
    const int64_t first = head_.key_offset(0);
    copy_rows(grad_key_, padded_dim_, head_.key_count, head_dim_, args_.grad_key + first,
              head_.stride);
    copy_rows(grad_value_, padded_dim_, head_.key_count, head_dim_, args_.grad_value + first,
              head_.stride);
  }

 private:
  /// Packs `queries`, and computes FlashAttention's delta = dot(grad_output, output) per query.
  void load_query_block(TokenRange queries) {
    const int64_t offset = head_.query_offset(queries.first), stride = head_.stride;
    const T *query = args_.inputs.query + offset, *grad_output = args_.grad_output + offset;
    pack_transposed(query, stride, queries.count, head_dim_, query_transposed_, args_.inputs.scale);
    copy_rows(query, stride, queries.count, head_dim_, query_rows_, padded_dim_,
              args_.inputs.scale);
    pack_transposed(grad_output, stride, queries.count, head_dim_, grad_output_transposed_);
    copy_rows(grad_output, stride, queries.count, head_dim_, grad_output_rows_, padded_dim_);
    memset(grad_query_, 0, padded_dim_ * kQueries * sizeof(T));
    for (int64_t lane = 0; lane < kQueries; ++lane) {
      const bool is_valid = lane < queries.count;
      const int64_t stats_offset = 2 * head_.flat_index(queries.first + lane);
      maxima_[lane] = is_valid ? args_.softmax_stats[stats_offset] : kMaxFinite<T>;
      inverse_sums_[lane] = is_valid ? args_.softmax_stats[stats_offset + 1] : 0;
      T delta = 0;
      for (int64_t d = 0; is_valid && d < head_dim_; ++d) {
        delta += grad_output[lane * stride + d] * args_.output[offset + lane * stride + d];
      }
      deltas_[lane] = delta;
    }
  }

  void process_key_block(TokenRange queries, TokenRange keys) {
    const T *key_rows = packed_.keys + keys.first * padded_dim_,
            *value_rows = packed_.values + keys.first * padded_dim_;
    compute_scores(head_, queries, keys, query_transposed_, key_rows, padded_dim_, probs_);
    gemm(LhsView<T>{value_rows, padded_dim_, 1}, keys.count, grad_output_transposed_, kQueries,
         head_dim_,
         [probs = probs_, grad_scores = grad_scores_, maxima = maxima_,
          inverse_sums = inverse_sums_, deltas = deltas_](int64_t key, int64_t lane, V acc) {
           const int64_t index = key * kQueries + lane;
           const V prob = vector_exp(load<V>(probs + index) - load<V>(maxima + lane)) *
                          load<V>(inverse_sums + lane);
           store(probs + index, prob);
           store(grad_scores + index, prob * (acc - load<V>(deltas + lane)));
         });
    gemm(LhsView<T>{key_rows, 1, padded_dim_}, head_dim_, grad_scores_, kQueries, keys.count,
         AccumulateEpilogue{grad_query_, kQueries});
    for (int64_t d = 0; d < padded_dim_; d += 2 * kLanes<T>) {
      const int64_t first = keys.first * padded_dim_ + d;
      gemm<2>(LhsView<T>{probs_, kQueries, 1}, keys.count, grad_output_rows_ + d, padded_dim_,
              queries.count, AccumulateEpilogue{grad_value_ + first, padded_dim_});
      gemm<2>(LhsView<T>{grad_scores_, kQueries, 1}, keys.count, query_rows_ + d, padded_dim_,
              queries.count, AccumulateEpilogue{grad_key_ + first, padded_dim_});
    }
    if (args_.grad_scores != nullptr) store_grad_scores(queries, keys);
  }

  void store_grad_scores(TokenRange queries, TokenRange keys) const {
    const int64_t matrix = head_.segment * args_.inputs.head_count + head_.head_index;
    for (int64_t lane = 0; lane < queries.count; ++lane) {
      T* row =
          args_.grad_scores + (matrix * head_.query_count + queries.first + lane) * head_.key_count;
      for (int64_t key = 0; key < keys.count; ++key) {
        row[keys.first + key] = grad_scores_[key * kQueries + lane];
      }
    }
  }

  struct AccumulateEpilogue {
    T* target;
    int64_t stride;

    void operator()(int64_t row, int64_t column, V acc) const {
      T* address = target + row * stride + column;
      store(address, load<V>(address) + acc);
    }
  };

  AttentionBackward<T> args_;
  AttentionHead<T> head_;
  int64_t head_dim_, padded_dim_;
  PackedHead<T> packed_;
  // `grad_query_` and the `*_transposed_` blocks are [head_dim, kQueries].
  T *query_transposed_, *grad_output_transposed_, *query_rows_, *grad_output_rows_, *grad_query_;
  T *grad_key_, *grad_value_;
  T *probs_, *grad_scores_, *maxima_, *inverse_sums_, *deltas_;
};

template <typename T>
void run(const AttentionBackward<T>& args, Workspace& workspace) {
  const AttentionInputs<T>& inputs = args.inputs;
  const int64_t key_capacity = compute_key_capacity(inputs);
  const HeadScratch<T> scratch(
      workspace, HeadBackward<T>::compute_scratch_size(inputs.head_dim, key_capacity));
  parallel_tasks(inputs.segment_count * inputs.head_count, [&](int64_t task, int thread) {
    const AttentionHead head(inputs, task / inputs.head_count, task % inputs.head_count);
    HeadBackward<T>(args, head, key_capacity, scratch.for_thread(thread)).compute();
  });
}

}  // namespace
}  // namespace nopad
