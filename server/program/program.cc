#include "server/program/program.h"

#include <algorithm>

#include "server/base/errors.h"

namespace gemmd::server {

absl::Status CheckResults(const Program& program) {
  for (const DeviceCheck& check : program.checks) {
    const auto bytes = program.slots[check.slot].contents.Chars();
    if (std::any_of(bytes.begin(), bytes.end(), [](char byte) { return byte != 0; })) {
      return Error(Reason::kDeviceCheck, check.message);
    }
  }
  return absl::OkStatus();
}

void ForEachView(const Op& op, absl::FunctionRef<void(const View&, Access)> f) {
  ForEachPart(op, [f](const auto& part) {
    part.Map([f](const View& view, Access access) {
      if (view) f(view, access);
      return 0;
    });
  });
}

void MapViews(Op& op, absl::FunctionRef<View(const View&, Access)> f) {
  ForEachPart(op, [f](auto& part) {
    part = part.Map([f](const View& view, Access access) { return view ? f(view, access) : view; });
  });
}

}  // namespace gemmd::server
