// A server that plans as if for a Hopper GPU and runs the plans on the CPU. The conformance suite
// against it checks every repacking, padding and decoding step on a host without a GPU.
#include "server/backend/cpu/cpu_backend.h"
#include "server/program/errors.h"
#include "server/server.h"
#include "tests/planned/picky_oracle.h"

namespace gemmd::server {
namespace {

class PlannedLane final : public Lane {
 public:
  explicit PlannedLane(std::unique_ptr<Lane> cpu) : cpu_(std::move(cpu)) {}

  absl::StatusOr<RunReport> Run(Program& program) override {
    Plan(program, kHopper, oracle_);
    return cpu_->Run(program);
  }

 private:
  std::unique_ptr<Lane> cpu_;
  PickyOracle oracle_;
};

class PlannedBackend final : public Backend {
 public:
  const DeviceInfo& info() const override { return cpu_->info(); }
  absl::StatusOr<std::unique_ptr<Memory>> Allocate(int64_t bytes) override {
    return cpu_->Allocate(bytes);
  }
  absl::StatusOr<std::unique_ptr<Memory>> Pin(void* pages, int64_t bytes) override {
    return cpu_->Pin(pages, bytes);
  }
  absl::StatusOr<std::unique_ptr<Lane>> NewLane(bool urgent) override {
    ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Lane> lane, cpu_->NewLane(urgent));
    return std::make_unique<PlannedLane>(std::move(lane));
  }

 private:
  std::unique_ptr<Backend> cpu_ = NewCpuBackend();
};

}  // namespace
}  // namespace gemmd::server

int main(int argc, char** argv) {
  using gemmd::server::Backend;
  return gemmd::server::ServerMain(argc, argv,
                                   [](const auto&) -> absl::StatusOr<std::unique_ptr<Backend>> {
                                     return std::make_unique<gemmd::server::PlannedBackend>();
                                   });
}
