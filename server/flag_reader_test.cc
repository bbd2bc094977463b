#include "server/flag_reader.h"

#include <gmock/gmock.h>

ABSL_FLAG(std::string, sample, "", "What the tests read");

namespace gemmd::server {
namespace {

using testing::AllOf;
using testing::HasSubstr;

const FlagReader::Flag& Given(const std::string& text) {
  absl::SetFlag(&FLAGS_sample, text);
  return FLAGS_sample;
}

TEST(FlagReaderTest, ReadsSizesWithUnits) {
  const std::pair<const char*, int64_t> sizes[] = {{"1234", 1234},
                                                   {"0x100", 256},
                                                   {"0", 0},
                                                   {"12B", 12},
                                                   {"2GiB", 2LL << 30},
                                                   {"2 GiB", 2LL << 30},
                                                   {"2gib", 2LL << 30},
                                                   {"2Gi", 2LL << 30},
                                                   {"1.5MiB", 3 << 19},
                                                   {"4.1GB", 4'100'000'000},
                                                   {"64KB", 64000},
                                                   {"1TiB", 1LL << 40}};
  for (const auto& [text, bytes] : sizes) {
    FlagReader flags;
    EXPECT_EQ(flags.Bytes(Given(text), 0), bytes) << text;
    EXPECT_TRUE(flags.status().ok()) << flags.status();
  }
}

TEST(FlagReaderTest, ShowsTheFormOfASize) {
  for (const char* text :
       {"", "2G", "GiB", "1,024", "1,5GiB", "1.5", "0.1B", "-1GiB", "nanGiB", "1e30TB", "50%"}) {
    FlagReader flags;
    flags.Bytes(Given(text), 0);
    EXPECT_THAT(flags.status().message(), AllOf(HasSubstr("--sample"), HasSubstr("64MiB"))) << text;
  }
}

TEST(FlagReaderTest, TakesOnlyAddressesThatGrpcCanListenOn) {
  for (const char* text : {"localhost:0", "[::1]:65535", "unix:///a/b", "dns:///localhost:1"}) {
    FlagReader flags;
    EXPECT_EQ(flags.GrpcAddress(Given(text)), text);
    EXPECT_TRUE(flags.status().ok()) << flags.status();
  }
  for (const char* text : {"http://localhost:1", "grpc://localhost:1", "localhost:1/", "50051",
                           "localhost", "localhost:65536", "[::1]", "/run/gemmd.sock", ""}) {
    FlagReader flags;
    flags.GrpcAddress(Given(text));
    EXPECT_THAT(flags.status().message(), HasSubstr("HOST:PORT")) << text;
  }
}

}  // namespace
}  // namespace gemmd::server
