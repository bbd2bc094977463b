// What the server keeps for each tenant.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/synchronization/mutex.h>

#include "server/base/limits.h"
#include "server/base/memory.h"
#include "server/calls/programs.h"
#include "server/calls/request_log.h"

namespace gemmd::server {

// Thread-safe.
struct Account {
  Account(Tenant name, bool may_operate, Budget& all_queued_bytes, const Limits& limits)
      : tenant(std::move(name)),
        is_operator(may_operate),
        queued_bytes(all_queued_bytes.limit(), &all_queued_bytes),
        requests(limits.request_id_window),
        programs(tenant, limits) {}

  const Tenant tenant;
  const bool is_operator;
  Budget queued_bytes;
  RequestLog requests;
  Programs programs;
};

// An account is made when its tenant is first authenticated, and stays. Thread-safe.
class Accounts {
 public:
  Accounts(const Limits& limits, std::vector<Tenant> operators)
      : limits_(limits), operators_(std::move(operators)), queued_bytes_(limits.max_queued_bytes) {}

  Account& Of(std::string_view tenant);
  // In order of name. `visit` must not call this object.
  void ForEach(absl::FunctionRef<void(const Account&)> visit);

  // Of all tenants together.
  const Budget& queued_bytes() const { return queued_bytes_; }

 private:
  const Limits limits_;
  const std::vector<Tenant> operators_;
  Budget queued_bytes_;
  absl::Mutex mutex_;
  std::map<Tenant, Account, std::less<>> accounts_;
};

}  // namespace gemmd::server
