#include "client/cpp/replicas/fleet.h"

#include <algorithm>
#include <cstdlib>
#include <future>
#include <random>
#include <utility>

#include "client/cpp/wire/decode.h"

namespace gemmd::client {
namespace {

constexpr Clock::duration kProbeTimeout = std::chrono::seconds(1);
// The pauses between surveys double from the first to the second, anew after each failure.
constexpr Clock::duration kShortestPause = std::chrono::milliseconds(100);
constexpr Clock::duration kLongestPause = std::chrono::seconds(5);
constexpr Clock::duration kForgetAfter = std::chrono::minutes(1);

std::string AddressOf(const ClientOptions& options) {
  if (!options.address.empty()) return options.address;
  const char* address = std::getenv("GEMMD_SERVER");
  return address != nullptr && *address != '\0' ? address : "127.0.0.1:50051";
}

const Target& TargetOf(Replica& replica) { return replica.instance.control().target(); }

bool Has(const std::vector<Target>& targets, const std::string& address) {
  return std::ranges::find(targets, address, &Target::address) != targets.end();
}

ServerInfo AskInfo(Connection* connection, Clock::duration timeout) {
  try {
    return Decode(connection->Attempt<v1::GetServerInfoResponse>(v1::GetServerInfoRequest(),
                                                                 DeadlineAfter(timeout)));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDeadlineExceeded) throw;
    throw Error(ErrorCode::kUnavailable,
                "gemmd at " + connection->name() + " did not answer within connect_timeout");
  }
}

}  // namespace

Fleet::Fleet(const ClientOptions& options)
    : options_(options),
      credentials_(std::make_shared<Credentials>(options)),
      addresses_(AddressOf(options)),
      turn_(std::random_device()()) {
  MakeFirstContact();
  watcher_ = std::thread([this] { Watch(); });
}

ReplicaPtr Fleet::Pick() {
  if (Replica* only = only_.load(std::memory_order_acquire)) return {ReplicaPtr(), only};
  const std::lock_guard lock(mutex_);
  return choices_[turn_++ % choices_.size()];
}

ReplicaPtr Fleet::Holder(std::string_view buffer_id, Deadline deadline) {
  if (!several_) return Pick();
  const std::string_view instance_id = buffer_id.substr(0, buffer_id.find('-'));
  if (ReplicaPtr way = WayTo(instance_id, deadline)) return way;
  Await(deadline, [this] { Survey(kProbeTimeout); });
  const ReplicaPtr way = WayTo(instance_id, deadline);
  return way ? way : Pick();
}

ReplicaPtr Fleet::Steady(const ReplicaPtr& replica, Deadline deadline) {
  ReplicaPtr way = WayTo(InstanceAt(*replica), deadline);
  if (way && !way->up) {
    Await(deadline, [this, target = TargetOf(*replica)] { Probe({target}, kProbeTimeout); });
    way = WayTo(InstanceAt(*replica), deadline);
  }
  return way && way->up ? way : replica;
}

std::vector<ReplicaPtr> Fleet::Replicas(Deadline deadline) {
  if (!several_) return {Pick()};
  for (const ReplicaPtr& replica : All()) {
    if (replica->up) Steady(replica, deadline);
  }
  std::vector<ReplicaPtr> ways;
  std::unique_lock lock(mutex_);
  for (const auto& [id, known] : by_instance_) {
    if (known.way->up && known.way->instance_id == id) ways.push_back(known.way);
  }
  lock.unlock();
  if (ways.empty()) ways.push_back(Pick());
  return ways;
}

std::vector<ReplicaPtr> Fleet::All() {
  std::vector<ReplicaPtr> all;
  const std::lock_guard lock(mutex_);
  all.reserve(by_address_.size());
  for (const auto& [address, replica] : by_address_) all.push_back(replica);
  return all;
}

void Fleet::ReportLost(Replica& replica) {
  const std::lock_guard lock(mutex_);
  if (!replica.up.exchange(false)) return;
  UpdateChoices();
  news_ = true;
  wake_.notify_one();
}

bool Fleet::AskAgain(Replica& replica, Deadline deadline) {
  Await(deadline,
        [this, target = TargetOf(replica)] { Probe({target}, options_.connect_timeout); });
  return replica.up;
}

void Fleet::Close() {
  {
    const std::scoped_lock lock(probing_, mutex_);
    closed_ = true;
  }
  wake_.notify_one();
  for (const ReplicaPtr& replica : All()) replica->pipeline.Close();
  if (watcher_.joinable()) watcher_.join();
}

void Fleet::MakeFirstContact() {
  const Deadline deadline = DeadlineAfter(options_.connect_timeout);
  // A silent replica delays the start only briefly, unless no other answers.
  std::vector<Failure> failures =
      Survey(std::min<Clock::duration>(kProbeTimeout, options_.connect_timeout));
  for (Retries retries(deadline); choices_.empty();) {
    std::string reasons;
    for (const Failure& failure : failures) {
      if (!failure.is_transient()) throw Failure(failure);
      reasons += (reasons.empty() ? "" : "; ") + std::string(failure.what());
    }
    if (!retries.Allow(failures.front())) throw Error(ErrorCode::kUnavailable, reasons);
    retries.Wait();
    failures = Survey(deadline ? *deadline - Clock::now() : Clock::duration::max());
  }
}

void Fleet::Watch() {
  const bool fixed = addresses_.is_one_address() && !credentials_->has_token_file();
  const auto woken = [this] { return news_ || closed_; };
  Clock::duration pause = kProbeTimeout;
  for (std::unique_lock lock(mutex_);; lock.lock()) {
    if (fixed && !several_ && choices_.front()->up) wake_.wait(lock, woken);
    const auto missed = [](const auto& entry) { return entry.second->listed && !entry.second->up; };
    if (std::ranges::any_of(by_address_, missed)) pause = std::min(pause, kProbeTimeout);
    pause =
        wake_.wait_for(lock, pause, woken) ? kShortestPause : std::min(2 * pause, kLongestPause);
    if (closed_) return;
    news_ = false;
    const std::vector<ReplicaPtr> gone = TakeGone();
    lock.unlock();
    for (const ReplicaPtr& replica : gone) replica->pipeline.Close();
    credentials_->ReloadToken();
    Survey(kProbeTimeout);
  }
}

std::vector<Failure> Fleet::Survey(Clock::duration timeout) {
  const std::lock_guard probing(probing_);
  std::vector<Target> targets;
  for (Target& target : addresses_.Resolve()) {
    if (!Has(targets, target.address)) targets.push_back(std::move(target));
  }
  std::unique_lock lock(mutex_);
  listed_ = targets;
  for (const auto& [address, replica] : by_address_) {
    replica->listed = Has(listed_, address);
    if (!replica->listed) targets.push_back(TargetOf(*replica));
  }
  lock.unlock();
  return Probe(targets, timeout);
}

std::vector<Failure> Fleet::Probe(const std::vector<Target>& targets, Clock::duration timeout) {
  const std::lock_guard probing(probing_);
  if (closed_) return {};
  std::vector<std::pair<std::shared_ptr<Connection>, std::future<ServerInfo>>> questions;
  std::unique_lock lock(mutex_);
  for (const Target& target : targets) {
    const auto known = by_address_.find(target.address);
    const auto connection = known != by_address_.end()
                                ? known->second->instance.shared_control()
                                : std::make_shared<Connection>(target, credentials_);
    const auto policy = targets.size() == 1 ? std::launch::deferred : std::launch::async;
    questions.emplace_back(connection, std::async(policy, AskInfo, connection.get(), timeout));
  }
  lock.unlock();

  std::vector<Failure> failures;
  for (auto& [connection, answer] : questions) {
    answer.wait();
    const std::lock_guard noting(mutex_);
    try {
      NoteAnswer(connection, answer.get());
    } catch (const Error& error) {
      failures.push_back(Failure::Of(error));
      const auto known = by_address_.find(connection->target().address);
      if (known != by_address_.end()) known->second->up = false;
    }
    UpdateChoices();
  }
  return failures;
}

void Fleet::Await(Deadline deadline, std::function<void()> ask) {
  if (!deadline) return ask();
  const auto done = std::make_shared<std::promise<void>>();
  const std::future<void> answer = done->get_future();
  askers_.Post([done, deadline, ask = std::move(ask)] {
    if (Clock::now() < *deadline) ask();
    done->set_value();
  });
  answer.wait_until(*deadline);
  if (Clock::now() >= *deadline) throw TimedOut();
}

ReplicaPtr Fleet::WayTo(std::string_view instance_id, Deadline deadline) {
  std::unique_lock lock(mutex_);
  auto known = by_instance_.find(instance_id);
  if (known != by_instance_.end() && !known->second.untried_address.empty()) {
    lock.unlock();
    Await(deadline, [this, id = std::string(instance_id)] { TryDirectAddress(id); });
    lock.lock();
    known = by_instance_.find(instance_id);
  }
  return known != by_instance_.end() ? known->second.way : nullptr;
}

void Fleet::TryDirectAddress(const std::string& instance_id) {
  const std::lock_guard probing(probing_);
  std::unique_lock lock(mutex_);
  auto known = by_instance_.find(instance_id);
  if (known == by_instance_.end() || known->second.untried_address.empty()) return;
  const Target& door = TargetOf(*known->second.way);
  const Target direct = {known->second.untried_address,
                         door.authority.empty() ? door.address : door.authority};
  lock.unlock();
  Probe({direct}, kProbeTimeout);
  lock.lock();
  known = by_instance_.find(instance_id);
  if (known == by_instance_.end()) return;
  const auto reached = by_address_.find(std::exchange(known->second.untried_address, {}));
  if (reached != by_address_.end() && reached->second->instance_id == instance_id) {
    known->second.way = reached->second;
  }
}

std::string Fleet::InstanceAt(const Replica& replica) {
  const std::lock_guard lock(mutex_);
  return replica.instance_id;
}

void Fleet::NoteAnswer(std::shared_ptr<Connection> connection, const ServerInfo& info) {
  const std::string address = connection->target().address;
  ReplicaPtr& replica = by_address_[address];
  if (!replica) replica = std::make_shared<Replica>(std::move(connection), info.limits, options_);
  if (!first_) first_ = replica;
  replica->instance.NoteVersion(info.version);
  replica->up = true;
  replica->instance_id = info.instance_id;
  replica->listed = Has(listed_, address);
  replica->answered_at = Clock::now();
  const std::string direct = info.direct_address == address ? "" : info.direct_address;
  by_instance_.try_emplace(info.instance_id, replica, direct);
  if (!direct.empty()) several_ = true;
}

void Fleet::UpdateChoices() {
  std::vector<ReplicaPtr> listed;
  std::vector<ReplicaPtr> up;  // One for each instance.
  for (const auto& [address, replica] : by_address_) {
    if (!replica->listed) continue;
    listed.push_back(replica);
    const auto same = std::ranges::find(up, replica->instance_id, &Replica::instance_id);
    if (replica->up && same == up.end()) up.push_back(replica);
  }
  if (up.size() > 1) several_ = true;
  if (!listed.empty()) choices_ = up.empty() ? listed : up;
  only_ = choices_.size() == 1 && choices_.front() == first_ ? first_.get() : nullptr;
}

std::vector<ReplicaPtr> Fleet::TakeGone() {
  std::vector<ReplicaPtr> gone;
  std::erase_if(by_address_, [&](const auto& entry) {
    const ReplicaPtr& replica = entry.second;
    if (replica->listed || Clock::now() - replica->answered_at < kForgetAfter ||
        std::ranges::count(choices_, replica) > 0) {
      return false;
    }
    std::erase_if(by_instance_, [&](const auto& known) { return known.second.way == replica; });
    replica->up = false;
    gone.push_back(replica);
    return true;
  });
  return gone;
}

}  // namespace gemmd::client
