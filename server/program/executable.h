// A program in the form in which one backend runs it.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

#include "server/base/interrupt.h"
#include "server/program/arena.h"
#include "server/program/bindings.h"

namespace gemmd::server {

// Immutable, so any number of lanes can run it at once. It holds no address. A backend may derive
// from it to keep more.
class Executable {
 public:
  struct KernelCount {
    std::string_view family;  // A string literal.
    int64_t launches;
  };

  // `family_of(i)` names the kernel that runs step i of `plan`.
  Executable(Dataflow plan, absl::FunctionRef<std::string_view(const Step&, size_t)> family_of);
  virtual ~Executable() = default;

  // The program's slots and more, with steps that have the same meaning and are one launch each.
  const Dataflow& plan() const { return plan_; }
  const Arena& arena() const { return arena_; }
  // The slots that are uploaded or returned, ascending.
  std::span<const int> transfers() const { return transfers_; }
  // In order of first use, and the same joined by "+".
  std::span<const KernelCount> kernels() const { return kernels_; }
  const std::string& kernel_names() const { return kernel_names_; }

  virtual int64_t host_bytes() const { return HostBytesOf(plan_); }

 private:
  const Dataflow plan_;
  const Arena arena_;
  std::vector<int> transfers_;
  std::vector<KernelCount> kernels_;
  std::string kernel_names_;
};

// Thread-safe.
class Compiler {
 public:
  virtual ~Compiler() = default;
  virtual absl::StatusOr<std::shared_ptr<const Executable>> Compile(Dataflow flow,
                                                                    Interrupt interrupt) = 0;
};

// Where the slots of an executable are during one run.
class Placement {
 public:
  // `scratch` has room for the arena, and is aligned as it needs.
  Placement(const Executable& executable, const Bindings& bindings, void* scratch)
      : executable_(executable), bindings_(bindings), scratch_(static_cast<std::byte*>(scratch)) {}

  std::byte* scratch() const { return scratch_; }

  std::byte* Address(int index) const {
    const Slot& slot = executable_.plan().slots[index];
    return slot.resident() ? bindings_.buffers[slot.buffer]->data() + slot.base
                           : scratch_ + executable_.arena().offset(index);
  }

  // As the argument of an op's Map, turns its views into tensors.
  Tensor operator()(const View& view, Access /*access*/ = Access::kRead) const {
    return {view, view ? Address(view.slot) + view.offset : nullptr};
  }

  // Calls `f(offset, bytes)` for each piece of what a slot starts with, if it is uploaded.
  template <typename F>
  void ForEachUploadedPiece(int index, F&& f) const {
    const Slot& slot = executable_.plan().slots[index];
    if (!slot.constant.empty()) f(int64_t{0}, std::string_view(slot.constant));
    if (slot.input == Slot::kNone) return;
    int64_t offset = 0;
    for (const std::string_view piece : bindings_.inputs[slot.input].Chunks()) {
      f(std::exchange(offset, offset + std::ssize(piece)), piece);
    }
  }

 private:
  const Executable& executable_;
  const Bindings& bindings_;
  std::byte* scratch_;
};

}  // namespace gemmd::server
