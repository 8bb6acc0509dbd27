#include <algorithm>

#include <nopad/ops/layers/conv/packed_conv.h>
#include <nopad/ops/runtime/arena.h>
#include <nopad/ops/runtime/operator.h>
#include <nopad/ops/runtime/parallel.h>
#include <nopad/ops/runtime/task_kernel.h>

namespace nopad {
namespace {

/// Returns the L2 norm of each input channel's weights, divided by the largest such norm, after
/// each output filter of all `weights` is normalized to norm 1. See Note [int16 GEMM].
at::Tensor compute_channel_scales(at::TensorList weights) {
  constexpr double kMinScale = 0x1p-40, kMinNorm = 0x1p-140;
  const ThreadCountScope single_thread(1);  // ATen's reduction order depends on the thread count
  at::Tensor scales = weights.front().new_zeros({weights.front().size(1)}, at::kFloat);
  for (const at::Tensor& original : weights) {
    const at::Tensor weight = original.to(at::kFloat);
    const at::Tensor filter_norms = weight.norm(2, {1, 2, 3}, /*keepdim=*/true, at::kDouble);
    scales += weight.div(filter_norms.clamp_min(kMinNorm).to(at::kFloat)).square_().sum({0, 2, 3});
  }
  scales.sqrt_();
  return scales.div(scales.max().clamp_min(kMinScale)).clamp_min(kMinScale);
}

/// Returns the partitions of `groups` with their kernels selected, all with one algorithm.
std::vector<ConvGroups::Partition> select_partition_kernels(const ConvGroups& groups,
                                                            const ConvPreferences& preferences) {
  std::vector<ConvGroups::Partition> partitions = groups.partitions();
  for (ConvGroups::Partition& partition : partitions) {
    partition.shape.config =
        select_kernel_config(partition.shape, groups.is_depthwise(), preferences);
  }
  // Only the last partition can be narrower than the others. Winograd at stride 2 needs entire
  // vectors of channels, so it cannot follow them there.
  const ConvShape& first = partitions.front().shape;
  ConvKernelConfig& last_config = partitions.back().shape.config;
  if (last_config.algorithm == first.config.algorithm) return partitions;
  if (first.domain().stride == 1) {
    last_config = {first.config.algorithm};
  } else {
    for (ConvGroups::Partition& partition : partitions) partition.shape.config = {};
  }
  return partitions;
}

}  // namespace

QuantizedFormat::QuantizedFormat(ComputeType compute_type, at::TensorList weights)
    : compute_type_(compute_type), channel_scales_(compute_channel_scales(weights)) {}

int64_t QuantizedFormat::get_record_words() const {
  int64_t words = 0;
  run_task_kernel(QuantizePixels{compute_type_, 0, channel_scales_.numel(), {}, {}, {}, &words});
  return words;
}

void QuantizedFormat::quantize(int64_t pixel_count, StridedRows<const float> input,
                               StridedRows<float> output) const {
  run_task_kernel(QuantizePixels{compute_type_, pixel_count, channel_scales_.numel(),
                                 channel_scales_.const_data_ptr<float>(), input, output});
}

ComputeType PackedConv::select_input_type(c10::IntArrayRef weight_shape,
                                          const ops::ConvOptions& options,
                                          const ConvPreferences& preferences) {
  if (options.groups > 1 || preferences.precision == Precision::kExact) return ComputeType::kExact;
  const ConvShape shape =
      select_partition_kernels({weight_shape, options}, preferences).front().shape;
  return prefers_quantized_input(shape) ? shape.config.compute_type : ComputeType::kExact;
}

PackedConv PackedConv::with_preferred_input(const at::Tensor& weight,
                                            const std::optional<at::Tensor>& bias,
                                            const ops::ConvOptions& options,
                                            const ConvPreferences& preferences) {
  infer_conv_layout({}, weight.sizes(), options);  // Validates the weight shape and options.
  std::optional<QuantizedFormat> format;
  const ComputeType type = select_input_type(weight.sizes(), options, preferences);
  if (type != ComputeType::kExact && weight.scalar_type() == at::kFloat)
    format.emplace(type, weight);
  return {weight, bias, options, preferences, std::move(format)};
}

PackedConv::PackedConv(const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                       const ops::ConvOptions& options, const ConvPreferences& preferences,
                       std::optional<QuantizedFormat> input_format)
    : weight_shape_(weight.sizes().vec()),
      options_(options),
      bias_(bias ? bias->contiguous() : at::Tensor()),
      input_format_(std::move(input_format)) {
  infer_conv_layout({}, weight_shape_, options);  // Validates the weight shape and options.
  check_conv_bias(bias, weight_shape_[0]);
  if (bias) check_matches_weight("bias", *bias, weight);
  const bool is_float32 = weight.scalar_type() == at::kFloat;
  const ConvGroups groups(weight_shape_, options);
  for (const auto& partition :
       select_partition_kernels(groups, is_float32 ? preferences : ConvPreferences())) {
    PackedPartition& packed = partitions_.emplace_back(PackedPartition{partition});
    ConvShape& shape = packed.shape;
    shape.config.has_quantized_input = input_format_.has_value();
    const ComputeType compute_type = shape.config.compute_type;
    at::Tensor filters = groups.extract_weight(partition, weight);
    if (input_format_) {
      filters = filters.div(input_format_->channel_scales().view({-1, 1, 1}));
    } else if (compute_type != ComputeType::kExact && compute_type != ComputeType::kBfloat16Amx) {
      // bfloat16 has the same relative precision at every magnitude, so it needs no scaling.
      const at::Tensor scales = compute_type == ComputeType::kBfloat16Mmla
                                    ? filters.new_ones({shape.input_channels})
                                    : compute_channel_scales(filters);
      filters = filters.div(scales.view({-1, 1, 1}));
      packed.channel_scales = scales.repeat({shape.kernel.y * shape.kernel.x});
    }
    packed.weight = allocate_output({shape.packed_weight_size()}, weight.options());
    dispatch_opmath_type(weight.scalar_type(), [&]<typename T>(T) {
      const c10::IntArrayRef strides = filters.strides();
      const WeightView<T> view{
          filters.const_data_ptr<T>(), strides[0], strides[1], {strides[2], strides[3]}};
      const PackWeight<T> args{shape, view, packed.weight.data_ptr<T>()};
      Workspace workspace(weight.device());
      if constexpr (std::is_same_v<T, float>) {
        if (compute_type != ComputeType::kExact)
          return workspace.run(LowPrecision<PackWeight<T>>{args});
      }
      workspace.run(args);
    });
  }
}

int64_t PackedConv::count_weight_bytes() const {
  return std::ssize(partitions_) * static_cast<int64_t>(partitions_.front().weight.nbytes());
}

template <typename T>
void PackedConv::run_partition(const PackedPartition& partition, Convolve<T> args) const {
  const auto get_data = [](const at::Tensor& tensor) {
    return tensor.defined() ? static_cast<const T*>(tensor.const_data_ptr()) : nullptr;
  };
  const int64_t first_channel = partition.first_output_channel;
  args.plan.shape = partition.shape;
  args.input = args.input.slice_from(partition.first_input_channel);
  args.output = args.output.slice_from(first_channel);
  args.residual = args.residual.slice_from(first_channel);
  args.packed_weight = get_data(partition.weight);
  args.channel_scales = get_data(partition.channel_scales);
  args.bias = bias_.defined() ? get_data(bias_) + first_channel : nullptr;
  if constexpr (std::is_same_v<T, float>) {
    if (partition.shape.config.compute_type != ComputeType::kExact)
      return run_task_kernel(LowPrecision<Convolve<T>>{args});
  }
  run_task_kernel(args);
}

template <typename T>
void PackedConv::run_task(const Convolve<T>& args) const {
  if (partitions_.size() == 1) return run_partition(partitions_.front(), args);
  Convolve<T> partition_args = args;
  partition_args.range.first_chunk = 0;
  partition_args.range.end_chunk = INT64_MAX;
  for (int64_t index = args.range.first_chunk; index < args.range.end_chunk; ++index)
    run_partition(partitions_[index], partition_args);
}

template <typename T>
TaskHints PackedConv::get_task_hints(const ConvPlan& plan) const {
  TaskHints hints, last_hints;
  // An input without gaps between its pixels has the largest blocks, and so needs the most scratch.
  const int64_t stride = input_format_ ? input_format_->get_record_words() : shape().input_channels;
  Convolve<T> query{.plan = plan,
                    .input = {nullptr, stride},
                    .packed_weight = nullptr,
                    .output = {},
                    .hints = &hints};
  run_partition(partitions_.front(), query);
  if (partitions_.size() == 1) return hints;
  query.hints = &last_hints;
  run_partition(partitions_.back(), query);
  hints.chunk_count = std::ssize(partitions_);
  hints.scratch_bytes = std::max(hints.scratch_bytes, last_hints.scratch_bytes);
  return hints;
}

/// Nontemporal stores help if the output is too large to stay cached and fills entire cache lines.
/// They help only on memory that the Arena reuses, because pages that the OS has just zeroed are
/// already cached. Arm cores switch to write streaming automatically.
template <typename T>
bool PackedConv::prefers_nontemporal_stores(FeatureView<T> output, int64_t pixel_count) const {
  constexpr int64_t kLineElements = 64 / sizeof(T), kMinElements = (16 << 20) / sizeof(T);
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(output.values) / sizeof(T));
  const int64_t channel_bits = shape().output_channels | partitions_.back().shape.output_channels;
  return pixel_count * weight_shape_[0] >= kMinElements && !shape().is_depthwise() &&
         get_cpu_backend() != Backend::kBaseline &&
         (address | output.stride | channel_bits) % kLineElements == 0;
}

template void PackedConv::run_task(const Convolve<float>&) const;
template TaskHints PackedConv::get_task_hints<float>(const ConvPlan&) const;
template bool PackedConv::prefers_nontemporal_stores(FeatureView<float>, int64_t) const;

at::Tensor PackedConv::quantize_input(const at::Tensor& input) const {
  if (!input_format_) return input;
  constexpr int64_t kTaskPixels = 384;
  const int64_t pixel_count = input.size(0), words = input_format_->get_record_words();
  at::Tensor records = allocate_output({pixel_count, words}, input.options());
  const StridedRows<const float> source{input.const_data_ptr<float>(), input.stride(0)};
  const StridedRows<float> destination{records.data_ptr<float>(), words};
  parallel_tasks(ceil_div(pixel_count, kTaskPixels), [&](int64_t task, int /*thread*/) {
    const int64_t first = task * kTaskPixels;
    input_format_->quantize(std::min(kTaskPixels, pixel_count - first),
                            {source[first], source.stride}, {destination[first], words});
  });
  return records;
}

ImageBatch PackedConv::operator()(const ImageBatch& input, const ConvEpilogue& epilogue) const {
  const Layout output_layout = infer_conv_layout(input.layout(), weight_shape_, options_);
  check_conv_input(input, weight_shape_, options_, epilogue.residual);
  check_matches_weight("input", input.values(), partitions_[0].weight);
  const at::Tensor output =
      allocate_output({output_layout.pixels(), weight_shape_[0]}, partitions_[0].weight.options());
  if (input.size() == 0) return {output, output_layout};
  const at::Tensor values = quantize_input(make_channels_contiguous(input.values()));
  const at::Tensor residual =
      epilogue.residual ? make_channels_contiguous(epilogue.residual->values()) : at::Tensor();
  const ConvTable table(shape(), input.layout(), output_layout,
                        epilogue.residual ? epilogue.residual->layout() : output_layout);
  dispatch_opmath_type(output.scalar_type(), [&]<typename T>(T) {
    Convolve<T> args{.plan = table.make_plan(shape()),
                     .input = view_features<const T>(values),
                     .packed_weight = nullptr,
                     .output = view_features<T>(output),
                     .residual = view_features<const T>(residual),
                     .activation = epilogue.activation,
                     .residual_after_activation = epilogue.residual_after_activation};
    args.use_nontemporal_stores =
        Arena::is_bound() && prefers_nontemporal_stores(args.output, output_layout.pixels());
    run_parallel_tiles(table.tile_count, get_task_hints<T>(args.plan),
                       [&](const TileRange& range, std::byte* scratch) {
                         Convolve<T> task = args;
                         task.range = range;
                         task.scratch = scratch;
                         run_task(task);
                       });
  });
  return {output, output_layout};
}

void run_parallel_tiles(int64_t tile_count, const TaskHints& hints,
                        c10::function_ref<void(const TileRange&, std::byte*)> run) {
  const int thread_count = get_thread_count();
  const TaskGrid tasks(tile_count, hints, thread_count);
  Workspace workspace(c10::kCPU);
  auto* scratch = workspace.allocate<std::byte>(hints.scratch_bytes * thread_count);
  parallel_tasks(tasks.size(), [&](int64_t index, int thread) {
    run(tasks[index], scratch + thread * hints.scratch_bytes);
  });
}

}  // namespace nopad
