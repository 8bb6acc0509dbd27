// Runs random graphs and a detector through the executor's GPU path, in the host runner.
#include <ATen/Context.h>
#include <ATen/ops/rand.h>
#include <gtest/gtest.h>

#include <nopad/detection/detector.h>
#include <nopad/detection/graph/program.h>

#include "../support/comparisons.h"
#include "../support/random_graph.h"
#include "runner.h"

namespace nopad::detection {
namespace {

/// The parameter is the seed.
class GpuExecutorTest : public testing::TestWithParam<int> {};

TEST_P(GpuExecutorTest, RandomGraphMatchesReferenceInEachPrecision) {
  at::manual_seed(GetParam());
  const ImageBatch input(at::rand({77, 3}), Layout({{11, 5}, {1, 9}, {13, 1}}));
  const ReferenceGraph reference = make_random_graph(GetParam(), input);
  // In fast precision, a layer rounds its weights and its output to bfloat16.
  for (const auto& [precision, max_layer_error] :
       {std::pair(Precision::kExact, 3e-6), std::pair(Precision::kFast, 4e-3)}) {
    const Program program =
        Program::for_inference(reference.graph(), {Shape::make_nchw(Shape::kRagged, 3, {64, 48})},
                               reference.weights(), at::kFloat, precision);
    const std::vector<Value> outputs = program({input});
    ASSERT_EQ(outputs.size(), reference.outputs().size());
    for (const auto& [output, expected] : std::views::zip(outputs, reference.outputs())) {
      EXPECT_EQ(output.tensor.scalar_type(), at::kFloat);
      EXPECT_LT(compute_relative_error(output.to_image_batch().values(), expected.pack_values()),
                max_layer_error * std::sqrt(reference.conv_count()))
          << "node " << expected.id;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, GpuExecutorTest, testing::Range(0, 4));

/// Exits with 0 if fast precision is close to exact precision under `options`. Each process checks
/// a kernel only once, so this needs its own.
[[noreturn]] void exit_with_fast_precision_check(const host::RunnerOptions& options) {
  host::runner_options() = options;
  at::manual_seed(0);
  const ImageBatch image(at::rand({120, 3}), Layout({{2, 60}}));
  const auto compute_max_score = [&](Precision precision) {
    const DetectorOptions settings{.score_threshold = 0, .max_size = 64, .precision = precision};
    return Detector::load(default_model_path(), settings)(image)[0].scores.max().item<float>();
  };
  const float difference =
      compute_max_score(Precision::kFast) - compute_max_score(Precision::kExact);
  std::_Exit(std::abs(difference) < 0.02 ? 0 : 1);
}

TEST(GpuFallbackDeathTest, WrongKernelIsReportedAndReplacedByCudnn) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(exit_with_fast_precision_check({.matrix_address_mask = 128}),
              testing::ExitedWithCode(0), "kernel for convolution in bfloat16 gives wrong results");
}

TEST(GpuFallbackDeathTest, GpuBeforeAmpereUsesCudnnWithoutWarning) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(exit_with_fast_precision_check({.matrix_address_mask = 128, .ptx_version = 75}),
              testing::ExitedWithCode(0), "^$");
}

}  // namespace
}  // namespace nopad::detection
