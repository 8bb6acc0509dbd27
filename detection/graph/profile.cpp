#include <atomic>
#include <format>

#include <nopad/detection/graph/profile.h>
#include <nopad/ops/runtime/parallel.h>

namespace nopad::detection {
namespace {

std::atomic<Profile*> active_profile = nullptr;

double get_elapsed_thread_seconds(Profile::Clock::time_point start) {
  return std::chrono::duration<double>(Profile::Clock::now() - start).count() * get_thread_count();
}

/// Returns a label such as "conv2d 3x3/2 64>128 in 4": a 3x3 kernel, stride 2, 64 input channels,
/// 128 output channels and 4 groups.
std::string format_conv_label(const Node& node, const Shape& weight_shape) {
  const int64_t stride = node.get("stride", Size{1, 1}).width;
  const auto groups = node.get<int64_t>("groups", 1);
  return std::format("conv2d {}x{}{} {}>{}{}", weight_shape.sizes[2], weight_shape.sizes[3],
                     stride > 1 ? std::format("/{}", stride) : "", weight_shape.sizes[1] * groups,
                     weight_shape.sizes[0], groups > 1 ? std::format(" in {}", groups) : "");
}

}  // namespace

Profile::Profile(c10::Device device) {
  TORCH_CHECK_VALUE(device.is_cpu(),
                    "--profile requires the CPU, because GPU kernels run asynchronously, got ",
                    device);
  Profile* expected = nullptr;
  TORCH_CHECK(active_profile.compare_exchange_strong(expected, this), "another profile is active");
}

Profile::~Profile() { active_profile = nullptr; }

Profile* Profile::active() { return active_profile; }

void Profile::record_layer(const Node& node, Shapes shapes, const Sample& sample) {
  const Shape* weight_shape = node.op == "conv2d" ? &shapes[node.inputs[1]] : nullptr;
  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] = layer_indices_.try_emplace(&node, layers_.size());
  if (is_new)
    layers_.push_back(
        {node.module, weight_shape ? format_conv_label(node, *weight_shape) : node.op});
  LayerStats& stats = layers_[entry->second];
  stats.thread_seconds += sample.thread_seconds;
  stats.bytes += sample.bytes;
  if (weight_shape == nullptr || sample.conv_pixels == 0) return;
  const double weight_elements = count_elements(weight_shape->sizes);
  stats.flops += 2 * weight_elements * sample.conv_pixels;
  stats.bytes += weight_elements * sizeof(float);
}

void Profile::record_kernel(const Node& node, Shapes shapes, Clock::time_point start, Values inputs,
                            const Value& output) {
  Sample sample{get_elapsed_thread_seconds(start), static_cast<int64_t>(output.tensor.nbytes())};
  for (const Value& input : inputs) {
    if (input.tensor.defined()) sample.bytes += static_cast<int64_t>(input.tensor.nbytes());
  }
  if (node.op == "conv2d") sample.conv_pixels = output.tensor.numel() / output.tensor.size(1);
  record_layer(node, shapes, sample);
}

void Profile::record_call(Clock::time_point start, int64_t image_count) {
  const std::scoped_lock lock(mutex_);
  total_thread_seconds_ += get_elapsed_thread_seconds(start);
  image_count_ += image_count;
  thread_count_ = get_thread_count();
}

std::string Profile::format_table() const {
  const std::scoped_lock lock(mutex_);
  if (image_count_ == 0) return {};
  const auto format_row = [&](const LayerStats& stats) {
    const double seconds = stats.thread_seconds / thread_count_;
    return std::format(
        "{:8.3f}{:>9}{:>9}  {:<29} {}\n", 1e3 * seconds / image_count_,
        stats.flops > 0 ? std::format("{:.0f}", 1e-9 * stats.flops / seconds) : "",
        stats.bytes > 0 ? std::format("{:.2f}", 1e-6 * stats.bytes / image_count_) : "",
        stats.operation, stats.layer);
  };
  std::string table =
      std::format("Averages over {} images, on {} threads:\n", image_count_, thread_count_) +
      "      ms  GFLOP/s       MB  Operation                     Layer\n";
  LayerStats total{"All layers", ""};
  for (const LayerStats& stats : layers_) {
    table += format_row(stats);
    total.thread_seconds += stats.thread_seconds;
    total.flops += stats.flops;
    total.bytes += stats.bytes;
  }
  const LayerStats overhead{"Outside the network: resizing, post-processing and idle threads", "",
                            total_thread_seconds_ - total.thread_seconds};
  return table + format_row(total) + format_row(overhead);
}

}  // namespace nopad::detection
