#pragma once

#include "reference_graph.h"

namespace nopad::detection {

/// Returns a graph that is valid for images of any size, with the expected outputs for `input`.
/// The seeds 2n and 2n + 1 together contain every type of block.
ReferenceGraph make_random_graph(int seed, const ImageBatch& input);

}  // namespace nopad::detection
