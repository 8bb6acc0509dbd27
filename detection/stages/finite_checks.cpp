#include <algorithm>

#include <nopad/detection/stages/finite_checks.h>

namespace nopad::detection {

bool is_finite_in_dtype(const at::Tensor& values, at::ScalarType dtype) {
  if (values.numel() == 0 || !values.is_floating_point()) return true;
  const auto [min, max] = values.detach().aminmax();
  return min.abs().maximum(max).to(dtype).isfinite().item<bool>();
}

void check_finite_output(const at::Tensor& scores, const at::Tensor& boxes) {
  TORCH_CHECK_VALUE(
      is_finite_in_dtype(scores, at::kDouble) && is_finite_in_dtype(boxes, at::kDouble),
      "the model's output is not finite: a weight is NaN or infinite, or the activations overflow ",
      c10::getDtypeNames(scores.scalar_type()).first);
}

void check_finite_if_any_image_empty(c10::IntArrayRef offsets, const at::Tensor& scores,
                                     const at::Tensor& boxes) {
  if (std::ranges::adjacent_find(offsets) != offsets.end()) check_finite_output(scores, boxes);
}

}  // namespace nopad::detection
