// Connections: their limits, their age and their pings.
#include <netinet/in.h>
#include <sys/socket.h>

#include "absl/time/clock.h"
#include "common/files/descriptor.h"
#include "tests/serving/cpu_suite.h"
#include "tests/serving/requests.h"
#include "tests/support/server_test.h"

namespace gemmd::test {
namespace {

using absl::StatusCode;

class ConnectionTest : public ServerTest {};
GEMMD_CPU_SERVER_SUITE(ConnectionTest);

files::Descriptor Dial(const std::string& address) {
  const sockaddr_in to = {.sin_family = AF_INET,
                          .sin_port = htons(std::stoi(address.substr(address.rfind(':') + 1))),
                          .sin_addr = {htonl(INADDR_LOOPBACK)}};
  files::Descriptor client(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  EXPECT_EQ(connect(client.get(), reinterpret_cast<const sockaddr*>(&to), sizeof to), 0);
  return client;
}

TEST_P(ConnectionTest, LimitsConnections) {
  const auto own = StartServer({"--max_connections=2"});
  const auto connects = [&] { return Client(own->process().address()).Try(OneByOne()).ok(); };
  std::optional<Client> second(own->process().address());
  EXPECT_TRUE(second->Try(OneByOne()).ok());
  EXPECT_FALSE(connects());
  second.reset();
  EXPECT_TRUE(Eventually(connects));
}

TEST_P(ConnectionTest, SlowClientsOfTheMetricsPortDelayNeitherProbesNorStopping) {
  const auto own = StartServer({});
  std::vector<files::Descriptor> slow;
  for (int i = 0; i < 200; ++i) {
    const int client = slow.emplace_back(Dial(own->process().metrics_address())).get();
    // Some are silent, some stop in the request line, and some in the headers.
    const std::string_view start = "GET /metrics HTTP/1.1\r\nHost: a";
    send(client, start.data(), start.size() * (i % 3) / 2, MSG_NOSIGNAL);
  }
  // The server waits 5 s for a client's next byte.
  const absl::Time deadline = absl::Now() + absl::Seconds(4);
  for (const char* path : {"/healthz", "/readyz", "/metrics"}) {
    EXPECT_EQ(own->process().HttpGet(path).value().status, 200) << path;
  }
  EXPECT_EQ(own->process().Stop(), 0);
  EXPECT_LT(absl::Now(), deadline);
}

bool Sends(const files::Descriptor& client) {
  return send(client.get(), "?", 1, MSG_NOSIGNAL) == 1;
}

// Reads to the end, and goes on sending. A reset would discard replies that a peer has yet to read.
bool HangsUpWithoutAReset(const files::Descriptor& client) {
  for (char byte = 0; recv(client.get(), &byte, 1, 0) == 1;) continue;
  for (int i = 0; i < 10; ++i) {
    if (!Sends(client)) return false;
    absl::SleepFor(absl::Milliseconds(20));
  }
  return true;
}

TEST_P(ConnectionTest, APeerHasALimitedTimeToCloseItsEnd) {
  const files::Descriptor client = Dial(server().process().address());
  ASSERT_TRUE(Sends(client));  // No HTTP/2 connection starts like that.
  EXPECT_TRUE(HangsUpWithoutAReset(client));
  EXPECT_TRUE(Eventually([&] { return !Sends(client); }));
}

TEST_P(ConnectionTest, StoppingWaitsForAPeerToCloseItsEnd) {
  const auto own = StartServer({"--drain_timeout=100ms"});
  {
    const files::Descriptor client = Dial(own->process().address());
    char greeting = 0;
    ASSERT_EQ(recv(client.get(), &greeting, 1, 0), 1);
    own->process().Signal(SIGTERM);
    EXPECT_TRUE(HangsUpWithoutAReset(client));
  }
  EXPECT_EQ(own->process().Wait(absl::Seconds(10)), 0);
  EXPECT_THAT(own->process().Log(), testing::Not(testing::HasSubstr("still running")));
}

TEST_P(ConnectionTest, LimitsTheCallsOnAConnection) {
  const auto own = StartServer({"--max_connection_calls=3"});
  std::vector<std::unique_ptr<Stream>> streams;
  for (int i = 0; i < 3; ++i) ASSERT_TRUE(Works(*streams.emplace_back(own->OpenStream())));
  EXPECT_EQ(own->Start(OneByOne(), absl::Milliseconds(200)).Wait().code,
            StatusCode::kDeadlineExceeded);
  EXPECT_TRUE(Client(own->process().address()).Try(OneByOne()).ok());
  streams.back()->WritesDone();
  EXPECT_TRUE(EndOf(*streams.back()).ok());
  EXPECT_TRUE(own->Try(OneByOne()).ok());
}

TEST_P(ConnectionTest, LimitsWhatArrivesBeforeAHandlerRuns) {
  constexpr int64_t kMib = 1 << 20;
  const auto own = StartServer({absl::StrCat("--max_transport_bytes=", 64 * kMib)});
  auto write = Parse<v1::WriteBufferRequest>(
      absl::Substitute("buffer {id: '$0'}", own->Call(NewBuffer(kMib)).buffer().id()));
  const int64_t before = own->process().PeakRssBytes();
  // A handler finds that the data is too long for the buffer.
  write.set_data(std::string(32 * kMib, 'x'));
  EXPECT_TRUE(Refused(own->Try(write), v1::ERROR_REASON_OUT_OF_BOUNDS));

  write.set_data(std::string(200 * kMib, 'x'));
  std::vector<Pending<v1::WriteBufferResponse>> calls(8);
  for (auto& call : calls) call = own->Start(write);
  for (auto& call : calls) {
    const Outcome outcome = call.Wait();
    EXPECT_TRUE(outcome.code == StatusCode::kResourceExhausted ||
                outcome.code == StatusCode::kUnavailable)
        << outcome.ToString();
  }
  EXPECT_LT(own->process().PeakRssBytes() - before, 180 * kMib);
  EXPECT_TRUE(Eventually([&] { return own->Try(OneByOne()).ok(); }));
}

TEST_P(ConnectionTest, AnOldConnectionFinishesItsCallsAndAnOldStreamEnds) {
  const auto own = StartServer({"--max_connection_age=500ms", "--max_batch_delay=1500ms"});
  const auto stream = own->OpenStream();
  ASSERT_TRUE(stream->Write(OnStream(OneByOne())));
  EXPECT_EQ(own->Call(OneByOne()).d().values(0), 6);
  EXPECT_TRUE(stream->Read().value().results(0).has_response());
  EXPECT_TRUE(Refused(EndOf(*stream), v1::ERROR_REASON_STREAM_EXPIRED));
  EXPECT_FALSE(own->connected());
  EXPECT_EQ(own->Call(v1::GetServerInfoRequest()).limits().max_connection_age().nanos(),
            500'000'000);
}

TEST_P(ConnectionTest, AStreamLastsTheConnectionAge) {
  const auto own = StartServer({"--max_connection_age=2s"});
  const absl::Time start = absl::Now();
  const auto stream = own->OpenStream();
  while (absl::Now() - start < absl::Seconds(10) && Works(*stream))
    absl::SleepFor(absl::Milliseconds(50));
  EXPECT_GE(absl::Now() - start, absl::Seconds(2));
  ASSERT_LT(absl::Now() - start, absl::Seconds(4));
  EXPECT_TRUE(Refused(EndOf(*stream), v1::ERROR_REASON_STREAM_EXPIRED));
}

// With its own defaults, gRPC hangs up at the fourth ping.
TEST_P(ConnectionTest, PingsKeepAConnectionThroughALongCallAndAnIdleSpell) {
  const ClientSetup pinging = {.ping_interval = absl::Milliseconds(5200)};
  const auto own = StartServer({"--max_batch_delay=23s"}, pinging);
  const Client idle(own->process().address(), pinging);
  idle.Call(v1::GetServerInfoRequest());
  EXPECT_TRUE(own->Try(OneByOne()).ok());
  EXPECT_TRUE(own->connected());
  EXPECT_TRUE(idle.connected());
}

}  // namespace
}  // namespace gemmd::test
