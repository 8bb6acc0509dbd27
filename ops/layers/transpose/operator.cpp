#include <nopad/ops/layers/transpose/kernels.h>
#include <nopad/ops/layers/transpose/transpose.h>
#include <nopad/ops/runtime/linear_autograd.h>
#include <nopad/ops/runtime/operator.h>
#include <nopad/ops/runtime/per_image.h>

namespace nopad {

at::Tensor transpose_matrices(const at::Tensor& input) {
  TORCH_CHECK_VALUE(input.dim() == 3, "transpose_matrices: input must have 3 dimensions, got ",
                    input.sym_sizes());
  at::Tensor output =
      allocate_output({input.sym_size(0), input.sym_size(2), input.sym_size(1)}, input.options());
  if (output.is_meta()) return output;
  if (!use_cpu_kernels(input) || input.scalar_type() != at::kFloat || !input.is_contiguous()) {
    return output.copy_(input.transpose(1, 2));
  }
  Workspace(input.device())
      .run(TransposeMatrices{input.size(0), input.size(1), input.size(2),
                             input.const_data_ptr<float>(), output.data_ptr<float>()});
  return output;
}

namespace {

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  for (const std::string name : {"transpose_matrices", "transpose_matrices_backward"}) {
    define_operator(library, name + "(Tensor input) -> Tensor", transpose_matrices,
                    make_linear_autograd());
  }
}

}  // namespace
}  // namespace nopad
