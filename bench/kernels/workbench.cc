#include "bench/kernels/workbench.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "bench/kernels/device.h"
#include "common/ops/element_math.h"
#include "common/tensor/elements.h"
#include "server/backend/cpu/cpu_backend.h"

namespace gemmd::bench {
namespace {

void Check(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(std::string(status.message()));
}

// Never destroyed: CUDA may have shut down before static destructors run.
server::Gpu& TheGpu() {
  static server::Gpu* const gpu = [] {
    auto* opened = new server::Gpu;
    Check(server::OpenGpu(0, *opened));
    return opened;
  }();
  return *gpu;
}

server::CudaLane& TheLane() {
  static server::CudaLane* const lane = [] {
    auto created = server::CudaLane::Create(TheGpu(), /*urgent=*/false);
    Check(created.status());
    return created->release();
  }();
  return *lane;
}

double ToleranceOf(const server::Product& product) {
  const DataType result = product.results.d.type;
  if (IsInteger(result)) return 0;
  // A quantized value may or may not be rounded to F32 before it is used.
  if (result == DataType::kF64)
    return product.a.quantized() || product.b.quantized() ? 0x1p-20 : 0x1p-44;
  if (result == DataType::kBF16 || IsFp8(product.a.elements.type)) return 0x1p-7;
  return result == DataType::kF16 ? 0x1p-10 : 0x1p-15;
}

class OwnedMemory final : public server::Memory {
 public:
  OwnedMemory(DeviceMemory memory, int64_t bytes)
      : Memory(memory.get(), bytes, /*on_host=*/false), memory_(std::move(memory)) {}

 private:
  DeviceMemory memory_;
};

}  // namespace

Workbench::Workbench() : lane_(TheLane()) {}

View Workbench::Allocate(const Layout& layout) {
  const int64_t bytes = layout.SpanBytes();
  slots_.push_back({.bytes = bytes, .buffer = static_cast<int>(bindings_.buffers.size())});
  bindings_.buffers.push_back(std::make_shared<OwnedMemory>(AllocateDevice(bytes), bytes));
  return {layout, static_cast<int>(slots_.size()) - 1};
}

View Workbench::Temporary(const Layout& layout) {
  slots_.push_back({.bytes = layout.SpanBytes()});
  return {layout, static_cast<int>(slots_.size()) - 1};
}

View Workbench::Integers(const std::vector<int64_t>& values) {
  const View view = Allocate(Layout::RowMajor(DataType::kI64, std::ssize(values), 1));
  bench::Check(cudaMemcpyAsync(TensorOf(view).data, values.data(), view.SpanBytes(),
                               cudaMemcpyHostToDevice, stream()),
               "uploading");
  return view;
}

Tensor Workbench::TensorOf(const View& view) const {
  return {view, view ? bindings_.buffers[slots_[view.slot].buffer]->data() + view.offset : nullptr};
}

View Workbench::Random(const Layout& layout) {
  const View view = Allocate(layout);
  FillRandom(TensorOf(view), stream());
  return view;
}

std::vector<View> Workbench::Random(const Layout& layout, int count) {
  const int64_t bytes = RoundUp(layout.SpanBytes(), server::Arena::kAlignment);
  const View all = Random(Layout::RowMajor(layout.type, count, bytes * 8 / BitsOf(layout.type)));
  std::vector<View> views(count);
  for (int i = 0; i < count; ++i) views[i] = {layout, all.slot, i * bytes};
  return views;
}

void Workbench::Poison(const View& view) const {
  bench::Check(cudaMemsetAsync(TensorOf(view).data, 0xFF, view.SpanBytes(), stream()),
               "poisoning a result");
}

std::shared_ptr<const server::CudaExecutable> Workbench::Compile(
    std::vector<server::Op> ops) const {
  server::Dataflow flow = {slots_};
  for (server::Op& op : ops) flow.steps.push_back({std::move(op)});
  server::Gpu& gpu = TheGpu();
  auto executable = server::CudaExecutable::Compile(std::move(flow), gpu.traits, gpu.info.speeds,
                                                    gpu.library, server::NeverInterrupt);
  Check(executable.status());
  return *std::move(executable);
}

void Workbench::RunOnce(std::vector<server::Op> ops) {
  Check(lane_.Run(*Compile(std::move(ops)), bindings_, [](double) { return absl::OkStatus(); })
            .status());
}

Operand Workbench::Quantized(const View& values, Recipe recipe, bool columnwise, bool swizzled) {
  const std::vector<server::Op> ops = Quantizing(values, recipe, columnwise, swizzled);
  RunOnce(ops);
  return std::get<ops::Quantize<View>>(ops.back()).output;
}

std::vector<server::Op> Workbench::Quantizing(const View& values, Recipe recipe, bool columnwise,
                                              bool swizzled) {
  std::vector<server::Op> ops;
  Layout elements = values;
  elements.type = HasFp4Elements(recipe) ? DataType::kF4E2M1 : DataType::kF8E4M3;
  ops::Quantize<View> op = {.input = values,
                            .output = {Allocate(elements), recipe, columnwise, swizzled}};
  const View lines = columnwise ? Transposed(values) : values;
  const ScaleShape shape = ScaleShapeOf(recipe, lines.rows, lines.cols);
  Layout scales = swizzled ? ops::TiledLayout(recipe, lines.rows, lines.cols)
                           : ops::PaddedCompactLayout(recipe, false, shape);
  scales.batch = values.batch;
  op.output.scales = Allocate(scales);
  if (recipe == Recipe::kNvfp4)
    op.output.multiplier = Allocate(Layout::RowMajor(DataType::kF32, 1, 1, values.batch));
  if (recipe == Recipe::kPerTensor || recipe == Recipe::kNvfp4) {
    op.amax = Allocate(Layout::RowMajor(DataType::kF32, 1, 1, values.batch));
    ops.emplace_back(ops::Amax<View>{Recipe::kPerTensor, values, op.amax});
  }
  ops.emplace_back(op);
  return ops;
}

int Workbench::Plan(std::vector<server::Op> ops) {
  Planned& plan = *plans_.emplace_back(std::make_unique<Planned>());
  plan.executable = Compile(std::move(ops));
  plan.bindings = bindings_;
  plan.memory = AllocateDevice(plan.executable->scratch_bytes() + 1);
  Check(lane_.Upload(*plan.executable, plan.placement()));
  return static_cast<int>(plans_.size()) - 1;
}

void Workbench::Enqueue(int index) {
  Check(lane_.Enqueue(*plans_[index]->executable, plans_[index]->placement()));
}

std::string Workbench::Kernels(int plan) const { return plans_[plan]->executable->kernel_names(); }

std::vector<double> Workbench::Values(const Operand& operand) {
  const View& elements = operand.elements;
  const View copy =
      Allocate(Layout::RowMajor(DataType::kF64, elements.rows, elements.cols, elements.batch));
  RunOnce({ops::Convert<View>{operand, copy}});
  std::vector<double> values = Download<double>(TensorOf(copy).data, copy.elements());
  slots_.pop_back();
  bindings_.buffers.pop_back();
  return values;
}

double Workbench::CheckProduct(const server::Product& batch, Activation activation) {
  // The last member's last rows and columns, from a block boundary on.
  const auto product =
      batch.Map([&](const View& view, ops::Access) { return Member(view, batch.batch() - 1); });
  auto tail = [](int64_t extent) {
    return server::Range{(extent - 1) / kTileLines * kTileLines, (extent - 1) % kTileLines + 1};
  };
  const server::Range rows = tail(product.m());
  const server::Range cols = tail(product.n());
  const int64_t k = product.k();
  const std::vector<double> a = Values(Slice(product.a, rows, {0, k}));
  const std::vector<double> b = Values(Transposed(Slice(product.b, {0, k}, cols)));
  const std::vector<double> d = Values({Slice(product.results.d, rows, cols)});
  const int64_t count = rows.count * cols.count;
  const std::vector<double> bias = product.results.bias
                                       ? Values({Slice(product.results.bias, rows, cols)})
                                       : std::vector<double>(count);
  const double tolerance = ToleranceOf(product);
  double squared_errors = 0;
  double squared_sums = 0;
  for (int64_t index = count - 1; index >= 0; index -= 1 + count / 997) {
    double sum = 0;
    double squares = 0;
    for (int64_t p = 0; p < k; ++p) {
      const double term = a[index / cols.count * k + p] * b[index % cols.count * k + p];
      sum += term;
      squares += term * term;
    }
    sum = Activate(activation, sum + bias[index]);
    if (!(std::fabs(d[index] - sum) <= tolerance * (std::fabs(sum) + std::sqrt(squares)))) {
      throw std::runtime_error(absl::StrCat("a product is wrong: ", d[index], " for ", sum));
    }
    squared_errors += (d[index] - sum) * (d[index] - sum);
    squared_sums += sum * sum;
  }
  return std::sqrt(squared_errors / squared_sums);
}

std::future<void> Workbench::CheckAgainstCpu(const std::vector<server::Op>& ops) {
  std::unique_ptr<server::Backend> cpu = server::NewCpuBackend();
  server::Bindings copies;
  for (const auto& buffer : bindings_.buffers) {
    auto copy = cpu->Allocate(buffer->bytes());
    Check(copy.status());
    bench::Check(cudaMemcpy((*copy)->data(), buffer->data(), buffer->bytes(), cudaMemcpyDefault),
                 "downloading");
    copies.buffers.push_back(*std::move(copy));
  }
  server::Dataflow flow = {slots_};
  for (const server::Op& op : ops) flow.steps.push_back({op});

  return std::async(
      std::launch::async, [cpu = std::move(cpu), copies = std::move(copies), flow]() mutable {
        // Calls `f(value, tolerance)` for some elements of each result.
        auto sample = [&](auto f) {
          ForEachView(flow.steps.back().op, [&](const View& view, ops::Access access) {
            if (!ops::Writes(access)) return;
            // Codes and indices are exact. One sum may round the other way, and change a 16-bit
            // result.
            const double tolerance = !IsWideFloat(view.type)       ? 0
                                     : view.type == DataType::kF32 ? 1e-4
                                                                   : 0x1p-7;
            const Tensor tensor = {
                view, copies.buffers[flow.slots[view.slot].buffer]->data() + view.offset};
            for (int64_t n = 0; n < view.elements(); n += 1 + view.elements() / 99991)
              f(Load<ComplexOf<double>>(tensor, 0, n / view.cols, n % view.cols).re, tolerance);
          });
        };
        std::vector<double> got;
        sample([&](double x, double) { got.push_back(x); });
        Check(server::RunOnce(*cpu, *cpu->NewLane(/*urgent=*/false).value(), flow, copies));
        sample([next = got.begin()](double y, double tolerance) mutable {
          const double x = *next++;
          const bool close = std::fabs(x - y) <= tolerance * (std::fabs(y) + 1e-2);
          if (!close && x != y && !(std::isnan(x) && std::isnan(y)))
            throw std::runtime_error(absl::StrCat("a result is wrong: ", x, " for ", y));
        });
      });
}

}  // namespace gemmd::bench
