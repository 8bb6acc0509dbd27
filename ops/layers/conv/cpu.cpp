// Entry points of the float32 and float64 convolution kernels.
#include <nopad/ops/layers/conv/depthwise.h>
#include <nopad/ops/layers/conv/depthwise_gradient.h>
#include <nopad/ops/layers/conv/direct.h>
#include <nopad/ops/layers/conv/weight_gradient.h>
#include <nopad/ops/layers/conv/winograd_tiles.h>

namespace nopad {
namespace {

template <typename T>
void run(const PackWeight<T>& args, Workspace& /*workspace*/) {
  if (args.shape.is_depthwise()) return pack_depthwise_weight(args);
  pack_gemm_weight(args);
}

template <typename T>
void run(const Convolve<T>& args) {
  if (args.plan.shape.is_depthwise()) return convolve_in_blocks<DepthwiseConv<T>>(args);
  if (!args.plan.shape.uses_winograd()) return convolve_in_blocks<DirectConv<T>>(args);
  dispatch_stride(args.plan.shape, [&](auto stride) {
    convolve_in_blocks<WinogradConv<FloatWinogradGemm<T, stride>, stride, T>>(args);
  });
}

template <typename T>
void run(const WeightGradient<T>& args, Workspace& workspace) {
  if (args.plan.shape.is_depthwise()) return compute_depthwise_weight_gradient(args, workspace);
  WeightGradientGemm<T>(args, workspace).run();
}

}  // namespace

NOPAD_KERNEL(PackWeight<float>)
NOPAD_KERNEL(PackWeight<double>)
NOPAD_TASK_KERNEL(Convolve<float>)
NOPAD_TASK_KERNEL(Convolve<double>)
NOPAD_KERNEL(WeightGradient<float>)
NOPAD_KERNEL(WeightGradient<double>)

}  // namespace nopad
