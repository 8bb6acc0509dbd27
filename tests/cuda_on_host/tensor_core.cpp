#include "tensor_core.h"

#include <cstdlib>
#include <cstring>
#include <deque>
#include <utility>
#include <vector>

#include "runner.h"

namespace nopad {
namespace host {
namespace {

constexpr size_t kCopyBytes = 16;
constexpr unsigned kAllLanes = 0xFFFFFFFF;

struct AsyncCopy {
  void* target;
  const void* source;  // null for zeros
};

struct ThreadState {
  std::vector<AsyncCopy> open_group;
  std::deque<std::vector<AsyncCopy>> committed_groups;
  unsigned mma_count = 0;
};

/// The operands of a warp's mma. A lane fills the next one while slower lanes still read this one.
struct MmaMatrices {
  float a[16][16], b[16][8];
};

struct TensorCoreState {
  std::array<ThreadState, kMaxThreads> threads;
  std::array<MmaMatrices, 2> matrices{};
  int64_t bank_conflict_count = 0;
};

TensorCoreState& get_state() {
  static TensorCoreState state;
  return state;
}

ThreadState& get_thread_state() { return get_state().threads[builtin_variables().thread_idx.x]; }
unsigned get_lane() { return builtin_variables().thread_idx.x % 32; }

/// The library calls, unlike inlined copies, are checked by AddressSanitizer.
void* (*const volatile checked_copy)(void*, const void*, size_t) = std::memcpy;
void* (*const volatile checked_fill)(void*, int, size_t) = std::memset;

void check_alignment(const void* address) {
  if (reinterpret_cast<uintptr_t>(address) % kCopyBytes != 0) std::abort();
}

}  // namespace

void discard_async_copies() {
  for (ThreadState& thread : get_state().threads) {
    thread.open_group.clear();
    thread.committed_groups.clear();
    thread.mma_count = 0;
  }
}

void complete_async_copies(int pending_group_count) {
  if (runner_options().skips_async_waits) return;
  for (auto& groups = get_thread_state().committed_groups; std::ssize(groups) > pending_group_count;
       groups.pop_front()) {
    for (const auto [target, source] : groups.front())
      source != nullptr ? checked_copy(target, source, kCopyBytes)
                        : checked_fill(target, 0, kCopyBytes);
  }
}

int64_t get_bank_conflict_count() { return get_state().bank_conflict_count; }

/// The manual's m16n8k16 has two elements in each register, and its m16n8k8 for TF32 has one.
void run_mma(float (&sums)[4], const MmaFragments& fragments, int line) {
  const unsigned group = get_lane() / 4, thread_in_group = get_lane() % 4;
  const unsigned per_word = fragments.elements_per_word, k_size = 8 * per_word;
  auto& [a, b] = get_state().matrices[get_thread_state().mma_count++ % 2];
  for (unsigned element = 0; element < per_word; ++element) {
    const unsigned k = thread_in_group * per_word + element;
    a[group][k] = fragments.a[element];
    a[group + 8][k] = fragments.a[2 + element];
    a[group][k + k_size / 2] = fragments.a[4 + element];
    a[group + 8][k + k_size / 2] = fragments.a[6 + element];
    b[k][group] = fragments.b[element];
    b[k + k_size / 2][group] = fragments.b[2 + element];
  }
  exchange_in_warp(kAllLanes, 0, line);
  for (unsigned k = 0; k < k_size; ++k) {
    for (unsigned i = 0; i < 4; ++i)
      sums[i] += a[group + i / 2 * 8][k] * b[k][thread_in_group * 2 + i % 2];
  }
}

}  // namespace host

void copy_async(void* target, const void* source, bool is_valid) {
  host::check_alignment(target);
  host::check_alignment(source);
  host::checked_fill(target, 0xFF, host::kCopyBytes);
  host::get_thread_state().open_group.push_back({target, is_valid ? source : nullptr});
}

void commit_async_copies() {
  host::ThreadState& thread = host::get_thread_state();
  thread.committed_groups.push_back(std::exchange(thread.open_group, {}));
}

void load_matrices(uint32_t (&words)[4], const void* row, int line) {
  host::check_alignment(row);
  const auto* shared_memory = static_cast<const char*>(host::get_dynamic_shared_memory());
  const uint64_t* offsets = host::exchange_in_warp(
      host::kAllLanes,
      (static_cast<const char*>(row) - shared_memory) ^ host::runner_options().matrix_address_mask,
      line);
  const size_t lane = host::get_lane();
  for (size_t matrix = 0; matrix < 4; ++matrix)
    host::checked_copy(&words[matrix],
                       shared_memory + offsets[8 * matrix + lane / 4] + lane % 4 * 4, 4);
  if (lane % 8 != 0) return;
  unsigned used_banks = 0;  // one bit for each 16 bytes of the 128 that all banks cover
  for (size_t i = lane; i < lane + 8; ++i) used_banks |= 1U << offsets[i] / host::kCopyBytes % 8;
  if (used_banks != 0xFF) ++host::get_state().bank_conflict_count;
}

}  // namespace nopad
