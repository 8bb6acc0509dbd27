#include <nopad/ops/boxes/arguments.h>
#include <nopad/ops/boxes/iou_matcher/kernels.h>
#include <nopad/ops/pipeline.h>

namespace nopad {
namespace {

at::Tensor run_match_boxes(const at::Tensor& boxes, c10::SymIntArrayRef offsets,
                           const at::Tensor& targets, c10::SymIntArrayRef target_offsets,
                           double low_threshold, double high_threshold,
                           bool allow_low_quality_matches) {
  const char* op = "match_boxes";
  check_boxes(op, "boxes", boxes);
  check_boxes(op, "targets", targets);
  check_same_device(op, "targets", targets, "boxes", boxes);
  check_list_length(op, "target_offsets", target_offsets, std::ssize(offsets));
  TORCH_CHECK_VALUE(low_threshold <= high_threshold, op, ": low_threshold (", low_threshold,
                    ") must not exceed high_threshold (", high_threshold, ")");
  at::Tensor output = allocate_output({boxes.sym_size(0)}, boxes.options().dtype(at::kLong));
  if (output.is_meta()) return output;

  TensorWorkspace workspace(boxes.device());
  dispatch_opmath_type(boxes.scalar_type(), [&]<typename T>(T) {
    workspace.run(MatchBoxes<T>{
        workspace.get_boxes<T>(boxes), workspace.get_boxes<T>(targets),
        workspace.upload_offsets("match_boxes: offsets", offsets, boxes),
        workspace.upload_offsets("match_boxes: target_offsets", target_offsets, targets),
        std::ssize(offsets) - 1, boxes.size(0), targets.size(0), static_cast<T>(low_threshold),
        static_cast<T>(high_threshold), allow_low_quality_matches, ops::kBackground, ops::kIgnored,
        output.data_ptr<int64_t>()});
  });
  return output;
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  define_operator(library,
                  "match_boxes(Tensor boxes, SymInt[] offsets, Tensor targets, "
                  "SymInt[] target_offsets, float low_threshold, float high_threshold, "
                  "bool allow_low_quality_matches) -> Tensor",
                  run_match_boxes);
}

}  // namespace

at::Tensor ops::match_boxes(const BoxBatch& boxes, const BoxBatch& targets, double low_threshold,
                            double high_threshold, bool allow_low_quality_matches) {
  return call_operator<&run_match_boxes>(
      "nopad::match_boxes", boxes.values(), to_sym_ints(boxes.offsets()), targets.values(),
      to_sym_ints(targets.offsets()), low_threshold, high_threshold, allow_low_quality_matches);
}

}  // namespace nopad
