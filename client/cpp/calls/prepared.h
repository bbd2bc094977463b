// What the copies of a PreparedProgram share: the program, and its handles on the servers.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "client/cpp/replicas/instance.h"
#include "client/cpp/wire/encode.h"
#include "client/cpp/wire/payload.h"

namespace gemmd::client {

// For each result, whether it comes through a buffer; empty if none does. A server fixes this when
// it prepares a program, so calls with large results have a handle of their own.
using Detours = std::vector<bool>;

// The program as one server knows it. Thread-safe.
class Handle {
 public:
  // The form of a call whose host inputs are not yet in it. Calls in a row that differ only in
  // those inputs' elements get the same one.
  Form FormOf(std::span<const Matrix> inputs, int64_t repeat, const CallOptions& options);

  std::weak_ptr<Connection> server;
  Detours detours;
  std::string name;
  std::vector<int> returning_ops;
  std::vector<size_t> returning_steps;  // The same in Program::ops, which has the inputs too.
  std::vector<std::shared_ptr<Hold>> constants;  // Those too large for a message.

 private:
  std::mutex mutex_;
  std::string last_signature_;
  Form last_form_;
};

// Thread-safe.
class Prepared {
 public:
  explicit Prepared(Program program);

  const Program& program() const { return program_; }
  const Manifest& manifest() const { return manifest_; }

  // Throws Error unless there is a plain matrix for each input. The server checks the rest.
  void Check(std::span<const Matrix> inputs) const;
  // The footprint of a call. It points into `inputs` too.
  Footprint FootprintOf(std::span<const Matrix> inputs) const;
  // For a call with these inputs, or without any for one with the shapes declared.
  Detours DetoursFor(std::span<const Matrix> inputs, const Instance& instance) const;
  Detours AllDetours() const;

  // Null unless the program has been prepared there.
  std::shared_ptr<Handle> Find(Instance& instance, const Detours& detours);
  // Blocks, and throws Error.
  std::shared_ptr<Handle> PrepareOn(Instance& instance, const Detours& detours,
                                    const CallContext& context);
  void Forget(const std::shared_ptr<Handle>& handle);

 private:
  // A guess of a result's bytes, for any number of open rows.
  struct Growth {
    double At(int64_t rows) const { return fixed + per_row * static_cast<double>(rows); }

    double fixed = 0;
    double per_row = 0;
  };

  void KeepConstants();
  void GuessGrowth();
  int64_t OpenRowsOf(std::span<const Matrix> inputs) const;
  std::shared_ptr<Handle> Send(Instance& instance, const Detours& detours,
                               const CallContext& context) const;

  const Program program_;
  v1::PrepareProgramRequest outline_;  // Without the constants' elements.
  Manifest manifest_;
  std::vector<Matrix> constants_;  // For each of the manifest's operands; none is borrowed.
  std::vector<Growth> growth_;     // For each of its slots.
  Growth total_growth_;

  std::mutex mutex_;
  std::vector<std::shared_ptr<Handle>> handles_;
};

}  // namespace gemmd::client
