// Long products make room for small calls while those come, and both get their right answers.
#include <future>

#include <gmock/gmock.h>

#include "tests/serving/requests.h"
#include "tests/support/server_test.h"

namespace gemmd::test {
namespace {

class NeighboursTest : public ServerTest {};
GEMMD_SERVER_SUITE(NeighboursTest);

// Each step needs the one before, and each call has another result, so a step that ran out of turn
// on another stream would show.
TEST_P(NeighboursTest, LongProgramsStayInOrderBesideSmallCalls) {
  const int side = server().process().backend() == "cuda" ? 8192 : 256;
  const std::string ones = server().Upload(std::string(int64_t{side} * side, 1));
  auto sum_of_product = [&](int alpha) {
    return server()
        .Call(Parse<v1::ExecuteRequest>(absl::Substitute(
            R"(ops {convert {input {type: DATA_TYPE_I8 rows: $0 cols: $0 buffer {id: '$1'}}
                             output {type: DATA_TYPE_BF16 name: 'x'}}}
               ops {gemm {a {value: 'x'} b {value: 'x'} alpha {real: $2}
                          output {type: DATA_TYPE_F32 name: 'y'}}}
               ops {reduce {input {value: 'y'} reduction: REDUCTION_SUM axis: AXIS_COLUMNS
                            output {type: DATA_TYPE_F64 name: 'sums'}}}
               ops {reduce {input {value: 'sums'} reduction: REDUCTION_SUM axis: AXIS_ROWS
                            output {reply: ENCODING_VALUES}}})",
            side, ones, alpha)))
        .results(3)
        .reduce()
        .output()
        .values(0);
  };
  auto long_caller = std::async(std::launch::async, [&] {
    for (int call = 0; call < 60; ++call) {
      const int alpha = 1 + call % 3;
      EXPECT_EQ(sum_of_product(alpha), 1.0 * alpha * side * side * side);
    }
  });
  for (int call = 0; long_caller.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
       ++call) {
    EXPECT_THAT(server().Call(OneByOne(call % 5)).d().values(), testing::ElementsAre(call % 5 * 6));
  }
  long_caller.get();
}

}  // namespace
}  // namespace gemmd::test
