#pragma once

#include <nopad/detection/detector.h>

namespace nopad {

/// Each option has the same meaning as in DetectorOptions.
struct NetworkOptions {
  c10::Device device = c10::kCPU;
  at::ScalarType dtype = at::kFloat;
  std::optional<int> threads{};
  std::optional<int64_t> batch_pixels{};
  Precision precision = Precision::kExact;
};

/// Runs a convolutional network that `nopad convert` imported from an ONNX file, without pre- or
/// post-processing. Thread safety, copying and error handling are the same as Detector's.
class Network {
 public:
  static Network load(const std::filesystem::path& path, const NetworkOptions& options = {});
  static Network from_memory(std::span<const std::byte> file, const NetworkOptions& options = {});
  explicit Network(const detection::ModelFile& file, const NetworkOptions& options = {});

  /// Returns `outputs[image][output_index]`: float32 tensors, shaped like the ONNX outputs for a
  /// batch size of 1. `images` must be floating point and already normalized.
  std::vector<std::vector<at::Tensor>> operator()(const ImageBatch& images) const;

  std::vector<std::string> output_names() const;
  int64_t channel_count() const;

 private:
  struct Model;
  std::shared_ptr<const Model> model_;
};

}  // namespace nopad
