// One client and several servers.
#include <dlfcn.h>
#include <netdb.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <thread>

#include <gmock/gmock.h>

#include "client/tests/fixture.h"
#include "client/tests/forwarder.h"

// Stands in for the C library's, so that one name has two loopback addresses.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int getaddrinfo(const char* host, const char* port, const addrinfo* hints,
                           addrinfo** found) {
  static const auto resolve =
      reinterpret_cast<decltype(&getaddrinfo)>(dlsym(RTLD_NEXT, "getaddrinfo"));
  if (host == nullptr || std::strcmp(host, "replicas.test") != 0) {
    return resolve(host, port, hints, found);
  }
  const int error = resolve("127.0.0.1", port, hints, found);
  return error != 0 ? error : resolve("127.0.0.2", port, hints, &(*found)->ai_next);
}

namespace gemmd::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

// Matrices over 16 KiB are then large.

double Served(const ServerProcess& server, const std::string& rpc) {
  return server.Metric("gemmd_requests_total", {"rpc=\"" + rpc + "\"", "code=\"OK\""}).value();
}

// Repeats products, blocking and asynchronous, and fails the test unless all are right.
class Load {
 public:
  explicit Load(Client& client) : client_(client) {}

  // `b` has the values of `host_b`.
  void Add(const Matrix& a, const Matrix& b, const Matrix& host_b) {
    const Gemm product = {.a = a, .b = b};
    const std::vector<float> expected = Product(a, host_b);
    Repeat([=, this] { return Values(client_.Run(product).d) == expected; });
    Repeat([=, this] {
      std::vector<std::future<Reply<Gemm>>> calls(4);
      for (auto& call : calls) call = client_.Submit(product);
      return std::ranges::all_of(calls, [&](auto& one) { return Values(one.get().d) == expected; });
    });
  }

  void Repeat(std::function<bool()> is_right) {
    threads_.emplace_back([is_right = std::move(is_right)](const std::stop_token& stop) {
      try {
        while (!stop.stop_requested()) ASSERT_TRUE(is_right());
      } catch (const Error& error) {
        ADD_FAILURE() << error.what();
      }
    });
  }

 private:
  Client& client_;
  std::vector<std::jthread> threads_;
};

class ReplicasTest : public testing::Test {
 protected:
  void Start(int count, const std::vector<std::string>& flags = {}) {
    flags_ = flags;
    for (int i = 0; i < count; ++i) servers.push_back(ServerProcess::Start("cpu", flags).value());
  }
  void Restart(std::unique_ptr<ServerProcess>& server, int signal) {
    server->Signal(signal);
    ASSERT_TRUE(server->Wait(absl::Seconds(30)));
    std::vector<std::string> flags = flags_;
    flags.push_back("--listen=" + server->address());
    server = ServerProcess::Start("cpu", flags).value();
  }
  Client Connect() const {
    std::string list;
    for (const auto& server : servers) list += (list.empty() ? "" : ",") + server->address();
    return Client({.address = list});
  }
  std::vector<double> Metrics(std::string_view name,
                              const std::vector<std::string>& labels = {}) const {
    std::vector<double> values;
    values.reserve(servers.size());
    for (const auto& server : servers) values.push_back(server->Metric(name, labels).value());
    return values;
  }
  // Kills and drops the first server whose gauge is not 0, and returns its address.
  std::string KillTheOneWith(std::string_view gauge) {
    auto victim = servers.end();
    const auto has = [&](const auto& server) { return server->Metric(gauge).value() > 0; };
    if (!Eventually(
            [&] { return (victim = std::ranges::find_if(servers, has)) != servers.end(); })) {
      ADD_FAILURE() << "no server has " << gauge;
      return {};
    }
    std::string address = (*victim)->address();
    (*victim)->Signal(SIGKILL);
    servers.erase(victim);
    return address;
  }
  void RestartEachUnderLoad(int signal);

  std::vector<std::unique_ptr<ServerProcess>> servers;

 private:
  std::vector<std::string> flags_;
};

TEST_F(ReplicasTest, SpreadsInlineCallsEvenlyAndNoChunkStrays) {
  Start(3, {kSmallMessages});
  Client gpu = Connect();
  for (const Matrix& a : {SmallIntegers(4, 4), SmallIntegers(150, 150)}) {
    for (int i = 0; i < 3; ++i) EXPECT_EQ(Values(gpu.Run(Gemm{a, a}).d), Product(a, a));
    for (int i = 0; i < 3; ++i) EXPECT_EQ(Values(gpu.Submit(Gemm{a, a}).get().d), Product(a, a));
  }
  for (const auto& server : servers) {
    EXPECT_EQ(Served(*server, "Execute"), 2);
    EXPECT_EQ(Served(*server, "ExecuteStream"), 2);
  }
  EXPECT_THAT(Metrics("gemmd_requests_total", {"code=\"NOT_FOUND\""}), Each(0));
}

TEST_F(ReplicasTest, KeepsAClientsBuffersTogetherWhereOthersFindThem) {
  Start(3, {kSmallMessages});
  Client gpu = Connect();
  Client other = Connect();
  const Matrix a = SmallIntegers(150, 150);
  const Matrix put = gpu.Put(a).matrix;
  const Matrix kept = gpu.Run(Convert{a, Output::Resident()}).output;
  for (Client* client : {&gpu, &other, &other, &other}) {
    EXPECT_EQ(Values(client->Run(Gemm{put, kept}).d), Product(a, a));
    EXPECT_EQ(Values(client->Submit(Gemm{a, kept}).get().d), Product(a, a));
    EXPECT_EQ(Values(client->Fetch(put)), Values(a));
  }
}

TEST_F(ReplicasTest, KeepsThemTogetherWhenASecondReplicaAppears) {
  Start(2);
  servers[1]->Stop();
  Client gpu = Connect();
  const Buffer early = gpu.Put(One(2));
  Restart(servers[1], SIGKILL);
  const auto first_answers = [&] {
    return early.ref.id.starts_with(gpu.GetServerInfo().instance_id);
  };
  ASSERT_TRUE(Eventually(std::not_fn(first_answers)));
  ASSERT_TRUE(first_answers());  // The other's turn is next.
  EXPECT_THAT(Values(gpu.Run(Gemm{early.matrix, gpu.Put(One(3)).matrix}).d), ElementsAre(6));
}

TEST_F(ReplicasTest, GivesAPublishedNameOneValueWhereverItIsPublished) {
  Start(3);
  Client publisher = Connect();
  Client reader = Connect();
  const Gemm product = {One(1), Matrix::Published("w")};
  float value = 0;
  std::vector<Buffer> kept;  // Their makers do not know that they have been published.
  for (const auto& server : servers) {
    publisher.Publish(
        {{kept.emplace_back(Client({.address = server->address()}).Put(One(++value))).ref, "w"}});
    for (int i = 0; i < 3; ++i) {
      EXPECT_THAT(Values(reader.Submit(product).get().d), ElementsAre(value));
      EXPECT_THAT(Values(publisher.Run(product).d), ElementsAre(value));
    }
    EXPECT_EQ(reader.ListBuffers("w").size(), 1);
  }
  reader.DeleteBuffer({.name = "w"});
  EXPECT_EQ(ErrorOf([&] { publisher.Run(product); }).reason(), ErrorReason::kBufferNotFound);
}

TEST_F(ReplicasTest, TakesADnsNameForAllItsAddresses) {
  Start(1);
  const std::string port = servers[0]->address().substr(servers[0]->address().rfind(':'));
  Start(1, {"--listen=127.0.0.2" + port});
  Client gpu({.address = "replicas.test" + port});
  for (int i = 0; i < 4; ++i) gpu.Run(Convert{One(1)});
  for (const auto& server : servers) EXPECT_EQ(Served(*server, "Execute"), 2);
}

void ReplicasTest::RestartEachUnderLoad(int signal) {
  const Matrix w = SmallIntegers(100, 100);
  const Scratch folder;
  const std::string header = R"({"w":{"dtype":"F32","shape":[100,100],"data_offsets":[0,40000]}})";
  folder.Write("model.safetensors",
               static_cast<char>(header.size()) + std::string(7, '\0') + header +
                   std::string(reinterpret_cast<const char*>(w.bytes().data()), 40000));
  Start(3, {kSmallMessages, "--preload=" + folder / ""});
  Client gpu = Connect();
  const Matrix preloaded = Matrix::Published("w");
  const Matrix small = SmallIntegers(2, 100);
  const Matrix doomed = gpu.Put(small).matrix;
  {
    Load load(gpu);
    load.Add(small, SmallIntegers(100, 2), SmallIntegers(100, 2));
    load.Add(small, preloaded, w);
    load.Add(SmallIntegers(200, 100), w, w);
    load.Add(SmallIntegers(200, 100), preloaded, w);
    load.Repeat([&] { return Values(gpu.Fetch(preloaded)) == Values(w); });
    for (auto& server : servers) {
      ASSERT_TRUE(Eventually([&] { return Served(*server, "ExecuteStream") > 20; }));
      Restart(server, signal);
      ASSERT_TRUE(Eventually([&] { return Served(*server, "ReadBuffer") > 20; }));
    }
  }
  const Error lost = ErrorOf([&] { gpu.Fetch(doomed); });
  EXPECT_EQ(lost.reason(), ErrorReason::kWrongInstance);
  EXPECT_THAT(lost.what(), HasSubstr("before a restart"));
  EXPECT_EQ(Values(gpu.Run(Gemm{gpu.Put(small).matrix, preloaded}).d), Product(small, w));
  EXPECT_EQ(gpu.ListBuffers("w").size(), 1);
}

TEST_F(ReplicasTest, FailsNoCallWhileEachIsDrainedAndRestarted) { RestartEachUnderLoad(SIGTERM); }
TEST_F(ReplicasTest, FailsNoCallWhileEachIsKilledAndRestarted) { RestartEachUnderLoad(SIGKILL); }

TEST_F(ReplicasTest, NamesTheDeadHolderOfABufferAndMakesNewOnesElsewhere) {
  Start(2);
  Client gpu = Connect();
  const Matrix doomed = gpu.Put(One(2)).matrix;
  const std::string address = KillTheOneWith("gemmd_buffers");
  EXPECT_THAT(ErrorOf([&] { gpu.Fetch(doomed); }).what(), HasSubstr(address + " is unavailable"));
  EXPECT_THAT(Values(gpu.Fetch(gpu.Put(One(3)).matrix)), ElementsAre(3));
}

TEST_F(ReplicasTest, TriesACallThatServersDieUnderOnOneOther) {
  for (const bool blocking : {true, false}) {
    Start(3 - std::ssize(servers), {"--max_batch_delay=20s"});
    Client gpu = Connect();
    const Convert op = {One(1)};
    auto call =
        blocking ? std::async(std::launch::async, [&] { return gpu.Run(op); }) : gpu.Submit(op);
    KillTheOneWith("gemmd_queued_requests");
    KillTheOneWith("gemmd_queued_requests");
    EXPECT_EQ(ErrorOf([&] { call.get(); }).code(), ErrorCode::kUnavailable);
    EXPECT_THAT(Metrics("gemmd_queued_requests"), ElementsAre(0));
  }
}

TEST_F(ReplicasTest, GivesALateReplicaBehindABalancerItsShare) {
  for (int i = 0; i < 2; ++i) {
    const std::string address = Forwarder({}).address();  // For its free port.
    Start(1, {kSmallMessages, "--max_connection_age=1s", "--listen=" + address,
              "--advertise_address=" + address});
  }
  Forwarder balancer({servers[0]->address()});
  Client gpu({.address = balancer.address()});
  const Matrix small = SmallIntegers(4, 4);
  const Matrix large = SmallIntegers(100, 100);
  const Matrix resident = gpu.Put(small).matrix;
  {
    Load load(gpu);
    load.Add(small, small, small);
    load.Add(large, large, large);
    load.Add(small, resident, small);
    balancer.SetServers({servers[1]->address()});
    for (const char* rpc : {"Execute", "ExecuteStream", "WriteBuffer"}) {
      EXPECT_TRUE(Eventually([&] { return Served(*servers[1], rpc) > 0; })) << rpc;
    }
  }
  Client wrong({.address = servers[1]->address()});
  EXPECT_EQ(ErrorOf([&] { wrong.Fetch(resident); }).reason(), ErrorReason::kWrongInstance);
}

TEST_F(ReplicasTest, KeepsTheOrderOfCallsWhoseStreamExpires) {
  Start(1, {"--max_connection_age=1s", "--max_batch_delay=1ms", "--stream_window_bytes=8192"});
  Client gpu = Connect();
  const auto number = [](int64_t value) { return Matrix::Own<int64_t>(1, 1, {value}); };
  const Matrix state = gpu.Put(number(0)).matrix;
  uint64_t expected = 0;
  std::vector<std::future<Reply<Gemm>>> calls;
  for (int step = 0; step < 1500; ++step) {  // Each waits for the last, so they outlast a stream.
    calls.push_back(gpu.Submit(Gemm{.a = number(step),
                                    .b = number(1),
                                    .c = state,
                                    .beta = int64_t{3},
                                    .output = Output::Over(state)}));
    expected = 3 * expected + step;
  }
  for (auto& call : calls) ASSERT_NO_THROW(call.get());
  EXPECT_EQ(gpu.Fetch(state).elements<int64_t>()[0], static_cast<int64_t>(expected));
}

}  // namespace
}  // namespace gemmd::test
