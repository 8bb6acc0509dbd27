#include <ATen/ops/empty.h>

#include <ranges>

#include <nopad/ops/layers/preprocess/resized_rows.h>
#include <nopad/ops/runtime/operator.h>
#include <nopad/ops/runtime/per_image.h>
#include <nopad/ops/runtime/task_kernel.h>

namespace nopad {
namespace {

template <typename Input>
std::vector<ResizedImage<Input>> make_image_descriptors(at::TensorList input,
                                                        c10::IntArrayRef reverse_channels,
                                                        const Layout& resized_layout,
                                                        const Layout& padded_layout,
                                                        bool is_centered) {
  std::vector<ResizedImage<Input>> images;
  for (int64_t i = 0; i < resized_layout.size(); ++i) {
    const at::Tensor& image = input[i];
    const Size size = resized_layout.sizes()[i], padded_size = padded_layout.sizes()[i];
    TORCH_CHECK_VALUE(size.height <= padded_size.height && size.width <= padded_size.width,
                      "resize_normalize: resized size ", size, " exceeds padded size ",
                      padded_size);
    const int64_t first_channel = reverse_channels[i] != 0 ? image.size(0) - 1 : 0;
    const Dim2 centering_offset{(padded_size.height - size.height) / 2,
                                (padded_size.width - size.width) / 2};
    images.push_back({image.const_data_ptr<Input>() + first_channel * image.stride(0),
                      reverse_channels[i] != 0 ? -image.stride(0) : image.stride(0),
                      {image.stride(1), image.stride(2)},
                      {image.size(1), image.size(2)},
                      to_dim2(size),
                      is_centered ? centering_offset : Dim2{0, 0},
                      padded_layout.offsets()[i],
                      padded_size.width});
  }
  return images;
}

template <typename T>
std::vector<ChannelNormalization<T>> make_channel_normalizations(c10::ArrayRef<double> mean,
                                                                 c10::ArrayRef<double> std,
                                                                 std::optional<double> pad_value) {
  std::vector<ChannelNormalization<T>> norms;
  for (const auto [channel_mean, channel_std] : std::views::zip(mean, std)) {
    auto& norm = norms.emplace_back(static_cast<T>(channel_mean), static_cast<T>(channel_std), 0);
    if (pad_value) norm.pad_value = (static_cast<T>(*pad_value) - norm.mean) / norm.std;
  }
  return norms;
}

void check_source_images(at::TensorList input, int64_t channels, at::ScalarType dtype) {
  const at::Tensor& first_image = input.front();
  for (const at::Tensor& image : input) {
    TORCH_CHECK_VALUE(image.dim() == 3 && image.sym_size(0) == channels && image.sym_numel() > 0,
                      "resize_normalize: each image must be non-empty and [", channels,
                      ", height, width], got ", image.sym_sizes());
    check_same_device("resize_normalize", "an image", image, "image 0", first_image);
    TORCH_CHECK_TYPE(image.dtype() == first_image.dtype() &&
                         (image.scalar_type() == at::kByte || image.scalar_type() == dtype),
                     "resize_normalize: images must be all uint8 or all ", dtype, ", got ",
                     image.scalar_type());
  }
}

/// Returns the `input` and `reverse_channels` arguments of the operator.
std::pair<std::vector<at::Tensor>, std::vector<int64_t>> unzip_source_images(
    c10::ArrayRef<ops::SourceImage> sources) {
  std::vector<at::Tensor> images;
  std::vector<int64_t> reverse_channels;
  for (const ops::SourceImage& source : sources) {
    images.push_back(source.pixels);
    reverse_channels.push_back(source.reverse_channels ? 1 : 0);
  }
  return {std::move(images), std::move(reverse_channels)};
}

at::Tensor resize_normalize_impl(at::TensorList input, c10::IntArrayRef reverse_channels,
                                 c10::SymIntArrayRef resized, c10::SymIntArrayRef padded,
                                 c10::ArrayRef<double> mean, c10::ArrayRef<double> std,
                                 at::ScalarType dtype, bool is_centered,
                                 std::optional<double> pad_value) {
  TORCH_CHECK_VALUE(!input.empty() && reverse_channels.size() == input.size() &&
                        resized.size() == 2 * input.size() && padded.size() == resized.size(),
                    "resize_normalize: input, reverse_channels, resized and padded must describe "
                    "the same non-zero number of images, got ",
                    input.size(), ", ", reverse_channels.size(), ", ", resized.size() / 2, " and ",
                    padded.size() / 2);
  TORCH_CHECK_VALUE(mean.size() == std.size(), "resize_normalize: mean has ", mean.size(),
                    " values but std has ", std.size());
  TORCH_CHECK_TYPE(dtype == at::kFloat || dtype == at::kDouble,
                   "resize_normalize: dtype must be float32 or float64, got ", dtype);
  const at::Tensor& first_image = input.front();
  check_source_images(input, std::ssize(mean), dtype);
  at::Tensor output =
      allocate_output({count_pixels(padded), std::ssize(mean)}, first_image.options().dtype(dtype));
  if (output.is_meta()) return output;

  Workspace workspace(first_image.device());
  dispatch_opmath_type(dtype, [&]<typename T>(T) {
    const auto channel_params = make_channel_normalizations<T>(mean, std, pad_value);
    const auto run = [&]<typename Input>(Input) {
      const auto images = make_image_descriptors<Input>(
          input, reverse_channels, Layout::from_flat(to_concrete_ints(resized)),
          Layout::from_flat(to_concrete_ints(padded)), is_centered);
      workspace.run(ResizeNormalize<T, Input>{
          workspace.upload(images), workspace.upload(channel_params), std::ssize(input),
          output.size(1), output.size(0), output.data_ptr<T>()});
    };
    first_image.scalar_type() == at::kByte ? run(uint8_t{}) : run(T{});
  });
  return output;
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  define_operator(library,
                  "resize_normalize(Tensor[] input, int[] reverse_channels, SymInt[] resized, "
                  "SymInt[] padded, float[] mean, float[] std, ScalarType dtype, "
                  "bool is_centered=False, float? pad_value=None) -> Tensor",
                  resize_normalize_impl);
}

}  // namespace

ImageBatch run_resize_job(const ResizeJob& job, const at::TensorOptions& options) {
  return ops::resize_normalize(job.images, job.resized, job.padded, job.mean, job.std,
                               options.dtype(box_dtype(options.dtype().toScalarType())),
                               job.letterbox)
      .to(options);
}

ResizedRows::ResizedRows(const ResizeJob& job)
    : norms_(make_channel_normalizations<float>(job.mean, job.std, job.letterbox.pad_value)) {
  const auto [images, reverse_channels] = unzip_source_images(job.images);
  check_source_images(images, std::ssize(norms_), at::kFloat);
  const int64_t max_width = std::ranges::max(job.resized.sizes(), {}, &Size::width).width;
  tables_ =
      allocate_output({std::ssize(images),
                       ResizeRows<float, float>::count_table_bytes(max_width * std::ssize(norms_))},
                      at::kByte);
  const auto prepare = [&]<typename Input>(std::vector<ResizedImage<Input>>& descriptors) {
    descriptors = make_image_descriptors<Input>(images, reverse_channels, job.resized, job.padded,
                                                job.letterbox.is_centered);
    for (int64_t i = 0; i < std::ssize(images); ++i) run_task_kernel(make_args(descriptors, i));
  };
  images.front().scalar_type() == at::kByte ? prepare(byte_images_) : prepare(float_images_);
}

int64_t ResizedRows::count_scratch_bytes(int64_t row_length) {
  return ResizeRows<float, float>::count_scratch_bytes(row_length);
}

template <typename Input>
ResizeRows<float, Input> ResizedRows::make_args(const std::vector<ResizedImage<Input>>& images,
                                                int64_t index) const {
  return {images[index], norms_.data(), std::ssize(norms_),
          static_cast<std::byte*>(tables_.data_ptr()) + index * tables_.size(1)};
}

void ResizedRows::write(int64_t index, RowRange rows, FeatureView<float> output,
                        std::byte* scratch) const {
  const auto run = [&](auto args) {
    args.rows = rows;
    args.output = output;
    args.scratch = scratch;
    run_task_kernel(args);
  };
  float_images_.empty() ? run(make_args(byte_images_, index))
                        : run(make_args(float_images_, index));
}

ImageBatch ops::resize_normalize(c10::ArrayRef<SourceImage> input, const Layout& resized_layout,
                                 const Layout& padded_layout, c10::ArrayRef<double> mean,
                                 c10::ArrayRef<double> std, const at::TensorOptions& options,
                                 const LetterboxOptions& letterbox) {
  if (input.empty()) return {at::empty({0, std::ssize(mean)}, options), padded_layout};
  const auto [images, reverse_channels] = unzip_source_images(input);
  return {call_operator<&resize_normalize_impl>(
              "nopad::resize_normalize", images, reverse_channels,
              to_sym_ints(resized_layout.flat()), to_sym_ints(padded_layout.flat()), mean, std,
              options.dtype().toScalarType(), letterbox.is_centered, letterbox.pad_value),
          padded_layout};
}

}  // namespace nopad
