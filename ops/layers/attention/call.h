#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace nopad {

/// The arguments that the attention operators share. A segment is the tokens of one image.
struct AttentionCall {
  at::Tensor query, key, value;
  c10::SymIntArrayRef query_offsets, key_offsets;
  int64_t heads;
  double scale;
  std::optional<at::Tensor> bias;
  c10::IntArrayRef bias_tables;  // Image i uses `bias[bias_tables[i]]`.

  void check() const;
  int64_t segment_count() const { return std::ssize(query_offsets) - 1; }
};

/// Computes attention with ATen's kernels. It is used on CUDA, and on the CPU if `dropout` > 0.
at::Tensor attend_with_aten(const AttentionCall& call, double dropout);

}  // namespace nopad
