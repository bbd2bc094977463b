// Walking a request or a response by reflection, so that no op can be forgotten.
#pragma once

#include <absl/functional/function_ref.h>
#include <google/protobuf/message.h>

namespace gemmd::server {

using google::protobuf::Message;

// Calls `visit(part, holder)` for every message inside `message`: depth first, in order of
// declaration. `visit` may change a part's other fields, but not which messages it holds.
void ForEachNested(const Message& message,
                   absl::FunctionRef<void(const Message& part, const Message& holder)> visit);

// `message` as a T, or null.
template <typename T>
const T* As(const Message& message) {
  return google::protobuf::DynamicCastMessage<T>(&message);
}

// A part of a message that the caller may change.
template <typename T>
T& Writable(const T& part) {
  return const_cast<T&>(part);
}

}  // namespace gemmd::server
