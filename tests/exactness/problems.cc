#include "tests/exactness/problems.h"

#include <algorithm>
#include <cmath>

#include <absl/strings/str_cat.h>

#include "server/program/type_rules.h"
#include "tests/exactness/memory_map.h"

namespace gemmd::test {
namespace {

using enum DataType;
using server::Operand;
using server::Product;
using server::View;

constexpr int64_t kLongestSide = 8192;
constexpr int64_t kLongestSum = 1 << 20;
// Multiply-adds in one problem: with tensor cores, and without.
constexpr double kMostFastWork = 0x1p31;
constexpr double kMostSlowWork = 0x1p28;

struct Format {
  DataType type;
  Recipe recipe = Recipe::kNone;
};

struct Size {
  int64_t m, n, k, batch;
};

class Drawer {
 public:
  explicit Drawer(std::mt19937_64& rng) : rng_(rng) {}

  Problem Draw() && {
    for (int i = 0; i <= kResults; ++i) {
      problem_.flow.Add({}, {.bytes = i == kResults ? kResultBytes : kPoolBytes, .buffer = i});
    }
    problem_.flow.reproducible = true;  // The sweep chooses the algorithms, not the tuner.
    DrawTypes();
    const int64_t form = Below(100);
    if (form < 8) {
      DrawGrouped();
      return std::move(problem_);
    }
    if (Percent(45)) DrawEpilogue();
    if (form < 25) {
      DrawList(/*equal=*/form < 18);
    } else if (form < 35) {
      const int64_t side = Spread(8, 128);
      auto near = [&] { return Spread(side / 4, side); };
      Add(Fitted({near(), near(), near(), Spread(128, 1000)}, 1));
    } else {
      Add(DrawSize(form < 52 ? Spread(2, 2000) : 1, 1));
    }
    Finish();
    return std::move(problem_);
  }

 private:
  int64_t Below(int64_t limit) { return static_cast<int64_t>(rng_() % limit); }
  bool Percent(int chance) { return Below(100) < chance; }
  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Below(std::ssize(choices))];
  }
  // Evenly over the orders of magnitude.
  int64_t Spread(int64_t least, int64_t most) {
    std::uniform_real_distribution<double> exponent(std::log(least), std::log(most + 1));
    return std::clamp<int64_t>(static_cast<int64_t>(std::exp(exponent(rng_))), least, most);
  }

  DataType AnyType() { return kNumberTypes[Below(std::ssize(kNumberTypes))].type; }
  DataType Fp8() { return Percent(75) ? kF8E4M3 : kF8E5M2; }
  Recipe FloatScales() {
    using enum Recipe;
    return OneOf({kNone, kPerTensor, kPerLine, kBlock1d, kBlock2d});
  }
  Format Quantized() {
    using enum Recipe;
    const Recipe recipe = OneOf({kPerTensor, kPerLine, kBlock1d, kBlock2d, kMxfp8, kMxfp4, kNvfp4});
    if (HasFp4Elements(recipe)) return {kF4E2M1, recipe};
    return {recipe != kMxfp8 && Percent(20) ? kI8 : Fp8(), recipe};
  }

  void DrawTypes() {
    const int64_t kind = Below(100);
    if (kind < 42) {
      a_ = b_ = {OneOf({kF16, kF16, kBF16, kBF16, kBF16, kF32, kF32, kF64})};
    } else if (kind < 62) {
      a_ = {Fp8(), FloatScales()};
      b_ = {Fp8(), Percent(60) ? a_.recipe : FloatScales()};
    } else if (kind < 74) {
      a_ = {OneOf({kF16, kBF16})};
      b_ = Quantized();
    } else if (kind < 80) {
      a_ = b_ = {kI8, Percent(60) ? Recipe::kNone : FloatScales()};
    } else if (kind < 84) {
      a_ = b_ = {OneOf({kC64, kC128})};
    } else {
      for (Format* format : {&a_, &b_}) *format = Percent(50) ? Quantized() : Format{AnyType()};
    }
    if (Percent(15)) std::swap(a_, b_);
    const DataType a = server::ValueType({{{a_.type}}, a_.recipe});
    const DataType b = server::ValueType({{{b_.type}}, b_.recipe});
    do {
      d_ = Percent(50)   ? server::ProductType(a, b)
           : Percent(70) ? OneOf({kF32, kF16, kBF16})
                         : AnyType();
      arithmetic().accumulator = ops::AccumulatorFor({a, b, d_});
    } while (!server::CanLeave(arithmetic().accumulator, d_));
    arithmetic().precision = OneOf({Precision::kFull, Precision::kTf32, Precision::kSplit});
    tidy_ = Percent(65);
  }

  ops::Arithmetic<View>& arithmetic() { return problem_.arithmetic; }

  ops::Coefficient<View> DrawCoefficient() {
    if (!IsInteger(d_) && Percent(15)) return {.matrix = From(kF32ScalePool, {kF32, 1, 1, 1})};
    return ops::Coefficient<View>::Of(OneOf({1, 1, 2, -1}));
  }

  void DrawEpilogue() {
    arithmetic().alpha = DrawCoefficient();
    if (Percent(50)) arithmetic().beta = DrawCoefficient();
    problem_.in_place = !arithmetic().beta.Is(0) && Percent(50);
    has_bias_ = Percent(50);
    bias_by_row_ = Percent(50);
    bias_type_ = IsWideFloat(d_) && Percent(25) ? kBF16 : d_;
    using enum Activation;
    const Activation activation = OneOf({kNone, kNone, kRelu, kRelu, kGeluTanh, kGeluErf, kSilu});
    const Domain domain = DomainOf(activation);
    if ((domain.integers || !IsInteger(d_)) && (domain.complex || !IsComplex(d_)))
      arithmetic().activation = activation;
    has_pre_activation_ = Percent(20);
  }

  // Of one of `parts` products, which share the room and the work.
  Size DrawSize(int64_t batch, int64_t parts) {
    return Fitted({Spread(1, kLongestSide), Spread(1, kLongestSide),
                   Percent(50) ? Spread(1, kLongestSide) : Spread(256, kLongestSum), batch},
                  parts);
  }

  Size Fitted(Size size, int64_t parts) {
    const bool paired = a_.type == kF4E2M1 || b_.type == kF4E2M1;
    const int64_t step = tidy_ ? OneOf({4, 8, 8, 16, 16, 32}) : paired ? 2 : 1;
    const bool fast = arithmetic().accumulator == kF32 || (a_.type == kI8 && b_.type == kI8);
    while (true) {
      const Size s = {size.m == 1 && !paired ? 1 : RoundUp(size.m, step), RoundUp(size.n, step),
                      RoundUp(size.k, step), size.batch};
      auto fits = [&](DataType type, int64_t rows, int64_t cols, int64_t elements, int64_t bytes) {
        const int64_t padded = s.batch * parts * (rows + 16) * (cols + 16);
        return s.batch * parts * rows * RoundUp(cols, 16) <= elements &&
               BytesOf(type, padded) <= bytes;
      };
      // The general kernel walks k in one block for each tile.
      if (static_cast<double>(s.batch) * parts * s.m * s.n * s.k <=
              (fast ? kMostFastWork : kMostSlowWork) &&
          (!IsInteger(d_) || s.k <= kLongestSum / 4) &&
          fits(a_.type, s.m, s.k, kMostOperandElements, kPoolBytes * 7 / 8) &&
          fits(b_.type, s.n, s.k, kMostOperandElements, kPoolBytes * 7 / 8) &&
          fits(d_, s.m, s.n, kMostResultElements, kResultBytes / 3)) {
        return s;
      }
      int64_t& side =
          *OneOf({&size.m, &size.m, &size.n, &size.n, &size.batch, &size.batch, &size.k});
      side = std::max<int64_t>(side / 2, 1);
    }
  }

  Layout DrawLayout(DataType type, int64_t rows, int64_t cols, int64_t batch, bool by_rows) {
    const int64_t pad = Percent(75) ? 0 : tidy_ ? 16 : (type == kF4E2M1 ? 2 : 1) * (1 + Below(8));
    Layout layout = by_rows ? Layout::RowMajor(type, rows, cols + pad, batch)
                            : Layout::ColumnMajor(type, rows + pad, cols, batch);
    layout.rows = rows;
    layout.cols = cols;
    return layout;
  }

  int64_t Skew(DataType type) { return tidy_ || Percent(50) ? 0 : BytesOf(type, 1) * Below(8); }

  View From(int pool, const Layout& layout) {
    const int64_t places = (kPoolBytes - layout.SpanBytes()) / 256 - 1;
    return {layout, pool, 256 * Below(std::min<int64_t>(places, 4096)) + Skew(layout.type)};
  }

  View Result(const Layout& layout) {
    const View view = {layout, kResults, problem_.result_bytes + 256 + Skew(layout.type)};
    problem_.result_bytes = RoundUp(view.offset + layout.SpanBytes() + 256, 256);
    return view;
  }

  // As lines x k.
  Operand DrawOperand(Format format, int64_t lines, int64_t k, int64_t batch, bool may_share) {
    const int64_t members = may_share && Percent(20) ? 1 : batch;
    const bool along_k = Percent(BitsOf(format.type) <= 8 ? 80 : 50);
    Operand operand = {
        From(PoolOf(format.type), DrawLayout(format.type, lines, k, members, along_k)),
        format.recipe};
    if (operand.quantized()) {
      const Recipe recipe = format.recipe;
      operand.columnwise = Percent(12);
      operand.swizzled = HasByteScales(recipe) && Percent(40);
      const ScaleShape shape = ScaleShapeOf(recipe, operand.lines(), operand.depth());
      Layout scales = operand.swizzled ? ops::TiledLayout(recipe, operand.lines(), operand.depth())
                      : Percent(50)
                          ? ops::PaddedCompactLayout(recipe, operand.columnwise, shape)
                          : Layout::RowMajor(ScaleTypeOf(recipe), shape.lines, shape.blocks);
      // Padded scales of many small members can be far larger than the elements.
      if (scales.SpanBytes() * members < kPoolBytes / 2) scales.batch = members;
      operand.scales = From(ScalePoolOf(recipe), scales);
      if (recipe == Recipe::kNvfp4 || Percent(10))
        operand.multiplier = From(kF32ScalePool, Layout::RowMajor(kF32, 1, 1, members));
    }
    return server::BroadcastBatch(operand, batch);
  }

  void Add(const Size& s) {
    Product product = {DrawOperand(a_, s.m, s.k, s.batch, true),
                       Transposed(DrawOperand(b_, s.n, s.k, s.batch, true))};
    if (IsComplex(a_.type)) product.conjugate_a = Percent(30);
    if (IsComplex(b_.type)) product.conjugate_b = Percent(30);
    ops::Results<View>& results = product.results;
    const Layout layout = DrawLayout(d_, s.m, s.n, s.batch, Percent(60));
    results.d = Result(layout);
    if (has_pre_activation_) results.pre_activation = Result(layout);
    if (!arithmetic().beta.Is(0))
      results.c =
          From(PoolOf(d_), Percent(70) ? layout : DrawLayout(d_, s.m, s.n, s.batch, Percent(50)));
    if (has_bias_) {
      const Layout bias =
          Layout::RowMajor(bias_type_, bias_by_row_ ? s.m : 1, bias_by_row_ ? 1 : s.n);
      results.bias = server::Broadcast(From(PoolOf(bias_type_), bias), s.batch, s.m, s.n);
    }
    problem_.products.push_back(product);
  }

  void DrawList(bool equal) {
    const int64_t count = Spread(2, equal ? 24 : 8);
    Add(DrawSize(1, count));
    const Product first = problem_.products[0];
    for (int64_t i = 1; i < count; ++i) {
      if (!equal) {
        Add(DrawSize(1, count));
        continue;
      }
      problem_.products.push_back(first.Map([&](const View& view, ops::Access access) {
        return !view ? view : ops::Writes(access) ? Result(view) : From(view.slot, view);
      }));
    }
  }

  void Finish() {
    for (auto* coefficient : {&arithmetic().alpha, &arithmetic().beta}) {
      if (coefficient->matrix)
        coefficient->matrix =
            server::Broadcast(coefficient->matrix, problem_.products[0].batch(), 1, 1);
    }
    server::Gemm gemm = {arithmetic(), problem_.products};
    for (Product& product : gemm.products) {
      if (problem_.in_place) product.results.c = product.results.d;
    }
    problem_.flow.steps.push_back({std::move(gemm)});
  }

  void DrawGrouped() {
    arithmetic().precision = Precision::kFull;
    const Size s = DrawSize(Spread(1, 8), 1);
    const Product product = {DrawOperand(a_, s.m, s.k, 1, false),
                             Transposed(DrawOperand(b_, s.n, s.k, s.batch, false)),
                             {.d = Result(DrawLayout(d_, s.m, s.n, 1, Percent(85)))}};
    problem_.products.push_back(product);
    std::vector<int64_t>& offsets = problem_.offsets = {0};
    for (int64_t i = 0; i < s.batch; ++i) offsets.push_back(Below(s.m + 1));
    std::ranges::sort(offsets);
    if (Percent(80)) offsets.back() = s.m;

    const std::string bytes(reinterpret_cast<const char*>(offsets.data()), 8 * offsets.size());
    const View on_device = problem_.flow.Add(Layout::RowMajor(kI64, 1, s.batch + 1),
                                             {.bytes = std::ssize(bytes), .constant = bytes});
    problem_.flow.steps.push_back({server::GroupedGemm{
        {arithmetic().accumulator, product.a, on_device, {}, product.results.d},
        {{product.b}},
        Percent(50) ? offsets : std::vector<int64_t>()}});
  }

  std::mt19937_64& rng_;
  Problem problem_;
  Format a_ = {kF32};
  Format b_ = {kF32};
  DataType d_ = kF32;
  bool tidy_ = false;  // Aligned and in round sizes, as the fastest kernels need.
  bool has_bias_ = false;
  bool bias_by_row_ = false;
  DataType bias_type_ = kF32;
  bool has_pre_activation_ = false;
};

std::string Describe(const char* name, const View& v) {
  if (!v) return "";
  return absl::StrCat(" ", name, "=", NameOf(v.type), "[", v.batch, ",", v.rows, ",", v.cols, "]:(",
                      v.batch_stride, ",", v.row_stride, ",", v.col_stride, ")+", v.offset % 256);
}

std::string Describe(const char* name, const Operand& m) {
  return absl::StrCat(
      Describe(name, m.elements), m.quantized() ? absl::StrCat(" recipe ", m.recipe) : "",
      m.quantized() && m.columnwise ? " column-wise" : "", m.swizzled ? " swizzled" : "",
      Describe("scales", m.scales), m.multiplier ? " multiplier" : "");
}

}  // namespace

Problem DrawProblem(std::mt19937_64& rng) { return Drawer(rng).Draw(); }

std::string Describe(const Problem& problem) {
  const auto& [a, b, results, conjugate_a, conjugate_b] = problem.products[0];
  const auto& [accumulator, alpha, beta, activation, precision] = problem.arithmetic;
  return absl::StrCat(problem.offsets.empty() ? "" : "grouped, ", problem.products.size(), " of",
                      Describe("a", a), Describe("b", b), Describe("c", results.c),
                      problem.in_place ? " in place" : "", Describe("bias", results.bias),
                      Describe("d", results.d), Describe("pre_activation", results.pre_activation),
                      " alpha ", alpha.matrix ? "on the device" : absl::StrCat(alpha.real),
                      " beta ", beta.matrix ? "on the device" : absl::StrCat(beta.real),
                      " activation ", activation, " precision ", precision);
}

}  // namespace gemmd::test
