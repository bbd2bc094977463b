// A real server on each backend, and matrices whose products are exact.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "gemmd/client.h"
#include "tests/support/server_process.h"

namespace gemmd::test {

inline constexpr const char* kSmallMessages = "--max_message_bytes=65536";

// The parameter is the backend. Without a GPU, "cuda" tests are skipped, unless GEMMD_REQUIRE_GPU
// is 1.
class WithServer : public testing::TestWithParam<std::string> {
 protected:
  // Starts a server with default flags, unless an earlier test of the process has.
  void SetUp() override;

  // Gives the rest of this test a new server and a new client.
  void Restart(const std::vector<std::string>& flags);

  ServerProcess& server() { return *server_; }
  Client& client();
  void DestroyClient() { client_.reset(); }

  double Metric(std::string_view name, const std::vector<std::string>& labels = {});
  // How many calls of `rpc` have succeeded on the server.
  double Served(const std::string& rpc);

 private:
  std::shared_ptr<ServerProcess> server_;
  std::optional<Client> client_;
};

#define GEMMD_ON_BOTH_BACKENDS(suite)                                       \
  INSTANTIATE_TEST_SUITE_P(Backends, suite, testing::Values("cpu", "cuda"), \
                           [](const auto& test) { return test.param; })

inline Matrix One(float value) { return Matrix::Own<float>(1, 1, {value}); }
// F32 integers from -4 to 4.
Matrix SmallIntegers(int64_t rows, int64_t cols, int seed = 0);
// The elements of a host matrix of F32, in row-major order.
std::vector<float> Values(const Matrix& matrix);
// a * b by plain loops.
std::vector<float> Product(const Matrix& a, const Matrix& b);

// What `call` throws. Fails the test if it throws nothing.
Error ErrorOf(const std::function<void()>& call);
// Waits for up to 20 seconds.
bool Eventually(const std::function<bool()>& condition);

// Stops a server's process for as long as it lives.
class Frozen {
 public:
  explicit Frozen(const ServerProcess& server);
  ~Frozen();

 private:
  const ServerProcess& server_;
};

struct Finished {
  int status = 0;
  std::string out;
  std::string err;
};

// A folder of the test's own, which is removed afterwards.
class Scratch {
 public:
  Scratch();
  ~Scratch();

  std::string operator/(const std::string& name) const { return path_ / name; }
  std::string Read(const std::string& name) const;
  void Write(const std::string& name, const std::string& contents) const;
  // Runs a shell command in the folder. $BIN is the folder of the test's program.
  Finished Run(const std::string& command) const;

 private:
  std::filesystem::path path_;
};

}  // namespace gemmd::test
