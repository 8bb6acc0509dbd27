// Sorts each image's boxes by group (class) and score, runs NMS per group, and merges the results.
#include <algorithm>
#include <cmath>

#include <nopad/ops/boxes/nms/kernels.h>
#include <nopad/ops/runtime/kernel.h>
#include <nopad/ops/runtime/simd.h>

namespace nopad {
namespace {

constexpr int64_t kSuppressed = -1;

struct Candidate {
  int64_t group;
  uint64_t sort_key;  // ascends as the score descends
  int64_t box_index;  // the index into `args.boxes`, or kSuppressed
};

constexpr auto ranks_before = [](const Candidate& a, const Candidate& b) {
  return a.sort_key != b.sort_key ? a.sort_key < b.sort_key : a.box_index < b.box_index;
};

struct CandidateRange {
  Candidate* begin;
  Candidate* end;
};

/// The boxes kept so far in one group, stored as blocks with one box per SIMD lane.
template <typename T>
class KeptBoxes {
 public:
  explicit KeptBoxes(Box<Vec<T>>* blocks) : blocks_(blocks) {}

  int64_t size() const { return size_; }

  void push_back(const Box<T>& box) {
    Box<Vec<T>>& block = blocks_[size_ / kLanes<T>];
    const int64_t lane = size_++ % kLanes<T>;
    // Unused lanes contain empty boxes, which suppress nothing.
    if (lane == 0) block = Box<Vec<T>>{};
    block.x1[lane] = box.x1;
    block.y1[lane] = box.y1;
    block.x2[lane] = box.x2;
    block.y2[lane] = box.y2;
  }

  /// Returns whether `box` overlaps a kept box. Skips the blocks before that of `start_index`.
  bool suppresses(const Box<T>& box, T iou_threshold, int64_t start_index) const {
    using V = Vec<T>;
    const Box<V> broadcast_box{broadcast<V>(box.x1), broadcast<V>(box.y1), broadcast<V>(box.x2),
                               broadcast<V>(box.y2)};
    for (int64_t block = start_index / kLanes<T>; block * kLanes<T> < size_; ++block) {
      if (any_lane(iou(blocks_[block], broadcast_box) > iou_threshold)) return true;
    }
    return false;
  }

 private:
  Box<Vec<T>>* blocks_;
  int64_t size_ = 0;
};

/// Processes `group` in chunks. Testing a chunk against the boxes kept by earlier chunks dominates
/// the cost and runs in parallel; only the tests within a chunk are sequential.
template <typename T, typename Score>
void suppress_group(const Nms<T, Score>& args, CandidateRange group, KeptBoxes<T> kept) {
  constexpr int64_t kChunkSize = 256;
  constexpr int64_t kBoxesPerTask = 32;
  Candidate* next = group.begin;
  while (next < group.end && kept.size() < args.limit) {
    const int64_t count = math::min(kChunkSize, group.end - next);
    const int64_t previously_kept = kept.size();
    if (previously_kept > 0) {
      parallel_tasks(ceil_div(count, kBoxesPerTask), [&](int64_t task, int /*thread*/) {
        const int64_t end = math::min(count, (task + 1) * kBoxesPerTask);
        for (int64_t i = task * kBoxesPerTask; i < end; ++i) {
          int64_t& box_index = next[i].box_index;
          if (kept.suppresses(args.boxes[box_index], args.iou_threshold, 0))
            box_index = kSuppressed;
        }
      });
    }
    for (const Candidate* end = next + count; next < end && kept.size() < args.limit; ++next) {
      if (next->box_index == kSuppressed) continue;
      if (kept.suppresses(args.boxes[next->box_index], args.iou_threshold, previously_kept)) {
        next->box_index = kSuppressed;
      } else {
        kept.push_back(args.boxes[next->box_index]);
      }
    }
  }
  for (; next < group.end; ++next) next->box_index = kSuppressed;
}

/// Writes the image's `top_k` candidates to its slice of `buffer`, sorted by group, then by score.
template <typename T, typename Score>
CandidateRange sort_top_candidates(const Nms<T, Score>& args, int64_t image, int64_t top_k,
                                   Candidate* buffer) {
  CandidateRange range{buffer + args.offsets[image], buffer + args.offsets[image]};
  for (int64_t box_index = args.offsets[image]; box_index < args.offsets[image + 1]; ++box_index) {
    if (args.candidates != nullptr && !args.candidates[box_index]) continue;
    const int64_t group = args.groups != nullptr ? args.groups[box_index] : 0;
    *range.end++ = {group, make_sort_key(args.scores[box_index]), box_index};
  }
  if (range.end - range.begin > top_k) {
    std::nth_element(range.begin, range.begin + top_k, range.end, ranks_before);
    range.end = range.begin + top_k;
  }
  std::sort(range.begin, range.end, [](const Candidate& a, const Candidate& b) {
    return a.group != b.group ? a.group < b.group : ranks_before(a, b);
  });
  return range;
}

/// Moves the top `limit` kept candidates to the front, sorted by score, and returns their count.
int64_t merge_groups(CandidateRange image, int64_t limit) {
  Candidate* end = std::remove_if(image.begin, image.end, [](const Candidate& entry) {
    return entry.box_index == kSuppressed;
  });
  const int64_t count = math::min(limit, end - image.begin);
  if (!std::is_sorted(image.begin, end, ranks_before)) {
    std::nth_element(image.begin, image.begin + count, end, ranks_before);
    std::sort(image.begin, image.begin + count, ranks_before);
  }
  return count;
}

/// Runs NMS on each image's `top_k` candidates. Returns false if the result may be incomplete.
template <typename T, typename Score>
bool try_suppress_top_k(const Nms<T, Score>& args, int64_t top_k, Workspace& workspace) {
  auto* buffer = workspace.allocate<Candidate>(args.box_count);
  auto* images = workspace.allocate<CandidateRange>(args.image_count);
  parallel_tasks(args.image_count, [&](int64_t image, int /*thread*/) {
    images[image] = sort_top_candidates(args, image, top_k, buffer);
  });

  auto* groups = workspace.allocate<CandidateRange>(args.box_count);
  int64_t group_count = 0;
  int64_t max_group_size = 0;
  for (const CandidateRange* image = images; image < images + args.image_count; ++image) {
    for (Candidate *begin = image->begin, *end = begin; begin < image->end; begin = end) {
      while (end < image->end && end->group == begin->group) ++end;
      groups[group_count++] = {begin, end};
      max_group_size = math::max(max_group_size, end - begin);
    }
  }
  const int64_t blocks_per_thread = ceil_div(math::min(max_group_size, args.limit), kLanes<T>);
  auto* blocks = workspace.allocate<Box<Vec<T>>>(get_thread_count() * blocks_per_thread);
  parallel_tasks(group_count, [&](int64_t group, int thread) {
    suppress_group(args, groups[group], KeptBoxes<T>(blocks + thread * blocks_per_thread));
  });

  parallel_tasks(args.image_count, [&](int64_t image, int /*thread*/) {
    args.counts[image] = merge_groups(images[image], args.limit);
  });
  int64_t* output = args.keep;
  for (int64_t image = 0; image < args.image_count; ++image) {
    const bool may_be_truncated = images[image].end - images[image].begin == top_k;
    if (may_be_truncated && args.counts[image] < args.limit) return false;
    for (int64_t i = 0; i < args.counts[image]; ++i) *output++ = images[image].begin[i].box_index;
  }
  while (output < args.keep + args.box_count) *output++ = -1;
  return true;
}

template <typename T, typename Score>
void run(const Nms<T, Score>& args, Workspace& workspace) {
  // The highest scores usually yield `limit` kept boxes, so try those before sorting all boxes.
  constexpr int64_t kCandidatesPerResult = 8;
  const int64_t top_k = kCandidatesPerResult * math::min(args.limit, args.box_count);
  if (!try_suppress_top_k(args, top_k, workspace)) {
    try_suppress_top_k(args, args.box_count + 1, workspace);
  }
}

}  // namespace

#include <nopad/ops/boxes/nms/instances.inc>

}  // namespace nopad
