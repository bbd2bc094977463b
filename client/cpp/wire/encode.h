// Public values to protobuf.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include <absl/container/inlined_vector.h>

#include "gemmd/options.h"
#include "gemmd/program.h"
#include "gemmd/v1/program.pb.h"

namespace gemmd::client {

// An operand in host memory, whose place in the message has no source yet.
struct HostOperand {
  enum class Kind : uint8_t {
    kShaped,     // Its own fields say how many bytes it has.
    kScales,     // Its size may follow from the op, so that only the server can check it.
    kGroup,      // Like kScales, but in a buffer it needs a shape.
    kMustInline  // It would mean something else in a buffer.
  };

  const Matrix* matrix;
  v1::Matrix* field;
  Kind kind;
  const char* name;                    // The field's name, for messages.
  std::optional<int64_t> batch_count;  // The op's.
  DataType scale_type;                 // For kGroup: that of the op's recipe.
};

// One result, in the order that results appear in a response.
struct ResultSlot {
  const Output* output;
  v1::Output* field;
  double guessed_bytes;  // 0 if it does not come to the host, or if its shape is unknown here.
  bool to_host;
};

using BufferRefs = absl::InlinedVector<const BufferRef*, 2>;

// A program as a message, less its host operands. It points into the Program that it came from.
class Request {
  // A small product's message is a handful of objects, which all fit here.
  alignas(16) char first_block_[1280];
  google::protobuf::Arena arena_{first_block_, sizeof(first_block_)};

 public:
  Request(const Program& program, const CallOptions& options);

  v1::TaggedProgram& tagged = *google::protobuf::Arena::Create<v1::TaggedProgram>(&arena_);
  v1::ExecuteRequest& message = *tagged.mutable_program();
  absl::InlinedVector<HostOperand, 3> operands;
  absl::InlinedVector<ResultSlot, 1> slots;
  BufferRefs reads;  // Buffers that it has by id; named ones never change.
  BufferRefs writes;
  BufferRefs named;
  int64_t operand_bytes = 0;
  double guessed_result_bytes = 0;
  bool creates_buffers = false;
  bool keeps_results = false;  // Whether some of those are for the caller.
};

// The type, shape, strides and scales of `matrix`, without any source.
void EncodeDescription(const Matrix& matrix, v1::Matrix& field);
void Encode(const BufferRef& buffer, v1::BufferRef& field);
void Encode(std::chrono::nanoseconds duration, google::protobuf::Duration& field);

}  // namespace gemmd::client
