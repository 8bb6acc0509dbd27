#include <nopad/ops/layers/segment_reduce/row_partition.h>

namespace nopad {
namespace {

template <typename T>
NOPAD_INLINE void process_slice(const SumChunks<T>& args, const ChunkSlice& slice) {
  const int64_t channels = args.chunks.channels;
  double sums[kSliceChannels] = {};
  for (int64_t row = slice.first_row; row < slice.end_row; ++row) {
    const T* input = args.input + row * channels + slice.first_channel;
    for (int64_t i = 0; i < slice.channels(); ++i) sums[i] += static_cast<OpMath<T>>(input[i]);
  }
  double* target = args.sums + slice.chunk * channels + slice.first_channel;
  for (int64_t i = 0; i < slice.channels(); ++i) target[i] = sums[i];
}

template <typename T>
NOPAD_INLINE void process_slice(const BroadcastSegments<T>& args, const ChunkSlice& slice) {
  const int64_t channels = args.chunks.channels;
  const double* values = args.values + slice.segment * channels + slice.first_channel;
  T converted[kSliceChannels];
  for (int64_t i = 0; i < slice.channels(); ++i) converted[i] = static_cast<OpMath<T>>(values[i]);
  for (int64_t row = slice.first_row; row < slice.end_row; ++row) {
    T* output = args.output + row * channels + slice.first_channel;
    for (int64_t i = 0; i < slice.channels(); ++i) output[i] = converted[i];
  }
}

template <typename Args>
void run(const Args& args, Workspace& workspace) {
  for_each_index(
      workspace, count_slices(args.chunks),
      [=] NOPAD_DEVICE(int64_t index) { process_slice(args, get_slice(args.chunks, index)); },
      kSlicesPerTask);
}

}  // namespace

NOPAD_FLOAT_KERNELS(SumChunks)
NOPAD_FLOAT_KERNELS(BroadcastSegments)

}  // namespace nopad
