#include "server/program/program.h"

#include <algorithm>
#include <map>

#include <absl/status/status_macros.h>

#include "server/base/errors.h"

namespace gemmd::server {

Program::Program(Dataflow flow, const Speeds& speeds)
    : flow_(std::move(flow)),
      cost_(CostOf(flow_, speeds)),
      ranges_(RangesOf(flow_)),
      writes_buffers_(std::ranges::any_of(ranges_, &BufferRange::writes)),
      updates_in_place_(UpdatesInPlace(ranges_)),
      host_bytes_(HostBytesOf(flow_) + std::span(ranges_).size_bytes()) {
  std::map<DataType, double> flops;
  for (const Step& step : flow_.steps) {
    if (const auto work = GemmWorkOf(step.op)) flops[work->a] += work->flops;
  }
  flops_.assign(flops.begin(), flops.end());
  for (int i = 0; i < std::ssize(flow_.slots); ++i) {
    if (flow_.slots[i].uploaded() || flow_.slots[i].returned()) transfers_.push_back(i);
  }
  for (const Merging merging : kMergings) {
    MergeKey& key = keys_[static_cast<int>(merging)];
    if (!flow_.reproducible) key = KeyFor(merging, flow_);
    host_bytes_ += std::ssize(key.bytes());
  }
}

absl::StatusOr<std::shared_ptr<const Executable>> Program::Compiled(Compiler& compiler,
                                                                    Interrupt interrupt) const {
  if (compiled_) return executable_;
  ABSL_RETURN_IF_ERROR(interrupt());
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<const Executable> fresh,
                        compiler.Compile(flow_, interrupt));
  if (fresh->host_bytes() > executable_allowance()) return fresh;
  const absl::MutexLock lock(mutex_);
  if (!compiled_) executable_ = std::move(fresh);
  compiled_ = true;
  return executable_;
}

std::optional<Merging> Program::stacking() const {
  for (const Merging merging : {Merging::kStackRows, Merging::kStackBatch}) {
    if (merge_key(merging)) return merging;
  }
  return std::nullopt;
}

absl::Status Program::CheckResults(const Bindings& bindings) const {
  for (const DeviceCheck& check : flow_.checks) {
    const auto bytes = bindings.results[check.result].Chars();
    if (std::any_of(bytes.begin(), bytes.end(), [](char byte) { return byte != 0; })) {
      return Error(Reason::kDeviceCheck, check.message);
    }
  }
  return absl::OkStatus();
}

}  // namespace gemmd::server
