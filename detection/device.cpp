#include <ATen/Context.h>
#include <dlfcn.h>

#include <algorithm>

#include <nopad/detection/device.h>

namespace nopad::detection {

c10::Device open_device(const std::string& name) {
  const c10::Device device(name);
  if (device.is_cpu()) return device;
  TORCH_CHECK_VALUE(device.is_cuda(), "device must be cpu, cuda or cuda:N, got ", name);
  TORCH_CHECK_VALUE(dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_GLOBAL), dlerror());
  const size_t index = std::max<int>(device.index(), 0);
  TORCH_CHECK_VALUE(index < at::getNumGPUs(), "there is no GPU with index ", index,
                    ": the GPU count is ", at::getNumGPUs());
  return device;
}

}  // namespace nopad::detection
