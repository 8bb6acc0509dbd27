// Splits long segments into chunks. The top k scores are in the k chunks with the highest maxima,
// so only those chunks are sorted. For n scores, that is one pass and about 2 sqrt(k n) entries.
#include <cmath>
#include <vector>

#include <nopad/ops/boxes/segmented_sort.cuh>
#include <nopad/ops/boxes/topk/kernels.h>

namespace nopad {
namespace {

struct Chunks {
  int64_t size, count;              // scores per chunk, and the number of selected chunks
  const int64_t* offsets;           // each segment's first chunk
  const int64_t* selected_offsets;  // each segment's first entry in `selected`
  const int64_t* selected;          // ascending chunk indices; null selects every chunk
};

/// Writes the sort key of each chunk's highest score, which is the minimum key, to `buffer`.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    chunk_max_kernel(SegmentTopk<T> args, Chunks chunks, SortBuffer<Bits<T>> buffer) {
  for (const int64_t chunk : GridStrideRange</*threads_per_item=*/kWarpSize>(chunks.count)) {
    const int64_t segment = find_segment(chunks.offsets, args.segment_count, chunk);
    const int64_t begin = args.offsets[segment] + (chunk - chunks.offsets[segment]) * chunks.size;
    const int64_t end = math::min(begin + chunks.size, args.offsets[segment + 1]);
    Bits<T> min_key = ~Bits<T>{0};
    for (int64_t row = begin + lane_id(); row < end; row += kWarpSize) {
      min_key = math::min(min_key, make_sort_key(args.scores[row]));
    }
    for (int lane_mask = kWarpSize / 2; lane_mask > 0; lane_mask /= 2) {
      min_key = math::min(min_key, __shfl_sync(kFullWarpMask, min_key, lane_id() ^ lane_mask));
    }
    if (lane_id() == 0) buffer.set_entry(chunk, segment, min_key);
  }
}

template <typename T>
Chunks select_chunks(const SegmentTopk<T>& args, int64_t chunk_size, Workspace& workspace) {
  std::vector<int64_t> offsets{0}, selected_offsets{0};
  for (int64_t i = 0; i < args.segment_count; ++i) {
    const int64_t count = ceil_div(args.host_offsets[i + 1] - args.host_offsets[i], chunk_size);
    offsets.push_back(offsets.back() + count);
    selected_offsets.push_back(selected_offsets.back() + math::min(count, args.k));
  }
  const Chunks chunks{chunk_size, offsets.back(), workspace.upload(offsets), nullptr, nullptr};
  const auto buffer = SortBuffer<Bits<T>>::allocate(workspace, chunks.count);
  launch</*threads_per_item=*/kWarpSize>(workspace, chunks.count, chunk_max_kernel<T>, args, chunks,
                                         buffer);
  const int64_t* order = argsort_segments(workspace, buffer, chunks.count, args.segment_count - 1);
  auto* is_selected = workspace.allocate<bool>(chunks.count);
  for_each_index(workspace, chunks.count, [=] NOPAD_DEVICE(int64_t rank) {
    const int64_t segment = find_segment(chunks.offsets, args.segment_count, rank);
    is_selected[order[rank]] = rank - chunks.offsets[segment] < args.k;
  });
  return {chunk_size, selected_offsets.back(), chunks.offsets, workspace.upload(selected_offsets),
          select_flagged(workspace, is_selected, chunks.count).indices};
}

/// Maps an entry of the selected chunks to an index into `scores`, possibly past the segment.
template <typename T>
__device__ int64_t get_row(const SegmentTopk<T>& args, Chunks chunks, int64_t segment,
                           int64_t entry) {
  if (chunks.selected == nullptr) return entry;
  const int64_t chunk_index = chunks.selected[entry / chunks.size] - chunks.offsets[segment];
  return args.offsets[segment] + chunk_index * chunks.size + entry % chunks.size;
}

template <typename T>
void run(const SegmentTopk<T>& args, Workspace& workspace) {
  int64_t max_length = 0;
  for (int64_t i = 0; i < args.segment_count; ++i) {
    max_length = math::max(max_length, args.host_offsets[i + 1] - args.host_offsets[i]);
  }
  const int64_t length_per_k = max_length / args.k;
  const int64_t chunk_size =
      ceil_div(static_cast<int64_t>(std::sqrt(length_per_k)), kWarpSize) * kWarpSize;
  const Chunks chunks = length_per_k >= int64_t{2} * kWarpSize
                            ? select_chunks(args, chunk_size, workspace)
                            : Chunks{1, args.score_count, args.offsets, args.offsets, nullptr};
  const int64_t entry_count = chunks.count * chunks.size;
  const auto buffer = SortBuffer<Bits<T>>::allocate(workspace, entry_count);
  for_each_index(workspace, entry_count, [=] NOPAD_DEVICE(int64_t entry) {
    const int64_t segment =
        find_segment(chunks.selected_offsets, args.segment_count, entry / chunks.size);
    const int64_t row = get_row(args, chunks, segment, entry);
    buffer.set_entry(
        entry, segment,
        row < args.offsets[segment + 1] ? make_sort_key(args.scores[row]) : ~Bits<T>{0});
  });
  const int64_t* order = argsort_segments(workspace, buffer, entry_count, args.segment_count - 1);
  for_each_index(workspace, args.output_count, [=] NOPAD_DEVICE(int64_t index) {
    const int64_t segment = find_segment(args.output_offsets, args.segment_count, index);
    const int64_t rank =
        chunks.selected_offsets[segment] * chunks.size + index - args.output_offsets[segment];
    args.output[index] = get_row(args, chunks, segment, order[rank]);
  });
}

}  // namespace

NOPAD_KERNEL(SegmentTopk<float>)
NOPAD_KERNEL(SegmentTopk<double>)

}  // namespace nopad
