#include <nopad/ops/roi/align/geometry.h>
#include <nopad/ops/roi/mask/geometry.h>
#include <nopad/ops/roi/mask/kernels.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

/// Returns the mask's stored rectangle, or an empty one if that is out of bounds. The check is in
/// the kernel because checking `args.windows` on the host would require a synchronization.
template <typename T>
NOPAD_INLINE MaskWindow get_window(const CropMasks<T>& args, const ImageTargetMasks& image,
                                   int64_t mask_index) {
  const Dim2 size = image.stored_size;
  if (args.windows == nullptr) return {mask_index * size.y * size.x, {0, 0}, size};
  const MaskWindow window = args.windows[image.first_mask + mask_index];
  const auto is_in_range = [](int64_t value, int64_t max) { return value >= 0 && value <= max; };
  const bool is_valid =
      is_in_range(window.origin.y, size.y) && is_in_range(window.origin.x, size.x) &&
      is_in_range(window.size.y, size.y) && is_in_range(window.size.x, size.x) &&
      is_in_range(window.offset, image.byte_count - window.size.y * window.size.x);
  return is_valid ? window : MaskWindow{};
}

/// Computes one bin of `roi_align` on the resized mask, without materializing that mask.
template <typename T>
NOPAD_INLINE T crop_bin(const CropMasks<T>& args, int64_t index) {
  const int64_t row = index / args.mask_size / args.mask_size;
  const int bin_y = static_cast<int>(index / args.mask_size % args.mask_size);
  const int bin_x = static_cast<int>(index % args.mask_size);
  const ImageTargetMasks image = args.images[find_segment(args.offsets, args.image_count, row)];
  const Dim2 stored = image.stored_size, resized = image.resized_size;
  const int64_t mask_index = args.matches[row] - image.first_mask;
  const Box<T> box = args.boxes[row];
  const RoiAlignSampler sampler{.sampling_ratio = 0, .aligned = false};
  const auto axis_y = sampler.make_axis<T>(box.y1, box.y2, 1, args.mask_size, resized.y);
  const auto axis_x = sampler.make_axis<T>(box.x1, box.x2, 1, args.mask_size, resized.x);
  if (mask_index < 0 || mask_index >= image.mask_count || !axis_y.is_valid || !axis_x.is_valid)
    return 0;
  const ClosedRange rows = axis_y.get_pixel_range(bin_y), columns = axis_x.get_pixel_range(bin_x);
  if (rows.empty() || columns.empty()) return 0;
  const MaskWindow window = get_window(args, image, mask_index);
  T sum = 0;
  axis_y.for_each_weight(bin_y, rows, [&](int y, T weight_y) {
    const int64_t window_y = compute_nearest_index(y, stored.y, resized.y) - window.origin.y;
    if (window_y < 0 || window_y >= window.size.y) return;
    const uint8_t* pixels = image.pixels + window.offset + window_y * window.size.x;
    axis_x.for_each_weight(bin_x, columns, [&](int x, T weight_x) {
      const int64_t window_x = compute_nearest_index(x, stored.x, resized.x) - window.origin.x;
      if (window_x < 0 || window_x >= window.size.x) return;
      if (pixels[window_x] != 0) sum += weight_y * weight_x;
    });
  });
  return sum / (axis_y.get_divisor(bin_y) * axis_x.get_divisor(bin_x));
}

template <typename T>
void run(const CropMasks<T>& args, Workspace& workspace) {
  for_each_index(workspace, args.box_count * args.mask_size * args.mask_size,
                 [=] NOPAD_DEVICE(int64_t index) { args.output[index] = crop_bin(args, index); });
}

template <typename T>
NOPAD_INLINE void paste_chunk(const PasteMasks<T>& args, int64_t chunk) {
  const PastedImage* images = args.images;
  const PastedImage image = images[partition_point(
      args.image_count - 1, [=](int64_t i) { return images[i + 1].first_chunk <= chunk; })];
  const int64_t chunks_per_row = ceil_div(image.size.x, kPasteChunkSize);
  const int64_t output_row = (chunk - image.first_chunk) / chunks_per_row;
  const int64_t begin = (chunk - image.first_chunk) % chunks_per_row * kPasteChunkSize;
  const int64_t end = math::min(begin + kPasteChunkSize, image.size.x);
  T* output = args.output + image.output_offset + output_row * image.size.x;
  for (int64_t x = begin; x < end; ++x) output[x] = 0;

  const int64_t box_index = image.first_box + output_row / image.size.y;
  const int64_t y = output_row % image.size.y;
  const PastedMask<T> mask(args.masks + box_index * args.mask_size * args.mask_size, args.mask_size,
                           args.boxes[box_index]);
  if (y < mask.rows.begin || y >= mask.rows.end) return;
  const LinearTaps<T> taps_y = mask.find_taps(mask.rows, y);
  const IndexRange columns = mask.columns.clamp_to(begin, end);
  for (int64_t x = columns.begin; x < columns.end; ++x) {
    output[x] = mask.interpolate(taps_y, mask.find_taps(mask.columns, x));
  }
}

template <typename T>
void run(const PasteMasks<T>& args, Workspace& workspace) {
  for_each_index(workspace, args.chunk_count,
                 [=] NOPAD_DEVICE(int64_t chunk) { paste_chunk(args, chunk); });
}

}  // namespace

NOPAD_KERNEL(CropMasks<float>)
NOPAD_KERNEL(CropMasks<double>)
NOPAD_KERNEL(PasteMasks<float>)
NOPAD_KERNEL(PasteMasks<double>)

}  // namespace nopad
