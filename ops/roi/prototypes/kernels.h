#pragma once

#include <nopad/ops/runtime/box.h>

namespace nopad {

enum class MaskOutput : uint8_t {
  kImage,   // probabilities at the pixels of the image
  kBox,     // probabilities on a square grid over the box
  kRowMax,  // the maximum logit of each image row, clamped below at 0
  kLogits   // logits at the prototypes' resolution, computed only around the box; 0 elsewhere
};

/// Selects a pixel's reference point. Pixels whose reference point is outside the box are zeroed.
enum class MaskCrop : uint8_t {
  kPixelCorner,  // the top left corner of an image pixel
  kPixelCenter,
  kCell  // the top left corner of a prototype pixel; the crop precedes the interpolation
};

struct PrototypeImage {
  int64_t prototype_pixel_offset, output_offset;
  Dim2 prototype_size, output_size;
  float stride;                                // input pixels per prototype pixel
  float scale_x, scale_y, offset_x, offset_y;  // the letterbox transform
};

struct AssembleMasks {
  const PrototypeImage* images;
  const int64_t* offsets;  // [image_count + 1]: start index of each image in `boxes`
  int64_t image_count, mask_count, channels;
  Dim2 max_prototype_size;
  int64_t max_output_height;
  const float *prototypes, *coefficients;  // [pixels, channels] and [mask_count, channels]
  const Box<float>* boxes;                 // in letterboxed input coordinates
  const Box<float>* original_boxes;        // in original image coordinates; for MaskOutput::kBox
  MaskOutput mode;
  MaskCrop crop;
  float* output;
};

}  // namespace nopad
