// Starting, logging and stopping.
#include <csignal>
#include <fstream>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "tests/serving/cpu_suite.h"
#include "tests/serving/requests.h"
#include "tests/serving/tenants.h"

namespace gemmd::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::MatchesRegex;
using testing::Not;

class ProcessTest : public TenantsTest {
 protected:
  void ExpectToStop(const std::vector<std::string>& flags, const std::string& cause) {
    EXPECT_THAT(StartFailure(flags),
                AllOf(HasSubstr("exit status 1"), HasSubstr(cause), Not(HasSubstr("secret"))));
  }

  std::vector<std::string> LogLines() const {
    return absl::StrSplit(ann_->process().Log(), '\n', absl::SkipEmpty());
  }
};
GEMMD_CPU_SERVER_SUITE(ProcessTest);

TEST_P(ProcessTest, ABadFlagStopsStartUp) {
  ExpectToStop({"--lanes=0"}, "--lanes is 0; it must be from 1 to 64");
  ExpectToStop({"--lanes=many"}, "it must be a whole number from 1 to 64");
  ExpectToStop({"--drain_timeout=20"}, "a time with a unit, such as");
  ExpectToStop({"--max_message_bytes=2GiB"}, "--max_message_bytes is 2147483648; it must be from");
  ExpectToStop({"--max_shared_bytes=lots"}, "a size such as");
  ExpectToStop({"--shared_memory=on"}, "true or false");
  for (const std::string flag : {"--listen", "--metrics_listen", "--advertise_address"}) {
    ExpectToStop({flag + "=http://127.0.0.1:0"}, "HOST:PORT with no scheme");
  }
  ExpectToStop({"--lane=4"}, "Did you mean: lanes");
  ExpectToStop({"--log_format=xml"}, "it must be one of text, json");
  ExpectToStop({"--tls_cert=x"}, "--tls_key must be given together");
  ExpectToStop({"--tls_client_ca=x"}, "needs --tls_cert");
  ExpectToStop({"--operators=root"}, "--operators needs");
  ExpectToStop({"--tokens_file=" + files_.Path("absent")}, "No such file");
  ExpectToStop({"--tokens_file=" + files_.Write("empty", "")}, "has no line");
  ExpectToStop({"--tokens_file=" + files_.Write("short", "\nann secret")},
               "line 2 has a bad token");
}

TEST_P(ProcessTest, APortInUseStopsStartUp) {
  ExpectToStop({"--listen=" + server().process().address()}, "(--listen); is it in use?");
  ExpectToStop({"--metrics_listen=" + server().process().metrics_address()},
               "(--metrics_listen); is it in use?");
}

// The address is one for documentation, so no host can bind it and nothing is ever opened.
TEST_P(ProcessTest, ListeningBeyondLoopbackNeedsAuthenticationOrConsent) {
  const std::string listen = "--listen=192.0.2.1:0";
  ExpectToStop({listen}, "--allow_unauthenticated");
  ExpectToStop({listen, "--allow_unauthenticated"}, "cannot listen");
  ExpectToStop({listen, "--tokens_file=" + files_.Write("tokens", TokenLines({"ann"}))},
               "cannot listen");
}

TEST_P(ProcessTest, LogsAreJsonLinesAndAFloodIsCounted) {
  constexpr int kFlood = 300;
  StartForTenants({"--log_format=json"});
  const auto stranger = Connect({});
  for (int i = 0; i < kFlood; ++i) stranger->Try(OneByOne());
  absl::SleepFor(absl::Milliseconds(1100));
  stranger->Try(OneByOne());
  ASSERT_EQ(ann_->process().Stop(), 0);

  int refusals = 0;
  for (const std::string& line : LogLines()) {
    const auto event = nlohmann::json::parse(line);
    EXPECT_THAT(event.at("time").get<std::string>(), MatchesRegex("[0-9-]+T[0-9:.]+Z"));
    if (event.at("message").get<std::string>().starts_with("refused a call")) {
      refusals += 1 + event.value("suppressed", 0);
    }
  }
  EXPECT_EQ(refusals, kFlood + 1);
  EXPECT_LT(LogLines().size(), 50U);
  EXPECT_THAT(LogLines().back(), HasSubstr("draining"));
}

TEST_P(ProcessTest, AClientsTextReachesNoMetric) {
  StartForTenants();
  const std::string id = ann_->Upload("x");
  ann_->Call(Publication(id, "needle"));
  ann_->Try(Naming<v1::GetBufferRequest>("needle\n"));
  ann_->TryBytes("/gemmd.v1.GemmService/needle", "");
  const std::string metrics = ann_->process().HttpGet("/metrics").value().body;
  EXPECT_THAT(metrics,
              AllOf(HasSubstr("NOT_FOUND"), Not(HasSubstr("needle")), Not(HasSubstr("\"ann\""))));
}

// The kernel gives the first process of a namespace no default action for SIGTERM.
TEST_P(ProcessTest, DrainsAsProcessOne) {
  const std::vector<std::string> command = {"/usr/bin/unshare", "--map-root-user", "--pid",
                                            "--kill-child", ServerProcess::Path()};
  auto started = ServerProcess::Start(GetParam(), {"--max_batch_delay=500ms"}, command);
  if (!started.ok() && absl::StrContains(started.status().message(), "unshare"))
    GTEST_SKIP() << started.status();
  ASSERT_TRUE(started.ok()) << started.status();
  const TestServer own(*std::move(started));
  pid_t child = 0;
  std::ifstream(absl::Substitute("/proc/$0/task/$0/children", own.process().pid())) >> child;
  if (child <= 0) GTEST_SKIP() << "this kernel does not list a process's children";

  auto call = own.Start(OneByOne());
  ASSERT_TRUE(own.AwaitQueued(1));
  kill(child, SIGTERM);
  EXPECT_TRUE(call.Wait().ok());
  EXPECT_EQ(own.process().Wait(absl::Seconds(10)), 0);
}

}  // namespace
}  // namespace gemmd::test
