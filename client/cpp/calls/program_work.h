// An ordinary call, which sends its whole program.
#pragma once

#include <memory>
#include <vector>

#include "client/cpp/calls/work.h"
#include "client/cpp/wire/encode.h"

namespace gemmd::client {

class ProgramWork final : public Work {
 public:
  // The first borrows `program`. Both throw Error if it has inputs.
  ProgramWork(const Program& program, const CallOptions& options);
  ProgramWork(Program&& program, const CallOptions& options);

  const Footprint& footprint() const override { return manifest_; }
  const Payload* Stage(Instance& instance, const CallContext& context, bool may_block) override;
  bool Recover(Instance& instance, const Error& error) override;
  ProgramResult Finish(Instance& instance, const Answer& answer, Fetches& fetches) override;

 private:
  const Program owned_;
  const Program& program_;
  // A small product's message is a handful of objects, which all fit here.
  alignas(16) char first_block_[1280];
  google::protobuf::Arena arena_{first_block_, sizeof(first_block_)};
  const Payload payload_ = {google::protobuf::Arena::Create<v1::ExecuteRequest>(&arena_)};
  Manifest manifest_;
  const Instance* placed_on_ = nullptr;
  std::vector<std::shared_ptr<Hold>> temporaries_;
  bool detours_all_ = false;
};

}  // namespace gemmd::client
