#include <algorithm>

#include <nopad/ops/boxes/topk/kernels.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

struct Candidate {
  uint64_t sort_key;    // ascends as the score descends
  int64_t score_index;  // the index into `args.scores`

  bool operator<(const Candidate& other) const {
    return sort_key != other.sort_key ? sort_key < other.sort_key : score_index < other.score_index;
  }
};

// Collects candidates in a buffer of 2 * k entries, and keeps the top k whenever it is full. After
// a few such steps, one comparison with the cutoff rejects nearly every score.
template <typename T>
void run(const SegmentTopk<T>& args, Workspace& workspace) {
  auto* scratch = workspace.allocate<Candidate>(2 * args.output_count);
  parallel_tasks(args.segment_count, [&](int64_t segment, int /*thread*/) {
    const int64_t output_offset = args.output_offsets[segment];
    const int64_t k = args.output_offsets[segment + 1] - output_offset;
    if (k == 0) return;
    Candidate* buffer = scratch + 2 * output_offset;
    Candidate* end = buffer;
    uint64_t cutoff = UINT64_MAX;
    for (int64_t score_index = args.offsets[segment]; score_index < args.offsets[segment + 1];
         ++score_index) {
      const uint64_t sort_key = make_sort_key(args.scores[score_index]);
      if (sort_key >= cutoff) continue;
      *end++ = {sort_key, score_index};
      if (end == buffer + 2 * k) {
        std::nth_element(buffer, buffer + k - 1, end);
        cutoff = buffer[k - 1].sort_key;
        end = buffer + k;
      }
    }
    std::sort(buffer, end);
    for (int64_t i = 0; i < k; ++i) args.output[output_offset + i] = buffer[i].score_index;
  });
}

}  // namespace

NOPAD_KERNEL(SegmentTopk<float>)
NOPAD_KERNEL(SegmentTopk<double>)

}  // namespace nopad
