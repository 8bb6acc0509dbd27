#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <cub/device/device_select.cuh>
#include <thrust/iterator/counting_iterator.h>

#include <bit>
#include <climits>

#include <nopad/ops/runtime/cub.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

int to_cub_count(int64_t count) {
  TORCH_CHECK_VALUE(count <= INT_MAX, "nopad: a CUDA sort or scan takes at most ", INT_MAX,
                    " elements, got ", count);
  return static_cast<int>(count);
}

/// Calls a CUB function twice: first to query its scratch size, and then to run it.
template <typename Call>
void run_cub(Workspace& workspace, const Call& call) {
  const auto stream = static_cast<cudaStream_t>(workspace.stream());
  size_t bytes = 0;
  check_cuda(call(nullptr, bytes, stream));
  // The extra byte keeps the pointer non-null; CUB treats a null pointer as another size query.
  check_cuda(call(workspace.allocate<char>(static_cast<int64_t>(bytes) + 1), bytes, stream));
}

}  // namespace

KeyValuePairs sort_pairs(Workspace& workspace, KeyValuePairs pairs, int64_t count,
                         uint64_t max_key) {
  const auto sorted = KeyValuePairs::allocate(workspace, count);
  const int key_bits = static_cast<int>(std::bit_width(max_key | 1));
  run_cub(workspace, [&](void* scratch, size_t& bytes, cudaStream_t stream) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, pairs.keys, sorted.keys, pairs.values,
                                           sorted.values, to_cub_count(count), 0, key_bits, stream);
  });
  return sorted;
}

const int64_t* exclusive_sum(Workspace& workspace, const int64_t* values, int64_t count) {
  auto* sums = workspace.allocate<int64_t>(count);
  run_cub(workspace, [&](void* scratch, size_t& bytes, cudaStream_t stream) {
    return cub::DeviceScan::ExclusiveSum(scratch, bytes, values, sums, to_cub_count(count), stream);
  });
  return sums;
}

SelectedIndices select_flagged(Workspace& workspace, const bool* flags, int64_t count) {
  auto* indices = workspace.allocate<int64_t>(count);
  auto* selected_count = workspace.allocate<int64_t>(1);
  run_cub(workspace, [&](void* scratch, size_t& bytes, cudaStream_t stream) {
    return cub::DeviceSelect::Flagged(scratch, bytes, thrust::counting_iterator<int64_t>(0), flags,
                                      indices, selected_count, to_cub_count(count), stream);
  });
  return {indices, selected_count};
}

}  // namespace nopad
