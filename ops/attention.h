// Differentiable attention on ragged tokens.
// Shapes: Q queries and S keys in the batch, C channels in H heads, P sampling points per head.
#pragma once

#include <optional>

#include <nopad/nested/layout.h>
#include <nopad/nested/token_batch.h>

namespace nopad::ops {

struct AttentionOptions {
  int64_t heads = 1;
  /// The factor of the query-key dot products. The default is 1 / sqrt(C / H).
  std::optional<double> scale{};
  /// A stack of attention biases ("tables") [tables, H or 1, queries, keys], added to the scores.
  /// Every image must then have exactly `queries` queries and `keys` keys.
  std::optional<at::Tensor> bias{};
  /// Image i uses `bias[bias_tables[i]]`. If empty, it uses `bias[i]`, or `bias[0]` for one table.
  std::vector<int64_t> bias_tables{};
  double dropout = 0;
};

/// Returns [Q, C], where each image's queries attend to that image's keys. The output is zero for
/// an image without keys. All three inputs are [tokens, C].
TokenBatch attention(const TokenBatch& query, const TokenBatch& key, const TokenBatch& value,
                     const AttentionOptions& options);

/// Returns [Q, C], the weighted sum of bilinear samples of `value` [S, C]: each image's flattened
/// feature levels, whose sizes are `levels`. `locations` [Q, H, P, 2] are (x, y) normalized to [0,
/// 1], and `weights` is [Q, H, P]. Each head samples `points[i]` points on level i.
TokenBatch deformable_attention(const TokenBatch& value, c10::ArrayRef<Layout> levels,
                                const TokenBatch& locations, const at::Tensor& weights,
                                c10::IntArrayRef points);

}  // namespace nopad::ops
