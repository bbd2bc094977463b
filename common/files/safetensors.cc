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
    {"F8_E8M0", kF8E8M0}, {"I64", kI64},        {"U8", kU8},     {"C64", kC64}};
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

DataType TypeOf(const Json& tensor) {
  if (!tensor.contains("dtype") || !tensor["dtype"].is_string()) Malformed("dtype is missing");
  const auto& dtype = tensor["dtype"].get_ref<const std::string&>();
  for (const auto& [name, type] : kTypes) {
    if (name == dtype) return type;
  }
  throw FileError("its dtype '" + dtype.substr(0, 32) + "' is not supported");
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

}  // namespace

Array ParseSafetensors(std::string_view file, const std::string& name) {
  if (file.size() < kLengthBytes) ThrowTruncated("the header", kLengthBytes, file.size());
  const uint64_t length = LittleEndian(file.substr(0, kLengthBytes));
  if (length > kLongestHeader) Malformed("it claims " + std::to_string(length) + " bytes");
  file.remove_prefix(kLengthBytes);
  if (file.size() < length) ThrowTruncated("the header", length, file.size());
  Json tensors = Json::parse(file.substr(0, length), nullptr, /*allow_exceptions=*/false);
  if (!tensors.is_object()) Malformed("it is not a JSON object");
  tensors.erase("__metadata__");
  file.remove_prefix(length);

  const Json& tensor = Choose(tensors, name);
  Array array = {.type = TypeOf(tensor), .shape = Numbers(tensor, "shape")};
  const std::vector<int64_t> range = Numbers(tensor, "data_offsets");
  const int64_t needed = BytesOf(array.type, array.shape);
  if (range.size() != 2 || range[1] - range[0] != needed) {
    Malformed("data_offsets do not span the " + std::to_string(needed) + " bytes of the shape");
  }
  if (range[1] > std::ssize(file)) ThrowTruncated("the data", range[1], file.size());
  array.bytes = file.substr(range[0], needed);
  return array;
}

}  // namespace gemmd::files
