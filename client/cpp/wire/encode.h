// Public values to protobuf.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>

#include <absl/container/inlined_vector.h>

#include "client/cpp/wire/footprint.h"
#include "gemmd/options.h"
#include "gemmd/program.h"
#include "gemmd/v1/prepared.pb.h"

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
  const Output* output = nullptr;
  v1::Output* field = nullptr;
  int op = 0;
  double guessed_bytes = 0;  // 0 if it does not come to the host, or if its shape is unknown here.
  bool to_host = false;
};

// What a message leaves to be decided. It points into the message, and into what was encoded.
struct Manifest : Footprint {
  absl::InlinedVector<HostOperand, 3> operands;
  absl::InlinedVector<ResultSlot, 1> slots;
  bool has_views = false;
};

// The buffer that `output` writes, whole or through a view, or null. Throws Error.
const BufferRef* BufferOf(const Output& output);

// These three leave out the elements of host matrices. The first throws Error if there are inputs.
Manifest Encode(const Program& program, const CallOptions& options, v1::ExecuteRequest& request);
// Results are guessed for `open_rows` rows in each input that leaves them open.
Manifest Encode(const Program& program, int64_t open_rows, v1::PrepareProgramRequest& request);
Manifest Encode(std::span<const Matrix> inputs, int64_t repeat, const CallOptions& options,
                v1::RunProgramRequest& request);

// The type, shape, strides and scales of `matrix`, without any source.
void EncodeDescription(const Matrix& matrix, v1::Matrix& field);
void Encode(const BufferRef& buffer, v1::BufferRef& field);
void Encode(std::chrono::nanoseconds duration, google::protobuf::Duration& field);

}  // namespace gemmd::client
