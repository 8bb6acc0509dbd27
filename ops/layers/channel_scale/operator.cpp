#include <nopad/nested/segments.h>
#include <nopad/ops/layers/channel_scale/channel_scale.h>
#include <nopad/ops/layers/channel_scale/kernels.h>
#include <nopad/ops/layers/segment_reduce/chunk_plan.h>
#include <nopad/ops/runtime/custom_autograd.h>
#include <nopad/ops/runtime/operator.h>

namespace nopad {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// `rows` is [pixels, channels], and segment (image) i is `rows[offsets[i]:offsets[i + 1]]`.
/// If not `reduce`, multiplies segment i by `other[i]`. If `reduce`, returns the sum of
/// `rows * other` over each segment. The gradients of either mode are calls of this function.
at::Tensor scale_or_reduce(const at::Tensor& rows, const at::Tensor& other,
                           c10::SymIntArrayRef offsets, bool reduce) {
  const char* op = "scale_segments";
  const c10::SymInt segment_count = std::ssize(offsets) - 1;
  check_same_device(op, "other", other, "rows", rows);
  TORCH_CHECK_TYPE(
      rows.dtype() == other.dtype() && get_opmath_options(rows).dtype() == rows.dtype(), op,
      ": rows and other must be both float32 or both float64, got ", rows.dtype(), " and ",
      other.dtype());
  TORCH_CHECK_VALUE(rows.dim() == 2, op, ": rows must be [rows, channels], got ", rows.sym_sizes());
  const std::array expected_other_shape{reduce ? rows.sym_size(0) : segment_count,
                                        rows.sym_size(1)};
  TORCH_CHECK_VALUE(other.sym_sizes().equals(expected_other_shape), op, ": other must be ",
                    c10::SymIntArrayRef(expected_other_shape), ", got ", other.sym_sizes());
  at::Tensor output = allocate_output({reduce ? segment_count : rows.sym_size(0), rows.sym_size(1)},
                                      rows.options());
  if (output.is_meta()) return output;

  Workspace workspace(rows.device());
  check_offsets("scale_segments: offsets", to_concrete_ints(offsets), rows.size(0));
  const ChunkPlan plan(workspace, to_concrete_ints(offsets), rows.size(1));
  const at::Tensor rows_contiguous = rows.contiguous(), other_contiguous = other.contiguous();
  dispatch_opmath_type(rows.scalar_type(), [&]<typename T>(T) {
    const T *input = rows_contiguous.const_data_ptr<T>(),
            *factors = other_contiguous.const_data_ptr<T>();
    if (!reduce)
      return workspace.run(ScaleRows<T>{plan.chunks(), input, factors, output.data_ptr<T>()});
    const at::Tensor chunk_sums = allocate_output({plan.chunks().chunk_count, rows.size(1)},
                                                  rows.options().dtype(at::kDouble));
    workspace.run(
        SumChunkProducts<T>{plan.chunks(), input, factors, chunk_sums.data_ptr<double>()});
    output.copy_(plan.reduce_chunk_sums(chunk_sums));
  });
  return output;
}

at::Tensor call_scale_segments(const at::Tensor& rows, const at::Tensor& other,
                               c10::SymIntArrayRef offsets, bool reduce) {
  return call_operator<&scale_or_reduce>("nopad::scale_segments", rows, other, offsets, reduce);
}

struct ScaleSegmentsFunction : torch::autograd::Function<ScaleSegmentsFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& rows,
                            const at::Tensor& other, c10::SymIntArrayRef offsets, bool reduce) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    context->save_for_backward({rows, other});
    context->saved_data = {{"offsets", offsets}, {"reduce", reduce}};
    return call_scale_segments(rows, other, offsets, reduce);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_output) {
    const auto saved = context->get_saved_variables();
    const auto offsets = context->saved_data["offsets"].toSymIntVector();
    const bool reduce = context->saved_data["reduce"].toBool();
    variable_list grad_input(4);
    for (const size_t i : {0, 1}) {
      if (!context->needs_input_grad(i)) continue;
      grad_input[i] =
          reduce ? call_scale_segments(saved[1 - i], grad_output[0], offsets, /*reduce=*/false)
                 : call_scale_segments(grad_output[0], saved[1 - i], offsets, /*reduce=*/i == 1);
    }
    return grad_input;
  }
};

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  define_operator(
      library, "scale_segments(Tensor rows, Tensor other, SymInt[] offsets, bool reduce) -> Tensor",
      scale_or_reduce, make_autograd_kernel<ScaleSegmentsFunction>(scale_or_reduce));
}

}  // namespace

at::Tensor scale_segments(const at::Tensor& rows, const at::Tensor& scales,
                          c10::IntArrayRef offsets) {
  return call_scale_segments(rows, scales, to_sym_ints(offsets), /*reduce=*/false);
}

}  // namespace nopad
