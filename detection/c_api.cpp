#include <cmath>
#include <cstdio>
#include <ranges>

#include <nopad/detection/c_api.h>
#include <nopad/detection/detector.h>
#include <nopad/detection/device.h>
#include <nopad/detection/errors.h>
#include <nopad/detection/format/json.h>
#include <nopad/detection/stages/result_fields.h>

// NOLINTBEGIN(readability-identifier-naming)
struct nopad_detector {
  nopad::Detector detector;
};

struct nopad_results {
  std::vector<nopad::Size> image_sizes;
  std::vector<std::vector<nopad::Detection>> detections;
  std::vector<std::vector<nopad_detection>> c_detections;  // these point into `detections`
};
// NOLINTEND(readability-identifier-naming)

namespace nopad::c_api {
namespace {

/// torch's CPU allocator throws the base class c10::Error, so the message must be checked.
bool is_cpu_allocation_failure(const c10::Error& error) {
  return error.msg().contains("DefaultCPUAllocator: can't allocate memory");
}

/// Runs `body`, and converts any exception to a status and a message in `error`.
nopad_status translate_exceptions(nopad_error* error, const auto& body) noexcept {
  const auto report_status = [&](nopad_status status, const char* message) {
    if (error != nullptr) std::snprintf(error->message, sizeof error->message, "%s", message);
    return status;
  };
  try {
    body();
    return report_status(NOPAD_OK, "");
  } catch (const c10::Error& exception) {
    nopad_status status = NOPAD_FAILED;
    if (dynamic_cast<const c10::ValueError*>(&exception) != nullptr ||
        dynamic_cast<const c10::TypeError*>(&exception) != nullptr)
      status = NOPAD_BAD_INPUT;
    if (dynamic_cast<const c10::OutOfMemoryError*>(&exception) != nullptr ||
        is_cpu_allocation_failure(exception))
      status = NOPAD_OUT_OF_MEMORY;
    return report_status(status, exception.what_without_backtrace());
  } catch (const std::bad_alloc&) {
    return report_status(NOPAD_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& exception) {
    return report_status(NOPAD_FAILED, exception.what());
  } catch (...) {
    return report_status(NOPAD_FAILED, "an exception of unknown type was thrown");
  }
}

template <typename T>
T* check_not_null(T* pointer, const char* name) {
  TORCH_CHECK_VALUE(pointer != nullptr, name, " is null");
  return pointer;
}

int64_t read_integer(const nlohmann::json& value) {
  TORCH_CHECK_VALUE(value.is_number_integer(), "expected an integer, got ", value);
  return value.get<int64_t>();
}

void set_option(const std::string& name, const nlohmann::json& value, DetectorOptions& options) {
  const std::map<std::string, std::optional<int64_t>*> integer_options{
      {"batch_pixels", &options.batch_pixels},
      {"min_size", &options.min_size},
      {"max_size", &options.max_size},
      {"tile", &options.tile},
      {"detections_per_image", &options.detections_per_image}};
  if (integer_options.contains(name)) {
    *integer_options.at(name) = read_integer(value);
  } else if (name == "device") {
    options.device = detection::open_device(value.get<std::string>());
  } else if (name == "dtype") {
    const std::map<std::string, at::ScalarType> dtypes{
        {"float32", at::kFloat}, {"bfloat16", at::kBFloat16}, {"float16", at::kHalf}};
    TORCH_CHECK_VALUE(dtypes.contains(value), "expected float32, bfloat16 or float16, got ", value);
    options.dtype = dtypes.at(value);
  } else if (name == "precision") {
    options.precision =
        precision_named(value.is_string() ? value.get<std::string>() : value.dump());
  } else if (name == "threads") {
    options.threads = std::clamp<int64_t>(read_integer(value), INT32_MIN, INT32_MAX);
  } else if (name == "score_threshold") {
    options.score_threshold = value.get<double>();
  } else if (name == "nms_threshold") {
    options.nms_threshold = value.get<double>();
  } else if (name == "class_names" || name == "classes") {
    TORCH_CHECK_VALUE(!value.empty(), "expected a list of at least one name, got ", value);
    value.get_to(name == "classes" ? options.classes : options.class_names);
  } else if (name == "class_agnostic_nms") {
    options.class_agnostic_nms = value.get<bool>();
  } else if (name == "mean" || name == "std") {
    TORCH_CHECK_VALUE(!value.empty(), "expected a number or a list of numbers, got ", value);
    const nlohmann::json list = value.is_array() ? value : nlohmann::json::array({value});
    list.get_to(name == "mean" ? options.mean : options.std);
  } else {
    TORCH_CHECK_VALUE(name == "channel_order", "there is no such option");
    options.channel_order = parse_channel_order(value.get<std::string>());
  }
}

DetectorOptions parse_options(const char* text) {
  DetectorOptions options;
  if (text == nullptr) return options;
  const auto json = detection::with_error_context("options", [&] { return parse_json(text); });
  TORCH_CHECK_VALUE(json.is_object(), "options must be a JSON object, got ", json.type_name());
  for (const auto& [name, value] : json.items())
    detection::with_error_context("option " + name, [&] { set_option(name, value, options); });
  return options;
}

nopad_detection make_c_detection(const Detection& detection) {
  static_assert(sizeof(Keypoint) == 3 * sizeof(float));
  return {detection.x1,
          detection.y1,
          detection.x2,
          detection.y2,
          detection.score,
          static_cast<int32_t>(detection.label),
          static_cast<int32_t>(std::lround(std::sqrt(detection.box_mask.size()))),
          static_cast<int32_t>(detection.keypoints.size()),
          detection.box_mask.empty() ? nullptr : detection.box_mask.data(),
          detection.keypoints.empty() ? nullptr : &detection.keypoints[0].x};
}

template <typename T>
const T& get_element(const std::vector<T>& elements, size_t index, const char* name) {
  TORCH_CHECK_VALUE(index < elements.size(), name, " must be less than ", elements.size(), ", got ",
                    index);
  return elements[index];
}

const Detection& get_detection(const nopad_results* results, size_t image_index,
                               size_t detection_index) {
  check_not_null(results, "results");
  return get_element(get_element(results->detections, image_index, "image_index"), detection_index,
                     "detection_index");
}

}  // namespace

// These functions have C linkage, so the enclosing namespace is not part of their names.
extern "C" {

nopad_status nopad_detector_load(const char* path, const char* options, nopad_detector** detector,
                                 nopad_error* error) {
  return translate_exceptions(error, [&] {
    *check_not_null(detector, "detector") = nullptr;
    *detector = new nopad_detector{
        Detector::load(path != nullptr ? path : default_model_path(), parse_options(options))};
  });
}

nopad_status nopad_detector_from_memory(const void* bytes, size_t size, const char* options,
                                        nopad_detector** detector, nopad_error* error) {
  return translate_exceptions(error, [&] {
    *check_not_null(detector, "detector") = nullptr;
    const std::span file(static_cast<const std::byte*>(check_not_null(bytes, "bytes")), size);
    *detector = new nopad_detector{Detector::from_memory(file, parse_options(options))};
  });
}

void nopad_detector_free(nopad_detector* detector) { delete detector; }

int32_t nopad_class_count(const nopad_detector* detector) {
  return detector != nullptr ? static_cast<int32_t>(detector->detector.categories().size()) : 0;
}

const char* nopad_class_name(const nopad_detector* detector, int32_t label) {
  if (label < 0 || label >= nopad_class_count(detector)) return nullptr;
  return detector->detector.categories()[label].name.c_str();
}

double nopad_best_threshold(const nopad_detector* detector) {
  return detector != nullptr ? detector->detector.best_threshold().value_or(-1) : -1;
}

nopad_status nopad_detect(const nopad_detector* detector, const nopad_image* images,
                          size_t image_count, nopad_results** results, nopad_error* error) {
  return translate_exceptions(error, [&] {
    *check_not_null(results, "results") = nullptr;
    auto output = std::make_unique<nopad_results>();
    std::vector<PixelView> inputs;
    for (size_t i = 0; i < image_count; ++i) {
      const nopad_image& image = check_not_null(images, "images")[i];
      detection::check_range(c10::str("image ", i, ": format"), image.format, NOPAD_RGB,
                             NOPAD_BANDS);
      inputs.push_back({image.data, image.height, image.width, image.row_stride,
                        static_cast<PixelFormat>(image.format)});
      output->image_sizes.push_back({image.height, image.width});
    }
    output->detections = check_not_null(detector, "detector")->detector.detect(inputs);
    for (const std::vector<Detection>& detections : output->detections)
      output->c_detections.emplace_back().assign_range(
          std::views::transform(detections, make_c_detection));
    *results = output.release();
  });
}

nopad_status nopad_results_get(const nopad_results* results, size_t image_index,
                               const nopad_detection** detections, size_t* count,
                               nopad_error* error) {
  return translate_exceptions(error, [&] {
    *check_not_null(count, "count") = 0;
    *check_not_null(detections, "detections") = nullptr;
    const auto& c_detections =
        get_element(check_not_null(results, "results")->c_detections, image_index, "image_index");
    *detections = c_detections.data();
    *count = c_detections.size();
  });
}

nopad_status nopad_results_mask(const nopad_results* results, size_t image_index,
                                size_t detection_index, uint8_t* pixels, size_t size,
                                nopad_error* error) {
  return translate_exceptions(error, [&] {
    const Detection& detection = get_detection(results, image_index, detection_index);
    const Size image_size = results->image_sizes[image_index];
    TORCH_CHECK_VALUE(std::cmp_equal(size, image_size.pixels()), "size is ", size,
                      ", but the image has ", image_size.pixels(), " pixels");
    const MaskPatch patch = paste_mask(detection, image_size);
    std::fill_n(check_not_null(pixels, "pixels"), size, 0);
    for (int64_t y = 0; y < patch.height; ++y) {
      std::copy_n(patch.pixels.begin() + y * patch.width, patch.width,
                  pixels + (patch.y + y) * image_size.width + patch.x);
    }
  });
}

nopad_status nopad_results_field(const nopad_results* results, size_t image_index,
                                 size_t detection_index, const char* key, float* values,
                                 size_t capacity, size_t* count, nopad_error* error) {
  return translate_exceptions(error, [&] {
    *check_not_null(count, "count") = 0;
    const Detection& detection = get_detection(results, image_index, detection_index);
    const auto fields = nopad::detection::get_result_fields();
    const auto* field = std::ranges::find(fields, std::string_view(check_not_null(key, "key")),
                                          &nopad::detection::ResultField::key);
    TORCH_CHECK_VALUE(field != fields.end(), "there is no field \"", key, '"');
    const std::vector<double> field_values = field->get_values(detection);
    TORCH_CHECK_VALUE(field_values.size() <= capacity, "capacity is ", capacity,
                      ", but the field has ", field_values.size(), " values");
    std::ranges::copy(field_values, check_not_null(values, "values"));
    *count = field_values.size();
  });
}

void nopad_results_free(nopad_results* results) { delete results; }

}  // extern "C"

}  // namespace nopad::c_api
