#include "server/flag_reader.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include <absl/flags/marshalling.h>
#include <absl/flags/reflection.h>
#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "server/base/errors.h"

namespace gemmd::server {
namespace {

// A bare "G" is absent: it is 2^30 to Docker and 10^9 to Kubernetes.
constexpr std::pair<std::string_view, double> kUnits[] = {
    {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40}, {"Ki", 0x1p10},
    {"Mi", 0x1p20},  {"Gi", 0x1p30},  {"Ti", 0x1p40},  {"kB", 1e3},     {"MB", 1e6},
    {"GB", 1e9},     {"TB", 1e12},    {"B", 1}};
constexpr std::string_view kTcpForm = "HOST:PORT with no scheme or path, such as 127.0.0.1:";

template <typename T>
std::optional<T> Parse(std::string_view text) {
  T value = {};
  std::string ignored;
  return absl::ParseFlag(text, &value, &ignored) ? std::optional(value) : std::nullopt;
}

std::optional<int64_t> ParseBytes(std::string_view text) {
  if (const std::optional<int64_t> bytes = Parse<int64_t>(text)) return bytes;
  text = absl::StripAsciiWhitespace(text);
  for (const auto& [unit, size] : kUnits) {
    double number = 0;
    if (!absl::EndsWithIgnoreCase(text, unit) ||
        !absl::SimpleAtod(text.substr(0, text.size() - unit.size()), &number)) {
      continue;
    }
    // For some flags 0 lifts the limit, so nothing else may round to it.
    const double bytes = number * size;
    if (bytes == 0 || (bytes >= 1 && bytes < 0x1p63)) return std::llround(bytes);
  }
  return std::nullopt;
}

std::optional<HostPort> ParseHostPort(std::string_view text) {
  const size_t colon = text.rfind(':');
  HostPort address = {std::string(text.substr(0, colon))};
  const bool good = colon != std::string_view::npos &&
                    address.host.find_first_of("/ ") == std::string::npos &&
                    absl::SimpleAtoi(text.substr(colon + 1), &address.port) && address.port >= 0 &&
                    address.port <= 65535;
  return good ? std::optional(address) : std::nullopt;
}

absl::Status Malformed(std::string_view name, std::string_view text, std::string_view form) {
  return absl::InvalidArgumentError(
      absl::StrCat("--", name, " is ", Quoted(text), "; it must be ", form));
}

}  // namespace

void FlagReader::Refuse(const Flag& flag, std::string_view form) {
  status_.Update(Malformed(absl::GetFlagReflectionHandle(flag).Name(), absl::GetFlag(flag), form));
}

template <typename T>
T FlagReader::Within(const Flag& flag, T value, T least, T most) {
  if (value < least || value > most) {
    status_.Update(absl::InvalidArgumentError(
        absl::StrCat("--", absl::GetFlagReflectionHandle(flag).Name(), " is ", value,
                     "; it must be from ", least, " to ", most)));
  }
  return value;
}

int64_t FlagReader::Count(const Flag& flag, int64_t least, int64_t most) {
  const std::optional<int64_t> count = Parse<int64_t>(absl::GetFlag(flag));
  if (!count) Refuse(flag, absl::StrCat("a whole number from ", least, " to ", most));
  return Within(flag, count.value_or(least), least, most);
}

int64_t FlagReader::Bytes(const Flag& flag, int64_t least, int64_t most) {
  const std::optional<int64_t> bytes = ParseBytes(absl::GetFlag(flag));
  if (!bytes) Refuse(flag, "a number of bytes, or a size such as 64MiB, 1.5GiB or 2GB");
  return Within(flag, bytes.value_or(least), least, most);
}

absl::Duration FlagReader::Time(const Flag& flag, absl::Duration least, absl::Duration most) {
  const auto time = Parse<absl::Duration>(absl::GetFlag(flag));
  if (!time) Refuse(flag, "a time with a unit, such as 200us, 500ms, 20s, 5m or 1h");
  return Within(flag, time.value_or(least), least, most);
}

std::string FlagReader::OneOf(const Flag& flag, std::initializer_list<std::string_view> choices) {
  std::string value = absl::GetFlag(flag);
  if (std::ranges::find(choices, value) == choices.end()) {
    Refuse(flag, absl::StrCat("one of ", absl::StrJoin(choices, ", ")));
  }
  return value;
}

HostPort FlagReader::TcpAddress(const Flag& flag) {
  const std::optional<HostPort> address = ParseHostPort(absl::GetFlag(flag));
  if (!address) Refuse(flag, absl::StrCat(kTcpForm, 9464));
  return address.value_or(HostPort());
}

std::string FlagReader::GrpcAddress(const Flag& flag) {
  std::string address = absl::GetFlag(flag);
  const bool is_socket = address.starts_with("unix:") || address.starts_with("unix-abstract:");
  if (!is_socket && !ParseHostPort(absl::StripPrefix(address, "dns:///"))) {
    Refuse(flag, absl::StrCat(kTcpForm, 50051, ", or unix:PATH"));
  }
  return address;
}

absl::Status CheckSwitches(std::span<char* const> arguments) {
  for (std::string_view argument : arguments) {
    if (!absl::ConsumePrefix(&argument, "--") || !absl::StrContains(argument, '=')) continue;
    const std::pair<std::string_view, std::string_view> parts =
        absl::StrSplit(argument, absl::MaxSplits('=', 1));
    const absl::CommandLineFlag* flag = absl::FindCommandLineFlag(parts.first);
    if (flag != nullptr && flag->IsOfType<bool>() && !Parse<bool>(parts.second)) {
      return Malformed(parts.first, parts.second, "true or false, or have no value");
    }
  }
  return absl::OkStatus();
}

}  // namespace gemmd::server
