// What one call sends, as a unary call or on a stream.
#pragma once

#include <cstdint>
#include <memory>

#include <absl/container/inlined_vector.h>
#include <absl/strings/cord.h>

#include "gemmd/v1/program.pb.h"

namespace gemmd::client {

// A call of a prepared program, less some of its inputs' data. Calls that have one form, and so
// data of the same sizes, can travel as one.
using Form = std::shared_ptr<const v1::RunProgramRequest>;
// For each input, the data that the form lacks.
using InputData = absl::InlinedVector<absl::Cord, 2>;

struct Payload {
  int64_t bytes() const {
    size_t total = form ? form->ByteSizeLong() : program->ByteSizeLong();
    for (const absl::Cord& one : data) total += one.size();
    return static_cast<int64_t>(total);
  }

  v1::ExecuteRequest* program = nullptr;  // Either this, or the other two.
  Form form{};
  InputData data{};
};

inline void FillIn(const Form& form, const InputData& data, v1::RunProgramRequest& call) {
  call = *form;
  for (int i = 0; i < std::ssize(data); ++i) {
    if (!data[i].empty()) call.mutable_inputs(i)->set_data(data[i]);
  }
}

// Which of the calls that share a result is meant.
struct Part {
  int64_t index = 0;
  int64_t count = 1;
};

}  // namespace gemmd::client
