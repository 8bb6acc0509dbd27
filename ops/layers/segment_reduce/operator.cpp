#include <nopad/nested/segments.h>
#include <nopad/ops/layers/segment_reduce/chunk_plan.h>
#include <nopad/ops/runtime/linear_autograd.h>
#include <nopad/ops/runtime/operator.h>
#include <nopad/ops/statistics.h>

namespace nopad {

ChunkPlan::ChunkPlan(Workspace& workspace, c10::IntArrayRef offsets, int64_t channels,
                     int remaining_passes)
    : workspace_(&workspace),
      is_cuda_(workspace.backend() == Backend::kCuda),
      remaining_passes_(remaining_passes) {
  const bool is_last_pass = is_cuda_ && remaining_passes == 1;
  for (const int64_t row_count : offsets_to_counts(offsets)) {
    const int64_t chunk_count = is_last_pass ? 1 : ceil_div(row_count, kChunkRows);
    chunk_offsets_.push_back(chunk_offsets_.back() + std::max<int64_t>(chunk_count, 1));
  }
  std::vector<int64_t> all_offsets = offsets.vec();
  all_offsets.append_range(chunk_offsets_);
  const int64_t* uploaded = workspace.upload(all_offsets);
  chunks_ = {uploaded, uploaded + offsets.size(), std::ssize(offsets) - 1, chunk_offsets_.back(),
             channels};
}

at::Tensor ChunkPlan::reduce_chunk_sums(const at::Tensor& chunk_sums) const {
  if (is_cuda_ ? remaining_passes_ == 1 : chunks_.chunk_count == chunks_.segment_count)
    return chunk_sums;
  return ChunkPlan(*workspace_, chunk_offsets_, chunk_sums.size(1), remaining_passes_ - 1)
      .sum(chunk_sums);
}

at::Tensor ChunkPlan::sum(const at::Tensor& input) const {
  const at::Tensor chunk_sums =
      allocate_output({chunks_.chunk_count, chunks_.channels}, input.options().dtype(at::kDouble));
  dispatch_float_type(input.scalar_type(), [&]<typename T>(T) {
    workspace_->run(
        SumChunks<T>{chunks_, input.const_data_ptr<T>(), chunk_sums.data_ptr<double>()});
  });
  return reduce_chunk_sums(chunk_sums);
}

namespace {

at::Tensor sum_segments(const at::Tensor& input, c10::SymIntArrayRef offsets,
                        at::ScalarType dtype) {
  check_floating("segment_sums", "input", input);
  TORCH_CHECK_VALUE(!offsets.empty(), "segment_sums: offsets must not be empty");
  TORCH_CHECK_VALUE(input.dim() == 2 && input.scalar_type() == dtype,
                    "segment_sums: input must be ", dtype, " [rows, channels], got ",
                    input.scalar_type(), " ", input.sym_sizes());
  if (input.is_meta()) {
    return allocate_output({std::ssize(offsets) - 1, input.sym_size(1)},
                           input.options().dtype(at::kDouble));
  }
  Workspace workspace(input.device());
  check_offsets("segment_sums: offsets", to_concrete_ints(offsets), input.size(0));
  return ChunkPlan(workspace, to_concrete_ints(offsets), input.size(1)).sum(input.contiguous());
}

at::Tensor broadcast_segments(const at::Tensor& values, c10::SymIntArrayRef offsets,
                              at::ScalarType dtype) {
  const char* op = "segment_sums_backward";
  TORCH_CHECK_VALUE(values.dim() == 2 && values.sym_size(0) + 1 == std::ssize(offsets) &&
                        values.scalar_type() == at::kDouble,
                    op, ": input must be float64 [", std::ssize(offsets) - 1, ", channels], got ",
                    values.scalar_type(), " ", values.sym_sizes());
  at::Tensor output =
      allocate_output({offsets.back(), values.sym_size(1)}, values.options().dtype(dtype));
  check_floating(op, "output", output);
  if (output.is_meta()) return output;

  Workspace workspace(values.device());
  check_offsets("segment_sums_backward: offsets", to_concrete_ints(offsets), output.size(0));
  const ChunkPlan plan(workspace, to_concrete_ints(offsets), values.size(1));
  const at::Tensor rows = values.contiguous();
  dispatch_float_type(dtype, [&]<typename T>(T) {
    workspace.run(
        BroadcastSegments<T>{plan.chunks(), rows.const_data_ptr<double>(), output.data_ptr<T>()});
  });
  return output;
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  const std::string arguments = "(Tensor input, SymInt[] offsets, ScalarType dtype) -> Tensor";
  define_operator(library, "segment_sums" + arguments, sum_segments, make_linear_autograd());
  define_operator(library, "segment_sums_backward" + arguments, broadcast_segments,
                  make_linear_autograd());
}

}  // namespace

at::Tensor ops::segment_sums(const at::Tensor& rows, c10::IntArrayRef offsets) {
  return call_operator<&sum_segments>("nopad::segment_sums", rows, to_sym_ints(offsets),
                                      rows.scalar_type());
}

at::Tensor ops::segment_means(const at::Tensor& rows, c10::IntArrayRef offsets) {
  return segment_sums(rows, offsets)
      .div(copy_to_device(offsets_to_counts(offsets), rows.device()).unsqueeze(1));
}

at::Tensor ops::segment_broadcast(const at::Tensor& values, c10::IntArrayRef offsets) {
  return call_operator<&broadcast_segments>("nopad::segment_sums_backward", values.to(at::kDouble),
                                            to_sym_ints(offsets), values.scalar_type());
}

}  // namespace nopad
