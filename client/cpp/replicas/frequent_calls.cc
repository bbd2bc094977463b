#include "client/cpp/replicas/frequent_calls.h"

#include <algorithm>
#include <utility>

namespace gemmd::client {
namespace {

constexpr size_t kMostTallies = 256;
constexpr int64_t kLongestWait = 1 << 16;
// Destroying a client waits for this long at most.
constexpr std::chrono::seconds kPrepareTimeout(2);

}  // namespace

Form FrequentCalls::Count(std::string_view signature, absl::FunctionRef<Proposal()> propose) {
  std::unique_lock lock(mutex_);
  auto entry = tallies_.find(signature);
  if (entry == tallies_.end()) {
    MakeRoom();
    entry = tallies_.try_emplace(signature).first;
  }
  Tally& tally = entry->second;
  if (++tally.calls != tally.wait) return tally.form;
  lock.unlock();
  thread_.Post([this, key = std::string(signature), proposal = propose(),
                deadline = DeadlineAfter(kPrepareTimeout)] { Prepare(key, proposal, deadline); });
  return nullptr;
}

void FrequentCalls::Forget(const Form& form) {
  const std::lock_guard lock(mutex_);
  for (auto& [signature, tally] : tallies_) {
    if (tally.form == form) StartOver(tally);
  }
}

void FrequentCalls::Prepare(const std::string& signature, const Proposal& proposal,
                            Deadline deadline) {
  auto form = std::make_shared<v1::RunProgramRequest>(proposal.form);
  try {
    form->set_handle(
        connection_->Attempt<v1::PrepareProgramResponse>(proposal.program, deadline).handle());
  } catch (const Error&) {
    form = nullptr;
  }
  const std::lock_guard lock(mutex_);
  const auto entry = tallies_.find(signature);
  if (entry == tallies_.end()) return;
  entry->second.form = form;
  if (!form) StartOver(entry->second);
}

// Calls that are prepared outlast a flood of others, while they are few.
void FrequentCalls::MakeRoom() {
  if (tallies_.size() < kMostTallies) return;
  absl::erase_if(tallies_, [](const auto& entry) { return !entry.second.form; });
  if (tallies_.size() > kMostTallies / 2) tallies_.clear();
}

void FrequentCalls::StartOver(Tally& tally) {
  tally = {.wait = std::min(4 * tally.wait, kLongestWait)};
}

}  // namespace gemmd::client
