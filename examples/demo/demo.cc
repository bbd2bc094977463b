// A tour of gemmd through its C++ client, against the server that GEMMD_SERVER names. Every answer
// is checked against plain loops.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <future>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "gemmd/client.h"

namespace {

using gemmd::Client;
using gemmd::Gemm;
using gemmd::Matrix;
using Clock = std::chrono::steady_clock;

double MillisecondsSince(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

void Require(bool right, const std::string& what) {
  if (!right) throw std::runtime_error(what + " is wrong");
}

Matrix Random(int64_t rows, int64_t cols) {
  static std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<float> elements(rows * cols);
  for (float& element : elements) element = uniform(random);
  return Matrix::Own(rows, cols, std::move(elements));
}

// Row `row` of a * b.
std::vector<double> ProductRow(const Matrix& a, const Matrix& b, int64_t row) {
  const auto left = a.elements<float>();
  const auto right = b.elements<float>();
  std::vector<double> sums(b.cols);
  for (int64_t i = 0; i < a.cols; ++i) {
    for (int64_t j = 0; j < b.cols; ++j) {
      sums[j] += double{left[row * a.cols + i]} * right[i * b.cols + j];
    }
  }
  return sums;
}

double LargestError(const Matrix& a, const Matrix& b, const Matrix& d, int64_t row) {
  const std::vector<double> expected = ProductRow(a, b, row);
  const auto actual = d.elements<float>().subspan(row * d.cols);
  double largest = 0;
  for (int64_t j = 0; j < d.cols; ++j) {
    const double error = std::abs(actual[j] - expected[j]);
    Require(error < 1e-3, "a product");
    largest = std::max(largest, error);
  }
  return largest;
}

void SmallProduct(Client& gpu) {
  const Matrix d = gpu.Run(Gemm{.a = Matrix::Own<float>(2, 2, {1, 2, 3, 4}),
                                .b = Matrix::Own<float>(2, 1, {5, 6})})
                       .d;
  const auto values = d.elements<float>();
  Require(values[0] == 17 && values[1] == 39, "the small product");
  std::printf("A small product\n  [1 2] x [5] = [%g]\n  [3 4]   [6]   [%g]\n\n", values[0],
              values[1]);
}

void LargeProduct(Client& gpu) {
  constexpr int64_t kSide = 2048;
  const Matrix a = Random(kSide, kSide);
  const Matrix b = Random(kSide, kSide);
  const Clock::time_point start = Clock::now();
  const auto reply = gpu.Run(Gemm{.a = a, .b = b});
  const double milliseconds = MillisecondsSince(start);
  double error = 0;
  for (int64_t row = 0; row < kSide; row += 89) {
    error = std::max(error, LargestError(a, b, reply.d, row));
  }
  std::printf(
      "A 2048 x 2048 x 2048 FP32 product, its 48 MiB moved in parallel chunks\n"
      "  %.1f ms in all, %.2f ms of them computing (%s); largest error in 24 rows %.1e\n\n",
      milliseconds, reply.stats.compute_seconds * 1e3, reply.stats.kernel.c_str(), error);
}

void SharedWeights(Client& gpu) {
  constexpr int kCalls = 256;
  const Matrix weights = Random(512, 512);
  const Matrix resident = gpu.Put(weights).matrix;
  std::vector<Matrix> rows(kCalls);
  for (Matrix& row : rows) row = Random(1, 512);

  const Clock::time_point start = Clock::now();
  std::vector<std::future<gemmd::Reply<Gemm>>> futures;
  futures.reserve(kCalls);
  for (const Matrix& row : rows) futures.push_back(gpu.Submit(Gemm{.a = row, .b = resident}));
  for (const auto& future : futures) future.wait();
  const double milliseconds = MillisecondsSince(start);

  int largest_batch = 0;
  for (int i = 0; i < kCalls; ++i) {
    const auto reply = futures[i].get();
    LargestError(rows[i], weights, reply.d, 0);
    largest_batch = std::max(largest_batch, reply.stats.batch_size);
  }
  std::printf(
      "%d separate rows against weights that stay on the server\n"
      "  %.1f ms in all; up to %d of the calls shared a launch\n\n",
      kCalls, milliseconds, largest_batch);
}

void Search(Client& gpu) {
  const Matrix table = Random(64, 10'000);
  const Matrix query = Random(1, 64);
  gemmd::Program program;
  const Matrix scores = program.Define(Gemm{.a = query, .b = table});
  const auto best = program.Add(gemmd::TopK{.input = scores, .k = 3});
  const gemmd::ProgramResult result = gpu.Run(program);

  const std::vector<double> expected = ProductRow(query, table, 0);
  std::vector<int64_t> order(expected.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](int64_t i, int64_t j) { return expected[i] > expected[j]; });
  std::printf("The best 3 of 10,000 vectors, by a product and a top-k in one call\n");
  for (int i = 0; i < 3; ++i) {
    const int64_t index = result[best].indices.elements<int64_t>()[i];
    Require(index == order[i], "the search");
    std::printf("  vector %4ld scores %.3f\n", index, result[best].scores.elements<float>()[i]);
  }
  std::printf("\n");
}

void Swizzle(Client& gpu) {
  // MXFP8 data of 128 x 128 has 128 x 4 scales: one tile. Each scale here is its row's number.
  std::vector<uint8_t> compact(128 * 4);
  for (size_t i = 0; i < compact.size(); ++i) compact[i] = i / 4;
  const auto reply = gpu.Run(
      gemmd::SwizzleScales{.recipe = gemmd::Recipe::kMxfp8,
                           .tensors = {{128, 128, Matrix::Borrow(128, 4, compact.data())}}});
  const auto tile = reply.scales[0].matrix.bytes().As<uint8_t>();
  for (size_t i = 0; i < compact.size(); ++i) {
    Require(tile[i] == i / 16 + i % 16 / 4 * 32, "the swizzle");
  }
  std::printf("MXFP8 scales swizzled for tensor cores; the row that each byte came from\n");
  for (int i = 0; i < 48; ++i) std::printf(i % 16 == 15 ? "%4d\n" : "%4d", tile[i]);
  std::printf("   ...\n\n");
}

}  // namespace

int main() {
  try {
    Client gpu;
    const gemmd::ServerInfo info = gpu.GetServerInfo();
    std::printf("\ngemmd %s, %s backend, on %s\n\n", info.version.c_str(), info.backend.c_str(),
                info.device.c_str());
    for (const auto step : {SmallProduct, LargeProduct, SharedWeights, Search, Swizzle}) step(gpu);
    std::printf("Every answer is right.\n");
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "gemmd-demo: %s\n", error.what());
    return 1;
  }
}
