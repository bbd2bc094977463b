#include "common/files/npy.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <optional>
#include <utility>

namespace gemmd::files {
namespace {

using enum DataType;

constexpr std::pair<std::string_view, DataType> kTypes[] = {
    {"f8", kF64}, {"f4", kF32}, {"f2", kF16}, {"i1", kI8},    {"i2", kI16}, {"i4", kI32},
    {"i8", kI64}, {"u1", kU8},  {"c8", kC64}, {"c16", kC128}, {"b1", kBool}};
constexpr size_t kMostAxes = 64;

const auto* FindType(DataType type) {
  return std::ranges::find(kTypes, type, [](const auto& entry) { return entry.second; });
}

struct Header {
  std::optional<std::string_view> descr;
  std::optional<bool> fortran_order;
  std::optional<std::vector<int64_t>> shape;
};

// Reads the Python literal that describes the array.
class HeaderParser {
 public:
  explicit HeaderParser(std::string_view text) : text_(text) {}

  Header Parse() {
    Header header;
    Expect("{");
    for (bool more = true; !Accept("}"); more = Accept(",")) {
      if (!more) Malformed("',' or '}'");
      const std::string_view key = String();
      Expect(":");
      if (key == "descr") {
        if (Accept("[")) throw FileError("it holds records; save one field as a plain array");
        header.descr = String();
      } else if (key == "fortran_order") {
        header.fortran_order = Accept("True");
        if (!*header.fortran_order) Expect("False");
      } else if (key == "shape") {
        header.shape = Tuple();
      } else {
        Malformed("descr, fortran_order or shape");
      }
    }
    if (!header.descr || !header.fortran_order || !header.shape) {
      Malformed("all of descr, fortran_order and shape");
    }
    return header;
  }

 private:
  [[noreturn]] static void Malformed(std::string_view expected) {
    throw FileError("its .npy header is malformed: expected " + std::string(expected));
  }

  void SkipSpace() {
    text_.remove_prefix(std::min(text_.find_first_not_of(" \t\r\n"), text_.size()));
  }

  bool Accept(std::string_view token) {
    SkipSpace();
    if (!text_.starts_with(token)) return false;
    text_.remove_prefix(token.size());
    return true;
  }

  void Expect(std::string_view token) {
    if (!Accept(token)) Malformed(token);
  }

  std::string_view String() {
    const char quote = Accept("\"") ? '"' : '\'';
    if (quote == '\'') Expect("'");
    const size_t end = text_.find(quote);
    if (end == std::string_view::npos) Malformed("a closing quote");
    return std::exchange(text_, text_.substr(end + 1)).substr(0, end);
  }

  std::vector<int64_t> Tuple() {
    std::vector<int64_t> numbers;
    Expect("(");
    for (bool more = true; !Accept(")"); more = Accept(",")) {
      const auto [end, error] =
          std::from_chars(text_.data(), text_.data() + text_.size(), numbers.emplace_back());
      if (!more || error != std::errc() || numbers.size() > kMostAxes) {
        Malformed("a shape of at most 64 whole numbers");
      }
      text_.remove_prefix(end - text_.data());
      Accept("L");  // Python 2 marked long integers.
    }
    return numbers;
  }

  std::string_view text_;
};

DataType TypeOf(std::string_view descr) {
  const std::string_view code =
      descr.substr(std::min(descr.find_first_not_of("<>|="), descr.size()));
  for (const auto& [name, type] : kTypes) {
    if (name == code) return type;
  }
  throw FileError(
      "its dtype '" + std::string(descr.substr(0, 32)) +
      "' is not supported; use float16/32/64, int8/16/32/64, uint8, bool or complex64/128" +
      (code.starts_with('V') ? ", or .safetensors for bfloat16 and FP8" : ""));
}

void Adopt(Array& array, std::string bytes) {
  auto owner = std::make_shared<const std::string>(std::move(bytes));
  array.bytes = *owner;
  array.owner = std::move(owner);
}

void SwapBytes(Array& array) {
  const int64_t width = gemmd::BytesOf(array.type, 1) / (IsComplex(array.type) ? 2 : 1);
  std::string swapped(array.bytes);
  for (auto number = swapped.begin(); number != swapped.end(); number += width) {
    std::reverse(number, number + width);
  }
  Adopt(array, std::move(swapped));
}

// From the first axis varying fastest to the last.
void ToRowMajor(Array& array) {
  const int64_t width = gemmd::BytesOf(array.type, 1);
  const size_t axes = array.shape.size();
  std::vector<int64_t> strides(axes, width);
  for (size_t axis = axes - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * array.shape[axis];
  }
  std::string reordered(array.bytes.size(), '\0');
  std::vector<int64_t> index(axes);
  int64_t to = 0;
  for (size_t from = 0; from < array.bytes.size(); from += width) {
    std::memcpy(&reordered[to], &array.bytes[from], width);
    for (size_t axis = 0; axis < axes; ++axis) {
      to += strides[axis];
      if (++index[axis] < array.shape[axis]) break;
      to -= strides[axis] * std::exchange(index[axis], 0);
    }
  }
  Adopt(array, std::move(reordered));
}

}  // namespace

Array ParseNpy(std::string_view file) {
  constexpr size_t kLengthAt = kNpyMagic.size() + 2;
  if (file.size() < kLengthAt + 4) ThrowTruncated("the header", kLengthAt + 4, file.size());
  if (!file.starts_with(kNpyMagic)) throw FileError("it is not a .npy file");
  const int version = static_cast<uint8_t>(file[kNpyMagic.size()]);
  if (version < 1 || version > 3) {
    throw FileError("it has .npy version " + std::to_string(version) + "; 1 to 3 are supported");
  }
  const size_t length_bytes = version == 1 ? 2 : 4;
  const uint64_t length = LittleEndian(file.substr(kLengthAt, length_bytes));
  file.remove_prefix(kLengthAt + length_bytes);
  if (file.size() < length) ThrowTruncated("the header", length, file.size());
  const Header header = HeaderParser(file.substr(0, length)).Parse();

  Array array = {
      .type = TypeOf(*header.descr), .shape = *header.shape, .bytes = file.substr(length)};
  const uint64_t needed = BytesOf(array.type, array.shape);
  if (array.bytes.size() < needed) ThrowTruncated("the array", needed, array.bytes.size());
  if (array.bytes.size() > needed) {
    throw FileError("it has " + std::to_string(array.bytes.size() - needed) +
                    " bytes after its array: it holds several arrays, or was altered as text");
  }
  CheckElements(array);
  if (header.descr->starts_with('>')) SwapBytes(array);
  if (*header.fortran_order && array.shape.size() > 2) ToRowMajor(array);
  array.column_major = *header.fortran_order && array.shape.size() == 2;
  return array;
}

bool NpyCanHold(DataType type) { return FindType(type) != std::end(kTypes); }

std::string NpyHeader(const Array& array) {
  std::string text = "{'descr': '";
  text += BitsOf(array.type) == 8 ? '|' : '<';
  text += FindType(array.type)->first;
  text += array.column_major ? "', 'fortran_order': True" : "', 'fortran_order': False";
  text += ", 'shape': (";
  for (const int64_t extent : array.shape) text += std::to_string(extent) + ", ";
  text += ")}";
  // The elements start at a multiple of 64 bytes.
  constexpr size_t kPrefixBytes = kNpyMagic.size() + 4;
  text.append(63 - (kPrefixBytes + text.size()) % 64, ' ');
  text += '\n';
  const char version_and_length[] = {1, 0, static_cast<char>(text.size()),
                                     static_cast<char>(text.size() >> 8)};
  return std::string(kNpyMagic).append(version_and_length, 4) + text;
}

}  // namespace gemmd::files
