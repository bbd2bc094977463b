// Builds a program from a request, validating as it goes.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/status/statusor.h>

#include "gemmd/v1/matrix.pb.h"
#include "server/base/interrupt.h"
#include "server/base/limits.h"
#include "server/decode/arguments.h"
#include "server/decode/decoded.h"
#include "server/decode/matrix_wire.h"
#include "server/program/overlap.h"

namespace gemmd::server {

// Handles what all ops share: where matrices come from and go to. The ops themselves are in
// decode_ops.h. It holds no lock, and knows of payloads and buffers only what the key of its
// Arguments holds, so that the result can serve every request with that key.
class Decoder {
 public:
  // All of these outlive it. `arguments` is resolved; `store` only explains a missing buffer.
  Decoder(const Arguments& arguments, BufferStore& store, const Tenant& tenant,
          const Limits& limits, Interrupt interrupt);

  // `response` is the one that the ops were described in.
  Decoded Finish(std::unique_ptr<Message> response, const Speeds& speeds) &&;

  // Operands (operands.cc)

  absl::StatusOr<Operand> Read(const v1::Matrix& matrix, const Field& field,
                               const Defaults& defaults = {}, Access access = Access::kRead);
  // For an operand that cannot be quantized.
  absl::StatusOr<View> ReadPlain(const v1::Matrix& matrix, const Field& field,
                                 const Defaults& defaults = {}, Access access = Access::kRead);
  // For a parameter, such as a scale, which has no say in the reply's encoding. Fits a Locator.
  absl::StatusOr<View> ReadParameter(const v1::Matrix& matrix, const Defaults& defaults,
                                     const Field& field);
  // What a call brings for an input of a prepared program, and the name that ops know it by.
  absl::StatusOr<View> ReadInput(const v1::Matrix& matrix, const Defaults& defaults,
                                 const Field& field);
  absl::Status NameInput(const std::string& name, const View& view, const Field& field);
  // The bytes of a view's slot, if they came with the ops. Looking at a payload ties the program to
  // this one request. They are valid until the next call of this object.
  std::optional<std::string_view> InlineBytes(const View& view);
  // Returns the index of an input that is the same in every call.
  int AddConstant(absl::Cord bytes);

  // Results (outputs.cc)

  // The type that an output asks for, or that its buffer has; else `fallback`.
  absl::StatusOr<DataType> TypeOf(const v1::Output& output, const Field& field, DataType fallback);
  // Finds a place for a result, and describes it in `reply`. `natural` has the type from TypeOf,
  // the shape and the default order. With kUpdate, the op may leave some of it unwritten.
  absl::StatusOr<View> Write(const v1::Output& output, const Field& field, const Layout& natural,
                             v1::Matrix& reply, Access access = Access::kWrite);
  // The same for a quantized result. The views of `natural` that it has are marked present.
  absl::StatusOr<Operand> Write(const v1::Output& output, const Field& field,
                                const Operand& natural, v1::Matrix& reply,
                                Access access = Access::kWrite);
  // A zeroed I64 that an op adds to, and that becomes the field `number` of `reply`.
  View Counter(const Message& reply, int number);
  // A zeroed integer. If an op leaves anything else in it, the call fails with `message`.
  View Check(DataType type, std::string message);
  // Adds to the response a result of `stored` bytes, which takes at most `sent` there.
  void Deliver(const Delivery& delivery, int64_t stored, int64_t sent);

  // A point in the decoding.
  struct Mark {
    size_t deliveries;
    size_t new_buffers;
    int64_t delivered_bytes;
  };
  Mark mark() const { return {deliveries_.size(), new_buffers_.size(), delivered_bytes_}; }
  // Whether a result or a new buffer has been put in the response.
  bool ReturnsAnythingSince(const Mark& mark) const;
  void DropDeliveriesSince(const Mark& mark);

  // Ops (decoder.cc)

  // A buffer of this request, whole.
  struct Resident {
    int slot;
    int index;  // Among the call's buffers.
    int64_t bytes;
    const BufferSpec* spec;
  };
  bool IsDescribed(const v1::BufferRef& ref) const;
  absl::StatusOr<Resident> FindBuffer(const v1::BufferRef& ref, const Field& field, bool to_write);
  // Checks that `bytes` bytes from the reference's offset lie in its buffer.
  static absl::Status CheckBounds(const v1::BufferRef& ref, int64_t bytes, const Resident& buffer,
                                  const Field& field);

  absl::Status CountEntries(int64_t entries, const Field& field);
  // Starts a list's next item: a result may only be in place of an operand of the same item.
  void NextItem();
  // Its booleans become U8, so nothing after the decoder knows the type.
  void Emit(Op op);
  // The view if it is so already, else a temporary copy.
  View PackedRowMajor(const View& view);
  // Ends one op of the request: refuses overlaps, and lets later ops use its named results.
  absl::Status EndOp();

  Dataflow& flow() { return flow_; }
  const Limits& limits() const { return limits_; }

 private:
  struct Named {
    Stored matrix;
    int op_index;
  };
  struct Use {
    Field field;
    int64_t item;
    bool may_be_in_place;
  };

  int IndexOf(const v1::BufferRef& ref) const;
  absl::Status CheckName(const std::string& name, const Field& field) const;
  // Called for each matrix.
  absl::Status CheckInterrupt();
  void ExcuseInPlaceReads();
  // Describes a result that lies in the call's buffer `index`.
  void DescribeInBuffer(const Operand& result, int index, v1::Matrix& reply);

  absl::StatusOr<Operand> Locate(const v1::Matrix& matrix, const Defaults& defaults,
                                 const Field& field);
  absl::StatusOr<View> LocatePlain(const v1::Matrix& matrix, const Defaults& defaults,
                                   const Field& field);
  absl::StatusOr<Stored> LocateSource(const v1::Matrix& matrix, const Defaults& defaults,
                                      const Field& field);
  absl::StatusOr<Stored> LocateInline(const v1::Matrix& matrix, const Defaults& defaults,
                                      const Field& field);
  // The buffer's description, if it has one and the reference is to its start.
  static std::optional<Stored> DescriptionAt(const v1::BufferRef& ref, const Resident& buffer);
  static absl::StatusOr<View> PlaceInBuffer(const Layout& layout, const v1::BufferRef& ref,
                                            const Resident& buffer, const Field& field);

  // The matrix with strided elements: a temporary copy of them, if they are packed.
  Operand Unpack(const Stored& stored);
  // A view of the matrix, or of a temporary copy where the op cannot follow its strides.
  absl::StatusOr<View> ReadView(const Operand& matrix, const v1::View& view, bool any_strides,
                                const Field& field);

  absl::StatusOr<Stored> WriteToBuffer(const v1::Output& output, const Field& field, Stored result,
                                       v1::Matrix& reply, Access access);
  // What an op writes for a view of `matrix`: part of that, or a temporary that is copied there
  // when the op ends.
  absl::StatusOr<View> WriteView(const Stored& matrix, const v1::View& view, const Field& field,
                                 Access access);
  absl::Status CheckInjective(const NestedLayout& layout, const Field& field);
  absl::StatusOr<Stored> WriteToNewBuffer(const v1::NewBuffer& request, const Field& field,
                                          Stored result, v1::Matrix& reply);
  Stored WriteToReply(Stored result, bool as_numbers, Access access, v1::Matrix& reply);
  Stored WriteToTemporary(Stored result, const std::string& name, Access access, v1::Matrix& reply);
  // What an op writes in place of a packed result, which is filled from it when the op ends.
  absl::StatusOr<Operand> PackLater(const Stored& result, const Field& field, Access access);

  // Notes an operand or result for the overlap check.
  void Note(const Operand& operand, const Field& field, Access access,
            bool even_if_private = false);

  const Arguments& arguments_;
  BufferStore& store_;
  const Tenant& tenant_;
  const Limits& limits_;
  const Interrupt interrupt_;
  absl::flat_hash_map<const v1::Matrix*, int> input_of_;
  absl::flat_hash_map<std::pair<std::string_view, bool>, int> buffer_of_;
  std::vector<int> slot_of_buffer_;  // Negative until it is used.

  Dataflow flow_;
  std::vector<absl::Cord> constants_;
  std::vector<Decoded::NewBuffer> new_buffers_;
  std::vector<Delivery> deliveries_;
  int64_t result_bytes_ = 0;
  int64_t delivered_bytes_ = 0;
  absl::flat_hash_map<int, absl::Cord> payloads_seen_;  // By InlineBytes.
  int input_slots_ = 0;  // So many of the first slots belong to the inputs of a prepared program.

  absl::flat_hash_map<std::string_view, Named> names_;
  int64_t entries_ = 0;
  int op_index_ = 0;
  int64_t matrices_ = 0;
  int64_t overlap_runs_left_ = kMostOverlapRuns;
  int64_t layout_steps_left_ = 1 << 20;  // For IsInjective: some 50 ms in all.

  // Of the current op.
  std::vector<Touch> touches_;
  std::vector<Use> uses_;          // One for each touch.
  std::vector<Op> closing_steps_;  // They take results from temporaries to their places.
  int64_t item_ = 0;
  bool saw_numbers_ = false;
};

absl::StatusOr<absl::Duration> ReadLease(const google::protobuf::Duration* lease,
                                         const Field& field);
// Clamps a duration that is out of range.
absl::Duration ToDuration(const google::protobuf::Duration& duration);
void SetDuration(absl::Duration duration, google::protobuf::Duration& message);

}  // namespace gemmd::server
