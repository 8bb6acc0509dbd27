// Host versions of the functions in ops/runtime/tensor_core.cuh. They follow the PTX manual's
// fragment layouts, and abort on an address that the hardware would reject.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <array>
#include <bit>
#include <cstdint>

namespace nopad {
namespace host {

/// Forgets the copies that the previous block left unfinished.
void discard_async_copies();
void complete_async_copies(int pending_group_count);

/// Returns how many `load_matrices` so far read two rows of a matrix from the same banks.
int64_t get_bank_conflict_count();

/// One lane's operands of an mma, as floats. A register holds `elements_per_word` of them.
struct MmaFragments {
  std::array<float, 8> a;
  std::array<float, 4> b;
  int elements_per_word;
};

void run_mma(float (&sums)[4], const MmaFragments& fragments, int line);

}  // namespace host

/// The target holds NaN until the copy's wait, which is also when the source is read.
void copy_async(void* target, const void* source, bool is_valid);
void commit_async_copies();

template <int pending_count>
void wait_for_async_copies() {
  host::complete_async_copies(pending_count);
}

void load_matrices(uint32_t (&words)[4], const void* row, int line = __builtin_LINE());

inline constexpr uint32_t kTf32Mask = 0xFFFFE000;

/// Rounds ties away from zero, and keeps NaN and infinity.
inline uint32_t round_to_tf32(uint32_t bits) {
  constexpr uint32_t kExponent = 0x7F800000;
  return (bits & kExponent) == kExponent ? bits : (bits + 0x1000) & kTf32Mask;
}

template <typename T>
void multiply_accumulate(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                         int line = __builtin_LINE()) {
  host::MmaFragments fragments{{}, {}, 4 / sizeof(T)};
  const auto unpack = [](uint32_t word, float* elements) {
    if constexpr (sizeof(T) == 4) {
      elements[0] = std::bit_cast<float>(word & kTf32Mask);
    } else {
      elements[0] = T(static_cast<uint16_t>(word), T::from_bits());
      elements[1] = T(static_cast<uint16_t>(word >> 16), T::from_bits());
    }
  };
  for (size_t i = 0; i < 4; ++i) unpack(a[i], &fragments.a[2 * i]);
  unpack(b0, fragments.b.data());
  unpack(b1, &fragments.b[2]);
  host::run_mma(sums, fragments, line);
}

}  // namespace nopad
