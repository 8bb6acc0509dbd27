#include <ATen/ops/stack.h>

#include <algorithm>
#include <ranges>

#include <nopad/detection/stages/sampling.h>
#include <nopad/ops/runtime/memory.h>

namespace nopad::detection {

SampledBoxes sample_boxes(const at::Tensor& is_positive, const at::Tensor& is_negative,
                          const at::Tensor& random_keys, c10::IntArrayRef offsets,
                          const SamplerConfig& config) {
  TORCH_CHECK_VALUE(random_keys.sizes() == is_positive.sizes(), "the sampler needs ",
                    is_positive.numel(), " random keys, got shape ", random_keys.sizes());
  // Top-k priorities. A negative box has its random key in [0, 1), so it ranks between these two.
  constexpr int64_t kExcluded = -1, kSampledPositive = 2;
  const auto max_positives = static_cast<int64_t>(static_cast<double>(config.batch_size_per_image) *
                                                  config.positive_fraction);
  const at::Tensor top_positive_indices =
      ops::segment_topk(random_keys.where(is_positive, kExcluded), offsets, max_positives).rows;
  const at::Tensor is_sampled =
      is_positive.new_zeros(is_positive.sizes()).index_fill_(0, top_positive_indices, true);
  const at::Tensor priorities =
      random_keys.where(is_negative, kExcluded)
          .masked_fill_(is_sampled.logical_and(is_positive), kSampledPositive);
  const ops::Selection topk = ops::segment_topk(priorities, offsets, config.batch_size_per_image);
  const at::Tensor host_topk =
      at::stack({topk.rows, priorities.index_select(0, topk.rows).floor().to(at::kLong)}, 1).cpu();

  const auto* values = host_topk.const_data_ptr<int64_t>();
  std::vector<int64_t> box_indices, positive_indices, box_offsets{0}, positive_offsets{0};
  for (const auto [begin, end] : std::views::pairwise(topk.offsets)) {
    std::vector<std::pair<int64_t, int64_t>> samples;
    for (int64_t i = begin; i < end; ++i) samples.emplace_back(values[2 * i], values[2 * i + 1]);
    std::ranges::sort(samples);
    for (const auto [box_index, priority] : samples) {
      if (priority == kSampledPositive) positive_indices.push_back(std::ssize(box_indices));
      if (priority > kExcluded) box_indices.push_back(box_index);
    }
    box_offsets.push_back(std::ssize(box_indices));
    positive_offsets.push_back(std::ssize(positive_indices));
  }
  return {{copy_to_device(box_indices, random_keys.device()), std::move(box_offsets)},
          copy_to_device(positive_indices, random_keys.device()),
          box_indices,
          positive_offsets};
}

}  // namespace nopad::detection
