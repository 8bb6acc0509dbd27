#include <nopad/ops/layers/conv/activation.h>
#include <nopad/ops/layers/silu/kernels.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

void run(const SiluRows& args, Workspace& workspace) {
  constexpr int64_t kValuesPerTask = 1 << 14;
  const auto run_row = [args](int64_t row) {
    for_each_masked_vector<float>(args.channels, [&](auto access) {
      const Vec<float> x[] = {access.load(args.input[row])};
      Vec<float> sigmoids[1];
      compute_finite_sigmoid(x, sigmoids);
      const Vec<float> sigmoid_x = sigmoids[0], y = x[0] * sigmoid_x;
      if (args.grad_output.values == nullptr) return access.store(args.output[row], y);
      access.store(args.output[row],
                   access.load(args.grad_output[row]) * multiply_add(y, 1 - sigmoid_x, sigmoid_x));
    });
  };
  for_each_index(workspace, args.row_count, run_row, ceil_div(kValuesPerTask, args.channels));
}

}  // namespace

NOPAD_KERNEL(SiluRows)

}  // namespace nopad
