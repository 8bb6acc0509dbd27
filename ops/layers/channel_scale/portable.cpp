#include <nopad/ops/layers/channel_scale/kernels.h>
#include <nopad/ops/layers/segment_reduce/row_partition.h>

namespace nopad {
namespace {

template <typename T>
NOPAD_INLINE void process_slice(const ScaleRows<T>& args, const ChunkSlice& slice) {
  const int64_t channels = args.chunks.channels;
  const T* scales = args.scales + slice.segment * channels + slice.first_channel;
  for (int64_t row = slice.first_row; row < slice.end_row; ++row) {
    const T* input = args.input + row * channels + slice.first_channel;
    T* __restrict output = args.output + row * channels + slice.first_channel;
    for (int64_t i = 0; i < slice.channels(); ++i) output[i] = input[i] * scales[i];
  }
}

template <typename T>
NOPAD_INLINE void process_slice(const SumChunkProducts<T>& args, const ChunkSlice& slice) {
  const int64_t channels = args.chunks.channels;
  double sums[kSliceChannels] = {};
  for (int64_t row = slice.first_row; row < slice.end_row; ++row) {
    const int64_t start = row * channels + slice.first_channel;
    for (int64_t i = 0; i < slice.channels(); ++i) {
      sums[i] += args.input[start + i] * args.other[start + i];
    }
  }
  double* target = args.sums + slice.chunk * channels + slice.first_channel;
  for (int64_t i = 0; i < slice.channels(); ++i) target[i] = sums[i];
}

template <typename Args>
void run(const Args& args, Workspace& workspace) {
  for_each_index(
      workspace, count_slices(args.chunks),
      [=] NOPAD_DEVICE(int64_t index) { process_slice(args, get_slice(args.chunks, index)); },
      kSlicesPerTask);
}

}  // namespace

NOPAD_KERNEL(ScaleRows<float>)
NOPAD_KERNEL(ScaleRows<double>)
NOPAD_KERNEL(SumChunkProducts<float>)
NOPAD_KERNEL(SumChunkProducts<double>)

}  // namespace nopad
