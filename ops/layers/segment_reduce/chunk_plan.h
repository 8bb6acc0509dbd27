// Host code that sums each segment (range of rows) in chunks. See Note [Long sums] in kernels.h.
#pragma once

#include <ATen/core/Tensor.h>

#include <nopad/ops/layers/segment_reduce/kernels.h>
#include <nopad/ops/runtime/workspace.h>

namespace nopad {

class ChunkPlan {
 public:
  /// `remaining_passes` counts the reduction passes left on CUDA, including this one.
  ChunkPlan(Workspace& workspace, c10::IntArrayRef offsets, int64_t channels,
            int remaining_passes = 3);

  const Chunks& chunks() const { return chunks_; }

  /// Reduces float64 `chunk_sums`, with one row per chunk, to one row per segment.
  at::Tensor reduce_chunk_sums(const at::Tensor& chunk_sums) const;

  /// Returns the float64 segment sums of `input`, a contiguous tensor of any floating dtype.
  at::Tensor sum(const at::Tensor& input) const;

 private:
  Workspace* workspace_;
  bool is_cuda_;
  int remaining_passes_;
  std::vector<int64_t> chunk_offsets_{0};
  Chunks chunks_;
};

}  // namespace nopad
