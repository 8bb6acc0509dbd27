// Every kernel source includes this header. An operator has either `cpu.cpp` and `cuda.cu`, or one
// `portable.cpp` that is built for both devices.
//
// Note [One source, several instruction sets]
// A CPU kernel source is compiled once for each instruction set, with NOPAD_BACKEND naming it. If
// an AVX object file defined an ordinary inline function, the linker might use that definition in
// the entire library, which would then crash on older processors. So a kernel keeps its code in an
// unnamed namespace, shared helpers are forced inline, and there are no static initializers.
// tests/ops/check_kernel_symbols.sh enforces this.
#pragma once

#include <nopad/ops/runtime/scalar.h>
#include <nopad/ops/runtime/workspace.h>

/// Registers this file's `run(args, workspace)` as the kernel for the given argument struct.
#define NOPAD_KERNEL(...)                                                       \
  template <>                                                                   \
  void run_kernel<Backend::NOPAD_BACKEND, __VA_ARGS__>(const __VA_ARGS__& args, \
                                                       Workspace& workspace) {  \
    run(args, workspace);                                                       \
  }

/// Registers this file's `run(args)` as a CPU kernel for one task. See Note [Task kernels].
#define NOPAD_TASK_KERNEL(...)                                                    \
  template <>                                                                     \
  void run_kernel<Backend::NOPAD_BACKEND, __VA_ARGS__>(const __VA_ARGS__& args) { \
    run(args);                                                                    \
  }

/// Registers a kernel for each floating-point type, passed as the last template argument of `Args`.
#define NOPAD_FLOAT_KERNELS(Args, ...)                     \
  NOPAD_KERNEL(Args<__VA_ARGS__ __VA_OPT__(, ) float>)     \
  NOPAD_KERNEL(Args<__VA_ARGS__ __VA_OPT__(, ) double>)    \
  NOPAD_KERNEL(Args<__VA_ARGS__ __VA_OPT__(, ) c10::Half>) \
  NOPAD_KERNEL(Args<__VA_ARGS__ __VA_OPT__(, ) c10::BFloat16>)

#ifdef NOPAD_CUDA_KERNEL
#include <nopad/ops/runtime/cuda.cuh>
#else
#include <nopad/ops/runtime/cpu.h>
#endif
