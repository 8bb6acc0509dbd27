// The counterpart of time_cpp_api.cpp for the C interface, with the same arguments and protocol.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <nopad/detection/c_api.h>

static nopad_error error;

static void check_status(nopad_status status) {
  if (status == NOPAD_OK) return;
  fprintf(stderr, "%s\n", error.message);
  exit(1);
}

// `mask` is a buffer of one byte for each pixel of `image`.
static size_t detect_objects(const nopad_detector* detector, const nopad_image* image,
                             uint8_t* mask) {
  nopad_results* results = nullptr;
  const nopad_detection* detections = nullptr;
  size_t count = 0;
  check_status(nopad_detect(detector, image, 1, &results, &error));
  check_status(nopad_results_get(results, 0, &detections, &count, &error));
  for (size_t i = 0; i < count && detections[i].mask_side > 0; ++i)
    check_status(nopad_results_mask(results, 0, i, mask, image->height * image->width, &error));
  nopad_results_free(results);
  return count;
}

int main(int argc, char** argv) {
  if (argc != 8) {
    fputs("usage: time_c_api detect|load MODEL IMAGE.rgb HEIGHT WIDTH MAX_SIZE THREADS\n", stderr);
    return 2;
  }
  const int64_t height = atoi(argv[4]), width = atoi(argv[5]);
  const size_t pixel_count = height * width;
  uint8_t* pixels = malloc(4 * pixel_count);  // the RGB image, followed by the mask buffer
  FILE* stream = fopen(argv[3], "rb");
  if (!pixels || !stream || fread(pixels, 3, pixel_count, stream) != pixel_count) {
    fprintf(stderr, "cannot read %zu RGB pixels from %s\n", pixel_count, argv[3]);
    exit(1);
  }
  fclose(stream);
  const nopad_image image = {.data = pixels, .height = height, .width = width, .format = NOPAD_RGB};
  char options[64];
  snprintf(options, sizeof options, "{\"max_size\": %d, \"threads\": %d}", atoi(argv[6]),
           atoi(argv[7]));
  nopad_detector* detector = nullptr;
  for (int call_count = 0; scanf("%d", &call_count) == 1;) {
    size_t detection_count = 0;
    for (int call = 0; call < call_count; ++call) {
      if (!detector || strcmp(argv[1], "load") == 0) {
        nopad_detector_free(detector);
        check_status(nopad_detector_load(argv[2], options, &detector, &error));
      }
      detection_count = detect_objects(detector, &image, pixels + 3 * pixel_count);
    }
    printf("%zu\n", detection_count);
    fflush(stdout);
  }
  nopad_detector_free(detector);
  free(pixels);
}
