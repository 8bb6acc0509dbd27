// Per-layer inference timings for `--profile`.
#pragma once

#include <chrono>
#include <map>
#include <mutex>

#include <nopad/detection/graph/operator_registry.h>

namespace nopad::detection {

/// While a Profile exists, every Detector and Network in the process records into it. The Profile
/// must outlive their calls.
class Profile {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Profile(c10::Device device);
  ~Profile();
  Profile(const Profile&) = delete;
  Profile& operator=(const Profile&) = delete;

  /// Returns null if no Profile exists.
  static Profile* active();

  /// One run of a node, or of one of the layers that implement it.
  struct Sample {
    double thread_seconds = 0;
    int64_t bytes = 0;        // the size of the inputs and the output
    int64_t conv_pixels = 0;  // the output pixels, if the sample is of a convolution
  };

  /// `shapes` contains the shape of every value in the graph, indexed by ValueId.
  void record_layer(const Node& node, Shapes shapes, const Sample& sample);
  /// Records a kernel that has run on all threads since `start`.
  void record_kernel(const Node& node, Shapes shapes, Clock::time_point start, Values inputs,
                     const Value& output);
  /// Records one entire Detector or Network call, including the time outside of its layers.
  void record_call(Clock::time_point start, int64_t image_count);

  /// Returns one line per layer in execution order, and the totals, all averaged over the images.
  std::string format_table() const;

 private:
  /// `thread_seconds` is wall time * thread count, since several images may run concurrently.
  struct LayerStats {
    std::string layer, operation;
    double thread_seconds = 0, flops = 0, bytes = 0;
  };

  mutable std::mutex mutex_;
  std::vector<LayerStats> layers_;
  std::map<const Node*, size_t> layer_indices_;
  double total_thread_seconds_ = 0;
  int64_t image_count_ = 0, thread_count_ = 1;
};

}  // namespace nopad::detection
