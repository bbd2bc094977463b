#include "server/program/executable.h"

#include <algorithm>

#include <absl/strings/str_cat.h>

namespace gemmd::server {

Executable::Executable(Dataflow plan,
                       absl::FunctionRef<std::string_view(const Step&, size_t)> family_of)
    : plan_(std::move(plan)), arena_(plan_) {
  for (int i = 0; i < std::ssize(plan_.slots); ++i) {
    if (plan_.slots[i].uploaded() || plan_.slots[i].returned()) transfers_.push_back(i);
  }
  for (size_t i = 0; i < plan_.steps.size(); ++i) {
    const std::string_view family = family_of(plan_.steps[i], i);
    const auto known = std::ranges::find(kernels_, family, &KernelCount::family);
    if (known != kernels_.end()) {
      ++known->launches;
    } else {
      absl::StrAppend(&kernel_names_, kernels_.empty() ? "" : "+", family);
      kernels_.push_back({family, 1});
    }
  }
}

}  // namespace gemmd::server
