#include "common/files/safetensors.h"

#include <algorithm>
#include <utility>

#include <nlohmann/json.hpp>

namespace gemmd::files {
namespace {

using Json = nlohmann::json;
using enum DataType;

constexpr std::pair<std::string_view, DataType> kTypes[] = {
    {"F64", kF64},        {"F32", kF32},        {"F16", kF16},   {"BF16", kBF16}, {"I8", kI8},
    {"F8_E4M3", kF8E4M3}, {"F8_E5M2", kF8E5M2}, {"F4", kF4E2M1}, {"I16", kI16},   {"I32", kI32},
    {"F8_E8M0", kF8E8M0}, {"I64", kI64},        {"U8", kU8},     {"C64", kC64},   {"BOOL", kBool}};
constexpr size_t kLengthBytes = 8;
constexpr uint64_t kLongestHeader = 100'000'000;  // The format's own limit.

[[noreturn]] void Malformed(const std::string& what) {
  throw FileError("its .safetensors header is malformed: " + what);
}

std::string SomeNames(const Json& tensors) {
  constexpr int kListed = 8;
  std::string names;
  int count = 0;
  for (const auto& entry : tensors.items()) {
    if (count++ == kListed) return names + ", ...";
    names += (count > 1 ? ", " : "") + entry.key();
  }
  return names;
}

const Json& Choose(const Json& tensors, const std::string& name) {
  if (tensors.empty()) throw FileError("it holds no tensors");
  if (name.empty() && tensors.size() == 1) return tensors.front();
  if (tensors.contains(name)) return tensors[name];
  throw FileError((name.empty() ? "it holds " + std::to_string(tensors.size()) + " tensors"
                                : "it has no tensor '" + name + "'") +
                  "; choose one with FILE:TENSOR from " + SomeNames(tensors));
}

std::optional<DataType> TypeOf(const Json& tensor) {
  if (!tensor.contains("dtype") || !tensor["dtype"].is_string()) Malformed("dtype is missing");
  const auto& dtype = tensor["dtype"].get_ref<const std::string&>();
  for (const auto& [name, type] : kTypes) {
    if (name == dtype) return type;
  }
  return std::nullopt;
}

std::vector<int64_t> Numbers(const Json& tensor, const std::string& key) {
  const auto is_size = [](const Json& number) {
    return number.is_number_unsigned() && number.get<int64_t>() >= 0;
  };
  if (!tensor.contains(key) || !tensor[key].is_array() ||
      !std::all_of(tensor[key].begin(), tensor[key].end(), is_size)) {
    Malformed(key + " is not a list of sizes");
  }
  return tensor[key];
}

Json TensorsIn(std::string_view file) {
  const uint64_t length = SafetensorsHeaderBytes(file) - kLengthBytes;
  file.remove_prefix(kLengthBytes);
  if (file.size() < length) ThrowTruncated("the header", length, file.size());
  Json tensors = Json::parse(file.substr(0, length), nullptr, /*allow_exceptions=*/false);
  if (!tensors.is_object()) Malformed("it is not a JSON object");
  tensors.erase("__metadata__");
  return tensors;
}

TensorEntry Locate(const Json& tensor, int64_t header_bytes, int64_t file_bytes) {
  TensorEntry entry = {.type = TypeOf(tensor)};
  if (!entry.type) return entry;
  entry.shape = Numbers(tensor, "shape");
  entry.bytes = BytesOf(*entry.type, entry.shape);
  const std::vector<int64_t> range = Numbers(tensor, "data_offsets");
  if (range.size() != 2 || range[1] - range[0] != entry.bytes) {
    Malformed("data_offsets do not span the " + std::to_string(entry.bytes) +
              " bytes of the shape");
  }
  const int64_t data_bytes = std::max<int64_t>(file_bytes - header_bytes, 0);
  if (range[1] > data_bytes) ThrowTruncated("the data", range[1], data_bytes);
  entry.offset = header_bytes + range[0];
  return entry;
}

}  // namespace

int64_t SafetensorsHeaderBytes(std::string_view start) {
  if (start.size() < kLengthBytes) ThrowTruncated("the header", kLengthBytes, start.size());
  const uint64_t length = LittleEndian(start.substr(0, kLengthBytes));
  if (length > kLongestHeader) Malformed("it claims " + std::to_string(length) + " bytes");
  return static_cast<int64_t>(kLengthBytes + length);
}

Array ParseSafetensors(std::string_view file, const std::string& name) {
  const Json tensors = TensorsIn(file);
  const Json& tensor = Choose(tensors, name);
  const TensorEntry entry = Locate(tensor, SafetensorsHeaderBytes(file), std::ssize(file));
  if (!entry.type) {
    throw FileError("its dtype '" + tensor["dtype"].get<std::string>().substr(0, 32) +
                    "' is not supported");
  }
  Array array = {
      .type = *entry.type, .shape = entry.shape, .bytes = file.substr(entry.offset, entry.bytes)};
  CheckElements(array);
  return array;
}

std::vector<TensorEntry> ParseSafetensorsIndex(std::string_view header, int64_t file_bytes) {
  const Json tensors = TensorsIn(header);
  std::vector<TensorEntry> entries;
  for (const auto& item : tensors.items()) {
    entries.push_back(Locate(item.value(), SafetensorsHeaderBytes(header), file_bytes));
    entries.back().name = item.key();
  }
  return entries;
}

}  // namespace gemmd::files
