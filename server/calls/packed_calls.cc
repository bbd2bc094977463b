#include "server/calls/packed_calls.h"

#include <algorithm>

#include "server/decode/field.h"
#include "server/decode/reply_template.h"

namespace gemmd::server {
namespace {

constexpr uint32_t kMostCalls = 65536;

}  // namespace

PackedCalls::PackedCalls(v1::TaggedProgram& entry) : entry_(entry) {
  if (entry.calls() < 2 || entry.calls() > kMostCalls) return;
  calls_ = entry.calls();
  if (!valid_.ok()) return;
  for (const v1::Matrix& input : entry.prepared().inputs()) payloads_.push_back(input.data());
}

absl::Status PackedCalls::Check() const {
  const Field prepared = Field() / "prepared";
  if (entry_.has_prepared() && entry_.has_program())
    return Invalid(prepared, "is set together with program; use one of them");
  const uint32_t calls = entry_.calls();
  if (calls < 2) return absl::OkStatus();
  if (calls > kMostCalls || !entry_.has_prepared()) {
    return Invalid(Field() / "calls", "is ", calls, "; only a prepared program can have several, ",
                   "and at most ", kMostCalls);
  }
  if (!entry_.prepared().options().request_id().empty())
    return Invalid(prepared / "options" / "request_id", "is set, but there are ", calls, " calls");
  for (int i = 0; i < entry_.prepared().inputs_size(); ++i) {
    const size_t bytes = entry_.prepared().inputs(i).data().size();
    if (bytes % calls != 0) {
      return Invalid((prepared / "inputs")[i] / "data", "has ", bytes, " bytes, which ", calls,
                     " calls cannot share equally");
    }
  }
  return absl::OkStatus();
}

absl::Status PackedCalls::Next() {
  for (int i = 0; i < std::ssize(payloads_); ++i) {
    const size_t bytes = payloads_[i].size() / calls_;
    entry_.mutable_prepared()->mutable_inputs(i)->set_data(
        payloads_[i].Subcord(taken_ * bytes, bytes));
  }
  ++taken_;
  return valid_;
}

bool JoinResults(const v1::TaggedResult& next, v1::TaggedResult& run) {
  const uint32_t calls = std::max<uint32_t>(run.calls(), 1);
  if (next.tag() != run.tag() + calls) return false;
  AppendPayloads(next.response(), *run.mutable_response());
  run.set_calls(calls + 1);
  return true;
}

}  // namespace gemmd::server
