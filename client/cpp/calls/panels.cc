#include "client/cpp/calls/panels.h"

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "client/cpp/calls/blocking.h"
#include "client/cpp/calls/program_work.h"
#include "client/cpp/replicas/staging.h"
#include "client/cpp/wire/cords.h"

namespace gemmd::client {
namespace {

// Of A, and of D. With less there is little to overlap.
constexpr int64_t kLeastPanelledBytes = 8 << 20;
// Each panel reads all of B, which takes the GPU as long as multiplying about this many rows.
constexpr int64_t kLeastPanelRows = 128;
constexpr int64_t kPanelRowStep = 64;

// One matrix of wide floats, whose type and shape are known here.
bool IsSimple(const Matrix& matrix) {
  constexpr int64_t kMostSide = 1 << 28;
  return matrix.type && IsWideFloat(*matrix.type) && std::min(matrix.rows, matrix.cols) > 0 &&
         std::max(matrix.rows, matrix.cols) <= kMostSide && matrix.order <= Order::kColumnMajor &&
         matrix.batch_count.value_or(1) == 1 && !matrix.window && !matrix.scales &&
         !matrix.cute_layout;
}

bool IsPackedRows(const Matrix& matrix) {
  return IsSimple(matrix) && std::holds_alternative<Bytes>(matrix.source) &&
         matrix.order != Order::kColumnMajor &&
         (matrix.leading_dimension == 0 || matrix.leading_dimension == matrix.cols) &&
         matrix.bytes().size() == BytesOf(*matrix.type, matrix.rows * matrix.cols);
}

bool IsPackedRowsOnHost(const Output& output) {
  return (output.destination.index() == 0 || std::holds_alternative<ToHost>(output.destination)) &&
         (!output.type || IsWideFloat(*output.type)) && output.order <= Order::kRowMajor &&
         output.leading_dimension == 0 && !output.batch_stride && !output.window &&
         output.name.empty() && !output.cute_layout;
}

std::span<std::byte> MemoryOf(const Output& output) {
  const auto* host = std::get_if<ToHost>(&output.destination);
  return host != nullptr ? host->memory : std::span<std::byte>();
}

bool Overlaps(const Matrix& matrix, std::span<const std::byte> memory) {
  const auto* bytes = std::get_if<Bytes>(&matrix.source);
  constexpr std::less kBefore;
  return bytes != nullptr && kBefore(bytes->data(), memory.data() + memory.size()) &&
         kBefore(memory.data(), bytes->data() + bytes->size());
}

// Without its elements.
Matrix ResultOf(const Gemm& product) {
  const Matrix& b = product.b;
  return {product.output.type.value_or(*b.type), product.a.rows,
          product.transpose_b == Transpose::kNone ? b.cols : b.rows};
}

int64_t RowBytes(const Matrix& matrix) { return BytesOf(*matrix.type, matrix.cols); }

// A buffer that nobody else can write, so that all panels meet the same B.
Matrix PrivateCopy(Instance& instance, const Matrix& b, const CallContext& context) {
  if (std::holds_alternative<Bytes>(b.source))
    return Put(instance, b, kTemporaryLease, context).matrix;
  Program copy;
  const Step step =
      copy.Add(Convert{b, {.destination = ToNewBuffer{kTemporaryLease}, .order = b.order}});
  ProgramWork work(copy, context.options);
  return RunOnce(instance, work, context)[step].output;
}

ProgramResult RunPanel(Instance& instance, Gemm panel, const CallContext& context) {
  Program program;
  program.Add(std::move(panel));
  v1::ExecuteRequest request;
  const Manifest manifest = Encode(program, context.options, request);
  for (const HostOperand& operand : manifest.operands)
    operand.field->set_data(ToCord(operand.matrix->bytes()));
  const v1::ExecuteResponse reply = instance.transfers().Execute(request, context.deadline);
  Fetches none;
  return Decode({reply.results(), reply.stats()}, program, manifest.slots, instance.leases(), none);
}

ProgramResult RunPanels(Instance& instance, Gemm product, int64_t height,
                        const CallContext& context) {
  const Matrix a = product.a;
  Matrix d = ResultOf(product);
  const std::span<std::byte> memory = Place(d, d.rows * RowBytes(d), MemoryOf(product.output));
  product.b = PrivateCopy(instance, product.b, context);

  std::vector<ProgramResult> panels(CeilDiv(a.rows, height));
  const int64_t row_bytes = RowBytes(a) + RowBytes(d);
  instance.transfers().ForEachChunk(
      std::ssize(panels), a.rows * row_bytes, context, [&](int64_t index) {
        const int64_t top = index * height;
        const int64_t rows = std::min(height, a.rows - top);
        Gemm panel = product;
        panel.a.rows = rows;
        panel.a.source = a.bytes().Slice(top * RowBytes(a), rows * RowBytes(a));
        panel.output = {d.type, ToHost{memory.subspan(top * RowBytes(d), rows * RowBytes(d))}};
        panels[index] = RunPanel(instance, std::move(panel), context);
        return rows * row_bytes;
      });

  ProgramResult whole = std::move(panels.front());
  Matrix& result = std::get<GemmResult>(whole.results.front()).d;
  result.rows = d.rows;
  result.source = d.source;
  for (const ProgramResult& panel : std::span(panels).subspan(1)) {
    whole.stats.copy_in_seconds += panel.stats.copy_in_seconds;
    whole.stats.compute_seconds += panel.stats.compute_seconds;
    whole.stats.copy_out_seconds += panel.stats.copy_out_seconds;
  }
  return whole;
}

}  // namespace

bool SuitsPanels(const Program& program, const CallOptions& options) {
  const auto* product = program.ops().size() == 1 ? std::get_if<Gemm>(&program.ops()[0]) : nullptr;
  if (product == nullptr || options.reproducible || !options.request_id.empty()) return false;
  // By position, so that a new field stops the build until it is thought of here.
  const auto& [a, b, c, alpha, beta, transpose_a, transpose_b, bias, activation, precision, output,
               pre_activation, quantization, amax, batch_count] = *product;
  if (!IsPackedRows(a) || a.bytes().size() < kLeastPanelledBytes || !IsSimple(b) ||
      a.type != b.type || transpose_a != Transpose::kNone || c ||
      std::holds_alternative<Matrix>(alpha) || std::holds_alternative<Matrix>(beta) ||
      (bias && !(IsPackedRows(bias) && bias.rows == 1)) || !IsPackedRowsOnHost(output) ||
      pre_activation || quantization || amax || batch_count)
    return false;
  // A resident B is copied, so it must not be much larger than what travels.
  const bool b_fits = std::holds_alternative<Bytes>(b.source) ||
                      (std::holds_alternative<BufferRef>(b.source) &&
                       BytesOf(*b.type, b.rows * b.cols) <= 4 * a.bytes().size());
  const Matrix d = ResultOf(*product);
  const std::span<const std::byte> memory = MemoryOf(output);
  return b_fits && d.rows * RowBytes(d) >= kLeastPanelledBytes && !Overlaps(a, memory) &&
         !Overlaps(b, memory) && !Overlaps(bias, memory);
}

std::optional<ProgramResult> RunInPanels(Instance& instance, const Program& program,
                                         const CallContext& context) {
  const auto& product = std::get<Gemm>(program.ops()[0]);
  const int64_t row_bytes = std::max(RowBytes(product.a), RowBytes(ResultOf(product)));
  if (kLeastPanelRows * row_bytes > instance.chunk_bytes()) return std::nullopt;
  const int64_t chunk_bytes = instance.transfers().ChunkBytesFor(product.a.rows * row_bytes);
  const int64_t height =
      std::max(chunk_bytes / row_bytes / kPanelRowStep * kPanelRowStep, kLeastPanelRows);
  try {
    return RunPanels(instance, product, height, context);
  } catch (const Error& error) {
    const bool whole_may_differ = error.code() == ErrorCode::kInvalidArgument ||
                                  error.code() == ErrorCode::kOutOfRange ||
                                  error.reason() == ErrorReason::kOutOfMemory;
    if (!whole_may_differ) throw;
    return std::nullopt;
  }
}

}  // namespace gemmd::client
