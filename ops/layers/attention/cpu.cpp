#include <nopad/ops/layers/attention/backward.h>
#include <nopad/ops/layers/attention/forward.h>

namespace nopad {

NOPAD_TASK_KERNEL(AttendQueries)
NOPAD_KERNEL(AttentionForward<float>)
NOPAD_KERNEL(AttentionForward<double>)
NOPAD_KERNEL(AttentionBackward<float>)
NOPAD_KERNEL(AttentionBackward<double>)

}  // namespace nopad
