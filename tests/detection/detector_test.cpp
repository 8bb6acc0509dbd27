#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/zeros.h>

#include <fstream>
#include <future>
#include <ranges>

#include <nopad/detection/detector.h>
#include <nopad/detection/format/json.h>
#include <nopad/detection/format/model_file.h>
#include <nopad/detection/network.h>
#include <nopad/detection/stages/tiles.h>

#include "../support/errors.h"

namespace nopad {
namespace {

constexpr const char* kTinyModel = NOPAD_FIXTURES "/version_1.safetensors";

/// The tiny model has masks and keypoints, and detects boxes even in random pixels.
Detector load_tiny_detector(const DetectorOptions& options = {}) {
  return Detector::load(kTinyModel, options);
}

at::Tensor make_random_image(int64_t height, int64_t width, int64_t channels = 3) {
  return at::randint(256, {height, width, channels}, at::kByte);
}

PixelView make_view(const at::Tensor& pixels, PixelFormat format = PixelFormat::kRgb) {
  return {pixels.data_ptr<uint8_t>(), pixels.size(0), pixels.size(1), pixels.stride(0), format};
}

std::vector<float> flatten_detections(const std::vector<Detection>& detections) {
  std::vector<float> values;
  for (const Detection& detection : detections) {
    values.insert(values.end(), {detection.x1, detection.y1, detection.x2, detection.y2,
                                 detection.score, static_cast<float>(detection.label)});
    values.insert(values.end(), detection.box_mask.begin(), detection.box_mask.end());
    for (const Keypoint& point : detection.keypoints) {
      values.insert(values.end(), {point.x, point.y, point.score});
    }
  }
  return values;
}

std::vector<float> detect_unbatched(const Detector& detector, const PixelView& view) {
  return flatten_detections(detector.detect({&view, 1}).at(0));
}

std::vector<float> flatten_detections(const Detections& detections) {
  const at::Tensor points =
      at::cat({detections.keypoints.slice(2, 0, 2), detections.keypoint_scores.unsqueeze(2)}, 2);
  const at::Tensor values_per_detection =
      at::cat({detections.boxes, detections.scores.unsqueeze(1), detections.labels.unsqueeze(1),
               detections.box_masks.flatten(1), points.flatten(1)},
              1);
  return {values_per_detection.data_ptr<float>(),
          values_per_detection.data_ptr<float>() + values_per_detection.numel()};
}

class DetectorTest : public testing::Test {
  void SetUp() override { at::manual_seed(0); }
};

TEST_F(DetectorTest, DefaultModelHasPersonClassAndReturnsDetections) {
  const Detector detector = Detector::load(default_model_path(), {.score_threshold = 0});
  EXPECT_EQ(detector.categories().at(1).name, "person");
  EXPECT_FALSE(detect_unbatched(detector, make_view(make_random_image(40, 90))).empty());
}

TEST_F(DetectorTest, DetectMatchesTensorInputForEveryPixelFormat) {
  const Detector detector = load_tiny_detector({.compact_masks = true});
  const auto detect_tensor = [&](const at::Tensor& rgb) {
    return flatten_detections(detector(ImageBatch::from_list({rgb.permute({2, 0, 1})})).at(0));
  };
  const at::Tensor rgb = make_random_image(37, 53);
  const std::vector<float> expected = detect_tensor(rgb);
  ASSERT_FALSE(expected.empty());
  const at::Tensor bgr = rgb.flip(2);
  const at::Tensor gray = make_random_image(37, 53, 1);
  const at::Tensor padded_rows = at::cat({rgb, make_random_image(37, 5)}, 1);
  EXPECT_EQ(detect_unbatched(detector, {rgb.data_ptr<uint8_t>(), 37, 53}), expected);
  EXPECT_EQ(detect_unbatched(detector, make_view(padded_rows.slice(1, 0, 53))), expected);
  EXPECT_EQ(detect_unbatched(detector, make_view(bgr, PixelFormat::kBgr)), expected);
  EXPECT_NE(detect_unbatched(detector, make_view(bgr)), expected);
  EXPECT_EQ(detect_unbatched(detector, make_view(at::cat({rgb, gray}, 2), PixelFormat::kRgba)),
            expected);
  EXPECT_EQ(detect_unbatched(detector, make_view(at::cat({bgr, gray}, 2), PixelFormat::kBgra)),
            expected);
  EXPECT_EQ(detect_unbatched(detector, make_view(gray, PixelFormat::kGrey)),
            detect_tensor(gray.repeat({1, 1, 3})));
}

Detector make_detector_with_channels(int64_t channels) {
  detection::ModelFile file = detection::ModelFile::read(kTinyModel);
  at::Tensor& first_conv_weight = file.tensors.at("backbone.body.stem.0.weight");
  first_conv_weight =
      at::cat({first_conv_weight, first_conv_weight.flip(0)}, 1).narrow(1, 0, channels).clone();
  nlohmann::json config = nlohmann::json::parse(file.get_metadata("config"));
  config["transform"]["mean"] = config["transform"]["std"] = std::vector<double>(channels, 0.4);
  file.metadata["config"] = config.dump();
  return Detector(file, {.compact_masks = true});
}

TEST_F(DetectorTest, DetectSupportsOneAndFourChannelModels) {
  const auto detect_tensor = [&](const Detector& detector, const at::Tensor& pixels) {
    return flatten_detections(detector(ImageBatch::from_list({pixels.permute({2, 0, 1})})).at(0));
  };
  const at::Tensor rgba = make_random_image(37, 53, 4);
  const at::Tensor bgra = at::cat({rgba.slice(2, 0, 3).flip(2), rgba.slice(2, 3)}, 2);
  const Detector rgba_detector = make_detector_with_channels(4);
  ASSERT_FALSE(detect_tensor(rgba_detector, rgba).empty());
  EXPECT_EQ(detect_unbatched(rgba_detector, make_view(rgba, PixelFormat::kRgba)),
            detect_tensor(rgba_detector, rgba));
  EXPECT_EQ(detect_unbatched(rgba_detector, make_view(bgra, PixelFormat::kBgra)),
            detect_tensor(rgba_detector, rgba));
  EXPECT_THAT([&] { detect_unbatched(rgba_detector, make_view(make_random_image(5, 5))); },
              throws_error_with("image 0: the model takes 4 channels, but this image has 3"));

  // The luma of a pure red pixel is 0.299 times its value.
  const at::Tensor red =
      at::cat({make_random_image(37, 53, 1), at::zeros({37, 53, 2}, at::kByte)}, 2);
  const at::Tensor gray = red.slice(2, 0, 1).mul(0.299).round().to(at::kByte);
  const Detector gray_detector = make_detector_with_channels(1);
  ASSERT_FALSE(detect_tensor(gray_detector, gray).empty());
  EXPECT_EQ(detect_unbatched(gray_detector, make_view(gray, PixelFormat::kGrey)),
            detect_tensor(gray_detector, gray));
  EXPECT_EQ(detect_unbatched(gray_detector, make_view(red)), detect_tensor(gray_detector, gray));
  EXPECT_EQ(detect_unbatched(gray_detector, make_view(red.flip(2), PixelFormat::kBgr)),
            detect_tensor(gray_detector, gray));
  EXPECT_THAT([&] { detect_unbatched(make_detector_with_channels(2), make_view(red)); },
              throws_error_with("the model takes 2 channels"));
}

TEST_F(DetectorTest, DetectIsIndependentOfBatchPixelsForExtremeSizes) {
  const std::vector images = {make_random_image(1, 1), make_random_image(2, 2000),
                              make_random_image(40, 90), make_random_image(2000, 1)};
  std::vector<PixelView> views;
  std::ranges::transform(images, std::back_inserter(views),
                         [](const at::Tensor& image) { return make_view(image); });
  const Detector reference = load_tiny_detector();
  for (const int64_t batch_pixels : {1, 4000, 1 << 30}) {
    const auto results = load_tiny_detector({.batch_pixels = batch_pixels}).detect(views);
    ASSERT_EQ(results.size(), views.size());
    for (size_t i = 0; i < views.size(); ++i) {
      EXPECT_EQ(flatten_detections(results[i]), detect_unbatched(reference, views[i]));
    }
  }
  EXPECT_TRUE(reference.detect({}).empty());
  EXPECT_TRUE(reference(ImageBatch::from_list({})).empty());
}

TEST_F(DetectorTest, ConcurrentCallsMatchSequentialCalls) {
  // The default model has feature maps large enough to use the memory pool that all calls share.
  for (const Detector& detector :
       {load_tiny_detector(),
        Detector::load(default_model_path(), {.score_threshold = 0, .min_size = 64})}) {
    std::vector<at::Tensor> images;
    images.reserve(6);
    for (int i = 0; i < 6; ++i) images.push_back(make_random_image(30 + 7 * i, 70 - 5 * i));
    const auto detect_all = [&] {
      std::vector<std::vector<float>> results;
      results.reserve(images.size());
      for (const at::Tensor& image : images)
        results.push_back(detect_unbatched(detector, make_view(image)));
      return results;
    };
    std::array<std::future<decltype(detect_all())>, 4> futures;
    for (auto& future : futures) future = std::async(std::launch::async, detect_all);
    const auto expected = detect_all();
    for (auto& future : futures) EXPECT_EQ(future.get(), expected);
  }
}

TEST_F(DetectorTest, OptionsOverrideModelSettingsAndLeaveGlobalThreadCountUnchanged) {
  const at::Tensor image = make_random_image(40, 90);
  const auto detect_with_options = [&](const DetectorOptions& options) {
    return load_tiny_detector(options).detect({{make_view(image)}}).at(0);
  };
  const std::vector<Detection> baseline = detect_with_options({});
  ASSERT_GT(baseline.size(), 3);
  EXPECT_EQ(
      detect_with_options({.score_threshold = (baseline[1].score + baseline[2].score) / 2}).size(),
      2);
  EXPECT_NE(flatten_detections(detect_with_options({.nms_threshold = 0})),
            flatten_detections(baseline));
  EXPECT_NE(flatten_detections(detect_with_options({.min_size = 20})),
            flatten_detections(baseline));
  EXPECT_EQ(flatten_detections(detect_with_options({.min_size = 1000, .max_size = 45})),
            flatten_detections(detect_with_options({.min_size = 20})));
  const int threads = at::get_num_threads();
  EXPECT_EQ(flatten_detections(detect_with_options({.threads = threads + 3})),
            flatten_detections(baseline));
  EXPECT_EQ(at::get_num_threads(), threads);
}

TEST_F(DetectorTest, FromMemoryCopiesBytesAndRejectsTruncatedFiles) {
  std::ifstream stream(kTinyModel, std::ios::binary);
  std::vector<char> bytes{std::istreambuf_iterator<char>(stream), {}};
  const Detector detector = Detector::from_memory(std::as_bytes(std::span(bytes)));
  for (size_t size = 0; size < bytes.size(); size = 2 * size + 1) {
    const std::vector<char> truncated(bytes.begin(), bytes.begin() + size);
    EXPECT_THROW(Detector::from_memory(std::as_bytes(std::span(truncated))), c10::ValueError);
  }
  std::ranges::fill(bytes, 0);
  const at::Tensor image = make_random_image(40, 90);
  EXPECT_EQ(detect_unbatched(detector, make_view(image)),
            detect_unbatched(load_tiny_detector(), make_view(image)));
}

TEST_F(DetectorTest, ErrorsMentionInvalidArgument) {
  const Detector detector = load_tiny_detector();
  const std::array<uint8_t, 12> pixels{};
  const auto detect_as_second_image = [&](const PixelView& view) {
    return [&, view] { detector.detect({{{pixels.data(), 2, 2}, view}}); };
  };
  EXPECT_THAT([] { Detector::load("absent"); }, throws_error_with("absent: no such file"));
  EXPECT_THAT([] { load_tiny_detector({.threads = 0}); },
              throws_error_with("threads must be from 1"));
  EXPECT_THAT([] { load_tiny_detector({.score_threshold = NAN}); },
              throws_error_with("score_threshold"));
  EXPECT_THAT([&] { detector(ImageBatch::from_list({at::zeros({1, 8, 8})})); },
              throws_error_with("have 1 channels"));
  EXPECT_THAT(detect_as_second_image({nullptr, 2, 2}), throws_error_with("image 1: data is null"));
  EXPECT_THAT(detect_as_second_image({pixels.data(), 0, 2}), throws_error_with("image 1: height"));
  EXPECT_THAT(detect_as_second_image({pixels.data(), 2, 2, 5}),
              throws_error_with("image 1: row_stride"));
}

TEST_F(DetectorTest, MergeStitchesRotatedBoxAcrossTileBoundary) {
  const auto make_rotated_detection = [](float x, float y, float length) {
    const RotatedBox box{x, y, length, 10, 0.1F};
    const auto corners = box.corners();
    const auto [x1, x2] = std::ranges::minmax(corners | std::views::elements<0>);
    const auto [y1, y2] = std::ranges::minmax(corners | std::views::elements<1>);
    return Detection{x1, y1, x2, y2, 0.9F, 0, {}, {}, box};
  };
  // The object spans x from 20 to 420, and the second tile starts at x = 192.
  const float slope = std::tan(0.1F), secant = 1 / std::cos(0.1F);
  const auto merged = detection::merge_tile_detections(
      detection::compute_tile_rects({256, 448}, 256, false),
      {{},
       {make_rotated_detection(138, 138 * slope + 50, 236 * secant)},
       {make_rotated_detection(306 - 192, 306 * slope + 50, 228 * secant)}},
      256);
  ASSERT_EQ(merged.size(), 1);
  const RotatedBox actual = merged[0].rotated_box.value_or(RotatedBox());
  EXPECT_THAT((std::array{actual.x, actual.y, actual.width, actual.height, actual.angle}),
              testing::Pointwise(testing::FloatNear(1e-3F),
                                 {220.F, 220 * slope + 50, 400 * secant, 10.F, 0.1F}));
}

TEST_F(DetectorTest, NetworkReturnsOutputsForEachImage) {
  const char* path = NOPAD_FIXTURES "/version_3_network.safetensors";
  const Network network = Network::load(path, {.threads = 1});
  const std::vector images{at::randint(256, {3, 8, 20}, at::kByte).div(255),
                           at::randint(256, {3, 13, 6}, at::kByte).div(255)};
  const at::Tensor second_output = network(ImageBatch::from_list(images)).at(1).at(0);
  EXPECT_THAT(second_output.sizes(), testing::ElementsAre(1, 8, 13, 6));
  EXPECT_TRUE(second_output.equal(network(ImageBatch::from_list({images[1]})).at(0).at(0)));
  EXPECT_THAT([&] { Detector::load(path); }, throws_error_with("Network"));
  EXPECT_THAT([] { Network::load(kTinyModel); }, throws_error_with("Detector"));
}

}  // namespace
}  // namespace nopad
