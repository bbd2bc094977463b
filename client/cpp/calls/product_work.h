// One small submitted product. Once its like has come often, it goes as a prepared call.
#pragma once

#include <memory>

#include "client/cpp/calls/program_work.h"
#include "client/cpp/calls/work.h"

namespace gemmd::client {

class ProductWork final : public Work {
 public:
  // Whether `program` is one product whose operands are small or resident, and whose one small
  // result comes to the host. Sending such a call again changes nothing.
  static bool Suits(const Program& program, const CallOptions& options);

  explicit ProductWork(Program program);

  const Footprint& footprint() const override { return footprint_; }
  const Payload* Stage(Instance& instance, const CallContext& context, bool may_block) override;
  bool Recover(Instance& instance, const Error& error) override;
  ProgramResult Finish(Instance& instance, const Answer& answer, Fetches& fetches) override;

 private:
  const Program program_;
  const Gemm& product_;
  Footprint footprint_;
  Payload payload_;
  bool must_be_ordinary_ = false;
  std::unique_ptr<ProgramWork> ordinary_;  // Once it goes as an ordinary call.
};

}  // namespace gemmd::client
