#include <ATen/Version.h>

#include <nopad/ops/runtime/device.h>

#ifdef NOPAD_WITH_CUDA
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>
#endif

namespace nopad {

Backend select_backend(c10::Device device) {
  static const Backend cpu_backend = [] {
    const std::string capability = at::get_cpu_capability();
    if (capability == "AVX512") return Backend::kAvx512;
    return capability == "AVX2" ? Backend::kAvx2 : Backend::kBaseline;
  }();
  return device.is_cuda() ? Backend::kCuda : cpu_backend;
}

void* get_current_stream([[maybe_unused]] c10::Device device) {
#ifdef NOPAD_WITH_CUDA
  if (device.is_cuda()) return c10::cuda::getCurrentCUDAStream(device.index()).stream();
#endif
  return nullptr;
}

bool is_capturing_graph([[maybe_unused]] c10::Device device) {
#ifdef NOPAD_WITH_CUDA
  if (device.is_cuda()) {
    return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
  }
#endif
  return false;
}

bool supports_bfloat16_gemm([[maybe_unused]] c10::Device device) {
  constexpr int kAmpereMajorVersion = 8;
  int major = kAmpereMajorVersion;  // If the query fails, the next kernel launch reports the error.
#ifdef NOPAD_WITH_CUDA
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device.index());
#endif
  return major >= kAmpereMajorVersion;
}

}  // namespace nopad
