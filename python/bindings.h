#pragma once

#include <pybind11/pybind11.h>

namespace nopad {

/// Binds executable graphs, and the list of supported elementwise functions.
void bind_graphs(pybind11::module_& module);

/// Binds the configs and the processing stages of every detector architecture.
void bind_stages(pybind11::module_& module);

/// Binds the image and file handling of the command-line interface.
void bind_files(pybind11::module_& module);

}  // namespace nopad
