// The loading, option checks, memory arena and sub-batching that Detector and Network share.
#pragma once

#include <ATen/Context.h>
#include <c10/core/GradMode.h>

#include <nopad/detection/format/model_file.h>
#include <nopad/detection/network.h>
#include <nopad/ops/runtime/arena.h>
#include <nopad/ops/runtime/parallel.h>

namespace nopad::detection {

void check_options(const DetectorOptions& options);
void check_options(const NetworkOptions& options);

/// RAII guard that sets the thread count to `options.threads`, and disables autograd, autocast
/// and torch's TF32 on this thread.
struct InferenceGuard {
  explicit InferenceGuard(const auto& options) : threads(options.threads) {}

  ThreadCountScope threads;
  c10::NoGradGuard no_grad;  // InferenceMode would stop callers from mutating the outputs.
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
  at::NoTF32Guard no_tf32;  // `convolve_dense` and `apply_linear` extend it to cuDNN and cuBLASLt.
};

/// Returns the heap's free pages to the system. Loading frees the file's tensors between the packed
/// weights, where the allocator would keep them resident.
void release_free_heap_pages();

/// Constructs a Detector or a Network from the model file at `path`. Errors name the file.
template <typename Model>
Model load_model(const std::filesystem::path& path, const auto& options) {
  check_options(options);
  const InferenceGuard guard(options);
  Model model = [&] {
    const ModelFile file = ModelFile::read(path);
    return with_error_context(path.string(), [&] { return Model(file, options); });
  }();
  release_free_heap_pages();
  return model;
}

/// Constructs a Detector or a Network from the `bytes` of a model file.
template <typename Model>
Model load_model(std::span<const std::byte> bytes, const auto& options) {
  check_options(options);
  const InferenceGuard guard(options);
  Model model = with_error_context("the model in memory",
                                   [&] { return Model(ModelFile::parse(bytes), options); });
  release_free_heap_pages();
  return model;
}

/// Holds a loaded model's options, and the arena from which its activations are allocated.
class Engine {
 public:
  /// Throws if a weight of `file` is NaN or infinite.
  Engine(const ModelFile& file, const DetectorOptions& options);

  const DetectorOptions& options() const { return options_; }

  /// Splits the images of `layout` into sub-batches, and calls `run_sub_batch(first_image,
  /// image_count)` for each. An image counts as at least `min_image_pixels` toward `batch_pixels`.
  void run_in_sub_batches(const Layout& layout, int64_t min_image_pixels,
                          c10::function_ref<void(size_t, size_t)> run_sub_batch) const;

 private:
  DetectorOptions options_;
  Arena arena_;
};

}  // namespace nopad::detection
