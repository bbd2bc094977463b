// A call of a prepared program, which prepares that wherever it is not known.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "client/cpp/calls/prepared.h"
#include "client/cpp/calls/work.h"

namespace gemmd::client {

class PreparedWork final : public Work {
 public:
  // Throws Error if the inputs are not what the program takes.
  PreparedWork(std::shared_ptr<Prepared> prepared, std::vector<Matrix> inputs, int64_t repeat);

  const Footprint& footprint() const override { return footprint_; }
  const Payload* Stage(Instance& instance, const CallContext& context, bool may_block) override;
  bool Recover(Instance& instance, const Error& error) override;
  ProgramResult Finish(Instance& instance, const Answer& answer, Fetches& fetches) override;

 private:
  void UploadInputs(Instance& instance, const CallContext& context);

  const std::shared_ptr<Prepared> prepared_;
  const std::vector<Matrix> inputs_;
  const int64_t repeat_;
  Footprint footprint_;
  std::shared_ptr<Handle> handle_;
  Payload payload_;
  int misses_ = 0;
  bool detours_all_ = false;

  // For inputs that are too large for a message.
  const Instance* uploaded_to_ = nullptr;
  Form uploaded_;  // Without a handle.
  std::vector<std::shared_ptr<Hold>> temporaries_;
};

}  // namespace gemmd::client
