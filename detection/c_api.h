/* The C99 interface of nopad's detector, for any language that can call C. See docs/c.md.
 *
 * No exception crosses this interface. A function that fails returns a status, writes the reason to
 * `error` unless that is null, and sets its outputs to null or zero. */
#ifndef NOPAD_DETECTION_C_API_H
#define NOPAD_DETECTION_C_API_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming, performance-enum-size) */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t nopad_status;
enum {
  NOPAD_OK = 0,
  NOPAD_BAD_INPUT = 1, /* an invalid argument, model file, option or image */
  NOPAD_OUT_OF_MEMORY = 2,
  NOPAD_FAILED = 3 /* a device error, or an internal error */
};

typedef struct nopad_error {
  char message[512]; /* always null-terminated */
} nopad_error;

/* A detector is thread-safe. */
typedef struct nopad_detector nopad_detector;
/* The results of one call, which stay valid after the detector is freed. */
typedef struct nopad_results nopad_results;

/* Pixel formats. NOPAD_BANDS is interleaved multispectral data with the model's channel count. */
enum {
  NOPAD_RGB = 0,
  NOPAD_BGR = 1,
  NOPAD_RGBA = 2,
  NOPAD_BGRA = 3,
  NOPAD_GREY = 4,
  NOPAD_BANDS = 5
};

/* A non-owning, read-only view of an 8-bit image. */
typedef struct nopad_image {
  const uint8_t* data;
  int64_t height, width;
  int64_t row_stride; /* in bytes; 0 if the rows are contiguous */
  int32_t format;
} nopad_image;

/* The pointers in a detection are valid until the results are freed. */
typedef struct nopad_detection {
  float x1, y1, x2, y2; /* in pixels of the original image */
  float score;
  int32_t label;
  int32_t mask_side, keypoint_count; /* 0 if the model has no masks or no keypoints */
  const float* box_mask;             /* [mask_side, mask_side] probabilities over the box */
  const float* keypoints;            /* x, y and a logit for each keypoint */
} nopad_detection;

/* A null `path` selects the default model. `options` is null or a JSON object, such as
 * {"threads": 2, "score_threshold": 0.5, "classes": ["cat"]}. */
nopad_status nopad_detector_load(const char* path, const char* options, nopad_detector** detector,
                                 nopad_error* error);
/* `bytes` are the contents of a model file, and may be freed after the call. */
nopad_status nopad_detector_from_memory(const void* bytes, size_t size, const char* options,
                                        nopad_detector** detector, nopad_error* error);
/* `detector` may be null. */
void nopad_detector_free(nopad_detector* detector);

/* Returns 0 if `detector` is null. */
int32_t nopad_class_count(const nopad_detector* detector);
/* Returns a UTF-8 string that `detector` owns, or null if `label` is out of range. */
const char* nopad_class_name(const nopad_detector* detector, int32_t label);
/* Returns the score threshold that maximized validation F1, or -1 if the model stores none. */
double nopad_best_threshold(const nopad_detector* detector);

nopad_status nopad_detect(const nopad_detector* detector, const nopad_image* images,
                          size_t image_count, nopad_results** results, nopad_error* error);
/* Returns the detections of one image, sorted by descending score. */
nopad_status nopad_results_get(const nopad_results* results, size_t image_index,
                               const nopad_detection** detections, size_t* count,
                               nopad_error* error);
/* Fills `pixels`, one byte for each image pixel, with 1 inside the mask and 0 elsewhere. */
nopad_status nopad_results_mask(const nopad_results* results, size_t image_index,
                                size_t detection_index, uint8_t* pixels, size_t size,
                                nopad_error* error);
/* Copies one field of a detection to `values`, and fails if it exceeds `capacity` floats. `key` is
 * a key of Python's result dicts. `count` receives the number of floats: 0 if the model does not
 * predict the field. "rotated_boxes" is center x, center y, width, height and clockwise radians. */
nopad_status nopad_results_field(const nopad_results* results, size_t image_index,
                                 size_t detection_index, const char* key, float* values,
                                 size_t capacity, size_t* count, nopad_error* error);
/* `results` may be null. */
void nopad_results_free(nopad_results* results);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming, performance-enum-size) */

#endif
