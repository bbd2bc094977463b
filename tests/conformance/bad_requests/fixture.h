// Every refusal has its code and reason, names the field, and changes nothing.
#pragma once

#include <string>
#include <vector>

#include "tests/support/server_test.h"

namespace gemmd::test {

struct BadOp {
  std::string op;  // Text, with the abbreviations that ExpectRefusals defines.
  std::string field;
  std::vector<std::string> words;
  v1::ErrorReason reason = v1::ERROR_REASON_INVALID_FIELD;
};

inline constexpr v1::ErrorReason kOutOfBounds = v1::ERROR_REASON_OUT_OF_BOUNDS;

class BadRequestTest : public ServerTest {
 protected:
  // Sends each as the op of this `kind` in a program whose first op would write a buffer and make
  // another.
  void ExpectRefusals(const std::string& kind, const std::vector<BadOp>& bad_ops);
};

}  // namespace gemmd::test
