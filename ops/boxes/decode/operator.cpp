#include <nopad/ops/boxes/arguments.h>
#include <nopad/ops/boxes/decode/kernels.h>
#include <nopad/ops/pipeline.h>

namespace nopad {
namespace {

at::Tensor run_decode_boxes(const at::Tensor& deltas, const at::Tensor& reference_boxes,
                            c10::SymIntArrayRef offsets, c10::SymIntArrayRef flat_image_sizes,
                            c10::ArrayRef<double> weights, double max_log_ratio) {
  const char* op = "decode_boxes";
  const int64_t image_count = std::ssize(offsets) - 1;
  check_boxes(op, "references", reference_boxes);
  check_floating(op, "deltas", deltas);
  check_same_device(op, "deltas", deltas, "references", reference_boxes);
  check_tensor_shape(op, "deltas", deltas, {reference_boxes.sym_size(0), kAnySize});
  TORCH_CHECK_VALUE(deltas.sym_size(1) % 4 == 0, op,
                    ": deltas must have a multiple of 4 columns, got ", deltas.sym_size(1));
  check_list_length(op, "weights", weights, 4);
  check_list_length(op, "sizes", flat_image_sizes, 2 * image_count);
  at::Tensor output = allocate_output({deltas.sym_size(0), deltas.sym_size(1) / 4, 4},
                                      get_opmath_options(reference_boxes));
  if (output.is_meta()) return output;

  TensorWorkspace workspace(deltas.device());
  dispatch_opmath_type(output.scalar_type(), [&]<typename T>(T) {
    DecodeBoxes<T> args{workspace.get_data<T>(deltas),
                        workspace.get_boxes<T>(reference_boxes),
                        workspace.upload_offsets("decode_boxes: offsets", offsets, reference_boxes),
                        workspace.upload(to_concrete_ints(flat_image_sizes)),
                        image_count,
                        output.size(1),
                        output.numel() / 4,
                        static_cast<T>(max_log_ratio),
                        box_data_ptr<T>(output)};
    std::ranges::copy(weights, args.weights);
    workspace.run(args);
  });
  return output;
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  define_operator(library,
                  "decode_boxes(Tensor deltas, Tensor references, SymInt[] offsets, "
                  "SymInt[] sizes, float[] weights, float max_log_ratio) -> Tensor",
                  run_decode_boxes);
}

}  // namespace

at::Tensor ops::decode_boxes(const at::Tensor& deltas, const BoxBatch& reference_boxes,
                             const Layout& image_sizes, const BoxCoderConfig& coder) {
  return call_operator<&run_decode_boxes>("nopad::decode_boxes", deltas, reference_boxes.values(),
                                          to_sym_ints(reference_boxes.offsets()),
                                          to_sym_ints(image_sizes.flat()), coder.weights,
                                          coder.max_log_ratio);
}

}  // namespace nopad
