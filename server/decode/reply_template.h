// The response that every call of a program gets, with places for what differs between them.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "server/decode/messages.h"
#include "server/program/bindings.h"

namespace gemmd::server {

// Something that goes into one part of a response. A part gets at most one.
struct Delivery {
  enum class Kind : uint8_t {
    kBytes,     // A result, as the part's `data`.
    kNumbers,   // A result, as a Matrix's `values` or `integers`.
    kCount,     // A result that is one I64, as the field with the number `field`.
    kBufferId,  // The id of a buffer, in a BufferRef.
  };

  const Message* part;
  Kind kind;
  int index;  // Of the result or the buffer.
  int field = 0;
};

// Immutable.
class ReplyTemplate {
 public:
  ReplyTemplate(std::unique_ptr<Message> response, std::span<const Delivery> deliveries);

  const Message& response() const { return *response_; }
  // Whether calls differ only in the bytes of their matrices.
  bool only_bytes() const { return only_bytes_; }

  // Turns an empty `response` into that of a call that has run, and takes the call's results.
  void Fill(Message& response, Bindings& bindings,
            absl::FunctionRef<std::string_view(int buffer)> id_of) const;

 private:
  struct Place {
    int64_t ordinal;  // Of the part, as ForEachNested counts from 1. The response itself is 0.
    Delivery delivery;
  };

  std::unique_ptr<const Message> response_;
  std::vector<Place> places_;  // In order.
  bool only_bytes_ = true;
};

}  // namespace gemmd::server
