// Binds the C++ stages (preprocessing, sampling, losses, NMS) that Python models call.
#include <ranges>

#include <nopad/detection/dense/losses.h>
#include <nopad/detection/dense/postprocess.h>
#include <nopad/detection/query/postprocess.h>
#include <nopad/detection/rcnn/mask_keypoint_heads.h>
#include <nopad/detection/rcnn/rpn_loss.h>
#include <nopad/detection/stages/tiles.h>
#include <nopad/detection/yolo/losses.h>

#include "bindings.h"
#include "casters.h"

namespace nopad {
namespace {

namespace py = pybind11;
using namespace detection;
using NoGil = py::call_guard<py::gil_scoped_release>;

/// Calls the model's `forward` for one tile at a time, so that memory is independent of image size.
std::vector<Detections> run_model_on_tiles(const ImageBatch& images, const Config& config,
                                           at::ScalarType dtype, bool compact_masks,
                                           const py::function& forward) {
  const at::TensorOptions options = images.values().options().dtype(dtype);
  const auto detect_crops = [&](c10::ArrayRef<ops::SourceImage> crops, const Layout& resized) {
    std::vector<Detections> results;
    for (const auto& [crop, size] : std::views::zip(crops, resized.sizes())) {
      const PreparedImages input =
          prepare_source_images(crop, Layout({size}), config.transform, options);
      const auto detections = forward(input).cast<DetectionBatch>();
      results.push_back(finalize_detections(detections, input, /*compact_masks=*/true)[0]);
    }
    return results;
  };
  return detect_in_tiles(make_source_images(images, config.transform, dtype), config.transform,
                         detect_crops)
      .to_tensors(images.layout(), options.device(), compact_masks);
}

void bind_shared_stages(py::module_& module) {
  py::class_<Config>(module, "Config")
      .def(py::init(&Config::from_json))
      .def_readonly("requires_fixed_size", &Config::requires_fixed_size);
  module.def("compute_default_max_size", &compute_default_max_size);
  module.attr("MAX_BOXES") = kMaxBoxes;
  module.attr("MAX_RESIZED_PIXELS") = kMaxResizedPixels;
  module.def("compute_resized_size", &compute_resized_size, py::arg("size"), py::arg("min_size"),
             py::arg("max_size"), py::arg("multiple") = 1);
  py::class_<PreparedImages>(module, "PreparedImages")
      .def(py::init(&prepare_images), NoGil())
      .def_property_readonly("pixels",
                             [](const PreparedImages& images) { return images.pixels.value(); })
      .def_readonly("resized", &PreparedImages::resized);
  py::class_<Targets>(module, "Targets")
      .def(py::init(&prepare_targets), NoGil())
      .def_readonly("boxes", &Targets::boxes)
      .def_readonly("labels", &Targets::labels)
      .def_readonly("max_label", &Targets::max_label)
      .def_readonly("keypoints", &Targets::keypoints);
  py::class_<DetectionBatch>(module, "DetectionBatch")
      .def_property_readonly("boxes", &DetectionBatch::box_batch)
      // `split` rescales to the original images, and returns one result for each.
      .def("split", &finalize_detections, NoGil());
  module.def("detect_in_tiles", &run_model_on_tiles);
}

void bind_rcnn(py::module_& module) {
  py::class_<RcnnConfig::Pooler>(module, "Pooler").doc() = "The arguments of a head's ROI align.";
  py::class_<RcnnConfig, Config>(module, "RcnnConfig")
      .def(py::init(&RcnnConfig::from_json))
      .def_readonly("box_pooler", &RcnnConfig::box_pooler)
      .def_readonly("mask_pooler", &RcnnConfig::mask_pooler)
      .def_readonly("keypoint_pooler", &RcnnConfig::keypoint_pooler);
  py::class_<ConvWeights>(module, "ConvWeights").doc() = "One layer of a standard RPN head.";
  module.def("match_standard_rpn_head", &match_standard_rpn_head);
  py::class_<RpnOutput>(module, "RpnOutput")
      .def(py::init(&gather_rpn_output), NoGil())
      .def_readonly("anchors", &RpnOutput::anchors)
      .def_readonly("logits", &RpnOutput::logits)
      .def_readonly("deltas", &RpnOutput::deltas);
  py::class_<AnchorSample>(module, "AnchorSample").def(py::init(&sample_anchors), NoGil());
  py::class_<AnchorPredictions>(module, "AnchorPredictions")
      .def_static("gather", &gather_predictions, NoGil())
      .def_static("recompute", &recompute_predictions, NoGil());
  py::class_<ProposalSample>(module, "ProposalSample")
      .def(py::init(&sample_proposals), NoGil())
      .def_readonly("boxes", &ProposalSample::boxes)
      .def_readonly("labels", &ProposalSample::labels)
      .def_readonly("positives", &ProposalSample::positive_indices)
      .def_readonly("matches", &ProposalSample::matched_gt_indices)
      .def_readonly("positive_boxes", &ProposalSample::positive_boxes);
  module.def("select_detections", &select_detections, NoGil());
  module.def("add_masks", &add_masks, NoGil());
  module.def("add_keypoints", &add_keypoints, NoGil());
  module.def("select_proposals", &select_proposals, NoGil());
  module.def("compute_rpn_losses", &compute_rpn_losses, NoGil());
  module.def("pool_boxes", &pool_boxes, NoGil());
  module.def("compute_box_losses", &compute_box_losses, NoGil());
  module.def("compute_mask_loss", &compute_mask_loss, NoGil());
  module.def("compute_keypoint_loss", &compute_keypoint_loss, NoGil());
}

void bind_dense(py::module_& module) {
  py::class_<DenseConfig, Config>(module, "DenseConfig").def(py::init(&DenseConfig::from_json));
  py::class_<DenseOutput>(module, "DenseOutput")
      .def(py::init(&gather_dense_output), NoGil())
      .def_property_readonly("anchors",
                             [](const DenseOutput& output) { return output.anchors.boxes; })
      .def_property_readonly(
          "level_offsets", [](const DenseOutput& output) { return output.anchors.level_offsets; });
  module.def("select_dense_detections", &select_dense_detections, NoGil());
  module.def("compute_dense_losses", &compute_dense_losses, NoGil());
}

void bind_query(py::module_& module) {
  py::class_<QueryConfig, Config>(module, "QueryConfig").def(py::init(&QueryConfig::from_json));
  module.def("select_query_detections", &select_query_detections, NoGil());
}

/// Returns boxes in the coordinates of the resized images, as for the other architectures.
DetectionBatch postprocess_yolo_output(const YoloOutput& output, const PreparedImages& images,
                                       const YoloConfig& config) {
  const int64_t class_count = output.class_logits.at(0).channels() / config.anchors_per_cell();
  DetectionBatch result =
      make_yolo_detections(select_yolo_detections(output, config), images, config, class_count);
  result.boxes = result.boxes.mul(compute_scale_factors(result.offsets, images.original,
                                                        images.resized, result.boxes.device()));
  return result;
}

void bind_yolo(py::module_& module) {
  using Levels = std::vector<ImageBatch>;
  py::class_<YoloConfig, Config>(module, "YoloConfig").def(py::init(&YoloConfig::from_json));
  py::class_<YoloOutput>(module, "YoloOutput").def(py::init<Levels, Levels, Levels, Levels>());
  module.def("postprocess_yolo_output", &postprocess_yolo_output, NoGil());
  module.def("compute_yolo_losses", &compute_yolo_losses, NoGil());
  // The ONNX importer uses these to verify that nopad decodes boxes as the ONNX graph does.
  py::class_<Candidates>(module, "Candidates")
      .def_readonly("boxes", &Candidates::boxes)
      .def_readonly("labels", &Candidates::labels)
      .def_readonly("scores", &Candidates::scores)
      // "extras" are the mask coefficients or the keypoints of each box.
      .def_readonly("extras", &Candidates::auxiliary_values);
  module.def("select_yolo_detections", &select_yolo_detections);
}

}  // namespace

void bind_stages(py::module_& module) {
  bind_shared_stages(module);
  bind_rcnn(module);
  bind_dense(module);
  bind_query(module);
  bind_yolo(module);
}

}  // namespace nopad
