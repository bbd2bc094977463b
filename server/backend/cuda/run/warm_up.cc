#include "server/backend/cuda/run/warm_up.h"

#include "server/base/errors.h"
#include "server/program/type_rules.h"

namespace gemmd::server {
namespace {

View Zeros(Dataflow& flow, const Layout& layout) {
  return flow.Add(layout, {.bytes = layout.SpanBytes(), .zeroed = true});
}

// Products with these numbers of rows against k-major weights, as one list.
void AddProducts(Dataflow& flow, DataType type, std::initializer_list<int64_t> heights,
                 int64_t side, Activation activation) {
  const DataType result = ProductType(type, type);
  Gemm gemm = {{.accumulator = ops::AccumulatorFor({type, result}), .activation = activation}};
  for (const int64_t m : heights) {
    gemm.products.push_back({{Zeros(flow, Layout::RowMajor(type, m, side))},
                             {Zeros(flow, Layout::ColumnMajor(type, side, side))},
                             {.d = Zeros(flow, Layout::RowMajor(result, m, side))}});
  }
  flow.steps.push_back({std::move(gemm)});
}

void AddQuantizing(Dataflow& flow) {
  constexpr int64_t kSide = 128;
  const View values = Zeros(flow, Layout::RowMajor(DataType::kBF16, kSide, kSide));
  const Layout scales = ops::TiledLayout(Recipe::kMxfp8, kSide, kSide);
  const Operand quantized = {Zeros(flow, Layout::RowMajor(DataType::kF8E4M3, kSide, kSide)),
                             Recipe::kMxfp8, false, false, Zeros(flow, scales)};
  flow.steps.push_back({ops::Quantize<View>{.input = values, .output = quantized}});
  flow.steps.push_back({ops::Convert<View>{quantized, values}});
  flow.steps.push_back(
      {MoveScales{ops::ScaleMove::kSwizzle, {{quantized.scales, Zeros(flow, scales)}}}});
}

}  // namespace

absl::Status WarmUp(Compiler& compiler, Lane& lane) {
  using enum DataType;
  Dataflow flow;
  for (const DataType type : {kBF16, kF16, kF32, kF64, kF8E4M3, kI8, kC64, kC128}) {
    for (const int64_t m : {1, 16, 1024}) AddProducts(flow, type, {m}, 1024, Activation::kNone);
    AddProducts(flow, type, {64}, 64, Activation::kNone);
    AddProducts(flow, type, {64, 64}, 64, Activation::kNone);
    AddProducts(flow, type, {8, 9}, 8, Activation::kNone);
  }
  AddProducts(flow, kBF16, {256}, 256, Activation::kSilu);
  AddQuantizing(flow);
  Bindings bindings;
  return RunOnce(compiler, lane, std::move(flow), bindings);
}

}  // namespace gemmd::server
