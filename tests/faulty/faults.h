// What gemmd-faulty does to a product whose alpha has one of these values.
#pragma once

namespace gemmd::test {

enum Fault {
  kIllegalAddress = 1001,  // On a GPU, a real one.
  kNoMemory,
  kHang,
  kHoldForTwoSeconds,  // And then run.
  kPlanSlowly,         // For three seconds, unless that is interrupted.
};

}  // namespace gemmd::test
