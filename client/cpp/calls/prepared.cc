#include "client/cpp/calls/prepared.h"

#include <algorithm>
#include <format>
#include <map>
#include <tuple>
#include <utility>

#include "client/cpp/refuse.h"
#include "client/cpp/replicas/staging.h"
#include "client/cpp/wire/decode.h"
#include "client/cpp/wire/signature.h"

namespace gemmd::client {
namespace {

// A long program names the same weights many times, and every call goes over this list.
void DropRepeats(BufferRefs& buffers) {
  const auto key = [](const BufferRef* buffer) { return std::tie(buffer->id, buffer->name); };
  std::ranges::sort(buffers, {}, key);
  buffers.erase(std::ranges::unique(buffers, {}, key).begin(), buffers.end());
}

}  // namespace

Form Handle::FormOf(std::span<const Matrix> inputs, int64_t repeat, const CallOptions& options) {
  Signature signature;
  signature.Add(repeat, options.reproducible, options.request_id);
  for (const Matrix& input : inputs) signature.Add(input);
  const std::lock_guard lock(mutex_);
  // Calls with a request id cannot travel as one.
  if (signature.text() != last_signature_ || !options.request_id.empty()) {
    const auto form = std::make_shared<v1::RunProgramRequest>();
    Encode(inputs, repeat, options, *form);
    form->set_handle(name);
    last_signature_ = signature.text();
    last_form_ = form;
  }
  return last_form_;
}

Prepared::Prepared(Program program)
    : program_(std::move(program)), manifest_(Encode(program_, /*open_rows=*/1, outline_)) {
  for (BufferRefs* buffers : {&manifest_.reads, &manifest_.writes, &manifest_.named}) {
    DropRepeats(*buffers);
  }
  KeepConstants();
  GuessGrowth();
}

void Prepared::KeepConstants() {
  std::map<std::pair<const std::byte*, int64_t>, Bytes> copies;
  for (const HostOperand& operand : manifest_.operands) {
    const Bytes& bytes = operand.matrix->bytes();
    Matrix& constant = constants_.emplace_back(*operand.matrix);
    if (bytes.owner()) continue;
    Bytes& copy = copies[{bytes.data(), bytes.size()}];
    if (copy.empty()) copy = Bytes::Own(std::vector(bytes.data(), bytes.data() + bytes.size()));
    constant.source = copy;
  }
}

// A line through two guesses with so many rows that no broadcast hides them.
void Prepared::GuessGrowth() {
  constexpr int64_t kRows = 1 << 20;
  v1::PrepareProgramRequest unused;
  const Manifest once = Encode(program_, kRows, unused);
  const Manifest twice = Encode(program_, 2 * kRows, unused);
  for (size_t i = 0; i < once.slots.size(); ++i) {
    const double step = twice.slots[i].guessed_bytes - once.slots[i].guessed_bytes;
    const Growth& growth = growth_.emplace_back(once.slots[i].guessed_bytes - step, step / kRows);
    total_growth_.fixed += growth.fixed;
    total_growth_.per_row += growth.per_row;
  }
}

void Prepared::Check(std::span<const Matrix> inputs) const {
  if (std::ssize(inputs) != outline_.inputs_size()) {
    Refuse(std::format("the call has {} inputs but the program declares {}", inputs.size(),
                       outline_.inputs_size()));
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].scales) Refuse(std::format("inputs[{}] has scales, which no input can have", i));
    if (std::holds_alternative<ViewRef>(inputs[i].source)) {
      Refuse(std::format("inputs[{}] is a view; take the view in the program", i));
    }
  }
}

int64_t Prepared::OpenRowsOf(std::span<const Matrix> inputs) const {
  int64_t most = 1;
  for (int i = 0; i < outline_.inputs_size(); ++i) {
    if (!outline_.inputs(i).open_rows()) continue;
    int64_t rows = inputs.empty() ? outline_.inputs(i).rows() : inputs[i].rows;
    if (!inputs.empty() && inputs[i].window) rows = inputs[i].window->rows.value_or(rows);
    most = std::max(most, rows);
  }
  return most;
}

Footprint Prepared::FootprintOf(std::span<const Matrix> inputs) const {
  Footprint footprint = static_cast<const Footprint&>(manifest_);
  for (const Matrix& input : inputs) footprint.AddOperand(input);
  footprint.guessed_result_bytes = total_growth_.At(OpenRowsOf(inputs));
  return footprint;
}

Detours Prepared::DetoursFor(std::span<const Matrix> inputs, const Instance& instance) const {
  const int64_t rows = OpenRowsOf(inputs);
  Detours detours;
  if (FitsInReply(total_growth_.At(rows), instance)) return detours;
  for (const Growth& growth : growth_) detours.push_back(IsWorthADetour(growth.At(rows)));
  if (std::ranges::count(detours, true) == 0) detours.clear();
  return detours;
}

Detours Prepared::AllDetours() const {
  Detours detours;
  for (const ResultSlot& slot : manifest_.slots) detours.push_back(slot.to_host);
  return detours;
}

std::shared_ptr<Handle> Prepared::Find(Instance& instance, const Detours& detours) {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find_if(handles_, [&](const std::shared_ptr<Handle>& handle) {
    return handle->server.lock() == instance.shared_control() && handle->detours == detours;
  });
  return found != handles_.end() ? *found : nullptr;
}

std::shared_ptr<Handle> Prepared::PrepareOn(Instance& instance, const Detours& detours,
                                            const CallContext& context) {
  std::shared_ptr<Handle> handle;
  try {
    handle = Send(instance, detours, context);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kUnimplemented) {
      throw Error(error.code(), "gemmd at " + instance.control().name() +
                                    " cannot prepare programs; that takes release 0.2.0");
    }
    if (error.reason() != ErrorReason::kReplyTooLarge) throw;
    handle = Send(instance, AllDetours(), context);
  }
  handle->server = instance.shared_control();
  handle->detours = detours;
  Forget(Find(instance, detours));  // Another thread's.
  const std::lock_guard lock(mutex_);
  std::erase_if(handles_, [](const auto& known) { return known->server.expired(); });
  handles_.push_back(handle);
  return handle;
}

std::shared_ptr<Handle> Prepared::Send(Instance& instance, const Detours& detours,
                                       const CallContext& context) const {
  v1::PrepareProgramRequest request;
  Manifest manifest = Encode(program_, /*open_rows=*/1, request);
  for (size_t i = 0; i < constants_.size(); ++i) manifest.operands[i].matrix = &constants_[i];
  for (size_t i = 0; i < detours.size(); ++i) {
    if (detours[i]) Detour(manifest, manifest.slots[i]);
  }
  auto handle = std::make_shared<Handle>();
  handle->constants = PlaceOperands(manifest, instance, context);
  const auto response =
      instance.control().Attempt<v1::PrepareProgramResponse>(request, context.deadline);
  handle->name = response.handle();
  handle->returning_ops.assign(response.returning_ops().begin(), response.returning_ops().end());
  handle->returning_steps = StepsOf(handle->returning_ops, program_, manifest_.slots);
  return handle;
}

void Prepared::Forget(const std::shared_ptr<Handle>& handle) {
  const std::lock_guard lock(mutex_);
  std::erase(handles_, handle);
}

}  // namespace gemmd::client
