// Note [Long sums]
// A float32 running sum over a constant feature map has a systematic error of several percent. So
// each segment (the rows of one image) is summed in float64, by a tree reduction over chunks of
// kChunkRows rows. Chunks are aligned to their segment's start, so results are bitwise independent
// of the thread count and of other segments. CUDA always runs three passes, for a constant launch
// count; the third pass treats each segment as one chunk.
#pragma once

#include <nopad/ops/runtime/scalar.h>

namespace nopad {

inline constexpr int64_t kChunkRows = 64;

/// The segments of a [rows, channels] matrix, each divided into one or more chunks of rows.
struct Chunks {
  const int64_t* offsets;
  const int64_t* chunk_offsets;  // Segment i has chunks [chunk_offsets[i], chunk_offsets[i + 1]).
  int64_t segment_count, chunk_count, channels;
};

template <typename T>
struct SumChunks {
  Chunks chunks;
  const T* input;
  double* sums;  // [chunks, channels]
};

/// Copies each segment's row of `values` to all output rows of that segment.
template <typename T>
struct BroadcastSegments {
  Chunks chunks;
  const double* values;  // [segments, channels]
  T* output;
};

}  // namespace nopad
