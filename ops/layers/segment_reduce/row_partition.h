// Divides a [rows, channels] matrix into work items. A segment is the rows (pixels) of one image,
// and a chunk is up to kChunkRows rows of one segment.
#pragma once

#include <nopad/ops/layers/segment_reduce/kernels.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

// Consecutive channels map to consecutive CUDA threads, or to SIMD lanes on the CPU.
#ifdef NOPAD_CUDA_KERNEL
inline constexpr int64_t kSliceChannels = 1;
#else
inline constexpr int64_t kSliceChannels = 256;
#endif

/// One work item: up to kSliceChannels channels of the rows of one chunk.
struct ChunkSlice {
  int64_t segment, chunk;
  int64_t first_row, end_row;
  int64_t first_channel, channel_count;

  /// Returns `channel_count`, as a compile-time constant on CUDA.
  NOPAD_INLINE int64_t channels() const { return kSliceChannels == 1 ? 1 : channel_count; }
};

NOPAD_INLINE int64_t count_slices(const Chunks& chunks) {
  return chunks.chunk_count * ceil_div(chunks.channels, kSliceChannels);
}

NOPAD_INLINE ChunkSlice get_slice(const Chunks& chunks, int64_t index) {
  const int64_t slices_per_chunk = ceil_div(chunks.channels, kSliceChannels);
  const int64_t chunk = index / slices_per_chunk;
  const int64_t channel = index % slices_per_chunk * kSliceChannels;
  const int64_t segment = find_segment(chunks.chunk_offsets, chunks.segment_count, chunk);
  const int64_t row =
      chunks.offsets[segment] + (chunk - chunks.chunk_offsets[segment]) * kChunkRows;
  const bool is_last_chunk = chunk + 1 == chunks.chunk_offsets[segment + 1];
  return {segment, chunk,
          row,     is_last_chunk ? chunks.offsets[segment + 1] : row + kChunkRows,
          channel, math::min(kSliceChannels, chunks.channels - channel)};
}

inline constexpr int64_t kSlicesPerTask = 16;

}  // namespace
}  // namespace nopad
