#include <cstring>

#include <nopad/ops/runtime/parallel.h>
#include <nopad/ops/runtime/strided_copy.h>

namespace nopad {
namespace {

/// `count` contiguous spans of `bytes` bytes each. The strides are in bytes.
struct StridedSpans {
  int64_t count, bytes, target_stride, source_stride;
};

/// Copies spans of [move_bytes, 2 * move_bytes] bytes as two overlapping fixed-size memcpys.
template <int copy_bytes>
void copy_short_spans(std::byte* target, const std::byte* source, StridedSpans spans) {
  for (int64_t i = 0; i < spans.count; ++i) {
    for (const int64_t offset : {int64_t{0}, spans.bytes - copy_bytes})
      std::memcpy(target + i * spans.target_stride + offset,
                  source + i * spans.source_stride + offset, copy_bytes);
  }
}

void copy_spans(std::byte* target, const std::byte* source, StridedSpans spans) {
  if (spans.bytes >= 4 && spans.bytes <= 8) return copy_short_spans<4>(target, source, spans);
  if (spans.bytes > 8 && spans.bytes <= 16) return copy_short_spans<8>(target, source, spans);
  for (int64_t i = 0; i < spans.count; ++i)
    std::memcpy(target + i * spans.target_stride, source + i * spans.source_stride, spans.bytes);
}

}  // namespace

void copy_strided(const at::Tensor& target, const at::Tensor& source) {
  TORCH_INTERNAL_ASSERT(target.dim() == 5 && target.sizes() == source.sizes() &&
                        target.dtype() == source.dtype() &&
                        (target.size(4) == 1 || (target.stride(4) == 1 && source.stride(4) == 1)));
  const int64_t element_size = target.element_size();
  const c10::IntArrayRef sizes = target.sizes(), target_strides = target.strides(),
                         source_strides = source.strides();
  auto* target_data = static_cast<std::byte*>(target.data_ptr());
  const auto* source_data = static_cast<const std::byte*>(source.const_data_ptr());
  const StridedSpans spans{sizes[3], sizes[4] * element_size, target_strides[3] * element_size,
                           source_strides[3] * element_size};
  parallel_tasks(sizes[0], [=](int64_t i, int /*thread*/) {
    for (int64_t j = 0; j < sizes[1]; ++j) {
      for (int64_t k = 0; k < sizes[2]; ++k) {
        copy_spans(
            target_data + (i * target_strides[0] + j * target_strides[1] + k * target_strides[2]) *
                              element_size,
            source_data + (i * source_strides[0] + j * source_strides[1] + k * source_strides[2]) *
                              element_size,
            spans);
      }
    }
  });
}

}  // namespace nopad
