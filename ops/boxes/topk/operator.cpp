#include <ranges>

#include <nopad/ops/boxes/arguments.h>
#include <nopad/ops/boxes/topk/kernels.h>
#include <nopad/ops/pipeline.h>

namespace nopad {
namespace {

std::vector<int64_t> compute_topk_offsets(c10::IntArrayRef offsets, int64_t k) {
  std::vector<int64_t> counts = offsets_to_counts(offsets);
  for (int64_t& count : counts) count = std::min(count, k);
  return counts_to_offsets(counts);
}

at::Tensor run_segment_topk(const at::Tensor& scores, c10::SymIntArrayRef offsets, int64_t k) {
  check_tensor_shape("segment_topk", "scores", scores, {kAnySize});
  check_floating("segment_topk", "scores", scores);
  TORCH_CHECK_VALUE(k >= 0, "segment_topk: k must be non-negative, got ", k);
  if (!scores.is_meta())
    check_offsets("segment_topk: offsets", to_concrete_ints(offsets), scores.size(0));
  c10::SymInt count = 0;
  for (const auto& [begin, end] : std::views::pairwise(offsets)) count += (end - begin).min(k);
  at::Tensor output = allocate_output({count}, scores.options().dtype(at::kLong));
  if (output.is_meta() || output.numel() == 0) return output;

  TensorWorkspace workspace(scores.device());
  const c10::IntArrayRef host_offsets = to_concrete_ints(offsets);
  dispatch_opmath_type(scores.scalar_type(), [&]<typename T>(T) {
    workspace.run(SegmentTopk<T>{workspace.get_data<T>(scores), workspace.upload(host_offsets),
                                 workspace.upload(compute_topk_offsets(host_offsets, k)),
                                 host_offsets.data(), k, std::ssize(offsets) - 1, scores.numel(),
                                 output.numel(), output.data_ptr<int64_t>()});
  });
  return output;
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  define_operator(library, "segment_topk(Tensor scores, SymInt[] offsets, int k) -> Tensor",
                  run_segment_topk);
}

}  // namespace

ops::Selection ops::segment_topk(const at::Tensor& scores, c10::IntArrayRef offsets, int64_t k) {
  return {call_operator<&run_segment_topk>("nopad::segment_topk", scores, to_sym_ints(offsets), k),
          compute_topk_offsets(offsets, k)};
}

}  // namespace nopad
