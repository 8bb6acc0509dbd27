#pragma once

#include <nopad/detection/graph/graph.h>
#include <nopad/ops/attention.h>

namespace nopad::detection {

ops::AttentionOptions parse_attention_options(const Node& node);

/// Limits the number of (query, key) pairs, which is quadratic in the image area.
void check_query_key_pair_count(Size query_map_size, Size key_map_size, int64_t group_count);

}  // namespace nopad::detection
