#include "client/cli/text.h"

#include <algorithm>
#include <format>
#include <iostream>

#include <nlohmann/json.hpp>

namespace gemmd::cli {

std::string Printable(std::string_view text) {
  std::string printable;
  uint8_t previous = 0;
  for (const uint8_t byte : text) {
    if (previous == 0xc2 && byte >= 0x80 && byte < 0xa0) {  // U+0080 to U+009F are controls too.
      printable.pop_back();
      printable += std::format("\\x{:02x}", byte);
    } else if (byte < 0x20 || byte == 0x7f) {
      printable += std::format("\\x{:02x}", byte);
    } else {
      printable += static_cast<char>(byte);
    }
    previous = byte;
  }
  return printable;
}

std::string Size(int64_t bytes) {
  if (bytes < 1024) return std::format("{} B", bytes);
  constexpr std::string_view kPrefixes = "KMGTPE";
  double value = static_cast<double>(bytes) / 1024;
  size_t prefix = 0;
  for (; value >= 1024; ++prefix) value /= 1024;
  return std::format("{:.1f} {}iB", value, kPrefixes[prefix]);
}

std::string ShapeText(const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t extent : shape) text += (text.empty() ? "" : " x ") + std::to_string(extent);
  return text.empty() ? "scalar" : text;
}

void Print(const Table& table, Align align) {
  std::vector<size_t> widths;
  for (const std::vector<std::string>& row : table) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], Printable(row[i]).size());
    }
  }
  for (const std::vector<std::string>& row : table) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = Printable(row[i]);
      const std::string padding(widths[i] - cell.size() + 2, ' ');
      line += align == Align::kRight ? padding + cell : cell + padding;
    }
    std::cout << line.substr(0, line.find_last_not_of(' ') + 1) << '\n';
  }
}

void Print(const Json& json) {
  std::cout << json.dump(-1, ' ', true, Json::error_handler_t::replace) << '\n';
}

}  // namespace gemmd::cli
