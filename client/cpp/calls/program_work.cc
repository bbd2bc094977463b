#include "client/cpp/calls/program_work.h"

#include <utility>

#include "client/cpp/replicas/staging.h"

namespace gemmd::client {

ProgramWork::ProgramWork(const Program& program, const CallOptions& options)
    : program_(program), manifest_(Encode(program_, options, *payload_.program)) {}

ProgramWork::ProgramWork(Program&& program, const CallOptions& options)
    : owned_(std::move(program)),
      program_(owned_),
      manifest_(Encode(program_, options, *payload_.program)) {}

const Payload* ProgramWork::Stage(Instance& instance, const CallContext& context, bool may_block) {
  if (manifest_.has_views && instance.is_release_0_1()) {
    if (!may_block) return nullptr;
    instance.RequireRelease02("views", context.deadline);
  }
  if (placed_on_ == &instance) return &payload_;
  if (!may_block && NeedsUpload(manifest_, instance)) return nullptr;
  placed_on_ = nullptr;
  temporaries_ = PlaceOperands(manifest_, instance, context);
  placed_on_ = &instance;
  DetourLargeResults(manifest_, instance);
  return &payload_;
}

bool ProgramWork::Recover(Instance& /*instance*/, const Error& error) {
  if (error.code() == ErrorCode::kNotFound) placed_on_ = nullptr;
  if (error.reason() != ErrorReason::kReplyTooLarge || detours_all_) return false;
  detours_all_ = true;
  DetourAllResults(manifest_);
  return true;
}

ProgramResult ProgramWork::Finish(Instance& instance, const Answer& answer, Fetches& fetches) {
  // If a download fails, the program must run anew.
  temporaries_.clear();
  placed_on_ = nullptr;
  return Decode(answer, program_, manifest_.slots, instance.leases(), fetches);
}

}  // namespace gemmd::client
