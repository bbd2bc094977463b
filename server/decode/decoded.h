// A valid request, without its arguments.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "server/buffers/buffer_store.h"
#include "server/decode/field.h"
#include "server/decode/reply_template.h"
#include "server/program/program.h"

namespace gemmd::server {

// Immutable, and shared by all calls whose Arguments give the same key. It points into no request
// and holds no buffer.
struct Decoded {
  // A buffer that each call makes. It has no id or tenant yet.
  struct NewBuffer {
    BufferSpec spec;
    Field field;
  };

  std::shared_ptr<const Program> program;
  std::vector<absl::Cord> constants;   // The inputs after the request's payloads.
  std::vector<NewBuffer> new_buffers;  // The buffers after those that the request names.
  ReplyTemplate reply;
  int64_t result_bytes = 0;     // Of the results that go in the response, as stored.
  int64_t delivered_bytes = 0;  // An upper bound on what the deliveries add to the response.
  int64_t template_bytes = 0;   // Of the response without them.
  bool reusable = true;         // False if it depends on the contents of a payload.
};

}  // namespace gemmd::server
