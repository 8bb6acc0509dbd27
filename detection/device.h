#pragma once

#include <c10/core/Device.h>

#include <string>

namespace nopad::detection {

/// Parses a device `name`, and loads libtorch_cuda with dlopen if the device is a GPU. That library
/// takes seconds to load, so nopad-detect and C programs do not link to it.
c10::Device open_device(const std::string& name);

}  // namespace nopad::detection
