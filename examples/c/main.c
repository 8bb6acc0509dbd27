/* Finds people in one raw RGB image:
 *
 *   ffmpeg -i photo.jpg -s 640x480 -f rawvideo -pix_fmt rgb24 - | people 640 480 */
#include <stdio.h>
#include <stdlib.h>

#include <nopad/detection/c_api.h>

static nopad_status print_detections(const nopad_image* image, nopad_error* error) {
  nopad_detector* detector = NULL;
  nopad_results* results = NULL;
  const nopad_detection* detections = NULL;
  size_t count = 0;

  nopad_status status = nopad_detector_load(NULL, "{\"score_threshold\": 0.5}", &detector, error);
  if (status == NOPAD_OK) status = nopad_detect(detector, image, 1, &results, error);
  if (status == NOPAD_OK) status = nopad_results_get(results, 0, &detections, &count, error);
  for (size_t i = 0; i < count; ++i) {
    printf("%s %g %g %g %g %g\n", nopad_class_name(detector, detections[i].label),
           detections[i].score, detections[i].x1, detections[i].y1, detections[i].x2,
           detections[i].y2);
  }
  nopad_results_free(results);
  nopad_detector_free(detector);
  return status;
}

int main(int argc, char** argv) {
  const int width = argc == 3 ? atoi(argv[1]) : 0, height = argc == 3 ? atoi(argv[2]) : 0;
  if (width <= 0 || height <= 0) {
    fputs("usage: people WIDTH HEIGHT < image.rgb\n", stderr);
    return 2;
  }
  const size_t size = (size_t)width * height * 3;
  uint8_t* pixels = malloc(size);
  const nopad_image image = {.data = pixels, .height = height, .width = width, .format = NOPAD_RGB};
  nopad_error error = {"the input is truncated, or too large to allocate"};
  const int succeeded = pixels != NULL && fread(pixels, 1, size, stdin) == size &&
                        print_detections(&image, &error) == NOPAD_OK;
  if (!succeeded) fprintf(stderr, "%s\n", error.message);
  free(pixels);
  return succeeded ? 0 : 1;
}
