#include <ATen/ops/empty.h>
#include <malloc.h>

#include <cmath>

#include <nopad/detection/engine.h>
#include <nopad/detection/graph/profile.h>
#include <nopad/detection/stages/config.h>
#include <nopad/detection/stages/finite_checks.h>
#include <nopad/detection/stages/sub_batches.h>

namespace nopad::detection {
namespace {

/// The limit on the activation memory that an engine keeps between calls.
constexpr int64_t kMaxArenaBytes = int64_t{1} << 30;

/// The defaults of `batch_pixels`, the pixel limit of a sub-batch. Higher is no faster on the CPU.
constexpr int64_t kCpuBatchPixels = int64_t{1} << 21;
constexpr int64_t kGpuBatchPixels = int64_t{1} << 23;

}  // namespace

void check_options(const DetectorOptions& options) {
  constexpr int kMaxThreads = 1024;
  TORCH_CHECK_VALUE(
      options.dtype == at::kFloat || options.dtype == at::kBFloat16 || options.dtype == at::kHalf,
      "dtype must be float32, bfloat16 or float16, got ", options.dtype);
  TORCH_CHECK_VALUE(
      options.precision == Precision::kExact || options.dtype == at::kFloat,
      "fast and int8 precision select their own compute types, so dtype must be float32, got ",
      options.dtype);
  check_range("threads", options.threads.value_or(1), 1, kMaxThreads);
  check_range("batch_pixels", options.batch_pixels.value_or(1), 1, INT64_MAX);
  check_range("score_threshold", options.score_threshold.value_or(0), 0, 1);
  check_range("nms_threshold", options.nms_threshold.value_or(0), 0, 1);
  check_range("min_size", options.min_size.value_or(1), 1, kMaxShortSide);
  check_range("max_size", options.max_size.value_or(1), 1, INT64_MAX);
  check_tile_size(options.tile.value_or(0));
  check_range("detections_per_image", options.detections_per_image.value_or(1), 1, kMaxBoxes);
  // Pixel values are from 0 to 1. These limits catch a mean or std that assumes 0 to 255.
  constexpr double kMaxStd = 2;
  for (const double mean : options.mean) {
    TORCH_CHECK_VALUE(std::abs(mean) <= 1,
                      "mean is for values from 0 to 1, so it must be from -1 to 1, got ", mean);
  }
  for (const double std_value : options.std) {
    TORCH_CHECK_VALUE(std_value > 0 && std_value <= kMaxStd,
                      "std is for values from 0 to 1, so it must be above 0 and at most ", kMaxStd,
                      ", got ", std_value);
  }
}

void release_free_heap_pages() { malloc_trim(0); }

Engine::Engine(const ModelFile& file, const DetectorOptions& options)
    : options_(options), arena_(options.device.is_cpu() ? kMaxArenaBytes : 0) {
  // Resolve the device index now: a bare "cuda" means the current GPU, which differs by thread.
  options_.device = at::empty({0}, options.device).device();
  if (options_.device.is_meta()) return;  // The meta device validates only the file's structure.
  for (const auto& [name, tensor] : file.tensors) {
    TORCH_CHECK_VALUE(is_finite_in_dtype(tensor, at::kDouble), name, " contains NaN or infinity");
  }
}

void Engine::run_in_sub_batches(const Layout& layout, int64_t min_image_pixels,
                                c10::function_ref<void(size_t, size_t)> run_sub_batch) const {
  const auto start = Profile::Clock::now();
  const bool is_cpu = options_.device.is_cpu();
  const int64_t max_pixels =
      options_.batch_pixels.value_or(is_cpu ? kCpuBatchPixels : kGpuBatchPixels);
  const int thread_count = is_cpu ? get_thread_count() : 1;
  std::vector<int64_t> pixel_counts;
  for (const Size& size : layout.sizes())
    pixel_counts.push_back(std::max(size.pixels(), min_image_pixels));
  for_each_sub_batch(pixel_counts, max_pixels, thread_count,
                     [&](size_t first_image, size_t image_count) {
                       const Arena::Scope arena_scope(arena_);
                       run_sub_batch(first_image, image_count);
                     });
  if (Profile* profile = Profile::active()) profile->record_call(start, layout.size());
}

}  // namespace nopad::detection
