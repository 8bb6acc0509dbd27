#include <ATen/ops/_upsample_nearest_exact2d.h>
#include <ATen/ops/upsample_bicubic2d.h>
#include <ATen/ops/upsample_bilinear2d.h>
#include <ATen/ops/upsample_nearest2d.h>

#include <nopad/ops/layers/halo_tiles/tiling.h>
#include <nopad/ops/layers/resample/resample.h>
#include <nopad/ops/runtime/operator.h>
#include <nopad/ops/runtime/per_image.h>

namespace nopad {
namespace {

at::Tensor resize_image(const at::Tensor& image, c10::IntArrayRef size, std::string_view mode,
                        bool align_corners) {
  if (mode == "nearest") return at::upsample_nearest2d(image, size);
  if (mode == "nearest-exact") return at::_upsample_nearest_exact2d(image, size);
  if (mode == "bilinear") return at::upsample_bilinear2d(image, size, align_corners);
  TORCH_CHECK_VALUE(mode == "bicubic",
                    "resize: mode must be nearest, nearest-exact, bilinear or bicubic, got ", mode);
  return at::upsample_bicubic2d(image, size, align_corners);
}

at::Tensor resize_images(const at::Tensor& input, c10::SymIntArrayRef sizes,
                         c10::SymIntArrayRef output_sizes, std::string_view mode,
                         bool align_corners) {
  const ImageBatch batch(input, Layout::from_flat(to_concrete_ints(sizes)));
  const Layout output_layout = Layout::from_flat(to_concrete_ints(output_sizes));
  TORCH_CHECK_VALUE(output_layout.size() == batch.size(), "resize: input has ", batch.size(),
                    " images but output_sizes has ", output_layout.size());
  if (use_cuda_kernels({input})) {
    return Resampler::interpolation(batch.layout(), output_layout, mode, {align_corners})(input)
        .values();
  }
  return map_images(
      batch, output_layout, batch.channels(), [&](const at::Tensor& image, int64_t i) {
        return resize_image(image, to_int_array(output_layout.sizes()[i]), mode, align_corners);
      });
}

/// Returns `fine` plus `coarse` resized to `fine_sizes` by nearest neighbor, as in an FPN.
at::Tensor add_upsampled(const at::Tensor& fine, c10::SymIntArrayRef fine_sizes,
                         const at::Tensor& coarse, c10::SymIntArrayRef coarse_sizes) {
  if (to_concrete_ints(fine_sizes) == to_concrete_ints(coarse_sizes) &&
      fine.sizes() == coarse.sizes()) {
    return fine.add(coarse);
  }
  if (use_cuda_kernels({fine, coarse}) && coarse.is_floating_point()) {
    const ImageBatch residual(coarse, Layout::from_flat(to_concrete_ints(coarse_sizes)));
    return scatter_halo_tiles(fine, Layout::from_flat(to_concrete_ints(fine_sizes)), {},
                              /*bias=*/{}, {.residual = residual})
        .values();
  }
  const at::Tensor upsampled =
      resize_images(coarse, coarse_sizes, fine_sizes, "nearest", /*align_corners=*/false);
  TORCH_CHECK_VALUE(fine.sizes() == upsampled.sizes(), "upsample_add: fine has shape ",
                    fine.sizes(), " but the upsampled coarse has shape ", upsampled.sizes());
  const bool in_place = is_cpu_inference({fine, upsampled}) && fine.dtype() == upsampled.dtype();
  return in_place ? upsampled.add_(fine) : upsampled.add(fine);
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  library.def(
      "resize(Tensor input, SymInt[] sizes, SymInt[] output_sizes, str mode, bool align_corners) "
      "-> Tensor",
      resize_images);
  library.def(
      "upsample_add(Tensor fine, SymInt[] fine_sizes, Tensor coarse, SymInt[] coarse_sizes) -> "
      "Tensor",
      add_upsampled);
}

}  // namespace

ImageBatch ops::resize(const ImageBatch& input, const Layout& output_layout, std::string_view mode,
                       bool align_corners) {
  return {call_operator<&resize_images>("nopad::resize", input.values(),
                                        to_sym_ints(input.layout().flat()),
                                        to_sym_ints(output_layout.flat()), mode, align_corners),
          output_layout};
}

ImageBatch ops::upsample_add(const ImageBatch& fine, const ImageBatch& coarse) {
  return fine.with_values(call_operator<&add_upsampled>(
      "nopad::upsample_add", fine.values(), to_sym_ints(fine.layout().flat()), coarse.values(),
      to_sym_ints(coarse.layout().flat())));
}

}  // namespace nopad
