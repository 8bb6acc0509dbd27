#pragma once

#include <nopad/ops/layers/preprocess/kernels.h>
#include <nopad/ops/pipeline.h>

namespace nopad {

/// The arguments of `ops::resize_normalize`.
struct ResizeJob {
  std::vector<ops::SourceImage> images;
  Layout resized, padded;
  std::vector<double> mean, std;
  ops::LetterboxOptions letterbox;
};

/// Returns the entire result of `job`, in the dtype of `options`.
ImageBatch run_resize_job(const ResizeJob& job, const at::TensorOptions& options);

/// Computes rows of a ResizeJob's float32 result on demand, on the CPU. The job must outlive it.
class ResizedRows {
 public:
  explicit ResizedRows(const ResizeJob& job);

  /// Returns the scratch size for images with up to `row_length` values in a row.
  static int64_t count_scratch_bytes(int64_t row_length);

  /// Writes `rows` of padded image `index` on the calling thread.
  void write(int64_t index, RowRange rows, FeatureView<float> output, std::byte* scratch) const;

 private:
  template <typename Input>
  ResizeRows<float, Input> make_args(const std::vector<ResizedImage<Input>>& images,
                                     int64_t index) const;

  std::vector<ChannelNormalization<float>> norms_;
  std::vector<ResizedImage<uint8_t>> byte_images_;  // One of these two is empty.
  std::vector<ResizedImage<float>> float_images_;
  at::Tensor tables_;
};

}  // namespace nopad
