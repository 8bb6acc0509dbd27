#pragma once

#include <nopad/detection/format/model_file.h>
#include <nopad/detection/graph/graph.h>

namespace nopad::detection {

/// The graph of each submodule, keyed by its qualified name, such as "roi_heads.box_head".
using Graphs = std::map<std::string, Graph>;

/// Returns the inference graphs of a `file` of any format version.
Graphs read_graphs(const ModelFile& file);

/// Builds the graphs of a version 1 `file`, which stores a tree of torchvision modules instead.
Graphs import_version_1(const ModelFile& file);

}  // namespace nopad::detection
