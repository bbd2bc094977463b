// Output for people and for programs.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

namespace gemmd::cli {

using Json = nlohmann::ordered_json;
using Table = std::vector<std::vector<std::string>>;

enum class Align : uint8_t { kLeft, kRight };

// `text` with control characters written as \xNN, so that it cannot steer a terminal.
std::string Printable(std::string_view text);

// Such as "1.5 MiB".
std::string Size(int64_t bytes);
// Such as "2 x 3"; "scalar" without axes.
std::string ShapeText(const std::vector<int64_t>& shape);

// To standard output.
void Print(const Table& table, Align align = Align::kLeft);
void Print(const Json& json);

}  // namespace gemmd::cli
