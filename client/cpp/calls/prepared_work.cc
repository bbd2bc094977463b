#include "client/cpp/calls/prepared_work.h"

#include <utility>

#include "client/cpp/replicas/staging.h"
#include "client/cpp/wire/cords.h"

namespace gemmd::client {
namespace {

// A tenant with more programs than its limit can lose a handle again before it is used.
constexpr int kMostMisses = 32;

}  // namespace

PreparedWork::PreparedWork(std::shared_ptr<Prepared> prepared, std::vector<Matrix> inputs,
                           int64_t repeat)
    : prepared_(std::move(prepared)), inputs_(std::move(inputs)), repeat_(repeat) {
  if (!prepared_) {
    throw Error(ErrorCode::kInvalidArgument, "the PreparedProgram is empty; get one from Prepare",
                ErrorReason::kInvalidField);
  }
  prepared_->Check(inputs_);
  footprint_ = prepared_->FootprintOf(inputs_);
}

const Payload* PreparedWork::Stage(Instance& instance, const CallContext& context, bool may_block) {
  const Detours detours =
      detours_all_ ? prepared_->AllDetours() : prepared_->DetoursFor(inputs_, instance);
  const int64_t input_bytes = footprint_.operand_bytes - prepared_->manifest().operand_bytes;
  const bool large = input_bytes > instance.chunk_bytes();
  handle_ = prepared_->Find(instance, detours);
  if (!may_block && (large || !handle_)) return nullptr;

  if (large && uploaded_to_ != &instance) UploadInputs(instance, context);
  if (!handle_) handle_ = prepared_->PrepareOn(instance, detours, context);
  if (!detours.empty()) footprint_.creates_buffers = true;
  if (large) {
    const auto call = std::make_shared<v1::RunProgramRequest>(*uploaded_);
    call->set_handle(handle_->name);
    payload_ = {.form = call};
    return &payload_;
  }
  payload_ = {.form = handle_->FormOf(inputs_, repeat_, context.options)};
  for (const Matrix& input : inputs_) {
    const auto* bytes = std::get_if<Bytes>(&input.source);
    payload_.data.push_back(bytes != nullptr ? ToCord(*bytes) : absl::Cord());
  }
  return &payload_;
}

void PreparedWork::UploadInputs(Instance& instance, const CallContext& context) {
  const auto call = std::make_shared<v1::RunProgramRequest>();
  const Manifest manifest = Encode(inputs_, repeat_, context.options, *call);
  temporaries_ = PlaceOperands(manifest, instance, context);
  uploaded_ = call;
  uploaded_to_ = &instance;
}

bool PreparedWork::Recover(Instance& /*instance*/, const Error& error) {
  if (error.reason() == ErrorReason::kReplyTooLarge) return !std::exchange(detours_all_, true);
  if (error.code() != ErrorCode::kNotFound) return false;
  // A restart takes the temporaries with the handle, and a missing buffer may be one of them.
  const bool unknown = error.reason() == ErrorReason::kProgramNotFound;
  uploaded_to_ = nullptr;
  if (unknown || !handle_->constants.empty()) prepared_->Forget(handle_);
  return unknown && ++misses_ < kMostMisses;
}

ProgramResult PreparedWork::Finish(Instance& instance, const Answer& answer, Fetches& fetches) {
  temporaries_.clear();
  uploaded_to_ = nullptr;
  if (!handle_->returning_ops.empty()) ExpectResults(answer);
  return DecodeSome(answer, handle_->returning_ops, handle_->returning_steps, prepared_->program(),
                    prepared_->manifest().slots, instance.leases(), fetches);
}

}  // namespace gemmd::client
