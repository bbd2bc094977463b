// How tenants divide something that has no quota for each of them.
#pragma once

#include <cstdint>

namespace gemmd::server {

// Whether a tenant that holds `own` of the `used` part of `limit` may take `amount` more. It may
// have half of what the others leave, so however many of them flood, some is left for the next. A
// tenant that holds nothing is held back only by the limit, which is the caller's to check.
constexpr bool WithinFairShare(int64_t amount, int64_t own, int64_t used, int64_t limit) {
  return own == 0 || own + amount <= (limit - (used - own)) / 2;
}

}  // namespace gemmd::server
