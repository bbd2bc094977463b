// The preloaded library's end of a gemmd-blas-agent.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "client/blas/messages.h"
#include "client/blas/product.h"
#include "common/files/descriptor.h"

namespace gemmd::blas {

// For one thread at a time. The process starts with the first product and ends with this object.
class Agent {
 public:
  Agent();
  ~Agent() { Unmap(); }

  // Runs a valid product with elements. Unless that is done, C is as it was, and the agent is of no
  // further use.
  Answer Run(const Product& product);

  // The memory that it keeps for the next product.
  int64_t kept_bytes() const { return std::ssize(memory_); }

 private:
  // These return false, with errno set, if they fail.
  bool Start();
  bool Reserve(int64_t bytes);
  bool Exchange(const Task& task, Answer& answer) const;

  void Unmap();

  const files::Descriptor memfd_;
  std::optional<files::Descriptor> link_;
  std::span<std::byte> memory_;
};

}  // namespace gemmd::blas
