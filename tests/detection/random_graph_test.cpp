// Runs random graphs through the executor. The environment variable NOPAD_TEST_SEEDS sets their
// number.
#include "../support/random_graph.h"

#include <ATen/Context.h>
#include <ATen/ops/rand.h>
#include <c10/util/env.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <future>
#include <latch>

#include <nopad/detection/graph/program.h>
#include <nopad/ops/layers/preprocess/resized_rows.h>
#include <nopad/ops/runtime/arena.h>
#include <nopad/ops/runtime/parallel.h>

#include "../support/comparisons.h"

namespace nopad::detection {
namespace {

constexpr std::array kPrecisionNames{"exact", "fast", "int8"};
/// Values of NOPAD_BAND_ROWS. The empty one selects the cost model.
constexpr std::array kBandRowSettings{"", "0", "1", "3", "8"};

int read_seed_count() { return std::stoi(c10::utils::get_env("NOPAD_TEST_SEEDS").value_or("4")); }

testing::AssertionResult are_bitwise_equal(Values actual, Values expected) {
  if (actual.size() != expected.size())
    return testing::AssertionFailure() << actual.size() << " outputs, expected " << expected.size();
  for (size_t i = 0; i < actual.size(); ++i) {
    const ImageBatch first = actual[i].to_image_batch(), second = expected[i].to_image_batch();
    if (first.layout() != second.layout() || first.channels() != second.channels())
      return testing::AssertionFailure() << "output " << i << " is " << first << ", not " << second;
    const at::Tensor first_bits = first.values().view(at::kInt),
                     second_bits = second.values().view(at::kInt);
    if (first_bits.equal(second_bits)) continue;
    const at::Tensor pixels = first_bits.ne(second_bits).any(1).nonzero();
    return testing::AssertionFailure()
           << "output " << i << ", " << first << ", differs in " << pixels.size(0)
           << " pixels, from pixel " << pixels[0].item<int64_t>() << " on, by up to "
           << first.values().sub(second.values()).abs().max().item<float>();
  }
  return testing::AssertionSuccess();
}

/// The parameter is the seed.
class RandomGraphTest : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    // In this mode, at::empty fills bytes with 0xff. So the executor's buffers and scratch memory
    // start as NaN, and never have the correct values of an earlier call.
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/true);
    at::manual_seed(GetParam());
    const int64_t seed = GetParam();
    input_ = make_random_features(
        Layout({{26 + seed % 7, 5 + seed % 5}, {1, 9}, {13, 1}, {1, 1}, {4 + seed % 3, 6}}), 3);
    reference_ = make_random_graph(GetParam(), input_);
  }

  void TearDown() override {
    at::globalContext().setDeterministicAlgorithms(false, /*warn_only=*/false);
    if (HasFailure()) std::cout << reference_.graph();
  }

  Program load_program(const char* precision, const char* band_rows,
                       std::optional<int64_t> max_image_pixels = {}) const {
    const std::string previous = c10::utils::get_env("NOPAD_BAND_ROWS").value_or("");
    setenv("NOPAD_BAND_ROWS", band_rows, /*replace=*/1);
    Program program = Program::for_inference(
        reference_.graph(), {Shape::make_nchw(Shape::kRagged, 3, {64, 48})}, reference_.weights(),
        at::kFloat, precision_named(precision), max_image_pixels);
    setenv("NOPAD_BAND_ROWS", previous.c_str(), /*replace=*/1);
    return program;
  }

  static std::vector<Value> run_program(const Program& program, const ImageBatch& input,
                                        int thread_count) {
    const ThreadCountScope scope(thread_count);
    EXPECT_EQ(get_thread_count(), thread_count);
    return program({input});
  }

  void expect_close_to_reference(Values outputs, Precision precision) const {
    // These are ConvPrecisionTest's bounds for one layer. Independent errors add in quadrature.
    constexpr std::array kMaxLayerErrors{3e-6, 2.8e-3, 1.5e-2};
    const double max_error =
        kMaxLayerErrors.at(std::to_underlying(precision)) * std::sqrt(reference_.conv_count());
    ASSERT_EQ(outputs.size(), reference_.outputs().size());
    for (const auto& [output, expected] : std::views::zip(outputs, reference_.outputs())) {
      const ImageBatch batch = output.to_image_batch();
      ASSERT_EQ(batch.size(), input_.size());
      for (const auto& [index, image] : std::views::enumerate(expected.images))
        ASSERT_EQ(batch[index].sizes(), image.sizes().slice(1)) << "node " << expected.id;
      EXPECT_LT(compute_relative_error(batch.values(), expected.pack_values()), max_error)
          << "node " << expected.id;
    }
  }

  ImageBatch input_ = ImageBatch::from_list({});
  ReferenceGraph reference_;
};

TEST_P(RandomGraphTest, MatchesReferenceAndIsBitwiseInvariantToScheduleAndBatch) {
  for (const char* precision : kPrecisionNames) {
    SCOPED_TRACE(precision);
    const std::vector<Value> expected = run_program(load_program(precision, "0"), input_, 1);
    expect_close_to_reference(expected, precision_named(precision));
    for (const auto& [setting_index, band_rows] : std::views::enumerate(kBandRowSettings)) {
      SCOPED_TRACE(c10::str("NOPAD_BAND_ROWS=", band_rows));
      const Program program = load_program(precision, band_rows);
      for (const int thread_count : {1, 2, 3, 7}) {
        EXPECT_TRUE(are_bitwise_equal(run_program(program, input_, thread_count), expected))
            << thread_count << " threads";
      }
      // Over all settings, each image runs alone, and in a batch with other neighbors.
      const int64_t image = (setting_index + GetParam()) % input_.size();
      for (const std::vector<int64_t>& indices :
           {std::vector{image}, {(image + 3) % input_.size(), image, image}}) {
        std::vector<Value> selected;
        selected.reserve(expected.size());
        for (const Value& output : expected)
          selected.emplace_back(output.to_image_batch().select(indices));
        EXPECT_TRUE(are_bitwise_equal(run_program(program, input_.select(indices), 2), selected))
            << "images " << c10::IntArrayRef(indices);
      }
    }
  }
}

TEST_P(RandomGraphTest, FusedPreprocessingMatchesSeparatePreprocessing) {
  const auto make_image = [&](int64_t height, int64_t width, bool reverse_channels) {
    const at::Tensor pixels = at::rand({height, width, 3}).permute({2, 0, 1});
    return ops::SourceImage{GetParam() % 2 == 0 ? pixels.mul(255).to(at::kByte) : pixels,
                            reverse_channels};
  };
  const ResizeJob job{
      .images = {make_image(41, 13, false), make_image(1, 3, true), make_image(6, 5, true)},
      .resized = Layout({{15, 5}, {3, 7}, {6, 5}}),
      .padded = Layout({{22, 6}, {3, 7}, {9, 5}}),
      .mean = {0.4, 0.5, 0.6},
      .std = {0.2, 0.3, 0.25},
      .letterbox =
          GetParam() / 2 % 2 == 0 ? ops::LetterboxOptions{true, 0.45} : ops::LetterboxOptions()};
  const std::vector<Value> expected =
      run_program(load_program("exact", "0"), run_resize_job(job, at::kFloat), 1);
  for (const char* band_rows : kBandRowSettings) {
    const Program program = load_program("exact", band_rows, /*max_image_pixels=*/1 << 20);
    for (const int thread_count : {1, 3}) {
      const ThreadCountScope scope(thread_count);
      EXPECT_TRUE(are_bitwise_equal(program.run_on_images(job), expected))
          << "NOPAD_BAND_ROWS=" << band_rows << ", " << thread_count << " threads";
    }
  }
}

TEST_P(RandomGraphTest, ConcurrentCallsWithChangingSizesMatchSequentialCalls) {
  constexpr int kLayoutCount = 19, kCallerCount = 3;  // An Executor caches 16 plans.
  const char* precision = kPrecisionNames[GetParam() % kPrecisionNames.size()];
  const Program sequential_program = load_program(precision, "0");
  std::vector<ImageBatch> inputs;
  std::vector<std::vector<Value>> expected;
  for (int i = 0; i < kLayoutCount; ++i) {
    inputs.push_back(make_random_features(Layout({{1 + i, 1 + i % 4}, {1 + i % 3, 2}}), 3));
    expected.push_back(run_program(sequential_program, inputs.back(), 1));
  }
  const Program program = load_program(precision, GetParam() % 2 == 0 ? "3" : "");
  const Arena arena(int64_t{1} << 28);  // As in a Detector, calls reuse each other's memory.
  std::latch start(kCallerCount);
  const auto call_with_all_inputs = [&](int caller) {
    start.arrive_and_wait();
    for (int step = 0; step < kLayoutCount; ++step) {
      // The first two callers share plans, and the last one evicts them.
      const int index = caller < 2 ? step : kLayoutCount - 1 - step;
      const Arena::Scope scope(arena);
      const std::vector<Value> outputs = run_program(program, inputs[index], caller < 2 ? 2 : 3);
      EXPECT_TRUE(are_bitwise_equal(outputs, expected[index])) << inputs[index];
    }
  };
  std::array<std::future<void>, kCallerCount> callers;
  for (auto [caller, future] : std::views::enumerate(callers))
    future = std::async(std::launch::async, call_with_all_inputs, caller);
  for (std::future<void>& future : callers) future.get();
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomGraphTest, testing::Range(0, read_seed_count()));

}  // namespace
}  // namespace nopad::detection
