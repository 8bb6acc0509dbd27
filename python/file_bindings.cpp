// Bindings of detection/app: images, output files, drawing and the detect command.
#include <pybind11/functional.h>

#include <nopad/detection/app/detect_runner.h>
#include <nopad/detection/app/overwrite_guard.h>

#include "bindings.h"
#include "casters.h"

namespace nopad::app {
namespace {

namespace py = pybind11;
using NoGil = py::call_guard<py::gil_scoped_release>;

/// Calls `function` with the GIL. A ValueError becomes the error, and other exceptions propagate.
template <typename Result, typename... Args>
std::expected<Result, std::string> call_python(const py::function& function, const Args&... args) {
  const py::gil_scoped_acquire gil;
  try {
    const py::object result = function(args...);
    if constexpr (std::is_void_v<Result>) {
      return {};
    } else {
      return result.cast<Result>();
    }
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_ValueError)) throw;
    const py::bytes message = py::str(error.value()).attr("encode")("utf-8", "replace");
    return std::unexpected(message);
  }
}

/// `log_progress` and `log_warning` receive bytes, because file names need not be UTF-8.
IoCallbacks make_callbacks(const py::function& decode_image, const py::function& encode_jpeg,
                           const py::function& log_progress, const py::function& log_warning,
                           const py::function& process_video) {
  return {[=](const fs::path& file) { return call_python<RawImage>(decode_image, file); },
          [=](const at::Tensor& image, const std::vector<BoxLabel>& labels) {
            const auto jpeg = call_python<std::string>(encode_jpeg, image, labels);
            TORCH_CHECK_VALUE(jpeg, jpeg.error());
            return *jpeg;
          },
          [=](const std::string& result, const std::string& diagnostic) {
            const py::gil_scoped_acquire gil;
            log_progress(py::bytes(result), py::bytes(diagnostic));
          },
          [=](const std::string& message) {
            const py::gil_scoped_acquire gil;
            log_warning(py::bytes(message));
          },
          [=](const fs::path& video, const std::optional<fs::path>& drawing) {
            return call_python<void>(process_video, video, drawing);
          }};
}

void bind_file_search(py::module_& module) {
  module.def("list_files", &list_files);
  module.def("find_images", &find_images, NoGil());
  module.def("has_common_image_extension", &has_common_image_extension);
  module.def("has_rare_image_extension", &has_rare_image_extension);
  // These two take bytes, because a path in a label file need not be a valid Python path.
  module.def("parse_portable_path",
             [](const std::string& text) { return py::bytes(parse_portable_path(text)); });
  module.def("count_common_suffix", [](const std::string& first, const std::string& second) {
    return count_common_suffix(first, second);
  });
}

void bind_images(py::module_& module) {
  module.def("check_image_size", &check_image_size);
  module.def("get_channel_page_indices", &get_channel_page_indices);
  py::class_<RawImage>(module, "RawImage").def(py::init<at::Tensor, bool, int64_t, int64_t>());
  py::class_<Uint8Image>(module, "Uint8Image")
      .def_readonly("pixels", &Uint8Image::pixels)
      .def_readonly("warnings", &Uint8Image::warnings)
      .def_readonly("estimated_white_level", &Uint8Image::estimated_white_level);
  module.def("convert_image", &convert_image, NoGil());
}

void bind_outputs(py::module_& module) {
  module.def("resolve_output_path", &resolve_output_path);
  module.def("is_standard_output", &is_standard_output);
  module.def("has_nopad_marker",
             [](const fs::path& path) { return sniff_file(path).has_nopad_marker; });
  module.def("add_nopad_marker",
             [](const std::string& jpeg) { return py::bytes(add_nopad_marker(jpeg)); });
  py::enum_<FileType>(module, "FileType")
      .value("TEXT", FileType::kText)
      .value("MODEL", FileType::kModel)
      .value("CHECKPOINT", FileType::kCheckpoint);
  py::class_<OverwriteGuard>(module, "OverwriteGuard")
      .def(py::init<std::vector<fs::path>>(), NoGil())
      .def("check", &OverwriteGuard::check);
  py::class_<OutputFile>(module, "OutputFile")
      .def(py::init<fs::path>(), NoGil())
      .def("write", &OutputFile::write, NoGil())
      .def("temp_file_descriptor", &OutputFile::temp_file_descriptor)
      .def("commit", &OutputFile::commit, NoGil())
      .def("keep_temp_file", &OutputFile::keep_temp_file)
      .def("discard", &OutputFile::discard);
}

void bind_drawing(py::module_& module) {
  module.attr("DEFAULT_THRESHOLD") = kDefaultThreshold;
  py::class_<ClassMetadata>(module, "ClassMetadata")
      .def(py::init<decltype(ClassMetadata::names), decltype(ClassMetadata::skeleton)>())
      .def_static("from_detector", &ClassMetadata::from_detector);
  py::class_<BoxLabel>(module, "BoxLabel")
      .def_readonly("font_size", &BoxLabel::font_size)
      .def_readonly("text", &BoxLabel::text)
      .def_readonly("color", &BoxLabel::color);
  module.def("draw_detections", &draw_detections, NoGil());
  module.def("position_box_labels", &position_box_labels, NoGil());
}

void bind_class_names(py::module_& module) {
  module.def("normalize_class_name", &detection::normalize_class_name);
  module.def("match_class_names", &detection::match_class_names);
  module.def("find_labels_by_name", &detection::find_labels_by_name);
  module.def("parse_class_list", &parse_class_list);
  module.def("resolve_class_names", &resolve_class_names);
  module.def("normalize_coco_id", &normalize_coco_id);
}

void bind_detect_command(py::module_& module) {
  py::class_<FlagSpec>(module, "FlagSpec")
      .def_readonly("name", &FlagSpec::name)
      .def_readonly("metavar", &FlagSpec::metavar)
      .def_readonly("help", &FlagSpec::help)
      .def_readonly("is_list", &FlagSpec::is_list)
      .def_readonly("choices", &FlagSpec::choices);
  module.def("get_detect_flags", &get_detect_flags);
  py::class_<DetectOptions>(module, "DetectOptions")
      .def(py::init())
      .def("parse_flags", &DetectOptions::parse_flags)
      .def("find_files", &DetectOptions::find_files, NoGil())
      .def("get_threshold", &DetectOptions::get_threshold)
      .def("configure_detector", &DetectOptions::configure_detector)
      .def_readonly("files", &DetectOptions::files)
      .def_readonly("class_names", &DetectOptions::class_names)
      .def_readonly("mean", &DetectOptions::mean)
      .def_readonly("std", &DetectOptions::std)
      .def_readonly("channel_order", &DetectOptions::channel_order)
      .def_readwrite("images", &DetectOptions::images)
      .def_readwrite("model_path", &DetectOptions::model_path)
      .def_readwrite("json_path", &DetectOptions::json_path)
      .def_readwrite("fold_text", &DetectOptions::fold_text)
      .def_readwrite("read_yaml_names", &DetectOptions::read_yaml_names)
      .def_readwrite("command_line", &DetectOptions::command_line)
      .def_readwrite("threshold", &DetectOptions::threshold)
      .def_readwrite("detections_per_image", &DetectOptions::detections_per_image)
      .def_readwrite("threads", &DetectOptions::threads)
      .def_readwrite("batch_pixels", &DetectOptions::batch_pixels)
      .def_readwrite("shard_index", &DetectOptions::shard_index)
      .def_readwrite("shard_count", &DetectOptions::shard_count);
  const auto add_frame = [](JsonResultWriter& writer, const fs::path& video, int64_t index,
                            double seconds, Size size, const std::vector<Detection>& detections,
                            const std::vector<std::string>& warnings) {
    writer.add_image({0, video, size, warnings, {{index, seconds}}}, detections);
  };
  py::class_<JsonResultWriter>(module, "JsonResultWriter")
      .def("add_frame", add_frame, NoGil())
      .def("add_entry", &JsonResultWriter::add_entry)
      .def("finish", &JsonResultWriter::finish, NoGil())
      .def("abort", &JsonResultWriter::abort);
  py::class_<IoCallbacks>(module, "IoCallbacks").def(py::init(&make_callbacks));
  module.def("open_outputs", &open_outputs);
  module.def("detect_files", &detect_files, NoGil());
}

}  // namespace
}  // namespace nopad::app

void nopad::bind_files(pybind11::module_& module) {
  app::bind_file_search(module);
  app::bind_images(module);
  app::bind_outputs(module);
  app::bind_drawing(module);
  app::bind_class_names(module);
  app::bind_detect_command(module);
}
