#include "server/calls/request_log.h"

#include <gtest/gtest.h>

namespace gemmd::server {
namespace {

TEST(RequestLogTest, TheOldestRepliesMakeRoomForNewOnes) {
  RequestLog log(/*window=*/700);
  // Whether the first call's reply is still there; nothing if the id is new.
  const auto kept = [&](int id) {
    std::optional<bool> answer;
    log.Begin(std::to_string(id), [&] {
      return [&](const RequestLog::Record* first) { answer = first->reply.has_value(); };
    });
    return answer;
  };
  for (int id = 0; id < 1500; ++id) {
    ASSERT_EQ(kept(id), std::nullopt);
    log.End(std::to_string(id),
            std::make_unique<RequestLog::Record>(absl::OkStatus(), "", std::string(64 << 10, 'r')));
  }
  EXPECT_EQ(kept(1499), true);
  EXPECT_EQ(kept(1500 - 512), true);
  EXPECT_EQ(kept(1500 - 513), false);
  EXPECT_EQ(kept(800), false);
  EXPECT_EQ(kept(799), std::nullopt);
}

}  // namespace
}  // namespace gemmd::server
