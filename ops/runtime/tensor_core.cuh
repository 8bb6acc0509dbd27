// One function for each PTX instruction that a tensor-core GEMM needs. They require compute
// capability 8.0. tests/cuda_on_host/tensor_core.h defines the same functions for the host runner.
#pragma once

#include <nopad/ops/runtime/cuda.cuh>

#ifdef __CUDACC__

// Kernels are also compiled for older GPUs, where `get_kernel_ptx_version` keeps them from running.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define NOPAD_AMPERE_ASM(...) __trap()
#else
#define NOPAD_AMPERE_ASM(...) asm volatile(__VA_ARGS__)
#endif

namespace nopad {

__device__ __forceinline__ uint32_t get_shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Starts to copy 16 aligned bytes from global to shared memory, or zeros unless `is_valid`.
__device__ __forceinline__ void copy_async(void* target, const void* source, bool is_valid) {
  NOPAD_AMPERE_ASM(
      "cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(get_shared_address(target)),
      "l"(__cvta_generic_to_global(source)), "r"(is_valid ? 16 : 0) : "memory");
}

/// Makes a group of this thread's copies since the last call. The group may be empty.
__device__ __forceinline__ void commit_async_copies() {
  NOPAD_AMPERE_ASM("cp.async.commit_group;" : : : "memory");
}

/// Waits for all of this thread's groups but the newest `pending_count`. Other threads see the
/// copied bytes only after a barrier.
template <int pending_count>
__device__ __forceinline__ void wait_for_async_copies() {
  NOPAD_AMPERE_ASM("cp.async.wait_group %0;" : : "n"(pending_count) : "memory");
}

/// Loads four matrices of 8 rows of 16 bytes from shared memory. Lane 8 * i + r passes row r of
/// matrix i. `words[i]` of each lane becomes word (lane % 4) of row (lane / 4) of matrix i.
__device__ __forceinline__ void load_matrices(uint32_t (&words)[4], const void* row) {
  NOPAD_AMPERE_ASM(
      "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(words[0]),
      "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(get_shared_address(row)) : "memory");
}

/// Rounds float32 to the nearest TF32 value. Tensor cores would truncate it.
__device__ __forceinline__ uint32_t round_to_tf32(uint32_t bits) {
  uint32_t rounded = 0;
  NOPAD_AMPERE_ASM("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
  return rounded;
}

#define NOPAD_MMA(shape, type)                                                                  \
  NOPAD_AMPERE_ASM(                                                                             \
      "mma.sync.aligned." shape ".row.col.f32." type "." type                                   \
      ".f32 "                                                                                   \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(sums[0]),        \
      "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), \
      "r"(b0), "r"(b1))

/// The warp adds A @ B.T to a [16, 8] matrix. A has 16 rows and B has 8, each of 32 bytes of T,
/// where float means TF32. As matrices of `load_matrices`, `a` is the top left, bottom left, top
/// right and bottom right of A, and `b0` and `b1` are the left and right of B. `sums` is two
/// columns from 2 * (lane % 4) on, in the rows lane / 4 and lane / 4 + 8.
template <typename T>
__device__ __forceinline__ void multiply_accumulate(float (&sums)[4], const uint32_t (&a)[4],
                                                    uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, c10::Half>) {
    NOPAD_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, c10::BFloat16>) {
    NOPAD_MMA("m16n8k16", "bf16");
  } else {
    NOPAD_MMA("m16n8k8", "tf32");
  }
}

}  // namespace nopad

#undef NOPAD_MMA
#undef NOPAD_AMPERE_ASM
#endif
