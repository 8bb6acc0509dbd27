#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <nopad/nested/segments.h>
#include <nopad/nested/token_batch.h>

namespace nopad {

TokenBatch::TokenBatch(at::Tensor values, std::vector<int64_t> offsets)
    : SegmentBatch(std::move(values), std::move(offsets)) {
  TORCH_CHECK_VALUE(this->values().dim() >= 2,
                    "TokenBatch: values must be [tokens, channels, ...], got ",
                    this->values().sizes());
  check_offsets("TokenBatch: offsets", this->offsets(), this->values().size(0));
}

TokenBatch TokenBatch::from_list(at::TensorList tokens) {
  std::vector<int64_t> counts;
  for (const at::Tensor& image_tokens : tokens) {
    const at::Tensor& first = tokens.front();
    TORCH_CHECK_VALUE(
        image_tokens.dim() >= 2 && image_tokens.sizes().slice(1) == first.sizes().slice(1),
        "tokens of image ", counts.size(),
        " must be [tokens, channels, ...] with the channels of image 0, got ",
        image_tokens.sizes());
    TORCH_CHECK_VALUE(
        image_tokens.device() == first.device() && image_tokens.dtype() == first.dtype(),
        "tokens of image ", counts.size(), " must be ", first.dtype(), " on ", first.device(),
        " like image 0, got ", image_tokens.dtype(), " on ", image_tokens.device());
    counts.push_back(image_tokens.size(0));
  }
  return {tokens.empty() ? at::empty({0, 0}, at::kFloat) : at::cat(tokens),
          counts_to_offsets(counts)};
}

TokenBatch TokenBatch::from_padded(const at::Tensor& padded, c10::IntArrayRef counts) {
  return from_list(unpad_segments("TokenBatch", "tokens", padded, counts));
}

TokenBatch TokenBatch::cat(c10::ArrayRef<TokenBatch> batches) {
  return from_list(unbind_all(batches));
}

TokenBatch TokenBatch::select(c10::IntArrayRef indices) const {
  return {select_segments(values(), offsets(), indices), select_offsets(offsets(), indices)};
}

std::ostream& operator<<(std::ostream& out, const TokenBatch& batch) {
  return print_list(out << "TokenBatch(counts=", batch.counts())
         << ", channels=" << batch.values().sizes().slice(1)
         << ", dtype=" << c10::getDtypeNames(batch.values().scalar_type()).first
         << ", device=" << batch.values().device() << ')';
}

}  // namespace nopad
