#include "common/wire/attendant.h"

#include <sched.h>

#include <atomic>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <grpc/event_engine/event_engine.h>

#include "common/wire/socket.h"

namespace gemmd::wire {
namespace {

using Clock = std::chrono::steady_clock;

// Then the socket goes back to the poller, in case others are waiting for a thread.
constexpr int kMostSteps = 4096;
// A call can also end without a byte arriving, as at its deadline.
constexpr std::chrono::milliseconds kNap(1);
constexpr int kMostNaps = 20;

thread_local Attendant* current = nullptr;

std::atomic<int>& FreeSpinners() {
  static std::atomic<int> free = [] {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) / 4 : 0;
  }();
  return free;
}

}  // namespace

Attendant::Attendant(std::chrono::nanoseconds spin) : spin_(spin) { current = this; }

Attendant* Attendant::Current() { return current; }

void Attendant::StepAside() {
  if (current != nullptr) current->Leave();
}

void Attendant::ExpectMore() {
  if (current != nullptr) current->spin_until_ = Clock::now() + current->spin_;
}

void Attendant::Attend(const std::shared_ptr<Socket>& socket) {
  if (!socket_ && socket->Claim()) socket_ = socket;
}

void Attendant::Leave() {
  current = nullptr;
  if (socket_) std::exchange(socket_, nullptr)->Release();
  while (next_task_ < tasks_.size()) {
    grpc_event_engine::experimental::GetDefaultEventEngine()->Run(std::move(tasks_[next_task_++]));
  }
}

bool Attendant::Step() {
  if (next_task_ == tasks_.size()) {
    tasks_.clear();
    next_task_ = 0;
    if (Task read = socket_ ? socket_->TryRead() : nullptr) Post(std::move(read));
    if (tasks_.empty()) return false;
  }
  // It may add tasks, or step aside.
  std::exchange(tasks_[next_task_++], nullptr)();
  return true;
}

bool Attendant::Spin() {
  if (!socket_ || Clock::now() >= spin_until_) return false;
  const absl::Cleanup give_back = [] { ++FreeSpinners(); };
  if (FreeSpinners()-- <= 0) return false;
  while (Clock::now() < spin_until_) {
    if (Task read = socket_->TryRead()) {
      Post(std::move(read));
      return true;
    }
  }
  return false;
}

void Attendant::Serve() {
  for (int steps = 0; steps < kMostSteps && (Step() || Spin()); ++steps) {
  }
}

bool Attendant::WorkUntil(absl::FunctionRef<bool()> done) {
  ExpectMore();
  for (int naps = 0; naps < kMostNaps;) {
    const bool worked = Step();
    if (next_task_ < tasks_.size()) continue;
    if (done()) return true;
    if (!socket_) break;
    if (worked || Spin()) continue;
    naps += socket_->AwaitBytes(kNap) ? 0 : 1;
  }
  Leave();
  return false;
}

}  // namespace gemmd::wire
