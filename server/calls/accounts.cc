#include "server/calls/accounts.h"

#include <algorithm>

namespace gemmd::server {

Account& Accounts::Of(std::string_view tenant) {
  {
    const absl::ReaderMutexLock lock(mutex_);
    if (const auto known = accounts_.find(tenant); known != accounts_.end()) return known->second;
  }
  const Tenant name(tenant);
  const bool is_operator = std::ranges::find(operators_, name) != operators_.end();
  const absl::MutexLock lock(mutex_);
  return accounts_.try_emplace(name, name, is_operator, queued_bytes_, limits_).first->second;
}

void Accounts::ForEach(absl::FunctionRef<void(const Account&)> visit) {
  const absl::ReaderMutexLock lock(mutex_);
  for (const auto& [tenant, account] : accounts_) visit(account);
}

}  // namespace gemmd::server
