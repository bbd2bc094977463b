// kernel/passes: every op that is no product, on 64 to 256 MB, against a copy of as many bytes.
#include <array>
#include <deque>

#include <absl/strings/str_format.h>

#include "bench/kernels/cases.h"
#include "bench/kernels/device.h"
#include "bench/kernels/family.h"
#include "bench/kernels/workbench.h"

namespace gemmd::bench {
namespace {

using enum DataType;
using server::Op;

// One op on `x`. The bytes that it must move are those of its matrices, each counted once.
class Pass {
 public:
  explicit Pass(Draw& draw) : draw_(draw) {
    const DataType type = draw.OneOf({kBF16, kF16, kF32});
    const int64_t cols = draw.Side(128, 32768);
    const int64_t rows = CeilDiv(draw.Count(64 << 20, 256 << 20), BytesOf(type, cols));
    x_ = Matrix(type, rows, cols);
  }

  // The numbers from 0 stand for each kind in turn.
  Measured Measure(int number, std::deque<std::future<void>>& checks) {
    static constexpr std::array kKinds = {&Pass::Elementwise, &Pass::Quantize, &Pass::Reduce,
                                          &Pass::Normalize,   &Pass::Convert,  &Pass::RmsNorm,
                                          &Pass::Index,       &Pass::Permute};
    const std::string name = (this->*kKinds[number % kKinds.size()])(number / kKinds.size());
    const int plan = bench_.Plan(ops_);
    const Pair time =
        TimeAgainstCopy(bench_.stream(), bytes_, 1, [&](int) { bench_.Enqueue(plan); });
    checks.push_back(bench_.CheckAgainstCpu(ops_));
    return {absl::StrFormat("%s, %s %dx%d", name, NameOf(x_.type), x_.rows, x_.cols), time,
            bench_.Kernels(plan)};
  }

 private:
  View Counted(const View& view) {
    bytes_ += view.SpanBytes();
    return view;
  }
  View Matrix(DataType type, int64_t rows, int64_t cols) {
    return Counted(bench_.Random(Layout::RowMajor(type, rows, cols)));
  }
  View LikeX(DataType type) { return Matrix(type, x_.rows, x_.cols); }
  View Row() { return Broadcast(Matrix(x_.type, 1, x_.cols), 1, x_.rows, x_.cols); }

  std::string Elementwise(int) {
    Function function = Function::kAnd;
    while (InfoOf(function).bitwise)
      function = static_cast<Function>(draw_.Below(static_cast<int>(kLastFunction)) + 1);
    const FunctionInfo info = InfoOf(function);
    ops_.emplace_back(ops::Elementwise<View>{
        function, kF32, x_, info.arguments == 2 ? LikeX(x_.type) : View{},
        LikeX(info.predicate ? kU8 : x_.type), function == Function::kWhere ? LikeX(kU8) : View{}});
    return absl::StrCat("function ", static_cast<int>(function));
  }

  std::string Quantize(int turn) {
    const auto recipe = static_cast<Recipe>(turn % static_cast<int>(Recipe::kNvfp4) + 1);
    ops_ =
        bench_.Quantizing(x_, recipe, /*columnwise=*/false, HasByteScales(recipe) && draw_.Heads());
    const Operand& output = std::get<ops::Quantize<View>>(ops_.back()).output;
    Counted(output.elements);
    Counted(output.scales);
    return absl::StrCat("quantize to ", NameOf(x_.type, recipe));
  }

  std::string Reduce(int turn) {
    const bool down = draw_.Heads();
    const View input = down ? Transposed(x_) : x_;
    const std::string way = down ? " of columns" : " of rows";
    if (turn % 3 == 0) {
      const View output = LikeX(kF32);
      ops_.emplace_back(
          ops::RunningSum<View>{kF64, {input}, {}, down ? Transposed(output) : output});
      return "running sums" + way;
    }
    if (turn % 3 == 1) {
      ops_.emplace_back(ops::Reduce<View>{.input = {input}, .output = Matrix(kF32, input.rows, 1)});
      return "sums" + way;
    }
    ops_.emplace_back(ops::Reduce<View>{.reduction = Reduction::kMaximum,
                                        .input = {input},
                                        .indices = Matrix(kI64, input.rows, 1)});
    return "argmax" + way;
  }

  std::string Normalize(int turn) {
    ops::Normalize<View> op = {static_cast<Normalization>(turn % 3 + 1), kF32, 1e-5, x_};
    op.output = LikeX(x_.type);
    if (op.normalization == Normalization::kLayer) {
      op.weight = Row();
      op.bias = Row();
    }
    ops_.emplace_back(op);
    return std::array{"softmax", "log-softmax", "layer norm"}[turn % 3];
  }

  std::string Convert(int turn) {
    const DataType type = x_.type == kF32 ? kBF16 : kF32;
    if (turn % 3 == 0) {
      ops_.emplace_back(ops::Convert<View>{{x_}, LikeX(type)});
      return "convert";
    }
    if (turn % 3 == 1) {
      ops_.emplace_back(ops::Convert<View>{{x_}, Transposed(Matrix(x_.type, x_.cols, x_.rows))});
      return "transpose";
    }
    const Recipe recipe = draw_.OneOf({Recipe::kBlock2d, Recipe::kMxfp8, Recipe::kNvfp4});
    const Operand input = bench_.Quantized(x_, recipe, false, false);
    Counted(input.elements);
    Counted(input.scales);
    ops_.emplace_back(ops::Convert<View>{input, x_});
    return absl::StrCat("dequantize ", NameOf(x_.type, recipe));
  }

  std::string RmsNorm(int turn) {
    const bool adds = turn % 2 == 0;
    ops_.emplace_back(ops::AddRmsNorm<View>{1e-6F, x_, adds ? LikeX(x_.type) : View{}, Row(),
                                            LikeX(x_.type), adds ? LikeX(x_.type) : View{}});
    return adds ? "add and RMS norm" : "RMS norm";
  }

  // Each row once, in a random order.
  std::string Index(int turn) {
    const View indices =
        Broadcast(Counted(bench_.Integers(draw_.Permutation(x_.rows))), 1, x_.rows, x_.cols);
    const View output = LikeX(x_.type);
    if (turn % 2 == 0) {
      ops_.emplace_back(ops::Gather<View>{{x_}, indices, {}, output});
      return "gather";
    }
    ops_.emplace_back(ops::Scatter<View>{indices, x_, bench_.Integers({0}), {}, output});
    return "scatter";
  }

  // Sequences x tokens x heads x depth to sequences x heads x tokens x depth, in the words of 16
  // bytes that the decoder makes of such a view.
  std::string Permute(int) {
    const int64_t words = BytesOf(x_.type, draw_.OneOf({64, 128})) / 16;
    const int64_t heads = draw_.Count(8, 64);
    const int64_t tokens = draw_.Count(64, 2048);
    const int64_t sequences = std::max<int64_t>(x_.SpanBytes() / 16 / (tokens * heads * words), 1);
    const int64_t rows = sequences * heads * tokens;
    bytes_ = 0;
    const NestedLayout layout = {
        {3, {{{tokens, heads * words}, {heads, words}, {sequences, tokens * heads * words}}}},
        {1, {{{words, 1}}}}};
    ops_.emplace_back(ops::Rearrange<View>{layout, false, Matrix(kC128, rows, words),
                                           Matrix(kC128, 1, rows * words)});
    return "split heads";
  }

  Draw& draw_;
  Workbench bench_;
  int64_t bytes_ = 0;
  View x_;
  std::vector<Op> ops_;
};

}  // namespace

std::vector<Case> PassCases() {
  constexpr int kProblems = 56;  // Each kind seven times, which reaches every recipe.
  constexpr size_t kMostChecks = 12;
  return {FamilyCase(
      "kernel/passes", "GPU copy", 0.75,
      [checks = std::make_shared<std::deque<std::future<void>>>()](Draw& draw, int number) {
        const Measured measured = Pass(draw).Measure(number, *checks);
        for (; checks->size() > (number + 1 < kProblems ? kMostChecks : 0); checks->pop_front())
          checks->front().get();
        return measured;
      },
      kProblems)};
}

}  // namespace gemmd::bench
