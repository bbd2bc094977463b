// Turns values into bytes that are equal only if the values are, for the keys of caches.
#pragma once

#include <string>
#include <tuple>
#include <type_traits>

namespace gemmd::server {

// Appends numbers, enums, pointers and tuples of these. A structure's padding is no part of its
// value, so structures are refused.
template <typename... Values>
void AppendToKey(std::string& key, const Values&... values) {
  const auto append = [&key]<typename Value>(const Value& value) {
    if constexpr (std::is_scalar_v<Value>) {
      key.append(reinterpret_cast<const char*>(&value), sizeof(Value));
    } else {
      std::apply([&key](const auto&... parts) { AppendToKey(key, parts...); }, value);
    }
  };
  (append(values), ...);
}

}  // namespace gemmd::server
