#include "server/program/cost.h"

#include <algorithm>

namespace gemmd::server {
namespace {

double RateOf(const Gemm& gemm, const Speeds& speeds) {
  const Product& product = gemm.products.front();
  const DataType accumulator = gemm.arithmetic.accumulator;
  const int bits = std::max(BitsOf(product.a.elements.type), BitsOf(product.b.elements.type));
  if (IsInteger(accumulator)) return bits == 8 ? speeds.narrow_flops : speeds.integer_flops;
  if (accumulator == DataType::kF64 || accumulator == DataType::kC128) return speeds.f64_flops;
  return bits <= 16 ? speeds.narrow_flops : speeds.f32_flops;
}

}  // namespace

double FlopsOf(const Gemm& gemm) {
  double multiply_adds = 0;
  for (const Product& product : gemm.products) multiply_adds += product.work() * product.batch();
  return multiply_adds * (IsComplex(gemm.arithmetic.accumulator) ? 8 : 2);
}

Cost CostOf(const Program& program, const Speeds& speeds) {
  Cost cost;
  for (const Slot& slot : program.slots) {
    if (slot.upload) cost.upload_bytes += slot.bytes;
    if (slot.reply) cost.reply_bytes += slot.bytes;
  }
  cost.own_seconds = static_cast<double>(cost.upload_bytes + cost.reply_bytes) / speeds.link_bytes;
  for (const Step& step : program.steps) {
    const auto* gemm = std::get_if<Gemm>(&step.op);
    if (gemm != nullptr) cost.own_seconds += FlopsOf(*gemm) / RateOf(*gemm, speeds);
    ForEachView(step.op, [&](const View& view, Access access) {
      const Memory* memory = program.slots[view.slot].memory.get();
      const bool far = memory && memory->on_host();
      // What is broadcast costs a product nothing beyond its FLOPs. Other ops visit every repeat.
      const int64_t visited = BytesOf(view.type, view.elements());
      const double bytes = gemm != nullptr ? std::min(visited, view.SpanBytes()) : visited;
      const bool shareable = memory && !ops::Writes(access);
      (shareable ? cost.seconds : cost.own_seconds) +=
          bytes / (far ? speeds.link_bytes : speeds.memory_bytes);
    });
  }
  cost.seconds += cost.own_seconds;
  return cost;
}

}  // namespace gemmd::server
