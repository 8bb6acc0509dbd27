// The extension module nopad._C. `make lint` generates nopad/_C.pyi from it, which requires every
// class to be bound before the functions that use it.
#include "bindings.h"

#include <pybind11/functional.h>
#include <pybind11/numpy.h>
#include <torch/csrc/Exceptions.h>

#include <ranges>

#include <nopad/detection/class_selection.h>
#include <nopad/detection/format/model_file.h>
#include <nopad/detection/graph/operators/activations.h>
#include <nopad/detection/graph/profile.h>
#include <nopad/detection/network.h>
#include <nopad/detection/stages/pixel_view.h>
#include <nopad/detection/stages/tiles.h>
#include <nopad/ops/layers.h>
#include <nopad/ops/layers/conv/packed_conv.h>
#include <nopad/ops/layers/norm/errors.h>
#include <nopad/ops/pipeline.h>
#include <nopad/ops/runtime/arena.h>
#include <nopad/ops/runtime/cpu_quota.h>
#include <nopad/ops/runtime/parallel.h>
#include <nopad/ops/statistics.h>

#include "casters.h"

namespace nopad {
namespace {

namespace py = pybind11;
using namespace detection;
using Path = std::filesystem::path;
using NoGil = py::call_guard<py::gil_scoped_release>;

// NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 dictates the signature
void translate_error(std::exception_ptr exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const c10::ValueError& error) {
    // A message can contain a file name that is not valid UTF-8.
    py::set_error(PyExc_ValueError, py::reinterpret_steal<py::object>(
                                        PyUnicode_DecodeFSDefault(error.what_without_backtrace())));
  } catch (const std::filesystem::filesystem_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.path1().c_str());
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(exception);
  }
}

/// An empty tag type. Its Python class holds the static methods that Python's `Batch` class calls.
template <typename Batch>
struct BatchMethods {};

template <typename Batch>
void bind_batch_methods(py::module_& module, const char* name) {
  py::class_<BatchMethods<Batch>> methods(module, name);
  methods.def_static(
      "from_list", [](const std::vector<at::Tensor>& list) { return Batch::from_list(list); },
      NoGil());
  methods.def_static("from_padded", &Batch::from_padded, NoGil());
  methods.def_static(
      "cat", [](const std::vector<Batch>& batches) { return Batch::cat(batches); }, NoGil());
  methods.def_static(
      "get", [](const Batch& batch, int64_t index) { return batch[index]; }, NoGil());
  methods.def_static("unbind", [](const Batch& batch) { return batch.unbind(); }, NoGil());
  methods.def_static(
      "select", [](const Batch& batch, c10::IntArrayRef indices) { return batch.select(indices); },
      NoGil());
  methods.def_static(
      "to_padded",
      [](const Batch& batch, double padding_value) { return batch.to_padded(padding_value); },
      NoGil());
  methods.def_static("describe", [](const Batch& batch) { return c10::str(batch); });
  // The type caster constructs a C++ `Batch`, whose constructor validates the argument.
  methods.def_static("get_validated_values", [](const Batch& batch) { return batch.values(); });
}

void bind_layout(py::module_& module) {
  const auto make_layout = [](const py::tuple& sizes) {
    return CachedLayout{sizes.cast<Layout>(), sizes};
  };
  py::class_<CachedLayout>(module, "Layout")
      .def(py::pickle([](const CachedLayout& cache) { return py::make_tuple(cache.sizes); },
                      [=](const py::tuple& state) { return make_layout(state[0]); }));
}

void bind_layers(py::module_& module) {
  py::enum_<Precision>(module, "Precision")
      .value("EXACT", Precision::kExact)
      .value("FAST", Precision::kFast)
      .value("INT8", Precision::kInt8);
  // Only tests and benchmarks use this prepacked convolution directly.
  py::class_<PackedConv>(module, "PackedConv")
      .def(py::init([](const at::Tensor& weight, const std::optional<at::Tensor>& bias, Size stride,
                       Size padding, Size dilation, int64_t groups, Precision precision) {
        return PackedConv::with_preferred_input(weight, bias, {stride, padding, dilation, groups},
                                                {precision});
      }))
      .def("__call__", [](const PackedConv& layer, const ImageBatch& input,
                          const std::optional<ImageBatch>& residual, const std::string& activation,
                          bool residual_after_activation) {
        return layer(input, {residual, parse_activation(activation), residual_after_activation});
      });
  py::class_<Arena>(module, "Arena")
      .def(py::init<int64_t>())
      .def("bind_to_current_thread", &Arena::bind_to_current_thread);
  module.def("paste_masks", &ops::paste_masks, NoGil());
  module.def("segment_sums", &ops::segment_sums, NoGil());
  module.def("segment_broadcast", &ops::segment_broadcast, NoGil());
}

/// Binds the methods that Detector and Network share. Python passes DetectorOptions to both.
template <typename Model>
py::class_<Model> bind_model(py::module_& module, const char* name, auto convert_options) {
  auto construct = [=](const ModelFile& file, const DetectorOptions& options) {
    return Model(file, convert_options(options));
  };
  const auto load = [=](const Path& path, const DetectorOptions& options) {
    return Model::load(path, convert_options(options));
  };
  const auto from_memory = [=](std::string_view bytes, const DetectorOptions& options) {
    return Model::from_memory(std::as_bytes(std::span(bytes)), convert_options(options));
  };
  return py::class_<Model>(module, name)
      .def(py::init(std::move(construct)), NoGil())
      .def_static("load", load, NoGil())
      .def_static("from_memory", from_memory, NoGil())
      .def("__call__", &Model::operator(), NoGil());
}

/// Returns a view of `array` if it is uint8 [H, W, 3] with adjacent pixels in each row. That
/// includes a crop, and the reversed channels of `frame[..., ::-1]`.
std::optional<PixelView> try_view_color_array(const py::array& array) {
  if (!py::isinstance<py::array_t<uint8_t>>(array) || array.ndim() != 3 || array.size() == 0)
    return {};
  const int64_t height = array.shape(0), width = array.shape(1), row_stride = array.strides(0);
  if (array.shape(2) != 3 || std::abs(array.strides(2)) != 1 || array.strides(1) != 3 ||
      row_stride < 3 * width)
    return {};
  const auto* red = static_cast<const uint8_t*>(array.data());
  if (array.strides(2) < 0) return PixelView{red - 2, height, width, row_stride, PixelFormat::kBgr};
  return PixelView{red, height, width, row_stride, PixelFormat::kRgb};
}

/// Returns nothing if an array must be converted first.
std::optional<std::vector<Detections>> try_detect_in_place(const Detector& detector,
                                                           const std::vector<py::array>& arrays) {
  std::vector<PixelView> views;
  for (const py::array& array : arrays) {
    const std::optional<PixelView> view = try_view_color_array(array);
    if (!view || detector.channel_count() != 3) return {};
    views.push_back(*view);
  }
  const py::gil_scoped_release release;
  return detector.detect_as_tensors(views);
}

void bind_detector(py::module_& module) {
  module.attr("FORMAT_VERSION") = kFormatVersion;
  module.def("default_model_path", &default_model_path);
  module.def("available_cpu_count", &available_cpu_count);
  module.def("default_thread_count", &default_thread_count);
  module.def("call_with_thread_count", [](std::optional<int> count, const py::function& function) {
    const ThreadCountScope scope(count);
    return function();
  });
  py::class_<ModelFile>(module, "ModelFile")
      .def(py::init(
          [](decltype(ModelFile::metadata) metadata, decltype(ModelFile::tensors) tensors) {
            return upgrade_model_file({std::move(metadata), std::move(tensors)});
          }))
      .def_static("read", py::overload_cast<const Path&>(&ModelFile::read), NoGil())
      .def_readonly("metadata", &ModelFile::metadata)
      .def_readonly("tensors", &ModelFile::tensors);
  py::class_<Category>(module, "Category")
      .def_readonly("name", &Category::name)
      .def_readonly("id", &Category::id);
  py::enum_<ChannelOrder>(module, "ChannelOrder")
      .value("RGB", ChannelOrder::kRgb)
      .value("BGR", ChannelOrder::kBgr);
  module.def("parse_channel_order", &parse_channel_order);
  py::class_<DetectorOptions>(module, "DetectorOptions")
      .def(py::init([](c10::Device device) { return DetectorOptions{.device = device}; }))
      .def_readwrite("dtype", &DetectorOptions::dtype)
      .def_readwrite("precision", &DetectorOptions::precision)
      .def_readwrite("threads", &DetectorOptions::threads)
      .def_readwrite("batch_pixels", &DetectorOptions::batch_pixels)
      .def_readwrite("compact_masks", &DetectorOptions::compact_masks)
      .def_readwrite("score_threshold", &DetectorOptions::score_threshold)
      .def_readwrite("nms_threshold", &DetectorOptions::nms_threshold)
      .def_readwrite("min_size", &DetectorOptions::min_size)
      .def_readwrite("max_size", &DetectorOptions::max_size)
      .def_readwrite("tile", &DetectorOptions::tile)
      .def_readwrite("detections_per_image", &DetectorOptions::detections_per_image)
      .def_readwrite("class_names", &DetectorOptions::class_names)
      .def_readwrite("classes", &DetectorOptions::classes)
      .def_readwrite("class_agnostic_nms", &DetectorOptions::class_agnostic_nms)
      .def_readwrite("mean", &DetectorOptions::mean)
      .def_readwrite("std", &DetectorOptions::std)
      .def_readwrite("channel_order", &DetectorOptions::channel_order);
  py::class_<Profile>(module, "Profile")
      .def(py::init<c10::Device>())
      .def("format_table", &Profile::format_table);
  py::class_<Keypoint>(module, "Keypoint")
      .def_readonly("x", &Keypoint::x)
      .def_readonly("y", &Keypoint::y)
      .def_readonly("score", &Keypoint::score);
  py::class_<Detection>(module, "Detection")
      .def_readonly("box_mask", &Detection::box_mask)
      .def_property_readonly(
          "box", [](const Detection& box) { return std::tuple(box.x1, box.y1, box.x2, box.y2); })
      .def_readonly("score", &Detection::score)
      .def_readonly("label", &Detection::label)
      .def_readonly("keypoints", &Detection::keypoints)
      .def("encode_mask", &encode_mask, NoGil());
  module.def("get_result_keys", [] {
    return get_result_fields() | std::views::transform(&ResultField::key) |
           std::ranges::to<std::vector<std::string>>();
  });
  module.def("unpack_detections", &unpack_detections, NoGil());
  module.def("compute_resized_tile_size", &compute_resized_tile_size);
  py::class_<TileRect>(module, "TileRect")
      .def_readonly("y", &TileRect::y)
      .def_readonly("x", &TileRect::x)
      .def_readonly("size", &TileRect::size);
  module.def("compute_tile_rects", &compute_tile_rects);
  module.def("merge_tile_detections", &merge_tile_detections, py::arg("rects"),
             py::arg("detections"), py::arg("tile_size"), py::arg("is_class_agnostic") = false);
  bind_model<Detector>(module, "Detector", std::identity())
      .def(
          "detect",
          [](const Detector& detector, const std::vector<at::Tensor>& images) {
            return detector.detect(images | std::views::transform(make_pixel_view) |
                                   std::ranges::to<std::vector>());
          },
          NoGil())
      .def("try_detect_in_place", &try_detect_in_place)
      .def("with_score_threshold", &Detector::with_score_threshold)
      .def("with_labels", &Detector::with_labels)
      .def("without_detection_limit", &Detector::without_detection_limit)
      .def("for_measuring_ap", &Detector::for_measuring_ap, py::arg("max_object_count") = 0)
      .def("score_threshold", &Detector::score_threshold)
      .def("detections_per_image", &Detector::detections_per_image)
      .def("best_threshold", &Detector::best_threshold)
      .def("categories", &Detector::categories, py::return_value_policy::copy)
      .def("skeleton", &Detector::skeleton)
      .def("channel_count", &Detector::channel_count)
      .def("has_background", &Detector::has_background)
      .def("scores_label_0", &Detector::scores_label_0)
      .def("white", &Detector::white)
      .def("has_rotated_boxes", &Detector::has_rotated_boxes)
      .def("has_masks", &Detector::has_masks)
      .def("keypoint_count", &Detector::keypoint_count);
  module.def("find_class_labels", &find_class_labels);
}

void bind_network(py::module_& module) {
  const auto convert_options = [](const DetectorOptions& options) {
    return NetworkOptions{options.device, options.dtype, options.threads, options.batch_pixels,
                          options.precision};
  };
  bind_model<Network>(module, "Network", convert_options)
      .def("output_names", &Network::output_names);
}

}  // namespace
}  // namespace nopad

PYBIND11_MODULE(_C, module) {  // NOLINT(bugprone-reserved-identifier)
  pybind11::register_local_exception_translator(nopad::translate_error);
  pybind11::register_local_exception<nopad::SingleValueStatisticsError>(
      module, "SingleValueStatisticsError", PyExc_ValueError);
  nopad::bind_layout(module);
  nopad::bind_batch_methods<nopad::ImageBatch>(module, "ImageBatchMethods");
  nopad::bind_batch_methods<nopad::BoxBatch>(module, "BoxBatchMethods");
  nopad::bind_batch_methods<nopad::TokenBatch>(module, "TokenBatchMethods");
  nopad::bind_layers(module);
  nopad::bind_graphs(module);
  nopad::bind_stages(module);
  nopad::bind_detector(module);
  nopad::bind_network(module);
  nopad::bind_files(module);
}
