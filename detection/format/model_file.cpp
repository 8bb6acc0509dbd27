// Reads safetensors files: a little-endian 64-bit header size, a JSON header, and raw tensor data.
#include <ATen/ops/empty.h>
#include <c10/util/FunctionRef.h>

#include <bit>
#include <cstring>
#include <fstream>

#include <nopad/detection/format/json.h>
#include <nopad/detection/format/model_file.h>

namespace nopad::detection {
namespace {

static_assert(std::endian::native == std::endian::little);

/// Copies `byte_count` bytes from `offset` in the file to `destination`.
using ReadBytes = c10::function_ref<void(int64_t offset, void* destination, int64_t byte_count)>;

at::ScalarType parse_safetensors_dtype(const std::string& name) {
  static const std::map<std::string, at::ScalarType> dtypes = {
      {"F64", at::kDouble}, {"F32", at::kFloat}, {"F16", at::kHalf},  {"BF16", at::kBFloat16},
      {"I64", at::kLong},   {"I32", at::kInt},   {"I16", at::kShort}, {"I8", at::kChar},
      {"U8", at::kByte},    {"BOOL", at::kBool}};
  TORCH_CHECK_VALUE(dtypes.contains(name), "dtype ", name, " is not supported");
  return dtypes.at(name);
}

/// The tensor data after the header. `offset` and `size` are its position and length in bytes.
struct DataSection {
  int64_t offset, size;
  int64_t allocated_bytes = 0;  // The total of all tensors so far, whose byte ranges may overlap.
};

at::Tensor read_tensor(ReadBytes read_bytes, const nlohmann::json& entry,
                       DataSection& data_section) {
  constexpr size_t kMaxRank = 8;
  const at::ScalarType dtype = parse_safetensors_dtype(entry.at("dtype").get<std::string>());
  const auto shape = entry.at("shape").get<std::vector<int64_t>>();
  const auto [begin_offset, end_offset] = entry.at("data_offsets").get<std::array<int64_t, 2>>();
  check_range("data_offsets[0]", begin_offset, 0, end_offset);
  TORCH_CHECK_VALUE(end_offset <= data_section.size, "the file is truncated: expected at least ",
                    end_offset, " bytes of tensor data, got ", data_section.size);
  check_limit("the number of dimensions", shape.size(), kMaxRank);
  auto byte_count = static_cast<int64_t>(c10::elementSize(dtype));
  for (const int64_t size : shape) {
    TORCH_CHECK_VALUE(size >= 0 && !__builtin_mul_overflow(byte_count, size, &byte_count),
                      "invalid shape ", c10::IntArrayRef(shape));
  }
  check_equal("the byte count between data_offsets", end_offset - begin_offset, byte_count);
  data_section.allocated_bytes += byte_count;
  check_limit("the byte count of all tensors", data_section.allocated_bytes, data_section.size);
  at::Tensor tensor = at::empty(shape, dtype);
  if (byte_count > 0) read_bytes(data_section.offset + begin_offset, tensor.data_ptr(), byte_count);
  return tensor;
}

/// Returns the error message for a file that is not safetensors, based on its first bytes.
std::string describe_unsupported_file(std::string_view first_bytes) {
  if (first_bytes.contains("nopad-checkpoint")) {
    return "a checkpoint of nopad train, which only --resume reads: use best.safetensors or "
           "model.safetensors from the same directory";
  }
  if (first_bytes.contains("ultralytics.nn.")) {
    return "Ultralytics weights, which would run code to load: export them with "
           "`yolo export model=FILE.pt format=onnx`, and open the ONNX file";
  }
  if (first_bytes.contains("models.yolo\n")) {
    return "YOLOv5 weights, which would run code to load: export them with YOLOv5's "
           "`export.py --weights FILE.pt --include onnx`, and open the ONNX file";
  }
  if (first_bytes.starts_with("\x08")) {  // The protobuf tag of ONNX's ir_version field.
    return "an ONNX file, which only the Python package opens, and only with the suffix .onnx: "
           "convert it with nopad convert";
  }
  if (first_bytes.starts_with("PK\3\4") ||
      first_bytes.starts_with("\x80\2")) {  // A zip file or a pickle.
    return "weights of torch.save, not a model file: convert them with nopad convert";
  }
  return "not a safetensors file: write one with nopad.save";
}

/// Returns the error message for a `directory` that was passed instead of a model file.
std::string describe_model_directory(const std::filesystem::path& directory) {
  if (exists(directory / "config.json"))
    return "a transformers model directory, not a model file: convert it with nopad convert";
  for (const auto& path : {directory / "best.safetensors", directory / "model.safetensors"}) {
    if (exists(path)) return "a directory, not a model file: use " + path.string();
  }
  return "a directory, not a model file";
}

ModelFile read_model_file(int64_t file_size, ReadBytes read_bytes) {
  constexpr int64_t kHeaderOffset = 8, kFileTypeDetectionBytes = 4096, kMaxHeaderBytes = 16 << 20;
  constexpr size_t kMaxTensors = 50'000;
  int64_t header_size = 0;
  std::string first_bytes(std::min(file_size, kFileTypeDetectionBytes), '\0');
  if (file_size > kHeaderOffset) {
    read_bytes(0, &header_size, sizeof(header_size));
    read_bytes(0, first_bytes.data(), std::ssize(first_bytes));
  }
  TORCH_CHECK_VALUE(header_size > 0 && first_bytes[kHeaderOffset] == '{',
                    describe_unsupported_file(first_bytes));
  check_limit("the header size in bytes", header_size, kMaxHeaderBytes);
  const int64_t data_offset = kHeaderOffset + header_size;
  TORCH_CHECK_VALUE(data_offset <= file_size, "the file is truncated: expected at least ",
                    data_offset, " bytes, got ", file_size);
  std::string header_text(header_size, '\0');
  read_bytes(kHeaderOffset, header_text.data(), header_size);

  ModelFile file;
  const nlohmann::json entries = with_error_context("the header is corrupt", [&] {
    nlohmann::json header = parse_json(header_text);
    if (header.contains("__metadata__")) header["__metadata__"].get_to(file.metadata);
    header.erase("__metadata__");
    return header;
  });
  file = upgrade_model_file(std::move(file));
  check_limit("the number of tensors", entries.size(), kMaxTensors);
  DataSection data_section{data_offset, file_size - data_offset};
  for (const auto& [name, entry] : entries.items()) {
    file.tensors[name] = with_error_context(
        "tensor " + name, [&] { return read_tensor(read_bytes, entry, data_section); });
  }
  return file;
}

}  // namespace

ModelFile ModelFile::read(const std::filesystem::path& path) {
  return with_error_context(path.string(), [&] {
    TORCH_CHECK_VALUE(exists(path), "no such file");
    TORCH_CHECK_VALUE(!is_directory(path), describe_model_directory(path));
    TORCH_CHECK_VALUE(is_regular_file(path), "not a regular file");
    std::ifstream stream(path, std::ios::binary);
    TORCH_CHECK_VALUE(stream.is_open(),
                      "cannot be opened: ", std::generic_category().message(errno));
    return read_model_file(file_size(path), [&](int64_t offset, void* destination, int64_t count) {
      stream.seekg(offset).read(static_cast<char*>(destination), count);
      TORCH_CHECK_VALUE(stream.good(), "cannot read ", count, " bytes at offset ", offset);
    });
  });
}

ModelFile ModelFile::parse(std::span<const std::byte> bytes) {
  return read_model_file(std::ssize(bytes), [&](int64_t offset, void* destination, int64_t count) {
    std::memcpy(destination, bytes.data() + offset, count);
  });
}

const std::string& ModelFile::get_metadata(const std::string& key) const {
  TORCH_CHECK_VALUE(metadata.contains(key), "the metadata has no key \"", key, "\"");
  return metadata.at(key);
}

}  // namespace nopad::detection
