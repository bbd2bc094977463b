// The cases that move many bytes.
#include <algorithm>
#include <cstring>
#include <format>
#include <future>
#include <vector>

#include "bench/service/cases.h"
#include "bench/service/in_process.h"
#include "bench/service/timing.h"

namespace gemmd::bench {
namespace {

// Runs step(begin, end) on parts of [0, count) in parallel: one thread takes seconds over 4 GiB.
template <typename Step>
void InParallel(int64_t count, const Step& step) {
  constexpr int kParts = 16;
  std::vector<std::future<void>> parts(kParts);
  for (int i = 0; i < kParts; ++i) {
    parts[i] = std::async(std::launch::async, step, count * i / kParts, count * (i + 1) / kParts);
  }
  for (std::future<void>& part : parts) part.get();
}

// Memory whose element i is value(i).
template <typename T>
class Filled {
 public:
  template <typename Value>
  Filled(int64_t count, const Value& value)
      : elements_(std::make_shared_for_overwrite<T[]>(count)), count_(count) {
    InParallel(count, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) elements_[i] = value(i);
    });
  }

  std::span<std::byte> memory() const {
    return std::as_writable_bytes(std::span(elements_.get(), count_));
  }
  Bytes bytes() const { return {memory(), elements_}; }

 private:
  std::shared_ptr<T[]> elements_;
  int64_t count_;
};

// The seconds that `product`, which writes `d`, takes; checked.
double TimeProduct(Client& client, const Gemm& product, const load::Workload& workload,
                   std::span<std::byte> d) {
  std::ranges::fill(d, std::byte{0xff});
  const double seconds = SecondsOf([&] { client.Run(product); });
  Require(workload.IsProduct(0, d), "the product is wrong");
  return seconds;
}

Matrix CopyToSharedMemory(Client& client, Matrix matrix) {
  const SharedBlock block = client.AllocateShared(matrix.bytes().size());
  std::memcpy(block.memory.data(), matrix.bytes().data(), block.memory.size());
  matrix.source = block.ref;
  return matrix;
}

// Reports how many times longer seconds(10 * size) is than seconds(size).
template <typename Measure>
void ReportTenfold(const Reporter& report, const std::string& shape, int64_t size,
                   const Measure& seconds) {
  const Pair time =
      Interleave(3, [&] { return seconds(10 * size); }, [&] { return seconds(size); });
  report.LowerIsBetter(
      {shape, "the limit for ten times the size", time.ours / time.baseline, 15, "x the time", 1});
}

// Row sums of a host matrix, which at full size is over 4 GiB.
void ScaleBytes(BenchFixture& fixture, Client& client, const Reporter& report) {
  constexpr int64_t kCols = 4096;
  const int64_t tenth = 27'000 / fixture.shrink();
  const auto value_in = [](int64_t row) { return static_cast<float>(row % 1021); };
  const Filled<float> a(10 * tenth * kCols, [&](int64_t i) { return value_in(i / kCols); });
  const Matrix ones = Matrix::Own(kCols, 1, std::vector<float>(kCols, 1));
  const double gib = static_cast<double>(a.bytes().size()) / 0x1p30;
  ReportTenfold(report, std::format("an operand of {:.2f} GiB", gib), tenth, [&](int64_t rows) {
    const Matrix part = {DataType::kF32, rows, kCols, a.bytes().Slice(0, rows * kCols * 4)};
    Matrix d;
    const double seconds = SecondsOf([&] { d = client.Run(Gemm{.a = part, .b = ones}).d; });
    for (int64_t row = 0; row < rows; ++row) {
      Require(d.elements<float>()[row] == value_in(row) * kCols, "a row sum is wrong");
    }
    return seconds;
  });
}

void ScaleEntries(Client& client, const Reporter& report) {
  const Matrix b = Matrix::Own<float>(2, 2, {1, 0, 0, 2});
  // No two lists are alike. Otherwise the server would cache the shorter one, and not the longer.
  int alpha = 0;
  ReportTenfold(report, "a list of 50,000 products", 5000, [&](int64_t count) {
    GemmArray list;
    list.alpha = ++alpha;
    list.problems.reserve(count);
    for (int64_t i = 0; i < count; ++i) {
      list.problems.push_back({Matrix::Own<float>(1, 2, {1, static_cast<float>(i)}), b});
    }
    Program program;
    const Step step = program.Add(std::move(list));
    ProgramResult result;
    const double seconds = SecondsOf([&] { result = client.Run(program); });
    for (int64_t i = 0; i < count; ++i) {
      Require(result[step].results[i].d.elements<float>()[1] == static_cast<float>(2 * i * alpha),
              "a product in the list is wrong");
    }
    return seconds;
  });
}

}  // namespace

void Large(BenchFixture& fixture, const Reporter& report) {
  const load::Workload& workload = fixture.workload("large");
  Client client(fixture.options());
  std::vector<std::byte> d(workload.result_bytes());
  const Gemm product = {
      .a = workload.a(0), .b = workload.b(), .output = {.destination = ToHost{d}}};
  std::vector<double> times(21);
  for (double& time : times) time = TimeProduct(client, product, workload, d);
  std::fprintf(stderr, "  gemmd takes %.2f ms\n", Median(times) * 1e3);
  const PeerLatency best = fixture.FastestPeer("large");
  report.LowerIsBetter(
      {fixture.Label("large"), best.peer, Median(times) * 1e3, best.seconds * 1e3, "ms", 3});
}

void SharedMemory(BenchFixture& fixture, const Reporter& report) {
  const load::Workload& workload = fixture.workload("large");
  Client client(fixture.options());
  const SharedBlock d = client.AllocateShared(workload.result_bytes());
  const Gemm product = {.a = CopyToSharedMemory(client, workload.a(0)),
                        .b = CopyToSharedMemory(client, workload.b()),
                        .output = {.destination = d.ref}};
  TimeProduct(client, product, workload, d.memory);
  fixture.RequireGpu();
  InProcess local(workload);
  // Several in a row, because the GPU takes time to switch between processes.
  const auto median_of_some = [](const auto& seconds) {
    return [seconds] { return Median({seconds(), seconds(), seconds(), seconds(), seconds()}); };
  };
  const Pair time = Interleave(
      6, median_of_some([&] { return TimeProduct(client, product, workload, d.memory); }),
      median_of_some([&] { return local.SecondsWithCopies(); }));
  report.LowerIsBetter({fixture.Label("large"), "pinned copies and cuBLASLt, in-process",
                        time.ours * 1e3, time.baseline * 1e3, "ms", 1});
}

void Upload(BenchFixture& fixture, const Reporter& report) {
  const int64_t bytes = (int64_t{4} << 30) / fixture.shrink();
  const Filled<uint64_t> source(bytes / 8, [](uint64_t i) { return i * 0x9e3779b97f4a7c15; });
  const Filled<uint64_t> copy(bytes / 8, [](uint64_t /*i*/) { return 0; });
  Client client(fixture.options());
  const Buffer buffer = client.CreateBuffer({.bytes = bytes});
  const EchoChunks echo(fixture.echo());
  const auto compare = [&](const std::string& direction, const auto& ours, const auto& baseline) {
    const Pair time =
        Interleave(3, [&] { return SecondsOf(ours); }, [&] { return SecondsOf(baseline); });
    const double gigabytes = static_cast<double>(bytes) / 1e9;
    return Row{std::format("{} MiB {}", bytes >> 20, direction),
               "echo, chunked",
               gigabytes / time.ours,
               gigabytes / time.baseline,
               "GB/s",
               0.8};
  };
  const Row up = compare(
      "into a buffer", [&] { client.Write(buffer.ref, source.bytes()); },
      [&] { echo.Send(source.memory()); });
  client.Read(buffer.ref, copy.memory());
  InParallel(bytes, [&](int64_t begin, int64_t end) {
    Require(std::memcmp(&source.memory()[begin], &copy.memory()[begin], end - begin) == 0,
            "the bytes that came back differ");
  });
  report.HigherIsBetter(up);
  report.HigherIsBetter(compare(
      "back into memory", [&] { client.Read(buffer.ref, copy.memory()); },
      [&] { echo.Receive(copy.memory()); }));
}

void Scaling(BenchFixture& fixture, const Reporter& report) {
  Client client(fixture.options());
  ScaleEntries(client, report);
  ScaleBytes(fixture, client, report);
}

}  // namespace gemmd::bench
