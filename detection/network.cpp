#include <algorithm>
#include <numeric>
#include <ranges>

#include <nopad/detection/engine.h>
#include <nopad/detection/network.h>
#include <nopad/detection/pipeline.h>

namespace nopad {

using namespace detection;

namespace detection {

/// Converts a [C, H, W] feature map to the shape of an ONNX output, like einops.rearrange. The map
/// is viewed as [*channel_split_sizes, H, W], and output axis i flattens `dims_per_output_axis[i]`.
struct OutputRearrangement {
  OutputRearrangement(const nlohmann::json& json, const Shape& features)
      : channel_split_sizes(json.at("factors").get<std::vector<int64_t>>()),
        dims_per_output_axis(json.at("axes").get<std::vector<std::vector<int64_t>>>()),
        permutation(std::from_range, std::views::join(dims_per_output_axis)) {
    constexpr int64_t kMaxRank = 8;
    check_range("the output rank",
                std::max(std::ssize(channel_split_sizes), std::ssize(dims_per_output_axis)), 1,
                kMaxRank);
    check_rank("an output feature map", features, 4);
    for (const int64_t split_size : channel_split_sizes)
      check_range("an output's channel factor", split_size, 1, features.channels());
    check_equal("the product of an output's channel factors", count_elements(channel_split_sizes),
                features.channels());
    check_permutation("an output's axes", permutation, std::ssize(channel_split_sizes) + 2);
  }

  /// Returns a copy, because a view would keep the entire activation buffer allocated.
  at::Tensor operator()(const at::Tensor& features) const {
    std::vector<int64_t> split_shape = channel_split_sizes, output_shape;
    split_shape.insert(split_shape.end(), {features.size(1), features.size(2)});
    for (const auto& merged_dims : dims_per_output_axis) {
      output_shape.push_back(1);
      for (const int64_t dim : merged_dims) output_shape.back() *= split_shape[dim];
    }
    return features.view(split_shape)
        .permute(permutation)
        .to(at::kFloat, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous)
        .view(output_shape);
  }

  std::vector<int64_t> channel_split_sizes;
  std::vector<std::vector<int64_t>> dims_per_output_axis;
  std::vector<int64_t> permutation;
};

static DetectorOptions to_detector_options(const NetworkOptions& options) {
  return {.device = options.device,
          .dtype = options.dtype,
          .threads = options.threads,
          .batch_pixels = options.batch_pixels,
          .precision = options.precision};
}

void check_options(const NetworkOptions& options) { check_options(to_detector_options(options)); }

}  // namespace detection

struct Network::Model {
  Model(const ModelFile& file, const NetworkOptions& options, const nlohmann::json& config)
      : engine(file, to_detector_options(options)),
        channel_count(config.at("channels").get<int64_t>()),
        fixed_input_size(config.at("size").get<Size>()),
        program(PipelineBuilder(file, engine.options())
                    .load_program("network", {make_example_input_shape()})) {
    for (const auto& [index, shape] : std::views::enumerate(program.output_shapes()))
      rearrangements.emplace_back(config.at("outputs").at(index), shape);
  }

  /// Returns the input shape that shape inference and memory planning use.
  Shape make_example_input_shape() const {
    constexpr int64_t kDefaultDynamicAxisSize = 1024;
    check_range("channels", channel_count, 1, kMaxChannels);
    Size size = fixed_input_size;
    for (const auto axis : kSpatialAxes) {
      check_range("size", size.*axis, 0, kMaxShortSide);
      if (size.*axis == 0) size.*axis = kDefaultDynamicAxisSize;
    }
    return Shape::make_nchw(Shape::kRagged, channel_count, size);
  }

  void check_images(const ImageBatch& images) const {
    TORCH_CHECK_TYPE(images.values().is_floating_point(),
                     "images must be floats, normalized for the network, got ",
                     images.values().scalar_type());
    check_equal("the images' channel count", images.channels(), channel_count);
    for (const auto& [index, size] : std::views::enumerate(images.layout().sizes())) {
      TORCH_CHECK_VALUE(size.pixels() <= kMaxResizedPixels, "image ", index, " of size ", size,
                        " is over the limit of ", kMaxResizedPixels, " pixels");
      for (const auto axis : kSpatialAxes) {
        TORCH_CHECK_VALUE(
            fixed_input_size.*axis == 0 || size.*axis == fixed_input_size.*axis, "image ", index,
            " is ", size, ", but the ONNX file was exported for a fixed ",
            axis == &Size::height ? "height" : "width", " of ", fixed_input_size.*axis,
            ": resize the image, or export the network with dynamic axes");
      }
    }
  }

  Engine engine;
  int64_t channel_count;
  Size fixed_input_size;  // The ONNX input's height and width, or 0 for a dynamic axis.
  Program program;
  std::vector<OutputRearrangement> rearrangements;
};

Network Network::load(const std::filesystem::path& path, const NetworkOptions& options) {
  return load_model<Network>(path, options);
}

Network Network::from_memory(std::span<const std::byte> file, const NetworkOptions& options) {
  return load_model<Network>(file, options);
}

Network::Network(const ModelFile& file, const NetworkOptions& options) {
  check_options(options);
  TORCH_CHECK_VALUE(file.get_metadata("family") == "network",
                    "the file contains a detector: open it with Detector");
  const InferenceGuard guard(options);
  model_ = std::make_shared<const Model>(file, options, parse_json(file.get_metadata("config")));
}

std::vector<std::vector<at::Tensor>> Network::operator()(const ImageBatch& images) const {
  if (images.size() == 0) return {};
  const DetectorOptions& options = model_->engine.options();
  const InferenceGuard guard(options);
  model_->check_images(images);
  std::vector<std::vector<at::Tensor>> outputs(images.size());
  const auto run_sub_batch = [&](size_t first_image, size_t image_count) {
    std::vector<int64_t> image_indices(image_count);
    std::ranges::iota(image_indices, first_image);
    const ImageBatch sub_batch = images.select(image_indices);
    const std::vector<Value> features = model_->program({sub_batch.with_values(
        sub_batch.values().detach().to(options.device, options.dtype).contiguous())});
    for (const auto& [value, rearrange] : std::views::zip(features, model_->rearrangements)) {
      const std::vector<at::Tensor> per_image = value.to_image_batch().unbind();
      for (size_t i = 0; i < image_count; ++i)
        outputs[first_image + i].push_back(rearrange(per_image.at(i)));
    }
  };
  model_->engine.run_in_sub_batches(images.layout(), /*min_image_pixels=*/0, run_sub_batch);
  return outputs;
}

std::vector<std::string> Network::output_names() const {
  return {std::from_range,
          std::views::transform(model_->program.graph().outputs, &Graph::Output::name)};
}

int64_t Network::channel_count() const { return model_->channel_count; }

}  // namespace nopad
