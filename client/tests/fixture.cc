#include "client/tests/fixture.h"

#include <sys/wait.h>

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <map>
#include <random>
#include <thread>

namespace gemmd::test {

void WithServer::SetUp() {
  static std::map<std::string, absl::StatusOr<std::shared_ptr<ServerProcess>>> servers;
  if (!servers.contains(GetParam())) servers.emplace(GetParam(), ServerProcess::Start(GetParam()));
  const auto& started = servers.at(GetParam());
  const char* require_gpu = std::getenv("GEMMD_REQUIRE_GPU");
  const bool may_skip = require_gpu == nullptr || std::string_view(require_gpu) != "1";
  if (may_skip && ServerProcess::IsNoGpu(started.status())) GTEST_SKIP() << "no GPU";
  ASSERT_TRUE(started.ok()) << started.status();
  server_ = *started;
}

void WithServer::Restart(const std::vector<std::string>& flags) {
  client_.reset();
  server_ = ServerProcess::Start(GetParam(), flags).value();
}

Client& WithServer::client() {
  return client_ ? *client_ : client_.emplace(ClientOptions{.address = server_->address()});
}

double WithServer::Metric(std::string_view name, const std::vector<std::string>& labels) {
  return server_->Metric(name, labels).value();
}

double WithServer::Served(const std::string& rpc) {
  return Metric("gemmd_requests_total", {"rpc=\"" + rpc + "\"", "code=\"OK\""});
}

Matrix SmallIntegers(int64_t rows, int64_t cols, int seed) {
  std::mt19937 random(seed + 31 * rows + cols);
  std::vector<float> elements(rows * cols);
  for (float& element : elements) element = static_cast<float>(random() % 9) - 4;
  return Matrix::Own(rows, cols, std::move(elements));
}

std::vector<float> Values(const Matrix& matrix) {
  const Layout layout = matrix.layout();
  const auto elements = matrix.elements<float>();
  std::vector<float> values;
  for (int64_t line = 0; line < layout.batch * layout.rows; ++line) {
    for (int64_t j = 0; j < layout.cols; ++j) {
      values.push_back(elements[layout.Index(line / layout.rows, line % layout.rows, j)]);
    }
  }
  return values;
}

std::vector<float> Product(const Matrix& a, const Matrix& b) {
  const std::vector<float> left = Values(a);
  const std::vector<float> right = Values(b);
  std::vector<float> sums(left.size() / a.cols * b.cols);
  for (int64_t i = 0; i < std::ssize(left); ++i) {
    for (int64_t j = 0; j < b.cols; ++j) {
      sums[i / a.cols * b.cols + j] += left[i] * right[i % a.cols * b.cols + j];
    }
  }
  return sums;
}

Error ErrorOf(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error;
  }
  ADD_FAILURE() << "the call succeeded";
  return {ErrorCode::kUnknown, "no error"};
}

bool Eventually(const std::function<bool()>& condition) {
  for (int i = 0; i < 2000; ++i) {
    if (condition()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return false;
}

Frozen::Frozen(const ServerProcess& server) : server_(server) {
  server_.Signal(SIGSTOP);
  siginfo_t stopped = {};  // Its threads run on for a moment after the signal.
  EXPECT_EQ(waitid(P_PID, server_.pid(), &stopped, WSTOPPED), 0);
}

Frozen::~Frozen() { server_.Signal(SIGCONT); }

Scratch::Scratch()
    : path_(std::filesystem::temp_directory_path() /
            ("gemmd-test-" + std::to_string(std::random_device()()))) {
  std::filesystem::create_directory(path_);
}

Scratch::~Scratch() { std::filesystem::remove_all(path_); }

std::string Scratch::Read(const std::string& name) const {
  std::ifstream file(path_ / name, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

void Scratch::Write(const std::string& name, const std::string& contents) const {
  std::ofstream(path_ / name, std::ios::binary) << contents;
}

Finished Scratch::Run(const std::string& command) const {
  const std::string bin = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  const std::string line =
      "BIN='" + bin + "'; cd '" + path_.string() + "' && (" + command + ") >.out 2>.err";
  const int status = std::system(line.c_str());  // NOLINT(bugprone-command-processor)
  return {WEXITSTATUS(status), Read(".out"), Read(".err")};
}

}  // namespace gemmd::test
