#include "server/batching/merger.h"

#include <algorithm>
#include <bit>
#include <iterator>

#include "server/base/key_writer.h"

namespace gemmd::server {
namespace {

// Stacked members of a batch start at multiples of this, which suits every type and cuBLAS.
constexpr int64_t kMemberAlignment = 16;

// What one member's slot takes up in the stack.
int64_t RoomFor(Merging merging, const Slot& slot) {
  return merging == Merging::kStackRows ? slot.bytes : RoundUp(slot.bytes, kMemberAlignment);
}

int64_t UnitsOf(Merging merging, const Program& program) {
  return merging == Merging::kStackRows ? StackedRows(program.flow()) : 1;
}

// Each of the equal `parts` of `bytes`, cut or padded to `size`.
absl::Cord Respaced(absl::Cord bytes, int parts, size_t size) {
  const size_t given = bytes.size() / parts;
  if (given == size) return bytes;
  const std::string padding(size - std::min(given, size), '\0');
  absl::Cord respaced;
  for (int part = 0; part < parts; ++part) {
    respaced.Append(bytes.Subcord(part * given, std::min(given, size)));
    respaced.Append(padding);
  }
  return respaced;
}

// `member` grown to `size` rows or members. Its inputs are numbered in order of slot.
Dataflow Stacked(Merging merging, const Program& member, int64_t size) {
  Dataflow flow = member.flow();
  const int64_t units = UnitsOf(merging, member);
  int inputs = 0;
  for (Slot& slot : flow.slots) {
    if (slot.resident()) continue;
    slot.bytes = RoomFor(merging, slot) / units * size;
    if (slot.uploaded()) slot.input = inputs++;
  }
  for (Step& step : flow.steps) {
    MapViews(step.op, [&](View view, Access access) {
      const Slot& slot = flow.slots[view.slot];
      const int64_t stride = slot.resident() ? 0 : ElementsIn(slot.bytes / size, view.type);
      if (merging == Merging::kStackBatch) {
        view.batch = size;
        view.batch_stride = stride;
      } else if (access != Access::kReadWhole) {
        view.rows = size;
        view.row_stride = stride;
      }
      return view;
    });
  }
  return flow;
}

}  // namespace

bool CanMerge(Merging merging, const Program& a, const Bindings& a_bindings, const Program& b,
              const Bindings& b_bindings) {
  return a.merge_key(merging).Matches(b.merge_key(merging)) && a_bindings.repeat == 1 &&
         b_bindings.repeat == 1 &&
         (merging == Merging::kJoinLists ? a_bindings.calls == 1 && b_bindings.calls == 1
                                         : a_bindings.buffers == b_bindings.buffers);
}

int64_t PaddedStackSize(int64_t size) {
  return RoundUp(size, std::max<int64_t>(std::bit_floor(static_cast<uint64_t>(size)) / 8, 1));
}

MergedCall Merger::Merge(Merging merging, std::span<const Invocation> members) {
  MergedCall merged = merging == Merging::kJoinLists ? JoinLists(members) : Stack(merging, members);
  merged.bindings.tenant = members.front().bindings->tenant;
  return merged;
}

// The padding holds whatever was there before. Rows and members are kept apart, so that reaches
// only the padding of the results, which nobody is given.
MergedCall Merger::Stack(Merging merging, std::span<const Invocation> members) {
  const Program& first = *members.front().program;
  int64_t size = 0;
  for (const auto [program, bindings] : members)
    size += UnitsOf(merging, *program) * bindings->calls;
  size = PaddedStackSize(size);

  key_ = first.merge_key(merging).bytes();
  AppendToKey(key_, merging, size);
  MergedCall merged = {stacks_.Find(key_), {.buffers = members.front().bindings->buffers}};
  if (!merged.program) {
    merged.program = std::make_shared<Program>(Stacked(merging, first, size), speeds_);
    stacks_.Insert(key_, merged.program, merged.program->most_host_bytes());
  }

  for (const int index : first.transfers()) {
    if (!first.flow().slots[index].uploaded()) continue;
    absl::Cord& input = merged.bindings.inputs.emplace_back();
    for (const auto [program, bindings] : members) {
      const Slot& slot = program->flow().slots[index];
      input.Append(Respaced(bindings->inputs[slot.input], bindings->calls, RoomFor(merging, slot)));
    }
  }
  return merged;
}

MergedCall Merger::JoinLists(std::span<const Invocation> members) const {
  Dataflow flow;
  Bindings joined;
  for (const auto [program, bindings] : members) {
    const int first_slot = static_cast<int>(flow.slots.size());
    for (Slot slot : program->flow().slots) {
      if (slot.resident()) slot.buffer += static_cast<int>(joined.buffers.size());
      if (slot.uploaded()) slot.input += static_cast<int>(joined.inputs.size());
      if (slot.returned()) slot.result = flow.results++;
      flow.slots.push_back(std::move(slot));
    }
    std::ranges::copy(bindings->buffers, std::back_inserter(joined.buffers));
    std::ranges::copy(bindings->inputs, std::back_inserter(joined.inputs));

    Step step = program->flow().steps.front();
    MapViews(step.op, [&](View view, Access) {
      view.slot += first_slot;
      return view;
    });
    if (flow.steps.empty()) {
      flow.steps.push_back(std::move(step));
    } else if (auto* gemm = std::get_if<Gemm>(&flow.steps[0].op)) {
      std::ranges::copy(std::get<Gemm>(step.op).products, std::back_inserter(gemm->products));
    } else {
      std::ranges::copy(std::get<MoveScales>(step.op).arrays,
                        std::back_inserter(std::get<MoveScales>(flow.steps[0].op).arrays));
    }
  }
  return {std::make_shared<Program>(std::move(flow), speeds_), std::move(joined)};
}

void Merger::Distribute(Merging merging, const MergedCall& merged,
                        std::span<const Invocation> members) {
  const auto& results = merged.bindings.results;
  if (merging == Merging::kJoinLists) {
    auto next = results.begin();
    for (const auto [program, bindings] : members) {
      bindings->results.assign(next, next + program->flow().results);
      next += program->flow().results;
    }
    return;
  }
  for (const int index : merged.program->transfers()) {
    const Slot& whole = merged.program->flow().slots[index];
    if (!whole.returned()) continue;
    int64_t offset = 0;
    for (const auto [program, bindings] : members) {
      const Slot& slot = program->flow().slots[index];
      bindings->results.resize(results.size());
      const int64_t room = RoomFor(merging, slot) * bindings->calls;
      bindings->results[slot.result] =
          Respaced(results[whole.result].Subcord(offset, room), bindings->calls, slot.bytes);
      offset += room;
    }
  }
}

}  // namespace gemmd::server
