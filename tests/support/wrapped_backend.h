// A backend whose programs and runs go through functions, for servers that exist only for tests.
#pragma once

#include <functional>
#include <memory>
#include <utility>

#include <absl/status/status_macros.h>

#include "server/backend/backend.h"

namespace gemmd::server {

class WrappedBackend final : public Backend {
 public:
  using Rewriter = std::function<absl::Status(Dataflow&, Interrupt)>;
  // Gets a lane of the real backend. Each lane has a copy of it.
  using Runner =
      std::function<absl::StatusOr<RunReport>(Lane&, const Executable&, Bindings&, Checkpoint)>;

  WrappedBackend(std::unique_ptr<Backend> real, Rewriter rewrite, Runner run = &Lane::Run)
      : real_(std::move(real)), rewrite_(std::move(rewrite)), run_(std::move(run)) {}

  void SetLimits(const Limits& limits) override { real_->SetLimits(limits); }
  absl::StatusOr<std::shared_ptr<const Executable>> Compile(Dataflow flow,
                                                            Interrupt interrupt) override {
    ABSL_RETURN_IF_ERROR(rewrite_(flow, interrupt));
    return real_->Compile(std::move(flow), interrupt);
  }
  const DeviceInfo& info() const override { return real_->info(); }
  absl::StatusOr<std::unique_ptr<Memory>> Allocate(int64_t bytes) override {
    return real_->Allocate(bytes);
  }
  absl::StatusOr<std::unique_ptr<Memory>> Pin(void* pages, int64_t bytes) override {
    return real_->Pin(pages, bytes);
  }
  absl::StatusOr<std::unique_ptr<Lane>> NewLane(bool urgent) override {
    ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Lane> lane, real_->NewLane(urgent));
    return std::make_unique<WrappedLane>(std::move(lane), run_);
  }

 private:
  class WrappedLane final : public Lane {
   public:
    WrappedLane(std::unique_ptr<Lane> real, Runner run)
        : real_(std::move(real)), run_(std::move(run)) {}

    absl::StatusOr<RunReport> Run(const Executable& executable, Bindings& bindings,
                                  Checkpoint checkpoint) override {
      return run_(*real_, executable, bindings, checkpoint);
    }

   private:
    std::unique_ptr<Lane> real_;
    Runner run_;
  };

  std::unique_ptr<Backend> real_;
  Rewriter rewrite_;
  Runner run_;
};

}  // namespace gemmd::server
