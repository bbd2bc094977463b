#include "server/program/cost.h"

#include <algorithm>

namespace gemmd::server {
namespace {

double RateOf(const GemmWork& work, const Speeds& speeds) {
  const DataType accumulator = work.accumulator;
  const int bits = std::max(BitsOf(work.a), BitsOf(work.b));
  if (IsInteger(accumulator)) return bits == 8 ? speeds.narrow_flops : speeds.integer_flops;
  if (accumulator == DataType::kF64 || accumulator == DataType::kC128) return speeds.f64_flops;
  return bits <= 16 ? speeds.narrow_flops : speeds.f32_flops;
}

// Leaves `cost.own_seconds` out of `cost.seconds`.
void AddStep(const Step& step, const Program& program, const Speeds& speeds, Cost& cost) {
  const std::optional<GemmWork> work = GemmWorkOf(step.op);
  if (work) cost.own_seconds += work->flops / RateOf(*work, speeds);
  ForEachView(step.op, [&](const View& view, Access access) {
    const Memory* memory = program.slots[view.slot].memory.get();
    const bool far = memory && memory->on_host();
    // What is broadcast costs a product nothing beyond its FLOPs. Other ops visit every repeat.
    const int64_t visited = BytesOf(view.type, view.elements());
    const double bytes = work ? std::min(visited, view.SpanBytes()) : visited;
    const bool shareable = memory && !ops::Writes(access);
    (shareable ? cost.seconds : cost.own_seconds) +=
        bytes / (far ? speeds.link_bytes : speeds.memory_bytes);
  });
}

}  // namespace

std::optional<GemmWork> GemmWorkOf(const Op& op) {
  auto of = [](const Operand& a, const Operand& b, DataType accumulator, double multiply_adds) {
    return GemmWork{a.elements.type, b.elements.type, accumulator,
                    multiply_adds * (IsComplex(accumulator) ? 8 : 2)};
  };
  if (const auto* gemm = std::get_if<Gemm>(&op)) {
    double multiply_adds = 0;
    for (const Product& product : gemm->products) multiply_adds += product.work() * product.batch();
    const Product& first = gemm->products.front();
    return of(first.a, first.b, gemm->arithmetic.accumulator, multiply_adds);
  }
  if (const auto* gemm = std::get_if<GroupedGemm>(&op)) {
    const auto& rows = gemm->rows;
    return of(rows.a, gemm->experts.front().b, rows.accumulator,
              static_cast<double>(rows.a.elements.elements()) * rows.d.cols);
  }
  return std::nullopt;
}

Cost CostOf(const Program& program, const Speeds& speeds) {
  Cost cost;
  for (const Slot& slot : program.slots) {
    if (slot.upload) cost.upload_bytes += slot.bytes;
    if (slot.reply) cost.reply_bytes += slot.bytes;
  }
  cost.own_seconds = static_cast<double>(cost.upload_bytes + cost.reply_bytes) / speeds.link_bytes;
  for (const Step& step : program.steps) AddStep(step, program, speeds, cost);
  cost.seconds += cost.own_seconds;
  return cost;
}

double SecondsOf(const Step& step, const Program& program, const Speeds& speeds) {
  Cost cost;
  AddStep(step, program, speeds, cost);
  return cost.seconds + cost.own_seconds;
}

}  // namespace gemmd::server
