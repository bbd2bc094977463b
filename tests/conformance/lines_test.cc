// The ops on whole lines: ReduceOp and NormalizeOp.
#include "tests/reference/arrays.h"
#include "tests/support/any_op.h"

namespace gemmd::test {
namespace {

using enum v1::Reduction;
using enum v1::Normalization;

constexpr v1::Reduction kReductions[] = {
    REDUCTION_SUM,     REDUCTION_MEAN,    REDUCTION_PRODUCT,    REDUCTION_SUM_OF_SQUARES,
    REDUCTION_MAXIMUM, REDUCTION_MINIMUM, REDUCTION_ARGMAX,     REDUCTION_ARGMIN,
    REDUCTION_ANY,     REDUCTION_ALL,     REDUCTION_RUNNING_SUM};
static_assert(std::size(kReductions) == v1::Reduction_MAX);
constexpr v1::Normalization kNormalizations[] = {NORMALIZATION_SOFTMAX, NORMALIZATION_LOG_SOFTMAX,
                                                 NORMALIZATION_LAYER};
static_assert(std::size(kNormalizations) == v1::Normalization_MAX);

// A GPU splits a long line among blocks, and gives many short ones to each.
constexpr int64_t kLong = 100'003;

// `lines` lines along `axis`.
Shape Lines(Axis axis, int64_t lines, int64_t length, int64_t batch = 1) {
  return WithLength({lines, lines, batch}, axis, length);
}

// Lines of 4 along `axis`, one for each way of choosing from `numbers`.
Dense AllLinesOf(const std::vector<Real>& numbers, Type type, Axis axis) {
  const int64_t n = std::ssize(numbers);
  const Dense rows = Rounded(type, {n * n * n * n, 4}, [&](At at) {
    while (at.j-- > 0) at.i /= n;
    return numbers[at.i % n];
  });
  return axis == kColumns ? rows : Transposed(rows);
}

class ReduceTest : public OpTest {
 protected:
  static v1::Op Op(v1::Reduction reduction, const v1::Matrix& input, Axis axis) {
    return MakeOp(absl::Substitute("reduce {reduction: $0 axis: $1}", v1::Reduction_Name(reduction),
                                   v1::Axis_Name(axis)),
                  {{"input", input}});
  }

  // `sent` has the elements of `input`.
  void CheckReduce(v1::Reduction reduction, const Dense& input, const v1::Matrix& sent, Axis axis,
                   Storage storage = {}) {
    ExpectByDefault(Op(reduction, sent, axis),
                    Reduce(reduction, input, axis, DefaultType(reduction, input.type)), storage);
  }

  // Elements for which every one counts in the result.
  Dense DrawFor(v1::Reduction reduction, Type type, Shape shape, int64_t length) {
    if (reduction == REDUCTION_ANY || reduction == REDUCTION_ALL) {
      return Rounded(type, shape, [&](At) -> Real {
        return (Between(0, length, rng_) == 0) == (reduction == REDUCTION_ANY) ? 1 : 0;
      });
    }
    // The sum under a mean must not wrap.
    Dense input = Draw(type == kI64 && reduction == REDUCTION_MEAN ? kI32 : type, shape);
    input.type = type;
    if (reduction != REDUCTION_PRODUCT || type == kBool) return input;
    for (Number& x : input.elements) {
      x = IsInteger(type)
              ? Wrap(type, BitsOf(x) | 1)
              : Round(type, Number(rng_() % 2 == 0 ? 1 : -1) + x / std::sqrt(Real(4 * length)));
    }
    return input;
  }
};
GEMMD_SERVER_SUITE(ReduceTest);

TEST_P(ReduceTest, ReducesEveryTypeAlongBothAxesInAnyLayout) {
  for (const Type type :
       {kF64, kF32, kF16, kBf16, kE4m3, kE5m2, kI8, kI16, kI32, kI64, kU8, kBool, kC64, kC128}) {
    for (const v1::Reduction reduction : kReductions) {
      if (IsComplex(type) && reduction > REDUCTION_PRODUCT && reduction != REDUCTION_RUNNING_SUM)
        continue;
      for (const Axis axis : kAxes) {
        const int64_t length = Between(1, 70, rng_);
        const Dense input =
            DrawFor(reduction, type, Lines(axis, Between(1, 40, rng_), length, Between(1, 3, rng_)),
                    length);
        CheckReduce(reduction, input, Send(input, AnyStorage()), axis, AnyStorage());
      }
    }
  }
}

TEST_P(ReduceTest, TakesLinesOfEveryLength) {
  for (const int64_t length : {1, 2, 31, 32, 33, 128, 257, 1024, 2049, 8200}) {
    for (const v1::Reduction reduction : {REDUCTION_SUM, REDUCTION_ARGMAX, REDUCTION_RUNNING_SUM}) {
      for (const Axis axis : kAxes) {
        const Dense input = Draw(kBf16, Lines(axis, 3, length, 2));
        CheckReduce(reduction, input, Send(input), axis);
      }
    }
  }
}

TEST_P(ReduceTest, TakesAFewLongLinesAndManyShortOnes) {
  for (const auto& [lines, length] : {std::pair<int64_t, int64_t>(2, kLong), {kLong, 2}}) {
    for (const v1::Reduction reduction : kReductions) {
      if (lines == kLong && reduction != REDUCTION_MEAN && reduction != REDUCTION_ARGMIN &&
          reduction != REDUCTION_RUNNING_SUM)
        continue;
      // An I8 line has its extremes many times over, so that the first must be found.
      const Type type = reduction == REDUCTION_ARGMAX || reduction == REDUCTION_ARGMIN ? kI8
                        : reduction == REDUCTION_SUM_OF_SQUARES                        ? kI64
                                                                                       : kF32;
      const Dense rows = DrawFor(reduction, type, {lines, length}, length);
      const Expected want = Reduce(reduction, rows, kColumns, DefaultType(reduction, type));
      for (const bool strided : {false, true}) {
        ExpectByDefault(Op(reduction, Send(rows, {.column_major = strided}), kColumns), want,
                        {.column_major = strided});
      }
      if (reduction != REDUCTION_MEAN && reduction != REDUCTION_ARGMIN) continue;
      const Dense columns = Transposed(rows);
      CheckReduce(reduction, columns, Send(columns), kRows);
    }
  }
}

TEST_P(ReduceTest, FindsTheFirstNanOrExtremeFarAlongALine) {
  Dense input = Filled(kF32, {3, kLong}, -1);
  input[{0, 0, kLong - 1}] = 0;
  input[{0, 1, 70'000}] = input[{0, 1, 90'000}] = 5;
  input[{0, 2, 7}] = kInf;
  input[{0, 2, 60'000}] = input[{0, 2, 99'000}] = kNan;
  const v1::Matrix sent = Send(input, kResident);
  for (const v1::Reduction reduction :
       {REDUCTION_ARGMAX, REDUCTION_ARGMIN, REDUCTION_MAXIMUM, REDUCTION_ALL}) {
    CheckReduce(reduction, input, sent, kColumns);
  }
}

TEST_P(ReduceTest, TakesNanInfinitiesAndTheLimitsOfIntegers) {
  for (const Axis axis : kAxes) {
    const Dense floats =
        AllLinesOf({kNan, kInf, -kInf, 0, -0.0L, -2}, axis == kRows ? kF16 : kF64, axis);
    const Dense integers = AllLinesOf({-0x1p63L, 0x1p63L - 1, 0x1p63L - 2, 0, -1}, kI64, axis);
    for (const v1::Reduction reduction : kReductions) {
      CheckReduce(reduction, floats, Send(floats), axis);
      if (reduction != REDUCTION_MEAN) CheckReduce(reduction, integers, Send(integers), axis);
    }
  }
}

TEST_P(ReduceTest, AddsInF64WhateverTheResultsType) {
  const Dense cancelling = {kF32, {1, 4}, {0x1p30L, 1, 1, -0x1p30L}};
  const Dense large = Filled(kF16, {1, 300}, 60'000);
  const Dense bytes = Draw(kI8, {3, 50});
  for (const auto& [input, type] : {std::pair(&cancelling, kF32),
                                    {&cancelling, kBf16},
                                    {&large, kF16},
                                    {&large, kF64},
                                    {&bytes, kI8},
                                    {&bytes, kI32},
                                    {&bytes, kF32}}) {
    for (const v1::Reduction reduction : {REDUCTION_SUM, REDUCTION_MEAN, REDUCTION_SUM_OF_SQUARES,
                                          REDUCTION_MAXIMUM, REDUCTION_RUNNING_SUM}) {
      if (reduction == REDUCTION_MEAN && IsInteger(type)) continue;
      Expect(Op(reduction, Send(*input), kColumns), Reduce(reduction, *input, kColumns, type));
    }
  }
}

TEST_P(ReduceTest, TakesEmptyMatrices) {
  for (const v1::Reduction reduction : kReductions) {
    for (const Axis axis : kAxes) {
      for (const Shape shape : {Lines(axis, 3, 0, 2), Lines(axis, 0, 3), Lines(axis, 2, 3, 0)}) {
        const bool needs_one = reduction >= REDUCTION_MAXIMUM && reduction <= REDUCTION_ARGMIN;
        if (needs_one && shape.batch == 2) continue;
        const Dense input = Draw(axis == kRows ? kF32 : kI16, shape);
        CheckReduce(reduction, input, Send(input), axis);
      }
    }
  }
}

TEST_P(ReduceTest, TakesTheValuesOfAQuantizedMatrix) {
  for (const Recipe recipe : kRecipes) {
    for (const bool columnwise : {false, true}) {
      Operand input =
          RandomOperand(server(),
                        {.type = DefaultElementType(recipe),
                         .storage = {.column_major = columnwise},
                         .recipe = recipe,
                         .columnwise = columnwise,
                         .scales = CanSwizzle(recipe) && !columnwise ? ScaleForm::kSwizzled
                                                                     : ScaleForm::kUnpadded},
                        {130, 160}, Values::kSmallIntegers, rng_);
      input.values.type = kF32;
      CheckReduce(REDUCTION_SUM_OF_SQUARES, input.values, input.matrix, kColumns);
      CheckReduce(REDUCTION_ARGMAX, input.values, input.matrix, kRows);
    }
  }
  const Dense nibbles = Draw(kE2m1, {6, 10});
  for (const Axis axis : kAxes) CheckReduce(REDUCTION_SUM, nibbles, Send(nibbles), axis);
}

class NormalizeTest : public OpTest {
 protected:
  v1::Op Op(v1::Normalization normalization, const v1::Matrix& input, Axis axis,
            const LayerTerms& layer = {}) {
    v1::Op op = MakeOp(absl::Substitute("normalize {normalization: $0 axis: $1}",
                                        v1::Normalization_Name(normalization), v1::Axis_Name(axis)),
                       {{"input", input}});
    v1::NormalizeOp& normalize = *op.mutable_normalize();
    if (layer.weight) *normalize.mutable_weight() = Send(*layer.weight, AnyStorage());
    if (layer.bias) *normalize.mutable_bias() = Send(*layer.bias, AnyStorage());
    if (layer.epsilon != LayerTerms().epsilon)
      normalize.set_epsilon(static_cast<double>(layer.epsilon));
    return op;
  }

  void CheckNormalize(v1::Normalization normalization, const Dense& input, Axis axis,
                      Storage storage = {}) {
    ExpectByDefault(Op(normalization, Send(input, storage), axis),
                    Normalize(normalization, input, axis, input.type), storage);
  }

  Dense DrawAround(Real centre, Real spread, Type type, Shape shape) {
    const Dense unit = Draw(kF64, shape);
    return Rounded(type, shape, [&](At at) { return centre + spread * unit[at].real(); });
  }
};
GEMMD_SERVER_SUITE(NormalizeTest);

TEST_P(NormalizeTest, NormalizesEveryTypeAlongBothAxesInAnyLayout) {
  for (const auto& [from, to] : {std::pair(kF64, kF64),
                                 {kF32, kF32},
                                 {kF16, kF16},
                                 {kBf16, kBf16},
                                 {kBf16, kF32},
                                 {kF32, kF16},
                                 {kF32, kF64},
                                 {kF64, kBf16}}) {
    for (const v1::Normalization normalization : kNormalizations) {
      for (const Axis axis : kAxes) {
        const Dense input = DrawAround(
            0, 8, from, {Between(1, 40, rng_), Between(1, 70, rng_), Between(1, 3, rng_)});
        const v1::Op op = Op(normalization, Send(input, AnyStorage()), axis);
        const Expected want = Normalize(normalization, input, axis, to);
        Expect(op, want, AnyStorage());
        if (from == to) ExpectInPlace(op, input, want, axis == kRows ? kResident : kOddlyStored);
      }
    }
  }
}

TEST_P(NormalizeTest, TakesLinesOfEveryLength) {
  for (const int64_t length : {0, 1, 2, 31, 32, 33, 128, 257, 1024, 2049, 8200}) {
    for (const v1::Normalization normalization : kNormalizations) {
      for (const Axis axis : kAxes) {
        CheckNormalize(normalization,
                       DrawAround(1, 4, length % 2 == 0 ? kBf16 : kF32, Lines(axis, 3, length)),
                       axis);
      }
    }
  }
  for (const Shape none : {Shape{0, 5}, {2, 5, 0}})
    CheckNormalize(NORMALIZATION_LAYER, Draw(kF32, none), kColumns);
}

TEST_P(NormalizeTest, TakesAFewLongLinesAndManyShortOnes) {
  for (const Shape shape : {Shape{2, kLong}, {kLong, 2}}) {
    const Dense input = DrawAround(3, 5, kF32, shape);
    for (const Axis axis : kAxes) {
      CheckNormalize(axis == kRows ? NORMALIZATION_LOG_SOFTMAX : NORMALIZATION_SOFTMAX, input,
                     axis);
      CheckNormalize(NORMALIZATION_LAYER, input, axis);
    }
  }
}

TEST_P(NormalizeTest, SkipsALongRunOfMinusInfinity) {
  Dense input = Draw(kF32, {1, kLong});
  std::fill_n(input.elements.begin(), 70'000, -kInf);
  CheckNormalize(NORMALIZATION_SOFTMAX, input, kColumns);
}

TEST_P(NormalizeTest, LosesNothingFarFromZero) {
  for (const v1::Normalization normalization : kNormalizations) {
    for (const Axis axis : kAxes) {
      for (const Real centre : {-3000, 3000})
        CheckNormalize(normalization, DrawAround(centre, 1, kF32, {60, 60}), axis);
      CheckNormalize(normalization, DrawAround(0, 60'000, kF16, {9, 9}), axis);
    }
  }
}

TEST_P(NormalizeTest, TakesNanAndInfinities) {
  for (const v1::Normalization normalization : kNormalizations) {
    for (const Axis axis : kAxes) {
      CheckNormalize(normalization,
                     AllLinesOf({kNan, kInf, -kInf, 0, -2}, axis == kRows ? kF16 : kF32, axis),
                     axis);
    }
  }
}

TEST_P(NormalizeTest, BroadcastsTheWeightAndBiasOfALayer) {
  for (int ones = 0; ones < 8; ++ones) {
    for (const Axis axis : kAxes) {
      const Dense input = Draw(kF32, {6, 40, 3});
      const Shape shape = {(ones & 1) != 0 ? 1 : 6, (ones & 2) != 0 ? 1 : 40,
                           (ones & 4) != 0 ? 1 : 3};
      const Dense weight = Draw(kBf16, shape);
      for (const LayerTerms& layer : {LayerTerms{weight, Draw(kF32, {1, 40}), 0.25},
                                      {weight, std::nullopt, 0},
                                      {std::nullopt, Draw(kF16, shape)}}) {
        ExpectByDefault(Op(NORMALIZATION_LAYER, Send(input), axis, layer),
                        Normalize(NORMALIZATION_LAYER, input, axis, kF32, layer));
      }
    }
  }
}

}  // namespace
}  // namespace gemmd::test
