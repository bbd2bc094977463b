// The JSON files that come with a checkpoint.
#pragma once

#include <string_view>

#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>
#include <nlohmann/json.hpp>

namespace gemmd::server {

// Python wrote most of these files, and it writes floats that JSON lacks. They become null.
inline absl::StatusOr<nlohmann::json> ParseJsonObject(std::string_view text) {
  using Json = nlohmann::json;
  Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  try {
    if (json.is_discarded()) {
      json = Json::parse(absl::StrReplaceAll(
          text, {{"-Infinity", "null"}, {"Infinity", "null"}, {"NaN", "null"}}));
    }
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();  // "[code] where and why; last read: any bytes"
    const std::string_view cause = what.substr(what.find(' ') + 1);
    return absl::InvalidArgumentError(
        absl::StrCat("it is not JSON in UTF-8: ", cause.substr(0, cause.find("; last read"))));
  }
  if (!json.is_object()) return absl::InvalidArgumentError("it is not a JSON object");
  return json;
}

}  // namespace gemmd::server
