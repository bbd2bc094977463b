// ElementwiseOp, and BOOL.
#include "tests/reference/functions.h"

#include <cfloat>
#include <cmath>

#include "tests/support/any_op.h"

namespace gemmd::test {
namespace {

using enum v1::Function;

constexpr Type kReals[] = {kF64, kF32, kF16, kBf16, kI8, kI16, kI32, kI64, kU8, kBool};

std::vector<v1::Function> AllButWhere() {
  std::vector<v1::Function> functions;
  for (int number = 1; number <= v1::Function_MAX; ++number) {
    if (number != FUNCTION_WHERE) functions.push_back(static_cast<v1::Function>(number));
  }
  return functions;
}

// A row of the numbers on which functions of this type turn.
Dense Awkward(Type type) {
  if (type == kBool) return {kBool, {1, 2}, {0, 1}};
  const Real most = Largest(type);
  std::vector<Real> numbers = {0,  1,  -1, 2,    -2,       3,     -3,       7,
                               -7, 31, 64, most, most - 1, -most, -most - 1};
  if (!IsInteger(type)) {
    numbers.insert(
        numbers.end(),
        {-0.0L, kInf, -kInf,    kNan,      0.1,       -0.3,           0.5,         -0.5, 1.5,
         2.5,   -2.5, 0x1p-20L, -0x1p-20L, 0x1p-130L, 0.5 - 0x1p-25L, 0x1p23L + 1, 20,   -20,
         89,    -89,  -104,     710,       -746});
  }
  return Rounded(type, {1, std::ssize(numbers)}, [&](At at) { return numbers[at.j]; });
}

class ElementwiseTest : public OpTest {
 protected:
  static v1::Op Op(v1::Function function, const v1::Matrix& x, const v1::Matrix& y) {
    v1::Op op = MakeOp(absl::StrCat("elementwise {function: ", function, "}"), {{"x", x}});
    if (IsBinary(function)) *op.mutable_elementwise()->mutable_y() = y;
    return op;
  }

  void CheckFunction(v1::Function function, const Dense& x, const Dense& y, Type type,
                     Storage storage = {}) {
    Expect(Op(function, Send(x, storage), Send(y)), Elementwise(function, x, y, type), storage);
  }
};
GEMMD_SERVER_SUITE(ElementwiseTest);

TEST_P(ElementwiseTest, AppliesEveryFunction) {
  for (const Types types : {Types{kF64, kF64, kF64},
                            {kF32, kF32, kF32},
                            {kF16, kF16, kF16},
                            {kBf16, kBf16, kBf16},
                            {kF16, kF32, kBf16},
                            {kE4m3, kE5m2, kF32},
                            {kI32, kI32, kF64},
                            {kI8, kF32, kF32},
                            {kBool, kF16, kF16},
                            {kI8, kI8, kI8},
                            {kU8, kI8, kI16},
                            {kI32, kI16, kI32},
                            {kI64, kI64, kI64},
                            {kBool, kI32, kI32},
                            {kBool, kBool, kBool},
                            {kC64, kC64, kC64},
                            {kC128, kF32, kC128}}) {
    for (const v1::Function function : AllButWhere()) {
      const Type type = IsPredicate(function) && !IsComplex(types.d) ? kBool : types.d;
      if (!Keeps(function, type)) continue;
      for (const Shape shape : {Shape{7, 13, 2}, Shape{4, 256}}) {
        Dense x = Draw(types.a, shape);
        Dense y = Draw(types.b, shape);
        if (Bits(types.a) > 8 && !IsInteger(types.a) && !IsComplex(types.a)) {
          for (Number& element : x.elements) element *= 8;
          x.elements[1] = kNan;
          x.elements[2] = -1024;
          x.elements[3] = 1024;
          y.elements[4] = 0;
        }
        CheckFunction(function, x, y, type, shape.batch == 2 ? kOddlyStored : Storage{});
      }
    }
  }
}

TEST_P(ElementwiseTest, TakesEveryPairOfAwkwardNumbers) {
  for (const Type type : kReals) {
    const Dense y = Awkward(type);
    for (const v1::Function function : AllButWhere()) {
      // Their formulas have no value at minus infinity.
      if (function >= FUNCTION_GELU_TANH && function <= FUNCTION_SILU) continue;
      const bool whole = IsInteger(type) || type == kBool;
      Type result = IsPredicate(function) ? kBool : type;
      if (result == kBool && !Keeps(function, kBool)) result = kU8;
      if (whole && !Keeps(function, result)) result = kF64;
      if (!Keeps(function, result)) continue;
      const Dense x = Transposed(y);
      const v1::Op op = Op(function, Send(x), Send(y));
      const Expected want = Elementwise(function, x, y, result);
      ExpectByDefault(op, want);
      if (function >= FUNCTION_NEGATE && function <= FUNCTION_ROUND && function != FUNCTION_SIGN) {
        EXPECT_TRUE(Right(BitMismatch(Result(op), want.values))) << Brief(op);
      }
    }
  }
}

TEST_P(ElementwiseTest, ComparesInATypeThatHoldsBoth) {
  const auto near = [](Type type) {
    constexpr Real kNumbers[] = {-1,          255,     257,         2049, 0x1p24L, 0x1p24L + 1,
                                 0x1p31L - 1, 0x1p53L, 0x1p53L + 1, 0.1,  65536,   kNan};
    return Rounded(type, {1, std::ssize(kNumbers)}, [&](At at) { return kNumbers[at.j]; });
  };
  for (const auto& [left, right] : {std::pair(kU8, kI8),
                                    {kI32, kF32},
                                    {kI16, kF16},
                                    {kI16, kBf16},
                                    {kF16, kBf16},
                                    {kF32, kF64},
                                    {kI64, kI64},
                                    {kI64, kU8},
                                    {kBool, kI8},
                                    {kE4m3, kI32}}) {
    for (int function = FUNCTION_EQUAL; function <= FUNCTION_GREATER_EQUAL; ++function) {
      CheckFunction(static_cast<v1::Function>(function), Transposed(near(left)), near(right),
                    kBool);
    }
  }
}

TEST_P(ElementwiseTest, BroadcastsEveryExtent) {
  const auto random = [&](Type type, int ones) {
    return Draw(type, {(ones & 1) != 0 ? 1 : 5, (ones & 2) != 0 ? 1 : 8, (ones & 4) != 0 ? 1 : 3});
  };
  for (int x = 0; x < 8; ++x) {
    for (int y = 0; y < 8; ++y) {
      CheckFunction(FUNCTION_SUBTRACT, random(kF32, x), random(kF32, y), kF32);
      CheckFunction(FUNCTION_LESS, random(kF32, x), random(kF32, y), kBool);
    }
  }
}

TEST_P(ElementwiseTest, ChoosesByACondition) {
  for (const Types types : {Types{kF64, kF64, kF64},
                            {kF32, kF32, kF32},
                            {kBf16, kBf16, kBf16},
                            {kF16, kBf16, kF32},
                            {kI8, kU8, kI16},
                            {kI64, kI64, kI64},
                            {kBool, kBool, kBool},
                            {kC64, kF32, kC64},
                            {kC128, kC128, kC128}}) {
    for (int round = 0; round < 12; ++round) {
      const auto any_shape = [&] {
        const auto extent = [&](int64_t full) { return round > 0 && rng_() % 3 == 0 ? 1 : full; };
        return Shape{extent(5), extent(64), extent(3)};
      };
      const Dense condition = Draw(kBool, any_shape());
      Dense x = Draw(types.a, any_shape());
      Dense y = Draw(types.b, any_shape());
      // What is not chosen has no effect, as it would in a weighted sum.
      x.elements.front() = Round(types.a, kNan);
      y.elements.back() = Round(types.b, -kInf);
      const Shape shape = Broadcast(condition.shape, Broadcast(x.shape, y.shape));
      ExpectByDefault(MakeOp("elementwise {function: FUNCTION_WHERE}",
                             {{"condition", Send(condition, AnyStorage())},
                              {"x", Send(x, AnyStorage())},
                              {"y", Send(y, AnyStorage())}}),
                      {Exact(types.d, shape,
                             [&](At at) { return condition[at] != Number(0) ? x[at] : y[at]; })},
                      AnyStorage());
    }
  }
}

TEST_P(ElementwiseTest, WritesOverAnArgument) {
  for (const auto& [function, type] :
       {std::pair(FUNCTION_MULTIPLY, kBf16), {FUNCTION_POWER, kI32}, {FUNCTION_NOT, kBool}}) {
    const Dense x = Draw(type, {33, 65});
    const Destination both(server(), x, kResident);
    v1::Op op = Op(function, both.operand(), both.operand());
    OutputOf(op) = both.output();
    EXPECT_TRUE(
        Right(Mismatch(both.Fetch(ResultOf(server().Run(op))), Elementwise(function, x, x, type))));
  }
}

TEST_P(ElementwiseTest, ChoosesTheDefaultResultType) {
  const struct {
    v1::Function function;
    Types types;
  } cases[] = {{FUNCTION_ADD, {kF16, kBf16, kF32}},       {FUNCTION_ADD, {kF16, kNoType, kF16}},
               {FUNCTION_ADD, {kI8, kI16, kI16}},         {FUNCTION_DIVIDE, {kI16, kI16, kF64}},
               {FUNCTION_POWER, {kBf16, kNoType, kBf16}}, {FUNCTION_LESS, {kF16, kNoType, kBool}},
               {FUNCTION_MULTIPLY, {kBool, kF16, kF16}},  {FUNCTION_AND, {kBool, kI32, kI32}},
               {FUNCTION_MAXIMUM, {kBool, kU8, kU8}}};
  for (const auto& [function, types] : cases) {
    auto x = Parse<v1::Matrix>("rows: 1 cols: 1 values: 1");
    v1::Matrix y = x;
    x.set_type(types.a);
    y.set_type(types.b);
    EXPECT_EQ(Name(Result(Op(function, x, y)).type), Name(types.d)) << v1::Function_Name(function);
  }
}

class BoolTest : public OpTest {};
GEMMD_SERVER_SUITE(BoolTest);

TEST_P(BoolTest, ComesFromAndGoesToEveryPlace) {
  const Dense flags = Draw(kBool, {5, 7, 2});
  for (const Place from : {Place::kInline, Place::kNumbers, Place::kBuffer, Place::kDescribed}) {
    for (const Place to :
         {Place::kInline, Place::kNumbers, Place::kBuffer, Place::kDescribed, Place::kNewBuffer}) {
      ExpectByDefault(MakeOp("convert {}", {{"input", Send(flags, {from})}}), {flags},
                      {to, /*column_major=*/true});
    }
  }
  const Dense listed = Result(
      Parse<v1::Op>("convert {input {type: DATA_TYPE_BOOL rows: 1 cols: 3 integers: [1, 0, 1]}}"));
  EXPECT_TRUE(Right(Mismatch(listed, Dense{kBool, {1, 3}, {1, 0, 1}})));
}

TEST_P(BoolTest, IsAU8WhereANumberIsNeeded) {
  const Dense flags = Draw(kBool, {9, 40});
  Dense numbers = flags;
  numbers.type = kU8;
  for (const Type type : {kBool, kI8, kF16}) {
    Dense other = Draw(type, {40, 6}, Values::kSmallIntegers);
    const v1::Op op = MakeOp("gemm {}", {{"a", Send(flags)}, {"b", Send(other)}});
    if (type == kBool) other.type = kU8;
    Expect(op, Multiply({.a = numbers, .b = other, .result = type == kF16 ? kF32 : kI32}));
  }
}

TEST_P(BoolTest, StaysBoolInANamedResultAndInANewBuffer) {
  const auto results = server()
                           .Call(Parse<v1::ExecuteRequest>(R"(
      ops {convert {input {rows: 1 cols: 3 values: [0, 256, 0.5]}
                    output {type: DATA_TYPE_BOOL name: 'flags' new_buffer {}}}}
      ops {elementwise {function: FUNCTION_NOT x {value: 'flags'}}})"))
                           .results();
  EXPECT_TRUE(
      Right(Mismatch(Read(server(), ResultOf(results[1])), Dense{kBool, {1, 3}, {1, 0, 0}})));
  const v1::Op later = Parse<v1::Op>(absl::Substitute(
      R"(elementwise {function: FUNCTION_WHERE condition {buffer {id: '$0'}}
                      x {rows: 1 cols: 1 values: 5} y {rows: 1 cols: 1 values: 7}})",
      ResultOf(results[0]).buffer().id()));
  EXPECT_TRUE(Right(Mismatch(Result(later), Dense{kF64, {1, 3}, {7, 5, 5}})));
}

}  // namespace
}  // namespace gemmd::test
