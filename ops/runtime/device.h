#pragma once

#include <nopad/ops/runtime/workspace.h>

namespace nopad {

/// Returns kCuda, or the CPU instruction set that torch selected (see ATEN_CPU_CAPABILITY).
Backend select_backend(c10::Device device);

/// Returns the current cudaStream_t of a CUDA device, or null for any other device.
void* get_current_stream(c10::Device device);

/// Returns whether the current stream is being captured into a CUDA graph.
bool is_capturing_graph(c10::Device device);

/// Returns whether a CUDA device is Ampere or newer.
bool supports_bfloat16_gemm(c10::Device device);

}  // namespace nopad
