/* Tests the C interface, including null and invalid arguments. argv[1] is a model file with masks
 * and keypoints, and stdin has an RGB image of kHeight x kWidth. */
#undef NDEBUG
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <nopad/detection/c_api.h>

enum { kHeight = 60, kWidth = 90 };

static nopad_error error;

#define ASSERT_BAD_INPUT(call, text) \
  assert((call) == NOPAD_BAD_INPUT && strstr(error.message, text))

static void test_load_rejects_invalid_arguments(const char* model) {
  char long_name[2000] = {0};
  nopad_detector* detector = (nopad_detector*)&error;
  ASSERT_BAD_INPUT(nopad_detector_load("absent", NULL, &detector, &error), "absent");
  assert(detector == NULL);
  assert(nopad_detector_load("absent", NULL, &detector, NULL) == NOPAD_BAD_INPUT);
  ASSERT_BAD_INPUT(nopad_detector_load(model, NULL, NULL, &error), "detector is null");
  ASSERT_BAD_INPUT(nopad_detector_load(model, "{", &detector, &error), "options");
  ASSERT_BAD_INPUT(nopad_detector_load(model, "[]", &detector, &error), "JSON object");
  ASSERT_BAD_INPUT(nopad_detector_load(model, "{\"tiles\": 64}", &detector, &error),
                   "no such option");
  ASSERT_BAD_INPUT(nopad_detector_load(model, "{\"tile\": 64.5}", &detector, &error), "an integer");
  ASSERT_BAD_INPUT(nopad_detector_load(model, "{\"tile\": 1}", &detector, &error), "tile must be");
  ASSERT_BAD_INPUT(nopad_detector_load(model, "{\"threads\": 4294967297}", &detector, &error),
                   "threads");
  ASSERT_BAD_INPUT(nopad_detector_load(model, "{\"device\": \"tpu\"}", &detector, &error),
                   "device");
  ASSERT_BAD_INPUT(nopad_detector_load(model, "{\"dtype\": 7}", &detector, &error), "dtype");
  ASSERT_BAD_INPUT(nopad_detector_load(model, "{\"precision\": 8}", &detector, &error),
                   "fast or int8");
  ASSERT_BAD_INPUT(nopad_detector_from_memory(NULL, 9, NULL, &detector, &error), "bytes is null");
  ASSERT_BAD_INPUT(nopad_detector_from_memory("no model", 8, NULL, &detector, &error), "in memory");
  memset(long_name, 'x', sizeof long_name - 1);
  ASSERT_BAD_INPUT(nopad_detector_load(long_name, NULL, &detector, &error), "xxx");
  assert(strlen(error.message) == sizeof error.message - 1);
  nopad_detector_free(NULL);
}

static void test_class_options_filter_labels_and_reject_invalid_values(const char* model,
                                                                       const nopad_image* image) {
  const char* options_format =
      "{\"classes\": [\"%s\"], \"class_agnostic_nms\": true, \"mean\": 0.5, \"channel_order\": "
      "\"bgr\"}";
  nopad_detector* detector = NULL;
  ASSERT_BAD_INPUT(nopad_detector_load(model, "{\"classes\": [\"bird\"]}", &detector, &error),
                   "bird");
  ASSERT_BAD_INPUT(nopad_detector_load(model, "{\"classes\": []}", &detector, &error),
                   "at least one");
  ASSERT_BAD_INPUT(nopad_detector_load(model, "{\"class_names\": [\"a\"]}", &detector, &error),
                   "1 names");
  ASSERT_BAD_INPUT(nopad_detector_load(model, "{\"std\": [58, 57, 57]}", &detector, &error),
                   "0 to 1");
  assert(nopad_best_threshold(NULL) == -1);
  for (int label = 1; label <= 2; ++label) {
    char options[200];
    nopad_results* results = NULL;
    const nopad_detection* detections = NULL;
    size_t count = 0;
    snprintf(options, sizeof options, options_format, label == 1 ? "1" : "2");
    assert(nopad_detector_load(model, options, &detector, &error) == NOPAD_OK);
    assert(nopad_best_threshold(detector) == -1);
    assert(nopad_detect(detector, image, 1, &results, &error) == NOPAD_OK);
    assert(nopad_results_get(results, 0, &detections, &count, &error) == NOPAD_OK && count > 0);
    for (size_t i = 0; i < count; ++i) assert(detections[i].label == label);
    nopad_results_free(results);
    nopad_detector_free(detector);
  }
}

static void test_detect_rejects_invalid_arguments(const nopad_detector* detector,
                                                  nopad_image image) {
  nopad_image images[4] = {image, image, image, image};
  nopad_results* results = NULL;
  images[0].data = NULL;
  images[1].height = -1;
  images[2].row_stride = 5;
  images[3].format = 256;
  for (int i = 0; i < 4; ++i) {
    ASSERT_BAD_INPUT(nopad_detect(detector, images + i, 1, &results, &error), "image 0");
  }
  ASSERT_BAD_INPUT(nopad_detect(NULL, &image, 1, &results, &error), "detector is null");
  ASSERT_BAD_INPUT(nopad_detect(detector, NULL, 1, &results, &error), "images is null");
  ASSERT_BAD_INPUT(nopad_detect(detector, &image, 1, NULL, &error), "results is null");
  assert(results == NULL);
  assert(nopad_detect(detector, NULL, 0, &results, &error) == NOPAD_OK && error.message[0] == 0);
  nopad_results_free(results);
  nopad_results_free(NULL);
  assert(nopad_class_count(NULL) == 0 && nopad_class_name(NULL, 0) == NULL);
  assert(nopad_class_name(detector, -1) == NULL);
  assert(nopad_class_name(detector, nopad_class_count(detector)) == NULL);
}

/* Prints values of the top detection, which the Python test that runs this program verifies. */
static void test_result_accessors_return_values_and_reject_invalid_arguments(
    const nopad_results* results) {
  static uint8_t mask[kHeight * kWidth];
  const nopad_detection* detections = NULL;
  size_t count = 0;
  int area = 0;
  ASSERT_BAD_INPUT(nopad_results_get(NULL, 0, &detections, &count, &error), "results is null");
  ASSERT_BAD_INPUT(nopad_results_get(results, 1, &detections, &count, &error), "image_index");
  ASSERT_BAD_INPUT(nopad_results_get(results, 0, NULL, &count, &error), "detections is null");
  ASSERT_BAD_INPUT(nopad_results_get(results, 0, &detections, NULL, &error), "count is null");
  assert(nopad_results_get(results, 0, &detections, &count, &error) == NOPAD_OK && count == 3);
  ASSERT_BAD_INPUT(nopad_results_mask(results, 0, count, mask, sizeof mask, &error),
                   "less than 3, got 3");
  ASSERT_BAD_INPUT(nopad_results_mask(results, 0, 0, mask, 9, &error), "size is 9");
  ASSERT_BAD_INPUT(nopad_results_mask(results, 0, 0, NULL, sizeof mask, &error), "pixels is null");
  assert(nopad_results_mask(results, 0, 0, mask, sizeof mask, &error) == NOPAD_OK);
  for (size_t i = 0; i < sizeof mask; ++i) area += mask[i];
  const float last_probability =
      detections->box_mask[detections->mask_side * detections->mask_side - 1];
  const float* point = detections->keypoints + 3 * (detections->keypoint_count - 1);
  float box[4];
  ASSERT_BAD_INPUT(nopad_results_field(results, 0, 0, "box", box, 4, &count, &error), "no field");
  ASSERT_BAD_INPUT(nopad_results_field(results, 0, 0, NULL, box, 4, &count, &error), "key is null");
  ASSERT_BAD_INPUT(nopad_results_field(results, 0, 0, "boxes", box, 3, &count, &error),
                   "capacity is 3");
  assert(nopad_results_field(results, 0, 0, "rotated_boxes", box, 4, &count, &error) == NOPAD_OK);
  assert(count == 0);
  assert(nopad_results_field(results, 0, 1, "boxes", box, 4, &count, &error) == NOPAD_OK);
  assert(count == 4 && box[0] == detections[1].x1 && box[3] == detections[1].y2);
  printf("%d %g %g %g %d\n", detections->label, point[0], point[1], last_probability, area);
}

int main(int argc, char** argv) {
  static uint8_t pixels[kHeight * kWidth * 3];
  const nopad_image image = {pixels, kHeight, kWidth, 0, NOPAD_RGB};
  nopad_detector* detector = NULL;
  nopad_results* results = NULL;
  assert(argc == 2 && fread(pixels, 1, sizeof pixels, stdin) == sizeof pixels);
  test_load_rejects_invalid_arguments(argv[1]);
  test_class_options_filter_labels_and_reject_invalid_values(argv[1], &image);
  assert(nopad_detector_load(argv[1], "{\"detections_per_image\": 3}", &detector, &error) ==
         NOPAD_OK);
  test_detect_rejects_invalid_arguments(detector, image);
  assert(nopad_detect(detector, &image, 1, &results, &error) == NOPAD_OK);
  nopad_detector_free(detector);
  test_result_accessors_return_values_and_reject_invalid_arguments(results);
  nopad_results_free(results);
  return 0;
}
