// Building blocks of the CPU attention kernels. As in FlashAttention, one block of queries is
// processed against one block of keys at a time, so memory is linear in the token count. Each SIMD
// lane processes one query, so the softmax needs no cross-lane reduction. A segment is one image.
#pragma once

#include <limits>

#include <nopad/ops/layers/attention/kernels.h>
#include <nopad/ops/runtime/kernel.h>
#include <nopad/ops/runtime/simd.h>

namespace nopad {
namespace {

inline constexpr int kGemmTileRows = 4;
inline constexpr int kQueryVectorCount = kVectorRegisters == 32 ? 4 : 3;
inline constexpr int64_t kKeyBlockSize = 64;

template <typename T>
inline constexpr int64_t kQueryBlockSize = int64_t{kQueryVectorCount} * kLanes<T>;

template <typename T>
inline constexpr T kMaxFinite = std::numeric_limits<T>::max();

/// The left operand of `gemm`. Element k of row r is `values[r * row_stride + k * k_stride]`.
template <typename T>
struct LhsView {
  const T* values;
  int64_t row_stride, k_stride;
};

/// Multiplies `lhs` [row_count, k_count] by `rhs` [k_count, vector_count * lanes], and calls
/// `epilogue(row, column, acc)` for each result vector. `row_count` is rounded up to kGemmTileRows.
template <int vector_count = kQueryVectorCount, typename T, typename Epilogue>
[[gnu::noinline, gnu::flatten]] void gemm(LhsView<T> lhs, int64_t row_count, const T* rhs,
                                          int64_t rhs_stride, int64_t k_count,
                                          const Epilogue epilogue) {
  using V = Vec<T>;
  for (int64_t first_row = 0; first_row < row_count; first_row += kGemmTileRows) {
    V acc[kGemmTileRows][vector_count] = {};
    const T* lhs_column = lhs.values + first_row * lhs.row_stride;
    for (int64_t k = 0; k < k_count; ++k, lhs_column += lhs.k_stride) {
      V rhs_vectors[vector_count];
#pragma GCC unroll 4
      for (int i = 0; i < vector_count; ++i)
        rhs_vectors[i] = load<V>(rhs + k * rhs_stride + i * kLanes<T>);
#pragma GCC unroll 4
      for (int row = 0; row < kGemmTileRows; ++row) {
        const T lhs_value = lhs_column[row * lhs.row_stride];
#pragma GCC unroll 4
        for (int i = 0; i < vector_count; ++i) {
          acc[row][i] = scalar_multiply_add(lhs_value, rhs_vectors[i], acc[row][i]);
        }
      }
    }
#pragma GCC unroll 4
    for (int row = 0; row < kGemmTileRows; ++row) {
#pragma GCC unroll 4
      for (int i = 0; i < vector_count; ++i)
        epilogue(first_row + row, int64_t{i} * kLanes<T>, acc[row][i]);
    }
  }
}

/// The token counts and element offsets of one head in one segment.
template <typename T>
struct AttentionHead {
  AttentionHead(const AttentionInputs<T>& inputs, int64_t segment, int64_t head_index)
      : inputs(inputs),
        segment(segment),
        head_index(head_index),
        query_count(inputs.query_offsets[segment + 1] - inputs.query_offsets[segment]),
        key_count(inputs.key_offsets[segment + 1] - inputs.key_offsets[segment]),
        stride(inputs.head_count * inputs.head_dim) {}

  /// Returns the flat index of (`query`, `head_index`) in a [queries, heads] array.
  int64_t flat_index(int64_t query) const {
    return (inputs.query_offsets[segment] + query) * inputs.head_count + head_index;
  }
  int64_t query_offset(int64_t query) const { return flat_index(query) * inputs.head_dim; }
  int64_t key_offset(int64_t key) const {
    return (inputs.key_offsets[segment] + key) * stride + head_index * inputs.head_dim;
  }

  const AttentionInputs<T>& inputs;  // NOLINT(cppcoreguidelines-avoid-const-or-ref-data-members)
  int64_t segment, head_index, query_count, key_count, stride;  // `stride` is per token.
};

/// A bump allocator of zero-initialized, per-thread scratch memory. Each token's channels are
/// zero-padded there to `pad_head_dim(head_dim)`, which is a multiple of kGemmTileRows.
template <typename T>
class HeadScratch {
 public:
  static int64_t pad_head_dim(int64_t head_dim) {
    constexpr int64_t kAlignment = 2 * kLanes<T>;
    return ceil_div(head_dim, kAlignment) * kAlignment;
  }

  HeadScratch(Workspace& workspace, int64_t elements_per_thread)
      : elements_per_thread_(elements_per_thread),
        next_(workspace.allocate<T>(elements_per_thread * get_thread_count())) {
    memset(next_, 0, elements_per_thread * get_thread_count() * sizeof(T));
  }

  HeadScratch for_thread(int thread) const {
    HeadScratch thread_scratch = *this;
    thread_scratch.next_ += thread * elements_per_thread_;
    return thread_scratch;
  }

  T* allocate(int64_t count) { return (next_ += count) - count; }

 private:
  int64_t elements_per_thread_;
  T* next_;
};

template <typename T>
void copy_rows(const T* source, int64_t source_stride, int64_t row_count, int64_t head_dim,
               T* target, int64_t target_stride, T scale = 1) {
  for (int64_t row = 0; row < row_count; ++row, source += source_stride, target += target_stride) {
    for_each_vector<T>(head_dim, [&]<typename V>(V, int64_t d) {
      store(target + d, load<V>(source + d) * scale);
    });
  }
}

/// Returns the maximum key count of any segment, rounded up to a multiple of kGemmTileRows.
template <typename T>
int64_t compute_key_capacity(const AttentionInputs<T>& inputs) {
  int64_t max_keys = 0;
  for (int64_t i = 0; i < inputs.segment_count; ++i)
    max_keys = math::max(max_keys, AttentionHead(inputs, i, 0).key_count);
  return ceil_div(max_keys, kGemmTileRows) * kGemmTileRows;
}

/// Contiguous copies of one head's keys and values, which stay in the cache for all its queries.
template <typename T>
struct PackedHead {
  PackedHead(HeadScratch<T>& scratch, int64_t key_capacity, int64_t padded_dim)
      : padded_dim(padded_dim),
        keys(scratch.allocate(key_capacity * padded_dim)),
        values(scratch.allocate(key_capacity * padded_dim)) {}

  void pack(const AttentionHead<T>& head) const {
    const AttentionInputs<T>& inputs = head.inputs;
    copy_rows(inputs.key + head.key_offset(0), head.stride, head.key_count, inputs.head_dim, keys,
              padded_dim);
    copy_rows(inputs.value + head.key_offset(0), head.stride, head.key_count, inputs.head_dim,
              values, padded_dim);
  }

  int64_t padded_dim;
  T *keys, *values;
};

/// Transposes `source` [row_count, head_dim] into zero-padded `target` [head_dim, kQueryBlockSize].
template <typename T>
void pack_transposed(const T* source, int64_t stride, int64_t row_count, int64_t head_dim,
                     T* target, T scale = 1) {
  for (int64_t row = 0; row < kQueryBlockSize<T>; ++row) {
    for (int64_t d = 0; d < head_dim; ++d) {
      target[d * kQueryBlockSize<T> + row] = row < row_count ? source[row * stride + d] * scale : 0;
    }
  }
}

struct TokenRange {
  int64_t first, count;
};

/// Writes `scores` [key_count, kQueryBlockSize] = `key_rows` @ `query_transposed`.
template <typename T>
void multiply_keys(StridedRows<const T> key_rows, int64_t key_count, int64_t head_dim,
                   const T* query_transposed, T* scores) {
  gemm(LhsView<T>{key_rows.values, key_rows.stride, 1}, key_count, query_transposed,
       kQueryBlockSize<T>, head_dim, [=](int64_t key, int64_t lane, Vec<T> acc) {
         store(scores + key * kQueryBlockSize<T> + lane, acc);
       });
}

template <typename T>
void add_bias(const AttentionHead<T>& head, TokenRange queries, TokenRange keys, T* scores) {
  const AttentionInputs<T>& inputs = head.inputs;
  if (inputs.bias == nullptr) return;
  const int64_t table = inputs.bias_tables[head.segment] * inputs.bias_head_count +
                        head.head_index % inputs.bias_head_count;
  for (int64_t lane = 0; lane < queries.count; ++lane) {
    const T* row = inputs.bias +
                   (table * head.query_count + queries.first + lane) * head.key_count + keys.first;
    for (int64_t key = 0; key < keys.count; ++key)
      scores[key * kQueryBlockSize<T> + lane] += row[key];
  }
}

/// Writes `scores` [keys, kQueryBlockSize] = `key_rows` @ `query_transposed` + bias.
template <typename T>
void compute_scores(const AttentionHead<T>& head, TokenRange queries, TokenRange keys,
                    const T* query_transposed, const T* key_rows, int64_t padded_dim, T* scores) {
  multiply_keys<T>({key_rows, padded_dim}, keys.count, head.inputs.head_dim, query_transposed,
                   scores);
  add_bias(head, queries, keys, scores);
}

}  // namespace
}  // namespace nopad
