#pragma once

#include <nopad/detection/query/config.h>
#include <nopad/detection/stages/detection_batch.h>

namespace nopad::detection {

/// `logits` and `boxes` have a row for each query. A box is (cx, cy, w, h), normalized by the
/// image size. As in Hugging Face transformers, the resulting boxes are not clipped.
DetectionBatch select_query_detections(const ImageBatch& logits, const ImageBatch& boxes,
                                       const PreparedImages& images, const QueryConfig& config);

}  // namespace nopad::detection
