// What happens to a client in service: servers that stop, tokens and names that change, proxies.
#include <algorithm>
#include <cstdlib>
#include <thread>

#include <gmock/gmock.h>

#include "client/cpp/transport/proxy.h"
#include "client/tests/fixture.h"
#include "client/tests/forwarder.h"

namespace gemmd::test {
namespace {

using namespace std::chrono_literals;
using std::chrono::steady_clock;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

// Matrices over 16 KiB are then large.

Matrix Filled(int64_t rows, int64_t cols, float value) {
  return Matrix::Own(rows, cols, std::vector<float>(rows * cols, value));
}

class StoppedReplicaTest : public testing::Test {
 protected:
  std::unique_ptr<ServerProcess> first = ServerProcess::Start("cpu", {kSmallMessages}).value();
  std::unique_ptr<ServerProcess> second = ServerProcess::Start("cpu", {kSmallMessages}).value();
  Client gpu{{.address = first->address() + "," + second->address()}};
  const Convert small = {One(7)};
  const Convert large = {Filled(400, 400, 7)};
};

TEST_F(StoppedReplicaTest, ItsCallsMoveOnWithin25Seconds) {
  for (const Convert& op : {small, small, large, large}) gpu.Submit(op).get();
  const Frozen frozen(*first);
  const auto start = steady_clock::now();
  std::vector<std::future<Reply<Convert>>> calls;
  for (const Convert& op : {small, small, large, large}) calls.push_back(gpu.Submit(op));
  for (const Convert* op : {&small, &small, &large, &large}) {
    calls.push_back(std::async(std::launch::async, [this, op] { return gpu.Run(*op); }));
  }
  for (auto& call : calls) EXPECT_THAT(Values(call.get().output), Each(7));
  EXPECT_GT(steady_clock::now() - start, 5s) << "no call went to the stopped replica";
  EXPECT_LT(steady_clock::now() - start, 32s);
}

TEST_F(StoppedReplicaTest, TimeoutsHoldWhateverACallWaitsFor) {
  const Buffer buffer = gpu.Put(large.input);
  std::vector<std::future<Reply<Convert>>> patient(16);
  const Frozen frozen[] = {Frozen(*first), Frozen(*second)};
  // These take every thread that moves chunks.
  for (auto& call : patient) call = gpu.Submit(large);
  const std::jthread writer(
      [&] { ErrorOf([&] { gpu.Write(buffer.ref, large.input.bytes(), {.timeout = 6s}); }); });

  const CallOptions brief = {.timeout = 100ms};
  const Convert unknown_name = {Matrix::Published("w")};
  const Convert unknown_instance = {{.source = BufferRef{"0-0"}}};
  const std::function<void()> calls[] = {[&] { gpu.Submit(small, brief).get(); },
                                         [&] { gpu.Submit(large, brief).get(); },
                                         [&] { gpu.Submit(unknown_name, brief).get(); },
                                         [&] { gpu.Submit(unknown_instance, brief).get(); },
                                         [&] { gpu.Run(unknown_name, brief); },
                                         [&] { gpu.Fetch(buffer.matrix, brief); },
                                         [&] { gpu.Publish({{buffer.ref, "w"}}, brief); },
                                         [&] { gpu.DeleteBuffer({.name = "w"}, brief); }};
  for (const auto& call : calls) {
    SCOPED_TRACE(&call - calls);
    const auto start = steady_clock::now();
    EXPECT_EQ(ErrorOf(call).code(), ErrorCode::kDeadlineExceeded);
    EXPECT_LT(steady_clock::now() - start, 900ms);
  }
}

class TokenRotationTest : public testing::Test {
 protected:
  static std::string Token(const std::string& name) { return name + "-0123456789abcdef"; }

  void SetUp() override {
    Accept("alpha " + Token("old"));
    Present("old");
    server = ServerProcess::Start("cpu", {"--tokens_file=" + scratch / "tokens"}).value();
    gpu.emplace(ClientOptions{.address = server->address(), .token_file = scratch / "token"});
  }
  void Accept(const std::string& lines) { Replace("tokens", lines + "\n"); }
  void Present(const std::string& name) { Replace("token", Token(name)); }
  bool Knows(const std::string& name) const {
    try {
      const Client client({.address = server->address(), .token = Token(name)});
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  Scratch scratch;
  std::unique_ptr<ServerProcess> server;
  std::optional<Client> gpu;

 private:
  void Replace(const std::string& name, const std::string& contents) {
    scratch.Write("next", contents);
    std::filesystem::rename(scratch / "next", scratch / name);
  }
};

TEST_F(TokenRotationTest, FailsNoCallAndKeepsTheirOrder) {
  Accept("alpha " + Token("old") + "\nalpha " + Token("new"));
  ASSERT_TRUE(Eventually([&] { return Knows("new"); }));
  const auto number = [](int64_t value) { return Matrix::Own<int64_t>(1, 1, {value}); };
  const Matrix state = gpu->Put(number(0)).matrix;
  const Gemm step = {number(1), number(1), state, {}, int64_t{3}};
  uint64_t expected = 0;
  const auto work_until = [&](const std::function<bool()>& done) {
    for (const auto end = steady_clock::now() + 20s; !done();) {
      ASSERT_LT(steady_clock::now(), end);
      std::vector<std::future<Reply<Gemm>>> calls;
      for (int i = 0; i < 20; ++i) {
        Gemm next = step;
        next.a = number(i);
        next.output = Output::Over(state);
        calls.push_back(gpu->Submit(next));
        expected = 3 * expected + i;
      }
      for (auto& call : calls) ASSERT_NO_THROW(call.get());
      ASSERT_NO_THROW(gpu->GetServerInfo());
    }
  };
  work_until([&] { return expected != 0; });
  Present("new");
  Accept("alpha " + Token("new"));
  work_until([&] { return !Knows("old"); });
  work_until([end = steady_clock::now() + 1500ms] { return steady_clock::now() > end; });
  EXPECT_EQ(gpu->Fetch(state).elements<int64_t>()[0], static_cast<int64_t>(expected));
}

TEST_F(TokenRotationTest, TheStreamFollowsTheTokenToAnotherTenant) {
  gpu->Submit(Convert{One(1)}).get();
  Accept("alpha " + Token("old") + "\nbeta " + Token("new"));
  ASSERT_TRUE(Eventually([&] { return Knows("new"); }));
  Present("new");
  ASSERT_TRUE(Eventually([&] { return gpu->GetServerInfo().tenant == "beta"; }));
  EXPECT_THAT(Values(gpu->Submit(Convert{gpu->Put(One(2)).matrix}).get().output), ElementsAre(2));
}

TEST_F(TokenRotationTest, ARevokedTokenStillFails) {
  gpu->Submit(Convert{One(1)}).get();
  Accept("alpha " + Token("new"));
  EXPECT_TRUE(Eventually([&] {
    try {
      gpu->Submit(Convert{One(1)}).get();
      return false;
    } catch (const Error& error) {
      return error.reason() == ErrorReason::kBadCredentials;
    }
  }));
}

class RepublishingTest : public testing::Test {
 protected:
  Buffer Publish(const Matrix& matrix) { return other.Publish({{other.Put(matrix).ref, "w"}})[0]; }

  std::unique_ptr<ServerProcess> server = ServerProcess::Start("cpu", {kSmallMessages}).value();
  Client gpu{{.address = server->address()}};
  Client other{{.address = server->address()}};
};

TEST_F(RepublishingTest, AReadStartsAgainOnTheNewVersion) {
  int chunks = 0;
  const auto republish_twice = [&](int64_t /*done*/, int64_t /*total*/) {
    ++chunks;
    if (chunks == 1 || chunks == 101) Publish(Filled(1024 + chunks, 1024, chunks));
  };
  Publish(Filled(1024, 1024, 0));
  const Matrix fetched = gpu.Fetch(Matrix::Published("w"), {.progress = republish_twice});
  EXPECT_EQ(fetched.rows, 1024 + 101);
  EXPECT_TRUE(Values(fetched) == Values(Filled(1024 + 101, 1024, 101)));

  chunks = 0;
  Publish(Filled(1024, 1024, 0));
  std::vector<float> read(1 << 20);
  gpu.Read({.name = "w"}, std::as_writable_bytes(std::span(read)), {.progress = republish_twice});
  EXPECT_TRUE(read == std::vector<float>(1 << 20, 101));
}

TEST_F(RepublishingTest, ATableWithMoreRowsWorksByNameAndOtherwiseSaysToGetItAgain) {
  Publish(Filled(5, 2, 1));
  const Matrix got = gpu.GetBuffer({.name = "w"}).matrix;
  Publish(Filled(6, 2, 3));
  const auto search = [](const Matrix& table) {
    return Gemm{.a = Filled(1, 2, 1), .b = table, .transpose_b = Transpose::kTranspose};
  };
  EXPECT_EQ(Values(gpu.Run(search(Matrix::Published("w"))).d), std::vector<float>(6, 6));
  for (const Error& error :
       {ErrorOf([&] { gpu.Run(search(got)); }), ErrorOf([&] { gpu.Submit(search(got)).get(); }),
        ErrorOf([&] { gpu.Fetch(got); })}) {
    EXPECT_EQ(error.reason(), ErrorReason::kBufferNotFound);
    EXPECT_THAT(error.what(), HasSubstr("version of \"w\", so get that again"));
  }
  const Matrix shaped = {DataType::kF32, 5, 2, BufferRef{.name = "w"}};
  EXPECT_THAT(ErrorOf([&] { gpu.Fetch(shaped); }).what(), HasSubstr("now holds 1 x 6 x 2 f32"));
}

// The proxy is a port of this host on which nothing listens.
class ProxyTest : public testing::Test {
 protected:
  void SetUp() override {
    for (const char* variable : {"grpc_proxy", "no_grpc_proxy", "no_proxy", "https_proxy"}) {
      const char* value = std::getenv(variable);
      saved_.emplace_back(variable, value != nullptr ? std::optional(value) : std::nullopt);
      unsetenv(variable);
    }
    setenv("https_proxy", ("http://user:secret@" + Forwarder({}).address()).c_str(), 1);
  }
  void TearDown() override {
    for (const auto& [variable, value] : saved_) {
      value ? setenv(variable, value->c_str(), 1) : unsetenv(variable);
    }
  }

 private:
  std::vector<std::pair<const char*, std::optional<std::string>>> saved_;
};

TEST_F(ProxyTest, LoopbackIsDirect) {
  const auto server = ServerProcess::Start("cpu").value();
  const std::string port = server->address().substr(server->address().rfind(':'));
  for (const char* host : {"127.0.0.1", "localhost", "ipv4:127.0.0.1", "dns:///127.0.0.1"}) {
    EXPECT_NO_THROW(Client({.address = host + port})) << host;
  }
}

TEST_F(ProxyTest, AnErrorNamesTheVariableAndNotThePassword) {
  // gRPC leaves this name for the proxy to resolve.
  const Error error =
      ErrorOf([] { Client({.address = "dns:///gemmd.invalid:1", .connect_timeout = 300ms}); });
  EXPECT_EQ(error.code(), ErrorCode::kUnavailable);
  EXPECT_THAT(error.what(), HasSubstr("through the proxy in $https_proxy"));
  EXPECT_THAT(error.what(), Not(HasSubstr("secret")));
}

TEST_F(ProxyTest, ChoosesByTheHost) {  // Nothing is dialed.
  setenv("no_proxy", ".inside.invalid, 192.0.2.0/25", 1);
  for (const char* address : {"127.8.0.1:1", "[::1]:1", "[::ffff:127.0.0.1]:1", "unix:/gemmd",
                              "dns:///LOCALHOST:1", "a.inside.invalid:1", "192.0.2.127:1"}) {
    EXPECT_EQ(client::ProxyVariableFor({address}), "") << address;
  }
  for (const char* address : {"192.0.2.128:1", "[2001:db8::1]:1", "127.outside.invalid:1"}) {
    EXPECT_EQ(client::ProxyVariableFor({address}), "https_proxy") << address;
  }
}

TEST(AddressTest, AMalformedOneIsRefusedWithTheForm) {
  for (const std::string address :
       {"http://127.0.0.1:1", "https://localhost", "grpc://localhost:1", "localhost:1/",
        "localhost:", ":1", "localhost:65536", "localhost:port", "::1:1", "localhost 1"}) {
    const Error error = ErrorOf([&] { Client({.address = "127.0.0.1:1," + address}); });
    EXPECT_EQ(error.code(), ErrorCode::kInvalidArgument) << address;
    EXPECT_THAT(error.what(), HasSubstr("'" + address + "' must be HOST:PORT"));
  }
}

}  // namespace
}  // namespace gemmd::test
