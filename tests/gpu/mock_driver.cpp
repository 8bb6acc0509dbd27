// A preloaded mock of the CUDA driver queries that torch makes outside the dispatcher.
// tests/support/mock_gpu.py mocks the operators.
#include <cstdint>

namespace {

int8_t mock_device_count = 0;

}  // namespace

// The device count is 0 until this call, so that torch installs its fake CUDA device guard. That
// guard reports eight devices, and autograd queries each of them.
extern "C" void enable_mock_gpu() { mock_device_count = 8; }

// NOLINTBEGIN(readability-identifier-naming)
namespace c10::cuda {

int8_t device_count() noexcept { return mock_device_count; }

}  // namespace c10::cuda

extern "C" int cuDevicePrimaryCtxGetState(int /*device*/, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = 0;
  return 0;
}
// NOLINTEND(readability-identifier-naming)
