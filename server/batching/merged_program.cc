#include <algorithm>

#include "server/batching/batching.h"
#include "server/batching/stacking.h"

namespace gemmd::server {

MergedProgram::MergedProgram(Merging merging, std::span<Program* const> members) {
  switch (merging) {
    case Merging::kStackRows:
      StackRows(members);
      break;
    case Merging::kStackBatch:
      StackBatch(members);
      break;
    case Merging::kJoinLists:
      JoinLists(members);
      break;
  }
}

// Copies the first member, with each private slot made of that slot of all members in turn.
void MergedProgram::ConcatenateSlots(std::span<Program* const> members, int64_t alignment) {
  program_ = *members.front();
  for (int i = 0; i < std::ssize(program_.slots); ++i) {
    Slot& slot = program_.slots[i];
    if (slot.memory) continue;
    slot.bytes = 0;
    slot.contents.Clear();
    for (Program* member : members) {
      Slot& part = member->slots[i];
      const int64_t room = RoundUp(part.bytes, alignment);
      if (slot.reply) shares_.push_back({&part, i, slot.bytes});
      if (slot.upload) {
        slot.contents.Append(part.contents);
        if (room > part.bytes) slot.contents.Append(std::string(room - part.bytes, '\0'));
      }
      slot.bytes += room;
    }
  }
}

void MergedProgram::StackRows(std::span<Program* const> members) {
  ConcatenateSlots(members, 1);
  int64_t rows = 0;
  for (const Program* member : members) rows += StackedRows(*member);
  for (Step& step : program_.steps) {
    MapViews(step.op, [&](View view, Access access) {
      if (access == Access::kReadWhole) return view;
      const Slot& slot = program_.slots[view.slot];
      view.rows = rows;
      view.row_stride = slot.memory ? 0 : ElementsIn(slot.bytes / rows, view.type);
      return view;
    });
  }
}

void MergedProgram::StackBatch(std::span<Program* const> members) {
  ConcatenateSlots(members, kMemberAlignment);
  for (Step& step : program_.steps) {
    MapViews(step.op, [&](View view, Access) {
      const Slot& slot = program_.slots[view.slot];
      view.batch = std::ssize(members);
      view.batch_stride = slot.memory ? 0 : ElementsIn(slot.bytes / view.batch, view.type);
      return view;
    });
  }
}

void MergedProgram::JoinLists(std::span<Program* const> members) {
  for (Program* member : members) {
    const int first_slot = static_cast<int>(program_.slots.size());
    for (Slot& slot : member->slots) {
      if (slot.reply) shares_.push_back({&slot, static_cast<int>(program_.slots.size()), 0});
      program_.slots.push_back(slot);
    }
    Step step = member->steps.front();
    MapViews(step.op, [&](View view, Access) {
      view.slot += first_slot;
      return view;
    });
    if (program_.steps.empty()) {
      program_.steps.push_back(std::move(step));
    } else if (auto* gemm = std::get_if<Gemm>(&program_.steps[0].op)) {
      std::ranges::copy(std::get<Gemm>(step.op).products, std::back_inserter(gemm->products));
    } else {
      std::ranges::copy(std::get<MoveScales>(step.op).arrays,
                        std::back_inserter(std::get<MoveScales>(program_.steps[0].op).arrays));
    }
  }
}

void MergedProgram::DistributeReplies() {
  for (const auto& [member_slot, slot, offset] : shares_) {
    member_slot->contents = program_.slots[slot].contents.Subcord(offset, member_slot->bytes);
  }
}

}  // namespace gemmd::server
