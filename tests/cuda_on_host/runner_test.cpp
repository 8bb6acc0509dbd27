// Tests that the host runner detects divergent barriers and out-of-bounds accesses.
#include <gtest/gtest.h>

#include <vector>

#include "cuda_keywords.h"

namespace nopad {
namespace {

__global__ void reverse_kernel(int* values, int last_index) {
  __shared__ int shared_values[64];
  shared_values[threadIdx.x] = values[threadIdx.x];
  __syncthreads();
  values[threadIdx.x] = shared_values[last_index - static_cast<int>(threadIdx.x)];
}

__global__ void fill_kernel(int* values, int last_index) {
  if (static_cast<int>(threadIdx.x) <= last_index) values[threadIdx.x] = 1;
}

__global__ void partial_barrier_kernel(unsigned waiting_count) {
  if (threadIdx.x < waiting_count) __syncthreads();
}

__global__ void shuffle_and_ballot_kernel(unsigned* values) {
  const unsigned next = __shfl_sync(~0U, threadIdx.x, static_cast<int>(threadIdx.x + 1) % 32);
  values[threadIdx.x] = next + __popc(__ballot_sync(~0U, threadIdx.x < 40)) * 100;
}

TEST(Runner, ShuffleAndBallotStayWithinWarp) {
  std::vector<unsigned> values(64);
  launch_kernel(shuffle_and_ballot_kernel, {1, 64}, values.data());
  EXPECT_EQ(values[0], 1 + 32 * 100);
  EXPECT_EQ(values[31], 0 + 32 * 100);
  EXPECT_EQ(values[63], 32 + 8 * 100);
}

TEST(Runner, DivergentBarrierThrows) {
  EXPECT_ANY_THROW(launch_kernel(partial_barrier_kernel, {1, 64}, 5U));
  EXPECT_ANY_THROW(launch_kernel(partial_barrier_kernel, {1, 64}, 32U));
  EXPECT_NO_THROW(launch_kernel(partial_barrier_kernel, {1, 64}, 64U));
}

TEST(RunnerDeathTest, GlobalMemoryOverrunAborts) {
  std::vector<int> values(50);
  launch_kernel(fill_kernel, {1, 64}, values.data(), 49);
  EXPECT_EQ(values.back(), 1);
  EXPECT_DEATH(launch_kernel(fill_kernel, {1, 64}, values.data(), 50), "buffer-overflow");
}

TEST(RunnerDeathTest, SharedMemoryOverrunAborts) {
  std::vector<int> values(64);
  values.front() = 7;
  launch_kernel(reverse_kernel, {1, 64}, values.data(), 63);
  EXPECT_EQ(values.back(), 7);
  EXPECT_DEATH(launch_kernel(reverse_kernel, {1, 64}, values.data(), 64), "buffer-overflow");
}

}  // namespace
}  // namespace nopad
