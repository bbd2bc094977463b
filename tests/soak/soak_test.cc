// Every kind of client at once, for GEMMD_SOAK_SECONDS. No answer may be wrong, and the server's
// memory must level off.
#include <algorithm>
#include <cstdlib>
#include <future>
#include <iostream>
#include <vector>

#include <cuda_runtime_api.h>

#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "tests/soak/traffic.h"

namespace gemmd::test {
namespace {

constexpr int kLeastRounds = 8;
constexpr int64_t kMebibyte = 1 << 20;
// Room for allocators' caches.
constexpr int64_t kMostGrowth = 64 * kMebibyte;

class SoakTest : public ServerTest {};
GEMMD_SERVER_SUITE(SoakTest);

// By every process on the GPU.
int64_t GpuBytesInUse() {
  size_t free = 0;
  size_t total = 0;
  EXPECT_EQ(cudaMemGetInfo(&free, &total), cudaSuccess);
  return static_cast<int64_t>(total - free);
}

// Compares the last quarter of the samples with the second, by their medians. The first warms up.
void ExpectFlat(std::string_view name, const std::vector<int64_t>& samples) {
  std::vector<int64_t> medians;
  std::cout << name << " memory by quarter, in MiB:";
  for (int64_t quarter = 0; quarter < 4; ++quarter) {
    std::vector<int64_t> part(samples.begin() + quarter * std::ssize(samples) / 4,
                              samples.begin() + (quarter + 1) * std::ssize(samples) / 4);
    std::ranges::sort(part);
    std::cout << " " << medians.emplace_back(part[part.size() / 2]) / kMebibyte;
  }
  std::cout << "\n";
  EXPECT_LE(medians[3] - medians[1], kMostGrowth) << name << " memory grows";
}

// Returns how many steps it took.
int64_t RunUntil(absl::Time end, const Traffic& traffic, const TestServer& server, uint64_t seed) {
  Rng rng(seed);
  int64_t steps = 0;
  std::string wrong;
  try {
    for (; wrong.empty() && (steps == 0 || absl::Now() < end); ++steps)
      wrong = traffic.step(server, rng);
  } catch (const std::exception& error) {
    wrong = error.what();
  }
  EXPECT_TRUE(Right(wrong)) << " | " << traffic.name;
  return steps;
}

// After each round the buffers are deleted, and the server must come to rest.
TEST_P(SoakTest, AnswersRightlyInFlatMemory) {
  double seconds = 3;
  if (const char* setting = std::getenv("GEMMD_SOAK_SECONDS")) {
    ASSERT_TRUE(absl::SimpleAtod(setting, &seconds) && seconds > 0 && seconds <= 86'400)
        << "GEMMD_SOAK_SECONDS must be a number of seconds, up to a day";
  }
  const absl::Duration round = absl::Seconds(std::min(seconds / kLeastRounds, 1.0));
  // Caches of the default size take minutes to fill, which would look like a leak. So would kernels
  // that CUDA loads at their first use.
  setenv("CUDA_MODULE_LOADING", "EAGER", /*overwrite=*/0);
  const TestServer& soaked =
      server({"--max_tenant_programs=256", "--max_tenant_program_bytes=16MiB",
              "--max_tenant_graphs=64", "--max_tenant_graph_bytes=16MiB"});
  const absl::Time end = absl::Now() + absl::Seconds(seconds);
  const std::span<const Traffic> kinds = AllTraffic();
  std::vector<int64_t> steps(kinds.size());
  std::vector<int64_t> host;
  std::vector<int64_t> gpu;
  while (host.size() < kLeastRounds || absl::Now() < end) {
    std::vector<std::future<int64_t>> clients;
    for (const Traffic& kind : kinds) {
      clients.push_back(std::async(std::launch::async, RunUntil, absl::Now() + round, kind,
                                   std::cref(soaked), rng_()));
    }
    for (size_t i = 0; i < kinds.size(); ++i) steps[i] += clients[i].get();
    ASSERT_FALSE(HasFailure());
    ASSERT_TRUE(Eventually([&] {
      soaked.DeleteAllBuffers();
      return soaked.InUse().empty();
    })) << soaked.InUse();
    host.push_back(soaked.process().RssBytes());
    if (soaked.process().backend() == "cuda") gpu.push_back(GpuBytesInUse());
  }

  for (size_t i = 0; i < kinds.size(); ++i) std::cout << steps[i] << " " << kinds[i].name << "\n";
  std::cout << static_cast<int64_t>(soaked.Metric("gemmd_requests_total")) << " requests in all\n";
  ExpectFlat("host", host);
  if (!gpu.empty()) ExpectFlat("GPU", gpu);
}

}  // namespace
}  // namespace gemmd::test

int main(int argc, char** argv) {
  if (argc == 3 && argv[1] == gemmd::test::kVictimFlag) {
    gemmd::test::BeKilled(argv[2]);
    return 1;
  }
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
