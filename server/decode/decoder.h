// Builds a Program from a request, validating as it goes.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/functional/any_invocable.h>
#include <absl/status/statusor.h>

#include "gemmd/v1/matrix.pb.h"
#include "server/base/limits.h"
#include "server/buffers/buffer_store.h"
#include "server/decode/field.h"
#include "server/decode/matrix_wire.h"
#include "server/program/overlap.h"
#include "server/program/program.h"

namespace gemmd::server {

// A valid request. It points into the response, but no longer into the request.
struct Decoded {
  // Puts the contents of a reply slot in their place in the response.
  struct Delivery {
    int slot;
    absl::AnyInvocable<void(absl::Cord)> deliver;
  };
  // A buffer to make, for a slot that has no memory yet.
  struct NewBuffer {
    int slot;
    BufferSpec spec;
    Field field;
  };

  Program program;
  std::vector<Delivery> deliveries;
  std::vector<NewBuffer> new_buffers;
  std::vector<BufferStore::WriteClaim> claims;
  int64_t result_bytes = 0;     // Of the results that go in the response, as stored.
  int64_t delivered_bytes = 0;  // An upper bound on what the deliveries add to the response.
};

// Handles what all ops share: where matrices come from and go to. The ops themselves are in
// decode_ops.h. From its first buffer until it is destroyed, it holds a snapshot of the store.
class Decoder {
 public:
  Decoder(BufferStore& store, const Limits& limits, const Tenant& tenant)
      : store_(store), limits_(limits), tenant_(tenant) {}

  // Operands (operands.cc)

  absl::StatusOr<Operand> Read(const v1::Matrix& matrix, const Field& field,
                               const Defaults& defaults = {}, Access access = Access::kRead);
  // For an operand that cannot be quantized.
  absl::StatusOr<View> ReadPlain(const v1::Matrix& matrix, const Field& field,
                                 const Defaults& defaults = {}, Access access = Access::kRead);
  // For a parameter, such as a scale, which has no say in the reply's encoding. Fits a Locator.
  absl::StatusOr<View> ReadParameter(const v1::Matrix& matrix, const Defaults& defaults,
                                     const Field& field);
  // The bytes of a view's slot, if they came with the request.
  std::optional<std::string_view> InlineBytes(const View& view);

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
  // A zeroed integer that an op reports through.
  View Counter(DataType type, absl::AnyInvocable<void(int64_t)> deliver);

  // Ops (decoder.cc)

  // Buffers of this request, whole. Their descriptions are in the slot too.
  struct Resident {
    int slot;
    BufferInfo info;
    bool claimed = false;
  };
  absl::StatusOr<Resident> FindBuffer(const v1::BufferRef& ref, const Field& field, bool to_write);
  // Checks that `bytes` bytes from the reference's offset lie in its buffer.
  static absl::Status CheckBounds(const v1::BufferRef& ref, int64_t bytes, const Resident& buffer,
                                  const Field& field);

  absl::Status CountEntries(int64_t entries, const Field& field);
  // Starts a list's next item: a result may only be in place of an operand of the same item.
  void NextItem();
  void Emit(Op op) { decoded_.program.steps.push_back({std::move(op), op_index_}); }
  // Ends one op of the request: refuses overlaps, and lets later ops use its named results.
  absl::Status EndOp();

  Program& program() { return decoded_.program; }
  Decoded& decoded() { return decoded_; }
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

  absl::StatusOr<Stored> WriteToBuffer(const v1::Output& output, const Field& field, Stored result,
                                       v1::Matrix& reply);
  absl::StatusOr<Stored> WriteToNewBuffer(const v1::NewBuffer& request, const Field& field,
                                          Stored result, v1::Matrix& reply);
  Stored WriteToReply(Stored result, bool as_numbers, Access access, v1::Matrix& reply);
  Stored WriteToTemporary(Stored result, const std::string& name, Access access, v1::Matrix& reply);
  // What an op writes in place of a packed result, which is filled from it when the op ends.
  absl::StatusOr<Operand> PackLater(const Stored& result, const Field& field, Access access);

  // Notes an operand or result for the overlap check.
  void Note(const Operand& operand, const Field& field, Access access,
            bool even_if_private = false);

  BufferStore& store_;
  const Limits& limits_;
  const Tenant& tenant_;
  Decoded decoded_;
  std::optional<BufferStore::Snapshot> snapshot_;
  absl::flat_hash_map<const Memory*, Resident> residents_;
  absl::flat_hash_map<std::string_view, Named> names_;
  int64_t entries_ = 0;
  int op_index_ = 0;
  int64_t layout_steps_left_ = 1 << 20;  // For IsInjective: some 50 ms in all.

  // Of the current op.
  std::vector<Touch> touches_;
  std::vector<Use> uses_;  // One for each touch.
  std::vector<ops::Rearrange<View>> packings_;
  int64_t item_ = 0;
  bool saw_numbers_ = false;
};

BufferKey KeyOf(const v1::BufferRef& ref);
absl::StatusOr<absl::Duration> ReadLease(const google::protobuf::Duration* lease,
                                         const Field& field);
// Clamps a duration that is out of range.
absl::Duration ToDuration(const google::protobuf::Duration& duration);

}  // namespace gemmd::server
