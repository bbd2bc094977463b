#include "server/calls/packed_calls.h"

#include "server/decode/field.h"

namespace gemmd::server {
namespace {

constexpr uint32_t kMostCalls = 65536;

}  // namespace

PackedCalls::PackedCalls(v1::TaggedProgram& entry) : entry_(entry) {
  if (entry.calls() < 2 || entry.calls() > kMostCalls) return;
  calls_ = static_cast<int>(entry.calls());
  if (!valid_.ok()) return;
  for (const v1::Matrix& input : entry.prepared().inputs()) payloads_[&input] = input.data();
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
  ++taken_;
  if (payloads_.empty()) return valid_;
  for (v1::Matrix& input : *entry_.mutable_prepared()->mutable_inputs())
    input.set_data(DataOf(input, /*more=*/0));
  return valid_;
}

absl::Cord PackedCalls::DataOf(const v1::Matrix& matrix, int more) const {
  const auto all = payloads_.find(&matrix);
  if (all == payloads_.end()) return Repeated(matrix.data(), 1 + more);
  const size_t bytes = all->second.size() / calls_;
  return all->second.Subcord((taken_ - 1) * bytes, (1 + more) * bytes);
}

absl::Cord Repeated(const absl::Cord& bytes, int count) {
  absl::Cord copies;
  for (int i = 0; i < count; ++i) copies.Append(bytes);
  return copies;
}

}  // namespace gemmd::server
