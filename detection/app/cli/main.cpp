// nopad-detect, the C++ counterpart of `nopad detect`.
#include <CLI/CLI.hpp>
#include <unistd.h>
#include <vips/vips.h>

#include <csignal>
#include <cstdlib>
#include <iostream>

#include <nopad/detection/app/cli/image_io.h>
#include <nopad/detection/app/cli/yaml_names.h>
#include <nopad/detection/device.h>
#include <nopad/detection/errors.h>
#include <nopad/detection/graph/profile.h>
#include <nopad/ops/runtime/cpu_quota.h>

namespace nopad::app {
namespace {

struct Arguments {
  ValuesByFlag values_by_flag;
  std::string precision = "exact", device = "cpu";
  bool profile = false, is_recursive = false, class_agnostic_nms = false;
  DetectorOptions detector_options;
  DetectOptions options;
};

volatile std::sig_atomic_t received_signal = 0;

struct SignalInterrupt {};

/// The first SIGINT or SIGTERM only sets `received_signal`, so that the JSON output can be closed.
/// SIGPIPE and SIGXFSZ are ignored, so that a failed write returns an error code.
void install_signal_handlers() {
  struct sigaction action{};
  action.sa_handler = [](int signal_number) { received_signal = signal_number; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int signal_number : {SIGINT, SIGTERM}) sigaction(signal_number, &action, nullptr);
  for (const int signal_number : {SIGPIPE, SIGXFSZ}) std::signal(signal_number, SIG_IGN);
}

void flush_standard_output() {
  if (!std::cout.flush())
    throw fs::filesystem_error("", "standard output", {errno, std::generic_category()});
}

/// Prints each file's result and diagnostic, and a progress counter if stderr is a terminal.
class ProgressPrinter {
 public:
  explicit ProgressPrinter(const DetectOptions& options) : file_count_(options.files.size()) {
    if (options.json_path && is_standard_output(*options.json_path)) result_stream_ = &std::cerr;
  }

  void operator()(const std::string& result, const std::string& diagnostic) {
    if (is_terminal_) std::cerr << "\r\33[K";  // erases the counter
    if (!diagnostic.empty()) std::cerr << diagnostic << '\n';
    if (!result.empty()) *result_stream_ << result << '\n';
    flush_standard_output();
    if (received_signal != 0) throw SignalInterrupt();
    if (++finished_count_ < file_count_ && is_terminal_)
      std::print(std::cerr, "{} of {} images", finished_count_, file_count_);
  }

 private:
  size_t file_count_, finished_count_ = 0;
  std::ostream* result_stream_ = &std::cout;
  bool is_terminal_ = isatty(STDERR_FILENO) != 0;
};

std::string fold_text(const std::string& text) {
  using GlibString = std::unique_ptr<char, decltype(&g_free)>;
  const GlibString normalized(g_utf8_normalize(text.c_str(), -1, G_NORMALIZE_NFKC), g_free);
  return normalized ? GlibString(g_utf8_casefold(normalized.get(), -1), g_free).get() : text;
}

int run_detection(Arguments& args) {
  DetectOptions& options = args.options;
  options.read_yaml_names = read_yaml_names;
  options.fold_text = fold_text;
  options.parse_flags(args.values_by_flag);
  options.find_files(args.is_recursive);
  if (!options.model_path) options.model_path = default_model_path();
  const c10::Device device = detection::with_error_context(
      "--device " + args.device, [&] { return detection::open_device(args.device); });
  DetectorOptions& overrides = args.detector_options;
  overrides.device = device;
  overrides.batch_pixels = options.batch_pixels;
  overrides.threads = options.threads;
  overrides.score_threshold = options.threshold;
  overrides.detections_per_image = options.detections_per_image;
  overrides.precision = precision_named(args.precision);
  overrides.class_names = options.class_names;
  overrides.mean = options.mean;
  overrides.std = options.std;
  overrides.channel_order = options.channel_order.transform(parse_channel_order);
  if (args.class_agnostic_nms) overrides.class_agnostic_nms = true;
  const Detector detector =
      options.configure_detector(Detector::load(*options.model_path, overrides));
  std::optional<detection::Profile> profile;
  if (args.profile) profile.emplace(device);
  install_signal_handlers();
  const IoCallbacks callbacks{
      .decode_image = std::bind_back(decode_image, detector.channel_count()),
      .encode_jpeg = encode_jpeg,
      .log_progress = ProgressPrinter(options),
      .log_warning = [](const std::string& message) { std::println(std::cerr, "{}", message); }};
  JsonResultWriter json_writer = open_outputs(detector, options);
  try {
    const int64_t failure_count = detect_files(detector, options, callbacks, json_writer);
    json_writer.finish();
    if (profile) std::cerr << profile->format_table();
    return failure_count > 0 ? 1 : 0;
  } catch (const SignalInterrupt&) {
    if (const auto temp_path = json_writer.abort())
      std::println(std::cerr, "Interrupted. The partial results are in {}", temp_path->string());
    return 128 + received_signal;
  } catch (...) {
    json_writer.abort();
    throw;
  }
}

void add_flags(CLI::App& parser, Arguments& args) {
  DetectOptions& options = args.options;
  DetectorOptions& overrides = args.detector_options;
  const auto add = [&](const std::string& flag, auto& value, const std::string& help) {
    return parser.add_option(flag, value, help);
  };
  add("images", options.images, "image files, directories of images, or - for a list on stdin");
  add("--model", options.model_path, "a model file (default: a small person detector)");
  for (const FlagSpec& flag : get_detect_flags()) {
    CLI::Option* option = add(flag.name, args.values_by_flag[flag.name], flag.help);
    if (!flag.is_list)
      option->expected(1)->allow_extra_args(false)->multi_option_policy(
          CLI::MultiOptionPolicy::Throw);
    if (!flag.choices.empty()) option->check(CLI::IsMember(flag.choices));
  }
  parser.add_flag("--class-agnostic-nms", args.class_agnostic_nms,
                  "let a box suppress those of other classes too");
  parser.add_flag("--recursive", args.is_recursive, "also search subdirectories for images");
  add("--nms-threshold", overrides.nms_threshold, "the NMS IoU threshold (default: the model's)");
  add("--min-size", overrides.min_size, "the short side after resizing (default: the model's)");
  add("--max-size", overrides.max_size,
      "the limit on the long side (default: the model's, or 4 times --min-size if that is more)");
  add("--threshold", options.threshold,
      "the minimum score (default: the best one from training, or else 0.5; the JSON also has "
      "lower scores)");
  add("--tile", overrides.tile,
      "split larger images into tiles of this size, or 0 for none (default: the model's)");
  add("--detections-per-image", options.detections_per_image,
      "the detection limit (default: the model's, but none for labels and crops)");
  add("--batch-pixels", options.batch_pixels, "the number of pixels in a batch");
  add("--threads", options.threads, "inference threads (default: one for each available core)");
  add("--precision", args.precision,
      "exact (default), fast for 16-bit arithmetic, or int8 for the highest speed")
      ->check(CLI::IsMember({"exact", "fast", "int8"}));
  add("--device", args.device, "cpu (default), cuda or cuda:N");
  parser.add_flag("--profile", args.profile, "print the time of each layer on stderr");
  parser.set_version_flag("--version", "nopad " NOPAD_VERSION);
}

int run_command(int argc, char** argv) {
  Arguments args;
  CLI::App parser("Find objects in images.", "nopad-detect");
  add_flags(parser, args);
  CLI11_PARSE(parser, argc, argv);
  for (const char* argument : std::span(argv, argc).subspan(1))
    args.options.command_line.append(argument).push_back('\0');
  g_setenv("VIPS_WARNING", "0", TRUE);  // libvips' warnings do not identify the file
  TORCH_CHECK(VIPS_INIT(argv[0]) == 0, "cannot initialize libvips: ", vips_error_buffer());
  vips_concurrency_set(std::min(vips_concurrency_get(), default_thread_count()));
  vips_cache_set_max(0);  // each file is read once
  return run_detection(args);
}

}  // namespace
}  // namespace nopad::app

int main(int argc, char** argv) {
  try {
    const int status = nopad::app::run_command(argc, argv);
    nopad::app::flush_standard_output();
    // All outputs are closed. This skips libtorch's slow static destructors.
    std::quick_exit(status);
  } catch (const std::exception& error) {
    std::cerr << "nopad-detect: " << nopad::detection::get_error_message(error) << '\n';
    return 1;
  }
}
