// Position embeddings and grid anchors, which are computed for each image's size.
#include <ATen/ops/_upsample_bicubic2d_aa.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/upsample_bicubic2d.h>
#include <ATen/ops/where.h>

#include <cmath>
#include <numbers>

#include <nopad/detection/graph/operators/tokens.h>
#include <nopad/detection/graph/pointwise_call.h>
#include <nopad/nested/box_batch.h>
#include <nopad/ops/layers/resample/resample.h>
#include <nopad/ops/runtime/memory.h>
#include <nopad/ops/runtime/per_image.h>

namespace nopad::detection {
namespace {

/// Converts `values` to a [-1, column_count] tensor with the dtype and device of `reference`.
at::Tensor make_matrix_like(const at::Tensor& reference, const std::vector<double>& values,
                            int64_t column_count) {
  return copy_to_device(values, reference.device()).to(reference.dtype()).view({-1, column_count});
}

/// Outputs cat(embed(y), embed(x)) for each pixel, with `channels_per_axis` sinusoids per axis.
/// If `normalization_scale` != 0, position i is (i + position_offset) / length * that scale, and
/// sines and cosines are interleaved, as in DETR. Otherwise, positions are integers, and all sines
/// precede all cosines, as in RT-DETR.
struct SinePositionEmbedding {
  explicit SinePositionEmbedding(const Node& node)
      : channels_per_axis(node.get<int64_t>("features")),
        temperature(node.get<double>("temperature")),
        normalization_scale(node.get("scale", 0.0)),
        position_offset(node.get("first", 0.0)) {
    check_range("features", channels_per_axis, 2, kMaxChannels);
    TORCH_CHECK_VALUE(channels_per_axis % 2 == 0, "features must be even, got ", channels_per_axis);
    TORCH_CHECK_VALUE(temperature > 0, "temperature must be positive, got ", temperature);
  }

  /// Appends the [length, channels_per_axis] embeddings of one axis to `sinusoid_table`.
  void append_axis_embeddings(int64_t length, std::vector<double>& sinusoid_table) const {
    constexpr double kEpsilon = 1e-6;
    constexpr int64_t kMaxElements = 1 << 24;
    check_limit("the element count of the embedding table", length * channels_per_axis,
                kMaxElements);
    const size_t offset = sinusoid_table.size();
    sinusoid_table.resize(offset + length * channels_per_axis);
    const bool use_detr_convention = normalization_scale != 0;
    for (int64_t frequency = 0; frequency < channels_per_axis / 2; ++frequency) {
      const double divisor = std::pow(temperature, 2.0 * frequency / channels_per_axis);
      const int64_t sin_channel = use_detr_convention ? 2 * frequency : frequency;
      const int64_t cos_channel = sin_channel + (use_detr_convention ? 1 : channels_per_axis / 2);
      for (int64_t i = 0; i < length; ++i) {
        const double position =
            use_detr_convention ? (i + position_offset) / (length + kEpsilon) * normalization_scale
                                : i;
        double* row = &sinusoid_table[offset + i * channels_per_axis];
        row[sin_channel] = std::sin(position / divisor);
        row[cos_channel] = std::cos(position / divisor);
      }
    }
  }

  Value operator()(Values inputs) const {
    std::vector<double> sinusoid_table;
    std::vector<int64_t> table_indices;
    for (const auto [height, width] : inputs[0].ragged_layout().sizes()) {
      const int64_t image_table_offset = std::ssize(sinusoid_table) / channels_per_axis;
      append_axis_embeddings(height, sinusoid_table);
      append_axis_embeddings(width, sinusoid_table);
      for (int64_t pixel = 0; pixel < height * width; ++pixel) {
        table_indices.insert(table_indices.end(), {image_table_offset + pixel / width,
                                                   image_table_offset + height + pixel % width});
      }
    }
    const at::Tensor sinusoids =
        make_matrix_like(inputs[0].tensor, sinusoid_table, channels_per_axis);
    return inputs[0].with_tensor(
        gather_rows(sinusoids, table_indices).view({-1, 2 * channels_per_axis}));
  }

  static Shape infer_shape(const Node& node, Shapes inputs) {
    check_ragged("input", inputs[0]);
    return Shape::make_nchw(Shape::kRagged, 2 * SinePositionEmbedding(node).channels_per_axis,
                            inputs[0].spatial_size());
  }

  int64_t channels_per_axis;
  double temperature, normalization_scale, position_offset;
};

/// Generates one anchor per pixel, in normalized coordinates. The format "centres" outputs (x, y).
/// "boxes" outputs (x, y, size, size, is_valid), where anchors near the border are invalid, and
/// "logits" also applies the inverse sigmoid to the four coordinates.
struct GridAnchors {
  explicit GridAnchors(const Node& node)
      : output_format(node.get<std::string>("form")), anchor_size(node.get("size", 0.0)) {
    TORCH_CHECK_VALUE(
        output_format == "centres" || output_format == "boxes" || output_format == "logits",
        "form must be centres, boxes or logits, got ", output_format);
  }

  int64_t channels() const { return output_format == "centres" ? 2 : 5; }

  static void append_box(const std::array<double, 4>& box, bool use_logits,
                         std::vector<double>& anchors) {
    constexpr double kSaturatedLogit = 1e4;  // The sigmoid of this value is exactly 1.
    const double invalid_value = use_logits ? kSaturatedLogit : 0;
    const bool is_valid = std::ranges::all_of(box, [](double x) { return x > 0.01 && x < 0.99; });
    for (const double coordinate : box) {
      const double value = use_logits ? std::log(coordinate / (1 - coordinate)) : coordinate;
      anchors.push_back(is_valid ? value : invalid_value);
    }
    anchors.push_back(is_valid ? 1 : 0);
  }

  Value operator()(Values inputs) const {
    const bool has_boxes = output_format != "centres", use_logits = output_format == "logits";
    std::vector<double> anchors;
    for (const auto [height, width] : inputs[0].ragged_layout().sizes()) {
      for (int64_t y = 0; y < height; ++y) {
        for (int64_t x = 0; x < width; ++x) {
          const double center_x = (x + 0.5) / width, center_y = (y + 0.5) / height;
          if (has_boxes) {
            append_box({center_x, center_y, anchor_size, anchor_size}, use_logits, anchors);
          } else {
            anchors.insert(anchors.end(), {center_x, center_y});
          }
        }
      }
    }
    return inputs[0].with_tensor(make_matrix_like(inputs[0].tensor, anchors, channels()));
  }

  static Shape infer_shape(const Node& node, Shapes inputs) {
    check_ragged("input", inputs[0]);
    return Shape::make_nchw(Shape::kRagged, GridAnchors(node).channels(), inputs[0].spatial_size());
  }

  std::string output_format;
  double anchor_size;  // The width and height, as a fraction of the image.
};

/// Maps each channel, a coordinate in [0, 1], to `channels_per_axis` interleaved sines and cosines.
Shape infer_sine_embedding_shape(const Node& node, Shapes inputs) {
  check_ragged("input", inputs[0]);
  const int64_t channels = inputs[0].channels() * SinePositionEmbedding(node).channels_per_axis;
  return Shape::make_nchw(Shape::kRagged, channels, inputs[0].spatial_size());
}

Kernel make_sine_embedding_kernel(const Node& node) {
  const SinePositionEmbedding embedding(node);
  // The transformers library computes the divisors in float32 for any model dtype.
  const at::Tensor frequency_indices =
      at::arange(embedding.channels_per_axis, at::kFloat).div(2, "floor");
  const at::Tensor divisors =
      at::pow(embedding.temperature, frequency_indices.mul(2).div(embedding.channels_per_axis));
  return [divisors, use_float32 = node.get("in_float32", false)](Values inputs) {
    const at::Tensor& input = inputs[0].tensor;
    const at::ScalarType dtype = use_float32 ? at::kFloat : box_dtype(input.scalar_type());
    const at::Tensor radians = input.to(dtype).mul(2 * std::numbers::pi).unsqueeze(2);
    const at::Tensor angles = radians.div(copy_to_device(divisors, input.device())).flatten(1);
    const at::Tensor is_sine =
        at::arange(angles.size(1), input.options().dtype(at::kLong)).remainder(2).eq(0);
    return call_pointwise(
        [&](at::TensorList x) {
          return at::where(is_sine, x[0].sin(), x[0].cos()).to(input.dtype());
        },
        {Value(ImageBatch(angles, inputs[0].ragged_layout()))});
  };
}

/// Resizes a ViT's [1, C, H, W] position embedding bicubically to each image of the second input.
Shape infer_interpolate_pos_embed_shape(const Node& /*node*/, Shapes inputs) {
  check_constant("the position embedding", inputs[0], 4);
  check_equal("the position embedding's batch size", inputs[0].sizes[0], 1);
  check_ragged("the feature map", inputs[1]);
  return Shape::make_nchw(Shape::kRagged, inputs[0].channels(), inputs[1].spatial_size());
}

Kernel make_interpolate_pos_embed_kernel(const Node& node) {
  return [antialias = node.get("antialias", false)](Values inputs) -> Value {
    const at::Tensor& embedding = inputs[0].tensor;
    const Layout& layout = inputs[1].ragged_layout();
    // The transformers library interpolates in float32 for any model dtype.
    if (use_cuda_kernels({embedding})) {
      const ImageBatch image = from_dense(embedding);
      const Layout repeated_layout(std::vector(layout.size(), image.layout().sizes()[0]));
      const at::Tensor repeated = image.values().to(at::kFloat).repeat({layout.size(), 1});
      return Resampler::interpolation(repeated_layout, layout, "bicubic",
                                      {.antialias = antialias})(repeated)
          .to(embedding.scalar_type());
    }
    std::map<std::array<int64_t, 2>, at::Tensor> resized_by_size{
        {{embedding.size(2), embedding.size(3)}, embedding}};
    std::vector<at::Tensor> per_image;
    for (const Size& size : layout.sizes()) {
      at::Tensor& resized = resized_by_size[to_int_array(size)];
      if (!resized.defined()) {
        constexpr bool kAlignCorners = false;
        const at::Tensor source = embedding.to(at::kFloat);
        resized = antialias ? at::_upsample_bicubic2d_aa(source, to_int_array(size), kAlignCorners)
                            : at::upsample_bicubic2d(source, to_int_array(size), kAlignCorners);
        resized = resized.to(embedding.dtype());
      }
      per_image.push_back(resized[0]);
    }
    return ImageBatch::from_list(per_image);
  };
}

}  // namespace

std::vector<OpDef> define_position_embedding_operators() {
  return {{"sine_positions", 1, 1, SinePositionEmbedding::infer_shape,
           construct_kernel<SinePositionEmbedding>},
          {"cell_boxes", 1, 1, GridAnchors::infer_shape, construct_kernel<GridAnchors>},
          {"sine_embedding", 1, 1, infer_sine_embedding_shape, make_sine_embedding_kernel},
          {"resized_table", 2, 2, infer_interpolate_pos_embed_shape,
           make_interpolate_pos_embed_kernel}};
}

}  // namespace nopad::detection
