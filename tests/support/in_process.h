// The parts of a server that decode and run requests, for one tenant and without a transport.
#pragma once

#include <memory>
#include <string>

#include <absl/log/check.h>
#include <google/protobuf/text_format.h>

#include "server/backend/cpu/cpu_backend.h"
#include "server/calls/programs.h"

namespace gemmd::server {

template <typename T>
T FromText(std::string_view text) {
  T message;
  CHECK(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
  return message;
}

struct InProcess {
  static constexpr Limits kLimits = {.max_message_bytes = 1 << 28,
                                     .max_list_entries = 1 << 18,
                                     .max_ops = 1024,
                                     .max_tenant_programs = 64,
                                     .max_tenant_program_bytes = 1 << 24};
  static constexpr BufferStore::Amounts kQuota = {1 << 30, 0, 1 << 18};

  explicit InProcess(const Limits& in_force = kLimits) : limits(in_force) {}

  // A buffer with the spec's id.
  std::shared_ptr<Memory> Add(BufferSpec spec) {
    spec.tenant = tenant;
    const auto buffer = store.Reserve(std::move(spec), /*shared=*/false,
                                      [&](int64_t bytes) { return backend->Allocate(bytes); });
    CHECK_OK(buffer);
    store.Add(*buffer);
    return buffer->memory;
  }

  Programs::Context context(Interrupt interrupt) {
    return {store, limits, backend->info().speeds, instance_id, interrupt};
  }

  // An ExecuteRequest or a RunProgramRequest, which must outlive the result.
  absl::StatusOr<Programs::Bound> Bind(Message& request, Interrupt interrupt = NeverInterrupt) {
    Programs::Bound bound;
    ABSL_RETURN_IF_ERROR(
        programs.Bind(context(interrupt), request, v1::ExecuteResponse::default_instance(), bound));
    return bound;
  }

  const Limits limits;
  const Tenant tenant = "tenant";
  const std::string instance_id = "instance";
  std::unique_ptr<Backend> backend = NewCpuBackend();
  std::unique_ptr<Lane> lane = *backend->NewLane(/*urgent=*/false);
  BufferStore store{instance_id, kQuota, kQuota, absl::Clock::GetRealClock()};
  Programs programs{tenant, limits};
};

}  // namespace gemmd::server
