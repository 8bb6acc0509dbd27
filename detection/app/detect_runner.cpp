#include <format>
#include <future>
#include <ranges>

#include <nopad/detection/app/detect_runner.h>
#include <nopad/detection/app/label_files.h>
#include <nopad/detection/app/progress_log.h>
#include <nopad/detection/app/visualization_writer.h>
#include <nopad/detection/errors.h>
#include <nopad/detection/stages/pixel_view.h>
#include <nopad/ops/runtime/cpu_quota.h>
#include <nopad/ops/runtime/parallel.h>

namespace nopad::app {
namespace {

constexpr int64_t kDefaultBatchPixels = int64_t{1} << 21;
constexpr size_t kMaxBatchFiles = 64;
// These three limit the memory of the files that are decoded concurrently.
constexpr int64_t kMaxDecoderThreads = 8, kMaxDecodingPixels = int64_t{1} << 26;
constexpr uintmax_t kMaxDecodingFileBytes = 32 << 20;

/// The state of one input file. `image` is empty for videos, failed files and skipped files.
struct InputFile {
  size_t index;  // in DetectOptions::files
  std::optional<std::string> error{};
  SourceId source{};
  std::optional<std::vector<std::string>> resumed_entries{};  // an earlier run's JSON entries
  Uint8Image image{};
  std::vector<Detection> detections{};

  bool has_image() const { return !error && image.pixels.defined(); }
  Size size() const { return {image.pixels.size(0), image.pixels.size(1)}; }
};

/// Calls `function` unless `error` is set. Stores the message of an exception in `error`, so that a
/// corrupt or oversized file does not abort the run.
void capture_error(std::optional<std::string>& error, c10::function_ref<void()> function) {
  try {
    if (!error) function();
  } catch (const c10::Error& exception) {
    error = detection::get_error_message(exception);
  } catch (const std::bad_alloc&) {
    error = "there is not enough memory";
  }
}

/// If the batch fails, each image is retried separately, so that only the bad one gets an error.
void detect_batch(const Detector& detector, std::span<InputFile> batch) {
  std::optional<std::string> error;
  capture_error(error, [&] {
    auto inputs = batch | std::views::filter(&InputFile::has_image);
    std::vector<PixelView> views;
    for (const InputFile& input : inputs)
      views.push_back(detection::make_pixel_view(input.image.pixels));
    for (auto&& [input, detections] : std::views::zip(inputs, detector.detect(views)))
      input.detections = std::move(detections);
  });
  if (!error) return;
  if (batch.size() == 1) {
    batch.front().error = error;
    return;
  }
  for (InputFile& input : batch) detect_batch(detector, {&input, 1});
}

/// Reads the inputs of one call of `detect_files`, and writes their outputs.
class DetectRunner {
 public:
  DetectRunner(const Detector& detector, const DetectOptions& options, const IoCallbacks& callbacks,
               JsonResultWriter& json_writer)
      : detector_(detector),
        options_(options),
        callbacks_(callbacks),
        json_writer_(json_writer),
        metadata_(ClassMetadata::from_detector(detector)),
        visualizations_(options) {
    if (options.label_directory) label_files_.emplace(options, detector);
    if (label_files_ && options.shard_index == 0)
      std::ranges::for_each(label_files_->describe_omitted_classes(),
                            std::cref(callbacks.log_warning));
    // An existing label file marks its image as finished, so --labels needs a progress log only to
    // restore the entries of --json.
    auto log_directory =
        options.crop_directory ? options.crop_directory : options.drawing_directory;
    if (!log_directory && options.json_path) log_directory = options.label_directory;
    if (log_directory) progress_log_.emplace(*log_directory, compute_run_signature());
  }

  int64_t run() {
    const size_t file_count = options_.files.size();
    const size_t end = file_count * (options_.shard_index + 1) / options_.shard_count;
    const auto start_reading = [&](size_t begin) {
      return std::async(std::launch::async, &DetectRunner::read_batch, this, begin, end);
    };
    int64_t failure_count = 0;
    auto next_batch = start_reading(file_count * options_.shard_index / options_.shard_count);
    for (auto batch = next_batch.get(); !batch.empty(); batch = next_batch.get()) {
      next_batch = start_reading(batch.back().index + 1);
      detect_batch(detector_, batch);
      for (InputFile& input : batch) {
        const std::string path = options_.files[input.index];
        std::string summary;
        if (has_video_extension(path)) {
          process_video(input);
        } else {
          summary = write_outputs(input);
        }
        if (input.error) ++failure_count;
        const std::string diagnostic = input.error.value_or(c10::Join("; ", input.image.warnings));
        callbacks_.log_progress(input.error || summary.empty() ? "" : path + summary,
                                diagnostic.empty() ? "" : std::format("{}: {}", path, diagnostic));
      }
    }
    if (progress_log_) progress_log_->remove_file();
    return failure_count;
  }

 private:
  /// Returns a string of all inputs, other than the images, that affect the results.
  std::string compute_run_signature() const {
    std::string signature = std::format("{}\n{} of {}", options_.command_line, options_.shard_index,
                                        options_.shard_count);
    for (const auto& path :
         {options_.model_path, options_.annotations_path, options_.class_names_path}) {
      std::error_code error;
      const auto write_time = fs::last_write_time(path.value_or(""), error);
      signature += std::format("\n{}", write_time.time_since_epoch().count());
    }
    return signature + std::format("\n{}", options_.get_threshold(detector_));
  }

  /// Sets `input.source`, and also `input.resumed_entries` if all of the input's outputs exist.
  void look_up_progress(InputFile& input) {
    if (!label_files_ && !progress_log_) return;
    input.source = compute_source_id(options_.files[input.index]);
    if (label_files_ && !label_files_->has_label_file(input.index, input.source)) return;
    input.resumed_entries = progress_log_ ? progress_log_->find_entries(input.index, input.source)
                                          : std::vector<std::string>();
  }

  void decode_input(InputFile& input) const {
    const ThreadCountScope single_thread(1);  // the other threads are running the detector
    capture_error(input.error, [&] {
      const auto raw_image = callbacks_.decode_image(options_.files[input.index]);
      TORCH_CHECK_VALUE(raw_image, raw_image.error());
      input.image = convert_image(*raw_image, detector_.channel_count(), detector_.white());
    });
  }

  /// Decodes each of `inputs` on its own thread. A file that fails is retried alone, since libvips
  /// has one error buffer for all threads, and since the others may have exhausted the memory.
  void decode_concurrently(std::span<InputFile* const> inputs) const {
    if (inputs.size() > 1) {
      std::vector<std::future<void>> futures;
      for (InputFile* input : inputs)
        futures.push_back(std::async([this, input] { decode_input(*input); }));
      for (std::future<void>& future : futures) future.get();
    }
    for (InputFile* input : inputs) {
      if (input->has_image()) continue;
      input->error.reset();
      decode_input(*input);
    }
  }

  /// Returns how many files to decode at a time, if none is larger than those read so far.
  int64_t get_decoder_count() const {
    if (max_image_pixels_ == 0) return 1;
    const int64_t max_pixels = options_.batch_pixels.value_or(kMaxDecodingPixels);
    return std::max<int64_t>(
        1, std::min({thread_count_, kMaxDecoderThreads, max_pixels / max_image_pixels_}));
  }

  std::vector<InputFile> read_batch(size_t begin, size_t end) {
    end = std::min(end, begin + kMaxBatchFiles);
    std::vector<InputFile> batch;
    batch.reserve(kMaxBatchFiles);  // keeps the pointers in `group` valid
    int64_t remaining_pixels = options_.batch_pixels.value_or(kDefaultBatchPixels);
    for (size_t index = begin; index < end && remaining_pixels > 0;) {
      std::vector<InputFile*> group;
      for (uintmax_t file_bytes = 0; index < end && std::ssize(group) < get_decoder_count();
           ++index) {
        std::error_code error;  // Decoding reports a file that cannot be read.
        const uintmax_t size = fs::file_size(options_.files[index], error);
        if (!error) file_bytes += size;
        if (file_bytes > kMaxDecodingFileBytes && !group.empty()) break;
        InputFile& input = batch.emplace_back(InputFile{index});
        if (has_video_extension(options_.files[index])) continue;
        capture_error(input.error, [&] { look_up_progress(input); });
        if (!input.error && !input.resumed_entries) group.push_back(&input);
      }
      decode_concurrently(group);
      for (const InputFile* input : group | std::views::filter(&InputFile::has_image)) {
        remaining_pixels -= input->size().pixels();
        max_image_pixels_ = std::max(max_image_pixels_, input->size().pixels());
      }
    }
    return batch;
  }

  void process_video(InputFile& input) {
    const fs::path& path = options_.files[input.index];
    const auto process = [&](const std::optional<fs::path>& drawing) {
      if (const auto result = callbacks_.process_video(path, drawing); !result)
        input.error = result.error();
    };
    if (!callbacks_.process_video) {
      input.error = "nopad-detect does not read video; use `nopad detect`";
    } else if (options_.drawing_directory) {
      visualizations_.draw_video(input.index, process);
    } else {
      process(std::nullopt);
    }
    if (input.error) json_writer_.add_error(path, *input.error);
  }

  /// Writes every output of an image, and returns the text to print after its path.
  std::string write_outputs(InputFile& input) {
    if (input.resumed_entries) {
      for (const std::string& entry : *input.resumed_entries) json_writer_.add_entry(entry);
      return progress_log_ ? ": finished by an earlier run" : ": has a label file already";
    }
    const fs::path& path = options_.files[input.index];
    std::vector<Detection>& detections = input.detections;
    std::vector<std::string> entries;
    capture_error(input.error, [&] {
      entries = json_writer_.add_image({input.index, path, input.size(), input.image.warnings},
                                       detections);
    });
    if (input.error) json_writer_.add_error(path, *input.error);
    const double threshold = options_.get_threshold(detector_);
    std::erase_if(detections, [&](const Detection& box) { return box.score < threshold; });
    if ((label_files_ || options_.crop_directory) &&
        options_.detections_per_image == std::ssize(detections)) {
      input.image.warnings.push_back(std::format(
          "--detections-per-image {} is reached, so objects may be missing", detections.size()));
    }
    std::string summary;
    capture_error(input.error, [&] {
      summary = format_summary(input);
      const std::vector<fs::path> output_paths = visualizations_.write(
          input.index, input.source, input.image.pixels, detections, metadata_, callbacks_);
      if (label_files_ && !label_files_->write(input.index, input.source, input.size(), detections))
        summary += "; its existing label file is kept";
      if (progress_log_) progress_log_->append(input.index, input.source, output_paths, entries);
    });
    return summary;
  }

  std::string format_summary(const InputFile& input) const {
    std::string list;
    for (const Detection& detection : input.detections)
      list += (list.empty() ? "" : ", ") + metadata_.format_detection(detection);
    return std::format(" ({} x {}): {}", input.size().width, input.size().height,
                       list.empty() ? "nothing found" : list);
  }

  const Detector& detector_;
  const DetectOptions& options_;
  const IoCallbacks& callbacks_;
  JsonResultWriter& json_writer_;
  ClassMetadata metadata_;
  VisualizationWriter visualizations_;
  std::optional<LabelFiles> label_files_;
  std::optional<ProgressLog> progress_log_;
  int64_t thread_count_ = options_.threads.value_or(default_thread_count());
  int64_t max_image_pixels_ = 0;
};

}  // namespace

JsonResultWriter open_outputs(const Detector& detector, const DetectOptions& options) {
  const bool is_coco = options.json_format == "coco",
             is_json_lines = options.json_format == "jsonl";
  const bool has_video = std::ranges::any_of(options.files, has_video_extension);
  TORCH_CHECK_VALUE(is_coco || !options.annotations_path, "--annotations needs --format coco");
  TORCH_CHECK_VALUE(!has_video || !is_coco, "--format coco does not support video");
  TORCH_CHECK_VALUE(!has_video || (!options.label_directory && !options.crop_directory),
                    "--labels and --crops do not support video");
  TORCH_CHECK_VALUE(options.json_path || !is_json_lines,
                    "--format jsonl needs --json, with a file or - for the standard output");
  std::vector<fs::path> inputs = options.files;
  for (const auto& path : {options.model_path, options.annotations_path, options.class_names_path})
    inputs.push_back(path.value_or(""));
  if (std::ranges::contains(options.images, fs::path("-"))) inputs.emplace_back("/dev/stdin");
  const OverwriteGuard guard(inputs);
  if (options.json_path) guard.check(*options.json_path, FileType::kText);
  if (options.drawing_directory) {
    const VisualizationWriter visualizations(options);
    for (size_t index = 0; index < options.files.size(); ++index) {
      const fs::path path = visualizations.get_preferred_drawing_path(index);
      guard.check(path, has_video_extension(path) ? FileType::kVideo : FileType::kImage);
      TORCH_CHECK_VALUE(!options.is_json_path(path), path.string(),
                        " would be written by both --json and --draw");
    }
  }
  std::optional<CocoIds> coco_ids;
  if (is_coco)
    coco_ids.emplace(options.files, detector, options.annotations_path, options.fold_text);
  if (options.label_directory) LabelFiles(options, detector).create_class_list();
  for (const auto& directory :
       {options.drawing_directory, options.crop_directory, options.label_directory}) {
    if (directory) fs::create_directories(*directory);
  }
  return {detector, options.json_path, std::move(coco_ids), is_json_lines};
}

int64_t detect_files(const Detector& detector, const DetectOptions& options,
                     const IoCallbacks& callbacks, JsonResultWriter& json_writer) {
  return DetectRunner(detector, options, callbacks, json_writer).run();
}

}  // namespace nopad::app
