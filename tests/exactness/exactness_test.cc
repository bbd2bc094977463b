// Every plan that the server can choose for a product, against the exact answer. GEMMD_SWEEP_SHAPES
// says how many problems are drawn, and --gtest_random_seed which; GEMMD_SWEEP_FIRST skips some.
#include <atomic>
#include <cstdlib>
#include <iostream>
#include <map>
#include <thread>

#include <absl/container/flat_hash_map.h>
#include <absl/log/check.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/time/clock.h>
#include <gtest/gtest.h>

#include "gemmd/kernels/matrix_ops.h"
#include "server/backend/cuda/run/cuda_lane.h"
#include "tests/exactness/checker.h"
#include "tests/exactness/problems.h"

namespace gemmd::test {
namespace {

using server::CudaExecutable;
using server::LtAlgorithm;
using server::LtLibrary;
using server::LtShape;
using server::Memory;

constexpr int kThreads = 12;
constexpr size_t kMostReports = 40;
constexpr int kMostPlans = LtLibrary::kMostSuggestions + 1;

// Gives the planner each of the algorithms that the server could use for a shape, in turn.
class EveryAlgorithm final : public server::LtOracle {
 public:
  explicit EveryAlgorithm(LtLibrary& library) : library_(library) {}

  std::optional<LtAlgorithm> Find(const LtShape& shape) override {
    const auto [entry, is_new] = known_.try_emplace(shape);
    std::vector<LtAlgorithm>& all = entry->second;
    if (const auto usual = is_new ? library_.Find(shape) : std::nullopt) {
      all = library_.Suggest(shape, LtLibrary::kMostSuggestions);
      std::erase(all, *usual);
      all.insert(all.begin(), *usual);
    }
    if (all.empty()) return std::nullopt;
    turns_ = std::max(turns_, all.size());
    return all[turn_ % all.size()];
  }

  bool Next() { return ++turn_ < turns_; }

 private:
  LtLibrary& library_;
  absl::flat_hash_map<LtShape, std::vector<LtAlgorithm>> known_;
  size_t turn_ = 0;
  size_t turns_ = 1;
};

int64_t Setting(const char* name, int64_t unset) {
  const char* text = std::getenv(name);
  CHECK(text == nullptr || (absl::SimpleAtoi(text, &unset) && unset >= 0)) << name;
  return unset;
}

struct Findings {
  int64_t shapes = 0;
  std::map<std::string_view, int64_t> plans_by_kernel;
  int64_t plans = 0;
  std::vector<std::string> wrong;
};

// One thread's part of a sweep.
class Sweeper {
 public:
  Sweeper(server::Gpu& gpu, const server::GpuTraits& traits, LtLibrary& library,
          std::span<const std::shared_ptr<Memory>> pools)
      : gpu_(gpu), traits_(traits), library_(library) {
    bindings_.buffers.assign(pools.begin(), pools.end());
    bindings_.buffers.push_back(Allocate(kResultBytes));
    CHECK_EQ(cudaMemsetAsync(results(), 0xFF, kResultBytes, stream()), cudaSuccess);
  }

  // Says what is wrong, if any plan is.
  std::optional<std::string> Check(const Problem& problem, bool confined, Findings& findings) {
    EveryAlgorithm oracle(library_);
    std::vector<std::string> names;
    std::array<unsigned, 2 * kMostPlans> counts = {};
    auto* const wrong = reinterpret_cast<unsigned*>(counts_->data());
    CHECK_EQ(cudaMemsetAsync(wrong, 0, sizeof(counts), stream()), cudaSuccess);
    do {
      const auto executable = CudaExecutable::Compile(problem.flow, traits_, gpu_.info.speeds,
                                                      oracle, server::NeverInterrupt);
      CHECK_OK(executable) << Describe(problem);
      const absl::Status ran =
          RunAndCount(problem, **executable, names.empty(), confined, wrong + 2 * names.size());
      if (!ran.ok()) return absl::StrCat(ran.message(), ": ", Describe(problem));
      names.push_back((*executable)->kernel_names());
      ++findings.plans;
      for (const auto& kernel : (*executable)->kernels()) ++findings.plans_by_kernel[kernel.family];
    } while (oracle.Next());

    (void)cudaMemcpyAsync(counts.data(), wrong, sizeof(counts), cudaMemcpyDefault, stream());
    // Waiting for the stream also frees the staging memory.
    server::Bindings none;
    CHECK_OK(lane_->Run(*nothing_, none, [](double) { return absl::OkStatus(); }))
        << Describe(problem);
    std::string report;
    for (size_t i = 0; i < names.size(); ++i) {
      if (counts[2 * i] + counts[2 * i + 1] == 0) continue;
      absl::StrAppend(&report, "\n  plan ", i, " (", names[i], ") has ", counts[2 * i],
                      " wrong elements and ", counts[2 * i + 1], " stray writes");
    }
    return report.empty() ? std::nullopt : std::optional(Describe(problem) + report);
  }

 private:
  cudaStream_t stream() const { return lane_->stream(); }
  void* results() const { return bindings_.buffers[kResults]->data(); }
  std::unique_ptr<Memory> Allocate(int64_t bytes) { return gpu_.pool.Allocate(bytes).value(); }

  absl::Status RunAndCount(const Problem& problem, const CudaExecutable& executable, bool first,
                           bool confined, unsigned* wrong) {
    if (executable.scratch_bytes() > scratch_->bytes()) {
      CHECK_EQ(cudaStreamSynchronize(stream()), cudaSuccess);
      scratch_ = Allocate(executable.scratch_bytes());
    }
    const server::Placement placement(executable, bindings_, scratch_->data());
    auto for_each_product = [&](auto&& f) {
      auto* sums = reinterpret_cast<int2*>(sums_->data());
      for (const server::Product& product : problem.products) {
        f(product.Map(placement), sums);
        sums += product.results.d.elements();
      }
    };
    Groups groups = {std::max(static_cast<int>(problem.offsets.size()) - 1, 0)};
    std::ranges::copy(problem.offsets, groups.offsets.begin());
    for_each_product([&](const ops::Product<Tensor>& product, int2* sums) {
      if (first) SumExactly(product, groups, planes_->data(), sums, stream());
      if (!problem.in_place) return;
      const ops::Convert<Tensor> copy = {{product.results.c}, product.results.d};
      CHECK_EQ(kernels::Launch(copy, stream()), cudaSuccess);
    });
    absl::Status status = lane_->Upload(executable, placement);
    if (status.ok()) status = lane_->Enqueue(executable, placement, confined);
    for_each_product([&](const ops::Product<Tensor>& product, const int2* sums) {
      CheckAndPoison(problem.arithmetic.Map(placement), product.results, sums, wrong, stream());
    });
    CheckPoison(results(), problem.result_bytes, wrong + 1, stream());
    return status;
  }

  server::Gpu& gpu_;
  const server::GpuTraits& traits_;
  LtLibrary& library_;
  std::unique_ptr<server::CudaLane> lane_ = server::CudaLane::Create(gpu_, false).value();
  std::shared_ptr<const CudaExecutable> nothing_ =
      CudaExecutable::Compile({}, traits_, gpu_.info.speeds, library_, server::NeverInterrupt)
          .value();
  server::Bindings bindings_;
  std::unique_ptr<Memory> scratch_ = Allocate(256 << 20);
  std::unique_ptr<Memory> planes_ = Allocate(kPlaneBytes);
  std::unique_ptr<Memory> sums_ = Allocate(kMostResultElements * sizeof(int2));
  std::unique_ptr<Memory> counts_ = Allocate(256);
};

class ExactnessTest : public testing::Test {
 protected:
  void SetUp() override {
    static const absl::Status opened = server::OpenGpu(0, gpu());
    if (absl::IsNotFound(opened) && std::getenv("GEMMD_REQUIRE_GPU") == nullptr)
      GTEST_SKIP() << opened.message();
    ASSERT_TRUE(opened.ok()) << opened;
    for (const DataTypeInfo& info : kNumberTypes)
      AddPool(info.type, info.type != DataType::kU8 && info.type != DataType::kF8E8M0);
    AddPool(DataType::kF32, /*with_signs=*/false);
    AddPool(DataType::kF8E4M3, /*with_signs=*/false);
    ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  }

  // Never destroyed: CUDA may have shut down before static destructors run.
  static server::Gpu& gpu() {
    static auto& gpu = *new server::Gpu;
    return gpu;
  }

  // Stops early after `most_wrong` problems went wrong.
  Findings Sweep(const server::GpuTraits& traits, int64_t shapes, size_t most_wrong) {
    LtLibrary library;
    CHECK_OK(library.Initialize(traits.defects));
    const absl::Time start = absl::Now();
    const int64_t first = Setting("GEMMD_SWEEP_FIRST", 0);
    std::atomic<int64_t> next = first;
    std::atomic<size_t> wrong = 0;
    std::array<Findings, kThreads> parts;
    {
      std::vector<std::jthread> threads;
      threads.reserve(kThreads);
      for (Findings& part : parts) {
        threads.emplace_back([&] {
          Sweeper sweeper(gpu(), traits, library, pools_);
          for (int64_t index = 0; wrong < most_wrong && (index = next++) < first + shapes;
               ++part.shapes) {
            std::seed_seq seed = {int64_t{GTEST_FLAG_GET(random_seed)}, index};
            std::mt19937_64 rng(seed);
            // A quarter run as they would beside small calls.
            const bool confined = index % 4 == 3 && gpu().reserve.exists();
            if (const auto report = sweeper.Check(DrawProblem(rng), confined, part)) {
              part.wrong.push_back(
                  absl::StrCat("problem ", index, confined ? ", confined: " : ": ", *report));
              ++wrong;
            }
          }
        });
      }
    }
    Findings all;
    for (const Findings& part : parts) {
      all.shapes += part.shapes;
      all.plans += part.plans;
      for (const auto& [kernel, plans] : part.plans_by_kernel) all.plans_by_kernel[kernel] += plans;
      all.wrong.insert(all.wrong.end(), part.wrong.begin(), part.wrong.end());
    }
    std::cout << all.shapes << " shapes and " << all.plans << " plans in " << absl::Now() - start
              << " with " << gpu().info.blas_library << ", " << all.wrong.size()
              << " wrong: " << absl::StrJoin(all.plans_by_kernel, ", ", absl::PairFormatter(" "))
              << "\n"
              << std::flush;  // A later sweep may be cut off.
    return all;
  }

 private:
  void AddPool(DataType type, bool with_signs) {
    FillPool(pools_.emplace_back(gpu().pool.Allocate(kPoolBytes).value())->data(), type, with_signs,
             nullptr);
  }

  std::vector<std::shared_ptr<Memory>> pools_;
};

TEST_F(ExactnessTest, EveryPlanGivesTheExactAnswer) {
  const int64_t shapes = Setting("GEMMD_SWEEP_SHAPES", 3000);
  ASSERT_GT(shapes, 0);
  for (const std::string& report : Sweep(gpu().traits, shapes, kMostReports).wrong)
    ADD_FAILURE() << report;
}

TEST_F(ExactnessTest, EveryPlanForAmpereGivesTheExactAnswer) {
  server::GpuTraits traits = gpu().traits;
  traits.capability = 80;
  for (const std::string& report :
       Sweep(traits, Setting("GEMMD_SWEEP_SHAPES", 3000), kMostReports).wrong)
    ADD_FAILURE() << report;
}

TEST_F(ExactnessTest, FindsDroppedTermsWhenTheirDefectIsLeftOutOfTheTable) {
  server::GpuTraits traits = gpu().traits;
  if (std::erase_if(traits.defects, [](auto* defect) { return defect->name == "uneven_split"; }) ==
      0)
    GTEST_SKIP() << gpu().info.blas_library << " does not have it on this GPU";
  const Findings findings = Sweep(traits, 50'000, 1);
  ASSERT_FALSE(findings.wrong.empty());
  std::cout << findings.wrong.front() << "\n";
}

}  // namespace
}  // namespace gemmd::test
