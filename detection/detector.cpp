#include <dlfcn.h>

#include <algorithm>
#include <ranges>

#include <nopad/detection/class_selection.h>
#include <nopad/detection/detector.h>
#include <nopad/detection/engine.h>
#include <nopad/detection/pipeline.h>
#include <nopad/detection/stages/pixel_view.h>
#include <nopad/detection/stages/result_fields.h>
#include <nopad/detection/stages/tiles.h>

namespace nopad {

using namespace detection;

namespace {

std::vector<Category> parse_categories(const nlohmann::json& json, int64_t class_count) {
  std::vector<Category> categories;
  for (const nlohmann::json& entry : json) {
    Category& category = categories.emplace_back();
    entry.at("name").get_to(category.name);
    if (const nlohmann::json& id = entry.at("id"); id.is_string()) {
      category.id = id.get<std::string>();
    } else if (id.is_number_unsigned() && id.get<uint64_t>() > INT64_MAX) {
      category.id = id.dump();
    } else {
      category.id = id.get<int64_t>();
    }
  }
  TORCH_CHECK_VALUE(std::ssize(categories) == class_count, "there are ", categories.size(),
                    " entries but the model has ", class_count,
                    " classes, including any background class");
  return categories;
}

void rename_categories(std::vector<Category>& categories, std::vector<std::string> names,
                       bool has_background) {
  if (names.empty()) return;
  if (has_background && names.size() + 1 == categories.size())
    names.insert(names.begin(), "background");
  TORCH_CHECK_VALUE(names.size() == categories.size(), "the model has ", categories.size(),
                    has_background ? " classes with the background" : " classes and no background",
                    ", but ", names.size(), " names are given as class_names");
  for (auto [category, name] : std::views::zip(categories, names)) category.name = name;
}

std::vector<ops::SourceImage> view_source_images(std::span<const PixelView> views,
                                                 int64_t channel_count) {
  std::vector<ops::SourceImage> sources;
  for (const PixelView& view : views) {
    sources.push_back(with_error_context(c10::str("image ", sources.size()),
                                         [&] { return make_source_image(view, channel_count); }));
  }
  return sources;
}

}  // namespace

ChannelOrder parse_channel_order(std::string_view name) {
  TORCH_CHECK_VALUE(name == "rgb" || name == "bgr",
                    R"(channel_order must be "rgb" or "bgr", got ")", name, '"');
  return name == "bgr" ? ChannelOrder::kBgr : ChannelOrder::kRgb;
}

/// The state that all copies of a Detector share.
struct Detector::Model {
  Model(const ModelFile& file, const DetectorOptions& options)
      : engine(file, options), pipeline(Pipeline::load(file, engine.options())) {
    const Pipeline::Traits& traits = pipeline->traits();
    const auto read_metadata = [&](const char* key, const auto& read) {
      with_error_context(key, [&] { read(parse_json(file.get_metadata(key))); });
    };
    read_metadata("categories", [&](const nlohmann::json& json) {
      categories = parse_categories(json, traits.class_count);
    });
    if (file.metadata.contains("skeleton")) {
      read_metadata("skeleton", [&](const nlohmann::json& json) {
        for (const int64_t index : std::views::join(json.get_to(skeleton)))
          check_range("a keypoint index", index, 0, traits.keypoint_count - 1);
      });
    }
    if (file.metadata.contains("best_threshold")) {
      read_metadata("best_threshold", [&](const nlohmann::json& json) {
        check_range("the score threshold", best_threshold.emplace(json.get<double>()), 0, 1);
      });
    }
    rename_categories(categories, options.class_names, traits.has_background);
    // For backward compatibility, files of format version 3 merge tiles separately for each class.
    merges_tiles_across_classes = options.class_agnostic_nms.value_or(
        config().selection.is_class_agnostic && file.get_metadata("format_version") != "3");
  }

  const Config& config() const { return pipeline->config(); }

  std::vector<Detections> run_pipeline(c10::ArrayRef<ops::SourceImage> images,
                                       const Layout& resized_sizes,
                                       const Pipeline::Request& request) const {
    const auto options = at::dtype(engine.options().dtype).device(engine.options().device);
    return (*pipeline)(plan_source_images(images, resized_sizes, config().transform, options),
                       request);
  }

  /// Implements `without_detection_limit` for R-CNNs: reruns `image` with more proposals until it
  /// has kProposalsPerObject for each object. The rerun is unbatched, so it is batch-invariant.
  void rerun_with_more_proposals(const ops::SourceImage& image, Size resized_size,
                                 Pipeline::Request request, Detections& detections) const {
    constexpr int64_t kProposalsPerObject = 10, kGrowthFactor = 4, kMaxProposals = kMaxBoxes / 4;
    const std::optional<double> min_score = request.overrides.always_keep_score;
    if (!min_score || pipeline->traits().proposal_count == 0) return;
    for (int64_t previous_count = 0;;) {
      const auto object_count = detections.scores.ge(*min_score).sum().item<int64_t>();
      const int64_t proposal_count =
          request.proposal_multiplier * pipeline->traits().proposal_count;
      if (object_count <= previous_count || kProposalsPerObject * object_count <= proposal_count ||
          kGrowthFactor * proposal_count > kMaxProposals)
        return;
      previous_count = object_count;
      request.proposal_multiplier *= kGrowthFactor;
      detections = run_pipeline(image, Layout({resized_size}), request).at(0);
    }
  }

  std::vector<Detections> detect(c10::ArrayRef<ops::SourceImage> images,
                                 const Layout& resized_sizes,
                                 const Pipeline::Request& request) const {
    std::vector<Detections> detections(images.size());
    const auto run_sub_batch = [&](size_t first, size_t count) {
      const Layout sizes(c10::ArrayRef(resized_sizes.sizes()).slice(first, count).vec());
      std::ranges::move(run_pipeline(images.slice(first, count), sizes, request),
                        &detections[first]);
      for (size_t i = first; i < first + count; ++i)
        rerun_with_more_proposals(images[i], resized_sizes.sizes()[i], request, detections[i]);
    };
    engine.run_in_sub_batches(compute_padded_layout(resized_sizes, config().transform),
                              pipeline->traits().head_memory_in_pixels, run_sub_batch);
    return detections;
  }

  /// Returns CPU tensors with box-relative masks, as `unpack_detections` requires.
  std::vector<Detections> detect_to_host(c10::ArrayRef<ops::SourceImage> images,
                                         const Layout& resized_sizes,
                                         const SelectionOverrides& overrides) const {
    return detect(images, resized_sizes,
                  {overrides, /*compact_masks=*/true, c10::kCPU, /*returns_mask_logits=*/true});
  }

  TiledDetections detect_tiled(c10::ArrayRef<ops::SourceImage> images,
                               const SelectionOverrides& overrides) const {
    // The model's detections_per_image applies per tile. Only the option limits the merged result.
    const int64_t limit = overrides.always_keep_score
                              ? INT64_MAX
                              : engine.options().detections_per_image.value_or(INT64_MAX);
    const auto detect_crops = [&](c10::ArrayRef<ops::SourceImage> crops,
                                  const Layout& resized_sizes) {
      return detect_to_host(crops, resized_sizes, overrides);
    };
    return detect_in_tiles(images, config().transform, detect_crops, limit,
                           merges_tiles_across_classes);
  }

  std::vector<Detections> detect_as_tensors(c10::ArrayRef<ops::SourceImage> images,
                                            const SelectionOverrides& overrides) const {
    const DetectorOptions& options = engine.options();
    const Layout layout = get_source_layout(images);
    if (config().transform.tile_size > 0) {
      return detect_tiled(images, overrides)
          .to_tensors(layout, options.device, options.compact_masks.value_or(true));
    }
    return detect(images, compute_resized_layout(layout, config().transform),
                  {overrides, options.compact_masks.value_or(false), options.device});
  }

  Engine engine;
  std::unique_ptr<const Pipeline> pipeline;
  std::vector<Category> categories;
  std::vector<std::array<int64_t, 2>> skeleton;
  std::optional<double> best_threshold;
  bool merges_tiles_across_classes;
};

Detector Detector::load(const std::filesystem::path& path, const DetectorOptions& options) {
  return load_model<Detector>(path, options);
}

Detector Detector::from_memory(std::span<const std::byte> bytes, const DetectorOptions& options) {
  return load_model<Detector>(bytes, options);
}

Detector::Detector(const ModelFile& file, const DetectorOptions& options) {
  check_options(options);
  const InferenceGuard guard(options);
  model_ = std::make_shared<const Model>(file, options);
  overrides_ = std::make_shared<const SelectionOverrides>();
  if (!options.classes.empty())
    overrides_ = with_labels(find_class_labels(options.classes, *this, fold_ascii_case)).overrides_;
}

std::vector<Detections> Detector::operator()(const ImageBatch& images) const {
  if (images.size() == 0) return {};
  const DetectorOptions& options = model_->engine.options();
  const InferenceGuard guard(options);
  const TransformConfig& transform = model_->config().transform;
  return model_->detect_as_tensors(
      make_source_images(images.to(options.device), transform, options.dtype), *overrides_);
}

std::vector<Detections> Detector::detect_as_tensors(std::span<const PixelView> images) const {
  if (images.empty()) return {};
  const DetectorOptions& options = model_->engine.options();
  const InferenceGuard guard(options);
  std::vector<ops::SourceImage> sources = view_source_images(images, channel_count());
  if (model_->config().transform.tile_size > 0) {
    // A GPU would otherwise get a separate upload of each tile.
    for (ops::SourceImage& source : sources) source.pixels = source.pixels.to(options.device);
  }
  return model_->detect_as_tensors(sources, *overrides_);
}

std::vector<std::vector<Detection>> Detector::detect(std::span<const PixelView> images) const {
  const InferenceGuard guard(model_->engine.options());
  const std::vector<ops::SourceImage> sources = view_source_images(images, channel_count());
  const TransformConfig& transform = model_->config().transform;
  if (transform.tile_size > 0) return model_->detect_tiled(sources, *overrides_).per_image;
  const Layout resized_sizes = compute_resized_layout(get_source_layout(sources), transform);
  std::vector<std::vector<Detection>> results;
  for (Detections& tensors : model_->detect_to_host(sources, resized_sizes, *overrides_))
    results.push_back(unpack_detections(std::exchange(tensors, {})));
  return results;
}

Detector Detector::with_overrides(SelectionOverrides overrides) const {
  Detector copy = *this;
  copy.overrides_ = std::make_shared<const SelectionOverrides>(std::move(overrides));
  return copy;
}

Detector Detector::with_score_threshold(double score_threshold) const {
  check_range("score_threshold", score_threshold, 0, 1);
  SelectionOverrides overrides = *overrides_;
  overrides.score_threshold = score_threshold;
  return with_overrides(std::move(overrides));
}

Detector Detector::with_labels(std::vector<int64_t> labels) const {
  const int64_t min_label = scores_label_0() ? 0 : 1, max_label = std::ssize(categories()) - 1;
  for (const int64_t label : labels) check_range("a label in classes", label, min_label, max_label);
  std::ranges::sort(labels);
  labels.erase(std::ranges::unique(labels).begin(), labels.end());
  SelectionOverrides overrides = *overrides_;
  overrides.labels = std::move(labels);
  return with_overrides(std::move(overrides));
}

Detector Detector::without_detection_limit(double min_score) const {
  check_range("min_score", min_score, 0, 1);
  SelectionOverrides overrides = *overrides_;
  overrides.always_keep_score = min_score;
  return with_overrides(std::move(overrides));
}

Detector Detector::for_measuring_ap(int64_t max_object_count) const {
  const DetectorOptions& options = model_->engine.options();
  const SelectionOverrides& evaluation_overrides = model_->pipeline->traits().evaluation_overrides;
  SelectionOverrides overrides = *overrides_;
  if (!overrides.score_threshold && !options.score_threshold)
    overrides.score_threshold = evaluation_overrides.score_threshold;
  if (!options.nms_threshold) overrides.nms_threshold = evaluation_overrides.nms_threshold;
  if (const auto limit = evaluation_overrides.detections_per_image;
      limit && !options.detections_per_image) {
    overrides.detections_per_image =
        max_object_count <= *limit
            ? *limit
            : std::max(detections_per_image(), std::min(max_object_count, kMaxBoxes));
  }
  overrides.is_multi_label = evaluation_overrides.is_multi_label;
  return with_overrides(std::move(overrides));
}

double Detector::score_threshold() const {
  return overrides_->score_threshold.value_or(model_->config().selection.score_threshold);
}

int64_t Detector::detections_per_image() const {
  return overrides_->detections_per_image.value_or(model_->config().selection.detections_per_image);
}

std::optional<double> Detector::best_threshold() const { return model_->best_threshold; }

const std::vector<Category>& Detector::categories() const { return model_->categories; }

int64_t Detector::channel_count() const { return std::ssize(model_->config().transform.mean); }

bool Detector::has_background() const { return model_->pipeline->traits().has_background; }

bool Detector::scores_label_0() const { return model_->pipeline->traits().can_predict_label_0; }

std::optional<double> Detector::white() const { return model_->config().transform.white_level; }

bool Detector::has_masks() const { return model_->pipeline->traits().has_masks; }

bool Detector::has_rotated_boxes() const { return model_->pipeline->traits().has_rotated_boxes; }

int64_t Detector::keypoint_count() const { return model_->pipeline->traits().keypoint_count; }

const std::vector<std::array<int64_t, 2>>& Detector::skeleton() const { return model_->skeleton; }

std::filesystem::path default_model_path() {
  static const char symbol_in_library = 0;
  Dl_info library{};
  TORCH_CHECK(dladdr(&symbol_in_library, &library) != 0, "cannot find the path of libnopad");
  return std::filesystem::path(library.dli_fname)
      .replace_filename("nopad-person.safetensors")
      .lexically_normal();
}

}  // namespace nopad
