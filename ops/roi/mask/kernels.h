#pragma once

#include <nopad/ops/runtime/box.h>

namespace nopad {

/// The ground-truth masks of one image.
struct ImageTargetMasks {
  const uint8_t* pixels;
  int64_t byte_count, first_mask, mask_count;
  Dim2 stored_size, resized_size;
};

/// The stored rectangle of a mask, outside which the mask is 0.
struct MaskWindow {
  int64_t offset;  // into the image's `pixels`
  Dim2 origin, size;
};

template <typename T>
struct CropMasks {
  const ImageTargetMasks* images;
  const MaskWindow* windows;  // null if every mask is stored at full size
  const Box<T>* boxes;
  const int64_t* offsets;  // [image_count + 1]: segments of `boxes`
  const int64_t* matches;  // each box's index among all masks of the batch
  int64_t image_count, box_count;
  int mask_size;
  T* output;
};

/// The number of consecutive pixels in a row (a chunk) that one PasteMasks thread writes.
inline constexpr int64_t kPasteChunkSize = 32;

struct PastedImage {
  int64_t first_box, first_chunk, output_offset;
  Dim2 size;
};

template <typename T>
struct PasteMasks {
  const T* masks;
  const Box<T>* boxes;
  const PastedImage* images;
  int64_t image_count, chunk_count, mask_size;
  T* output;
};

}  // namespace nopad
