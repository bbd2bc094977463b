#include "client/cpp/transport/packing.h"

#include <algorithm>

#include "client/cpp/wire/encode.h"

namespace gemmd::client {
namespace {

using Calls = std::span<const std::shared_ptr<Submission>>;

// A pack has one timeout, the latest of its calls'. Each call still ends at its own.
constexpr Clock::duration kDeadlineSlack = std::chrono::milliseconds(1);

bool CanJoin(const Submission& first, const Submission& next) {
  const bool same_deadline =
      first.deadline && next.deadline
          ? std::chrono::abs(*next.deadline - *first.deadline) <= kDeadlineSlack
          : first.deadline == next.deadline;
  return first.payload->form && first.payload->form == next.payload->form &&
         first.failures_seen_on_call == next.failures_seen_on_call && same_deadline &&
         next.tag - first.tag < kMostCallsInPack;
}

void Fill(Calls calls, v1::TaggedProgram& entry) {
  const Submission& first = *calls.front();
  entry.set_tag(first.tag);
  entry.set_failures_seen(first.failures_seen_on_call);
  if (first.deadline) {
    const auto latest = std::ranges::max_element(calls, {}, &Submission::deadline);
    const Clock::duration left = *(*latest)->deadline - Clock::now();
    Encode(std::max(left, Clock::duration(1)), *entry.mutable_timeout());
  }
  if (!first.payload->form) return entry.unsafe_arena_set_allocated_program(first.payload->program);
  InputData data = first.payload->data;
  for (const auto& call : calls.subspan(1)) {
    for (size_t i = 0; i < data.size(); ++i) data[i].Append(call->payload->data[i]);
  }
  FillIn(first.payload->form, data, *entry.mutable_prepared());
  if (calls.size() > 1) entry.set_calls(calls.size());
}

}  // namespace

void Pack(Calls submissions, bool packs, v1::ExecuteStreamRequest& message) {
  while (!submissions.empty()) {
    size_t count = 1;
    while (packs && count < submissions.size() && CanJoin(*submissions[0], *submissions[count])) {
      ++count;
    }
    Fill(submissions.first(count), *message.add_programs());
    submissions = submissions.subspan(count);
  }
}

}  // namespace gemmd::client
