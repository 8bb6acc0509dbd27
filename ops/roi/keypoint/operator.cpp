#include <nopad/ops/boxes/arguments.h>
#include <nopad/ops/pipeline.h>
#include <nopad/ops/roi/keypoint/kernels.h>

namespace nopad {
namespace {

at::Tensor run_decode_keypoints(const at::Tensor& heatmaps, const at::Tensor& boxes) {
  const char* op = "decode_keypoints";
  check_boxes(op, "boxes", boxes);
  check_floating(op, "heatmaps", heatmaps);
  check_same_device(op, "heatmaps", heatmaps, "boxes", boxes);
  check_tensor_shape(op, "heatmaps", heatmaps, {boxes.sym_size(0), kAnySize, kAnySize, kAnySize});
  TORCH_CHECK_VALUE(heatmaps.sym_size(2) > 0 && heatmaps.sym_size(3) > 0, op,
                    ": heatmaps must have a positive height and width, got ", heatmaps.sym_sizes());
  at::Tensor output =
      allocate_output({heatmaps.sym_size(0), heatmaps.sym_size(1), 3}, get_opmath_options(boxes));
  if (output.is_meta()) return output;

  TensorWorkspace workspace(boxes.device());
  dispatch_opmath_type(output.scalar_type(), [&]<typename T>(T) {
    workspace.run(DecodeKeypoints<T>{
        workspace.get_data<T>(heatmaps), workspace.get_boxes<T>(boxes), output.numel() / 3,
        heatmaps.size(1), Dim2{heatmaps.size(2), heatmaps.size(3)}, output.data_ptr<T>()});
  });
  return output;
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  define_operator(library, "decode_keypoints(Tensor heatmaps, Tensor boxes) -> Tensor",
                  run_decode_keypoints);
}

}  // namespace

at::Tensor ops::decode_keypoints(const at::Tensor& heatmaps, const at::Tensor& boxes) {
  return call_operator<&run_decode_keypoints>("nopad::decode_keypoints", heatmaps.detach(),
                                              boxes.detach());
}

}  // namespace nopad
