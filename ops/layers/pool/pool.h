#pragma once

#include <nopad/ops/layers.h>

namespace nopad {

/// Checks a pooling `window`, and returns its output layout. Errors name the operator `op`.
Layout infer_pool_layout(const char* op, const Layout& input_layout, const ops::Window& window);

}  // namespace nopad
