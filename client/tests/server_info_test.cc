// What a server says about itself reaches today's programs, and those built against 0.1.0.
#include <array>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "client/tests/fixture.h"
#include "gemmd/v1/service.pb.h"

namespace gemmd::test {

// As the headers of 0.1.0 have them.
struct OldServerInfo {
  std::array<std::string, 6> version_to_compute_capability;
  int64_t memory_bytes;
  int64_t resident_bytes;
  int32_t lanes;
  std::array<int64_t, 18> limits;
  std::string tenant;
};
OldServerInfo OldGetServerInfo(Client* client, const CallOptions& options) __asm__(
    "_ZN5gemmd6Client13GetServerInfoERKNS_11CallOptionsE");

namespace {

TEST(ServerInfoTest, AnOldProgramGetsTheStructThatItKnows) {
  const auto server =
      ServerProcess::Start("cpu", {"--max_ops=77", "--max_connection_age=9s"}).value();
  Client gpu({.address = server->address()});
  const OldServerInfo info = OldGetServerInfo(&gpu, {});
  EXPECT_EQ(info.version_to_compute_capability[3], "cpu");
  EXPECT_EQ(info.limits[2], 77);
  EXPECT_EQ(info.limits[17], 9000);
  EXPECT_EQ(info.tenant, "default");
}

TEST(ServerInfoTest, GemmctlShowsEveryFieldOfTheApi) {
  const auto server =
      ServerProcess::Start("cpu", {"--shared_memory", "--max_connection_age=9s"}).value();
  const Finished shown =
      Scratch().Run("\"$BIN/gemmctl\" info --json --server " + server->address());
  const auto info = nlohmann::json::parse(shown.out);
  const google::protobuf::Descriptor& fields = *v1::GetServerInfoResponse::descriptor();
  for (int i = 0; i < fields.field_count(); ++i) {
    EXPECT_TRUE(info.contains(fields.field(i)->name())) << fields.field(i)->name();
  }
  EXPECT_NE(info["blas_library"], "");
  const google::protobuf::Descriptor& limits = *v1::Limits::descriptor();
  for (int i = 0; i < limits.field_count(); ++i) {
    const bool is_duration = limits.field(i)->message_type() != nullptr;
    const std::string name = std::string(limits.field(i)->name()) + (is_duration ? "_seconds" : "");
    EXPECT_GT(info["limits"].value(name, 0.0), 0) << name;
  }
}

}  // namespace
}  // namespace gemmd::test
