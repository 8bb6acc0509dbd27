#include <nopad/ops/boxes/arguments.h>
#include <nopad/ops/boxes/center_sampling/kernels.h>
#include <nopad/ops/pipeline.h>

namespace nopad {
namespace {

at::Tensor run_match_anchor_centers(const at::Tensor& anchors, c10::SymIntArrayRef level_offsets,
                                    const at::Tensor& targets, c10::SymIntArrayRef target_offsets,
                                    double radius_in_anchor_sizes) {
  const char* op = "match_anchor_centers";
  check_boxes(op, "anchors", anchors);
  check_boxes(op, "targets", targets);
  check_same_device(op, "targets", targets, "anchors", anchors);
  const int64_t image_count = std::ssize(target_offsets) - 1;
  const int64_t level_count = image_count > 0 ? (std::ssize(level_offsets) - 1) / image_count : 0;
  check_list_length(op, "level_offsets", level_offsets, image_count * level_count + 1);
  at::Tensor output = allocate_output({anchors.sym_size(0)}, anchors.options().dtype(at::kLong));
  if (output.is_meta()) return output;

  TensorWorkspace workspace(anchors.device());
  dispatch_opmath_type(anchors.scalar_type(), [&]<typename T>(T) {
    workspace.run(MatchAnchorCenters<T>{
        workspace.get_boxes<T>(anchors), workspace.get_boxes<T>(targets),
        workspace.upload_offsets("match_anchor_centers: level_offsets", level_offsets, anchors),
        workspace.upload_offsets("match_anchor_centers: target_offsets", target_offsets, targets),
        image_count, level_count, anchors.size(0), static_cast<T>(radius_in_anchor_sizes),
        ops::kBackground, output.data_ptr<int64_t>()});
  });
  return output;
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  define_operator(library,
                  "match_anchor_centers(Tensor anchors, SymInt[] level_offsets, Tensor targets, "
                  "SymInt[] target_offsets, float radius) -> Tensor",
                  run_match_anchor_centers);
}

}  // namespace

at::Tensor ops::match_anchor_centers(const BoxBatch& anchors, c10::IntArrayRef level_offsets,
                                     const BoxBatch& targets, double radius_in_anchor_sizes) {
  return call_operator<&run_match_anchor_centers>(
      "nopad::match_anchor_centers", anchors.values(), to_sym_ints(level_offsets), targets.values(),
      to_sym_ints(targets.offsets()), radius_in_anchor_sizes);
}

}  // namespace nopad
