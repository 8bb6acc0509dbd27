// Sorts each image's candidates by score and group (class), runs NMS on each group in chunks, and
// compacts the kept boxes. There is no host synchronization, and memory is O(box_count).
//
// A box's rank is its index when all boxes are sorted by image, then by descending score. Boxes
// that are not candidates rank last.
//
// Note [NMS chunks]
// A thread block processes one chunk, and tests its boxes against those kept by the group's earlier
// chunks as they are published. So the IoU tests of a large group spread over the device, and only
// a chunk's final greedy pass waits for the previous chunk. An atomic counter assigns the chunks in
// order, so a block waits only for blocks that are already running, and cannot deadlock.
#include <nopad/ops/boxes/nms/kernels.h>
#include <nopad/ops/boxes/segmented_sort.cuh>

namespace nopad {
namespace {

struct Ranking {
  const int64_t* rows;     // rows[rank] is an index into `args.boxes`
  const int64_t* offsets;  // the first rank of each image
};

/// The ranks of all boxes, sorted by group id, then by rank.
struct Groups {
  const uint64_t* ids;
  const int64_t* ranks;
  int64_t count;

  /// Returns the index of the first entry that is not less than (`ids[entry]`, `rank`).
  __device__ int64_t lower_bound(int64_t entry, int64_t rank) const {
    const Groups self = *this;
    return partition_point(count, [=](int64_t i) {
      return self.ids[i] != self.ids[entry] ? self.ids[i] < self.ids[entry] : self.ranks[i] < rank;
    });
  }
};

/// Returns the number of candidates in the images before the one that starts at `first_row`.
template <typename T, typename Score>
__device__ int64_t count_candidates_before(const Nms<T, Score>& args, const int64_t* rows,
                                           int64_t first_row) {
  const bool* candidates = args.candidates;
  return partition_point(args.box_count, [=](int64_t rank) {
    return candidates[rows[rank]] && rows[rank] < first_row;
  });
}

template <typename T, typename Score>
Ranking rank_candidates(const Nms<T, Score>& args, Workspace& workspace) {
  const auto buffer = SortBuffer<Bits<Score>>::allocate(workspace, args.box_count);
  for_each_index(workspace, args.box_count, [=] NOPAD_DEVICE(int64_t row) {
    const bool is_candidate = args.candidates == nullptr || args.candidates[row];
    buffer.set_entry(
        row, is_candidate ? find_segment(args.offsets, args.image_count, row) : args.image_count,
        make_sort_key(args.scores[row]));
  });
  const int64_t* rows = argsort_segments(workspace, buffer, args.box_count, args.image_count);
  if (args.candidates == nullptr) return {rows, args.offsets};
  auto* offsets = workspace.allocate<int64_t>(args.image_count + 1);
  for_each_index(workspace, args.image_count + 1, [=] NOPAD_DEVICE(int64_t image) {
    offsets[image] = count_candidates_before(args, rows, args.offsets[image]);
  });
  return {rows, offsets};
}

template <typename T, typename Score>
Groups sort_by_group(const Nms<T, Score>& args, Ranking ranking, Workspace& workspace) {
  const auto pairs = KeyValuePairs::allocate(workspace, args.box_count);
  for_each_index(workspace, args.box_count, [=] NOPAD_DEVICE(int64_t rank) {
    pairs.keys[rank] = args.groups != nullptr ? args.groups[ranking.rows[rank]] : 0;
    pairs.values[rank] = rank;
  });
  const KeyValuePairs sorted =
      args.groups == nullptr ? pairs : sort_pairs(workspace, pairs, args.box_count, UINT64_MAX);
  return {sorted.keys, sorted.values, args.box_count};
}

using UInt64 = unsigned long long;  // the operand type of CUDA's 64-bit atomics

/// The state that all blocks share. `progress` and `kept_boxes` are indexed like `Groups::ranks`.
template <typename T>
struct Schedule {
  SelectedIndices chunk_starts;
  UInt64* next_chunk;
  UInt64* progress;    // at a group's first entry: (finished chunk count << 32) | kept box count
  Box<T>* kept_boxes;  // a group's boxes start at its first entry
  int64_t* is_kept;    // indexed by rank
};

constexpr int kMaskWords = kBlockThreads / kWarpSize;

/// The shared memory of one chunk, which has one box per thread.
template <typename T>
struct SharedStorage {
  UInt64 broadcast_value;
  Box<T> boxes[kBlockThreads];
  unsigned active_mask[kMaskWords];  // the boxes that no earlier chunk suppressed
  // Bit j of row i is set if j < i and box j overlaps box i. The padding avoids bank conflicts.
  unsigned overlap_mask[kBlockThreads][kMaskWords + 1];
  unsigned keep_mask[kMaskWords];
};

/// Returns thread 0's `value`. Every thread of the block must call this.
template <typename T>
__device__ UInt64 broadcast_to_block(SharedStorage<T>& shared, UInt64 value) {
  __syncthreads();
  if (threadIdx.x == 0) shared.broadcast_value = value;
  __syncthreads();
  return shared.broadcast_value;
}

template <typename T>
__device__ void compute_overlap_mask(SharedStorage<T>& shared, const Box<T>& box, T iou_threshold) {
  const int thread = static_cast<int>(threadIdx.x);
  for (int word = 0; word < kMaskWords; ++word) {
    unsigned mask = 0;
    for (int bit = 0; bit < kWarpSize && word * kWarpSize + bit < thread; ++bit) {
      if (iou(shared.boxes[word * kWarpSize + bit], box) > iou_threshold) mask |= 1U << bit;
    }
    shared.overlap_mask[thread][word] = mask;
  }
}

/// Runs the sequential greedy pass on one warp. Lane i accumulates word i of the keep mask.
template <typename T>
__device__ void greedy_suppress(SharedStorage<T>& shared) {
  const int lane = lane_id();
  unsigned keep_mask = 0;
  for (int word = 0; word < kMaskWords; ++word) {
    for (unsigned pending = shared.active_mask[word]; pending != 0; pending &= pending - 1) {
      const int bit = __ffs(static_cast<int>(pending)) - 1;
      const bool overlaps =
          lane < kMaskWords && (shared.overlap_mask[word * kWarpSize + bit][lane] & keep_mask) != 0;
      if (__ballot_sync(kFullWarpMask, overlaps) == 0 && lane == word) keep_mask |= 1U << bit;
    }
  }
  if (lane < kMaskWords) shared.keep_mask[lane] = keep_mask;
}

struct Progress {
  int64_t chunk_count, kept_count;

  __device__ explicit Progress(UInt64 packed)
      : chunk_count(static_cast<int64_t>(packed >> 32)),
        kept_count(static_cast<int64_t>(packed & UINT32_MAX)) {}
};

/// Spins until a group has finished `chunk_count` chunks, or has kept more than `tested_count`
/// boxes. The kept boxes that the result counts are then visible to every thread of the block.
template <typename T>
__device__ Progress wait_for_progress(SharedStorage<T>& shared, const volatile UInt64* progress,
                                      int64_t chunk_count, int64_t tested_count) {
  UInt64 packed = 0;
  if (threadIdx.x == 0) {
    do {
      packed = *progress;
    } while (Progress(packed).chunk_count < chunk_count &&
             Progress(packed).kept_count <= tested_count);
    __threadfence();
  }
  return Progress(broadcast_to_block(shared, packed));
}

/// `chunk_start` is the chunk's first entry in `groups`.
template <typename T, typename Score>
__device__ void suppress_chunk(const Nms<T, Score>& args, Ranking ranking, Groups groups,
                               Schedule<T> schedule, int64_t chunk_start,
                               SharedStorage<T>& shared) {
  const int thread = static_cast<int>(threadIdx.x);
  const int warp = thread / kWarpSize;
  const int64_t image = find_segment(ranking.offsets, args.image_count, groups.ranks[chunk_start]);
  const int64_t group_start = groups.lower_bound(chunk_start, ranking.offsets[image]);
  const int64_t chunk_index = (chunk_start - group_start) / kBlockThreads;
  // Once a group has kept `args.limit` boxes, all its remaining chunks return without waiting.
  Progress progress = wait_for_progress(shared, schedule.progress + group_start, 0, 0);
  if (progress.kept_count >= args.limit) return;

  bool is_active =
      chunk_start + thread < groups.lower_bound(chunk_start, ranking.offsets[image + 1]);
  const int64_t rank = is_active ? groups.ranks[chunk_start + thread] : 0;
  const Box<T> box = is_active ? args.boxes[ranking.rows[rank]] : Box<T>{};
  shared.boxes[thread] = box;
  __syncthreads();
  if (is_active) compute_overlap_mask(shared, box, args.iou_threshold);
  Box<T>* kept_boxes = schedule.kept_boxes + group_start;
  for (int64_t tested_count = 0;;) {
    for (int64_t i = tested_count; i < progress.kept_count && is_active; ++i) {
      is_active = !(iou(kept_boxes[i], box) > args.iou_threshold);
    }
    tested_count = progress.kept_count;
    if (progress.chunk_count == chunk_index) break;
    progress =
        wait_for_progress(shared, schedule.progress + group_start, chunk_index, tested_count);
    if (progress.kept_count >= args.limit) return;
  }

  const unsigned active_mask = __ballot_sync(kFullWarpMask, is_active);
  if (lane_id() == 0) shared.active_mask[warp] = active_mask;
  __syncthreads();
  if (warp == 0) greedy_suppress(shared);
  __syncthreads();
  int64_t kept_count = progress.kept_count;
  for (int word = 0; word < kMaskWords; ++word) {
    const unsigned keep_mask = shared.keep_mask[word];
    if (word == warp && (keep_mask >> lane_id() & 1) != 0) {
      kept_boxes[kept_count + __popc(keep_mask & ((1U << lane_id()) - 1))] = box;
      schedule.is_kept[rank] = 1;
    }
    kept_count += __popc(keep_mask);
  }
  __syncthreads();
  if (thread == 0) {
    __threadfence();
    atomicMax(schedule.progress + group_start,
              static_cast<UInt64>(chunk_index + 1) << 32 | static_cast<UInt64>(kept_count));
  }
}

template <typename T, typename Score>
__global__ void __launch_bounds__(kBlockThreads)
    suppress_kernel(Nms<T, Score> args, Ranking ranking, Groups groups, Schedule<T> schedule) {
  __shared__ SharedStorage<T> shared;
  for (;;) {
    const UInt64 chunk = broadcast_to_block(
        shared, threadIdx.x == 0 ? atomicAdd(schedule.next_chunk, UInt64{1}) : 0);
    if (chunk >= static_cast<UInt64>(*schedule.chunk_starts.count)) return;
    suppress_chunk(args, ranking, groups, schedule, schedule.chunk_starts.indices[chunk], shared);
  }
}

template <typename T, typename Score>
Schedule<T> schedule_chunks(const Nms<T, Score>& args, Ranking ranking, Groups groups,
                            Workspace& workspace) {
  auto* is_chunk_start = workspace.allocate<bool>(args.box_count);
  auto* counters = workspace.allocate<UInt64>(args.box_count + 1);
  auto* is_kept = workspace.allocate<int64_t>(args.box_count + 1);
  for_each_index(workspace, args.box_count + 1, [=] NOPAD_DEVICE(int64_t i) {
    counters[i] = 0;
    is_kept[i] = 0;
    if (i == args.box_count) return;
    const int64_t image = find_segment(ranking.offsets, args.image_count, groups.ranks[i]);
    is_chunk_start[i] = image < args.image_count &&
                        (i - groups.lower_bound(i, ranking.offsets[image])) % kBlockThreads == 0;
  });
  return {select_flagged(workspace, is_chunk_start, args.box_count), counters + args.box_count,
          counters, workspace.allocate<Box<T>>(args.box_count), is_kept};
}

template <typename T, typename Score>
void compact_kept_rows(const Nms<T, Score>& args, Ranking ranking, const int64_t* is_kept,
                       Workspace& workspace) {
  const int64_t* kept_before = exclusive_sum(workspace, is_kept, args.box_count + 1);
  for_each_index(workspace, args.image_count, [=] NOPAD_DEVICE(int64_t image) {
    args.counts[image] = math::min(
        kept_before[ranking.offsets[image + 1]] - kept_before[ranking.offsets[image]], args.limit);
  });
  const int64_t* output_offsets = exclusive_sum(workspace, args.counts, args.image_count);
  for_each_index(workspace, args.box_count, [=] NOPAD_DEVICE(int64_t rank) {
    const int64_t last_image = args.image_count - 1;
    if (rank >= output_offsets[last_image] + args.counts[last_image]) args.keep[rank] = -1;
    if (is_kept[rank] == 0) return;
    const int64_t image = find_segment(ranking.offsets, args.image_count, rank);
    const int64_t index = kept_before[rank] - kept_before[ranking.offsets[image]];
    if (index < args.limit) args.keep[output_offsets[image] + index] = ranking.rows[rank];
  });
}

template <typename T, typename Score>
void run(const Nms<T, Score>& args, Workspace& workspace) {
  const Ranking ranking = rank_candidates(args, workspace);
  const Groups groups = sort_by_group(args, ranking, workspace);
  const Schedule<T> schedule = schedule_chunks(args, ranking, groups, workspace);
  // The chunk count is known only on the device, so launch enough blocks to fill any GPU.
  constexpr int64_t kMaxBlocks = 1024;
  launch<kBlockThreads>(workspace, math::min(args.box_count, kMaxBlocks), suppress_kernel<T, Score>,
                        args, ranking, groups, schedule);
  compact_kept_rows(args, ranking, schedule.is_kept, workspace);
}

}  // namespace

#include <nopad/ops/boxes/nms/instances.inc>

}  // namespace nopad
