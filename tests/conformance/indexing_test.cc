// The ops that move elements: GatherOp, ScatterOp and ConcatenateOp.
#include <cfloat>

#include "tests/reference/arrays.h"
#include "tests/support/any_op.h"

namespace gemmd::test {
namespace {

constexpr Type kIndexTypes[] = {kI8, kI16, kI32, kI64, kU8};
constexpr Type kElementTypes[] = {kF64, kF32, kF16,  kBf16, kE4m3, kI8,
                                  kI64, kU8,  kBool, kC64,  kC128};
constexpr int64_t kManyIndices = 100'003;

class IndexingTest : public OpTest {
 protected:
  static v1::Op GatherOp(const v1::Matrix& input, const v1::Matrix& indices, Axis axis,
                         bool wrap = false) {
    return MakeOp(
        absl::Substitute("gather {axis: $0 wrap_negative: $1}", v1::Axis_Name(axis), wrap),
        {{"input", input}, {"indices", indices}});
  }
  static v1::Op ScatterOp(const v1::Matrix& input, const v1::Matrix& indices,
                          const v1::Matrix& updates, Axis axis, bool wrap = false) {
    return MakeOp(
        absl::Substitute("scatter {axis: $0 wrap_negative: $1}", v1::Axis_Name(axis), wrap),
        {{"input", input}, {"indices", indices}, {"updates", updates}});
  }

  Dense Indices(Type type, Shape shape, int64_t length, bool wrap = false) {
    return Exact(type, shape,
                 [&](At) -> Real { return Between(wrap ? -length : 0, length - 1, rng_); });
  }

  // With some extents made 1.
  Shape Thinned(Shape shape) {
    for (int64_t* extent : {&shape.rows, &shape.cols, &shape.batch}) {
      if (rng_() % 3 == 0) *extent = 1;
    }
    return shape;
  }

  // Both ops, with `indices` for the lines of `input` along `axis`.
  void CheckBoth(const Dense& input, const Dense& indices, Axis axis) {
    const v1::Matrix sent = Send(input);
    const Dense picked = Gather(input, indices, axis);
    ExpectByDefault(GatherOp(sent, Send(indices), axis), {picked});
    const Dense updates = Draw(input.type, picked.shape);
    ExpectByDefault(ScatterOp(sent, Send(indices), Send(updates), axis),
                    {Scatter(input, indices, updates, axis)});
  }

  // A described buffer.
  v1::Matrix Quantizing(const Dense& input, const v1::Quantization& how, Type type) {
    v1::Op op = MakeOp("quantize {output {new_buffer {}}}", {{"input", Send(input)}});
    *op.mutable_quantize()->mutable_quantization() = how;
    OutputOf(op).set_type(type);
    return ResultOf(server().Run(op));
  }

  // Runs `op` between two that write a witness, and expects it alone to fail.
  void ExpectIndexFailure(const v1::Op& op) {
    const std::string witness = server().Upload("??");
    auto request = Parse<v1::ExecuteRequest>(absl::Substitute(
        R"(ops {convert {input {$0 data: 'a'} output {buffer {id: '$1'}}}} ops {}
           ops {convert {input {$0 data: 'b'} output {buffer {id: '$1' offset: 1}}}})",
        "type: DATA_TYPE_U8 rows: 1 cols: 1", witness));
    *request.mutable_ops(1) = op;
    EXPECT_TRUE(Refused(server().Try(request), v1::ERROR_REASON_DEVICE_CHECK)) << Brief(op);
    EXPECT_EQ(server().Download(witness), "ab");
  }
};
GEMMD_SERVER_SUITE(IndexingTest);

TEST_P(IndexingTest, GathersEveryTypeInAnyLayout) {
  for (const Type type : kElementTypes) {
    for (const Type index_type : kIndexTypes) {
      for (const Axis axis : kAxes) {
        Shape shape = {Between(1, 20, rng_), Between(1, 40, rng_), Between(1, 3, rng_)};
        const Shape picks = WithLength(Thinned(shape), axis, Between(1, 30, rng_));
        if (rng_() % 3 == 0) shape.batch = 1;
        const bool wrap = index_type != kU8 && rng_() % 2 == 0;
        const Dense input = Draw(type, shape);
        const Dense indices = Indices(index_type, picks, Along(axis, shape), wrap);
        ExpectByDefault(
            GatherOp(Send(input, AnyStorage()), Send(indices, AnyStorage()), axis, wrap),
            {Gather(input, indices, axis)}, AnyStorage());
      }
    }
  }
}

TEST_P(IndexingTest, ScattersEveryTypeInAnyLayoutAndTheLastOfEqualIndicesWins) {
  for (const Type type : kElementTypes) {
    for (const Type index_type : kIndexTypes) {
      for (const Axis axis : kAxes) {
        Shape shape = {Between(1, 20, rng_), Between(1, 40, rng_), Between(1, 3, rng_)};
        const int64_t picks = Between(1, 30, rng_);
        const bool wrap = index_type != kU8 && rng_() % 2 == 0;
        const Dense input = Draw(type, shape);
        const Dense indices =
            Indices(index_type, WithLength(Thinned(shape), axis, picks), Along(axis, shape), wrap);
        const Dense updates = Draw(type, Thinned(WithLength(shape, axis, picks)));
        const v1::Op op = ScatterOp(Send(input, AnyStorage()), Send(indices, AnyStorage()),
                                    Send(updates, AnyStorage()), axis, wrap);
        const Expected want = {Scatter(input, indices, updates, axis)};
        ExpectByDefault(op, want, AnyStorage());
        ExpectInPlace(op, input, want, rng_() % 2 == 0 ? kResident : kOddlyStored);
      }
    }
  }
}

TEST_P(IndexingTest, MovesEveryCodeBitForBit) {
  const Dense codes = Exact(kI16, {256, 256}, [](At at) { return Wrap(kI16, at.i * 256 + at.j); });
  const Dense reversed = Exact(kI32, {256, 1}, [](At at) { return 255 - at.i; });
  const std::string want = Pack(Gather(codes, reversed, kRows));
  v1::Matrix halves = Send(codes);
  halves.set_type(kF16);
  for (const v1::Op& op : {GatherOp(halves, Send(reversed), kRows),
                           ScatterOp(halves, Send(reversed), halves, kRows)}) {
    EXPECT_TRUE(Right(ByteMismatch(std::string(ResultOf(server().Run(op)).data()), want)));
  }
}

TEST_P(IndexingTest, TakesLongThinAndEmptyMatrices) {
  for (const Axis axis : kAxes) {
    const auto shape = [&](int64_t along, int64_t across) {
      return WithLength({across, across}, axis, along);
    };
    CheckBoth(Draw(kF32, shape(3, 2)), Indices(kI32, shape(kManyIndices, 1), 3), axis);
    CheckBoth(Draw(kI8, shape(kManyIndices, 1)),
              Indices(kI64, shape(kManyIndices, 1), kManyIndices), axis);
    CheckBoth(Draw(kI16, shape(2, kManyIndices)),
              Indices(kU8, shape(1, axis == kRows ? 1 : kManyIndices), 2), axis);
    CheckBoth(Draw(kBf16, shape(40, 256)), Indices(kI64, shape(70, 1), 40), axis);
    CheckBoth(Draw(kF32, shape(3, 2)), Indices(kI32, shape(0, 1), 3), axis);
    CheckBoth(Draw(kF32, shape(0, 2)), Indices(kI32, shape(0, 2), 1), axis);
    CheckBoth(Draw(kF32, shape(3, 0)), Indices(kI32, shape(2, 1), 3), axis);
    CheckBoth(Draw(kF32, {3, 3, 0}), Indices(kI32, shape(2, 1), 3), axis);
  }
}

TEST_P(IndexingTest, AnIndexOutOfRangeFailsTheCallAndNothingIsWritten) {
  const struct {
    Type type;
    Real index;
    bool wrap;
  } cases[] = {{kI32, 5, false},          {kI32, 5, true},        {kI8, -1, false},
               {kI16, -6, true},          {kU8, 255, true},       {kI64, 0x1p32L, false},
               {kI64, 0x1p63L - 1, true}, {kI64, -0x1p63L, true}, {kI32, -0x1p31L, true}};
  for (const auto& [type, index, wrap] : cases) {
    for (const Axis axis : kAxes) {
      const Dense input = Draw(kF32, {5, 5, 2});
      Dense indices = Indices(type, WithLength({1, 1, 2}, axis, rng_() % 2 == 0 ? 3 : 3000), 5);
      const Dense picked = Gather(input, indices, axis);
      indices.elements[rng_() % 2 == 0 ? 0 : indices.elements.size() - 1] = index;
      const Destination gathered(server(), kF32, picked.shape, kResident);
      const Destination scattered(server(), input, kResident);
      v1::Op gather = GatherOp(Send(input), Send(indices, AnyStorage()), axis, wrap);
      v1::Op scatter = ScatterOp(scattered.operand(), Send(indices, AnyStorage()),
                                 Send(Draw(kF32, {})), axis, wrap);
      for (const auto& [op, destination] :
           {std::pair(&gather, &gathered), {&scatter, &scattered}}) {
        OutputOf(*op) = destination->output();
        const std::string before = server().Download(destination->output().buffer().id());
        ExpectIndexFailure(*op);
        EXPECT_TRUE(
            Right(ByteMismatch(server().Download(destination->output().buffer().id()), before)));
      }
    }
  }
  ExpectIndexFailure(GatherOp(Send(Draw(kF32, {0, 4})), Send(Filled(kI32, {}, 0)), kRows));
}

TEST_P(IndexingTest, AProgramThatFailedOnAnIndexRunsWithOthers) {
  const Dense input = Draw(kF32, {4, 6});
  for (int round = 0; round < 24; ++round) {
    const Dense indices = Filled(kI64, {2, 1}, round % 6);
    const v1::Op op = GatherOp(Send(input), Send(indices), kRows);
    round % 6 < 4 ? Expect(op, {Gather(input, indices, kRows)}) : ExpectIndexFailure(op);
  }
}

TEST_P(IndexingTest, GathersTheValuesOfAQuantizedMatrix) {
  for (const Recipe recipe : kRecipes) {
    for (const bool columnwise : {false, true}) {
      Operand input = RandomOperand(
          server(),
          {.type = DefaultElementType(recipe),
           .storage = {Place::kBuffer, columnwise},
           .recipe = recipe,
           .columnwise = columnwise,
           .scales = CanSwizzle(recipe) && !columnwise ? ScaleForm::kSwizzled
                                                       : ScaleForm::kTransformerEngine},
          {130, 160}, Values::kFull, rng_);
      for (const auto& [axis, picks, type] :
           {std::tuple(kRows, Shape{9, 1}, kF32), {kColumns, Shape{130, 3}, kBf16}}) {
        const Dense indices = Indices(kI32, picks, 130);
        Expected want = {Gather(input.values, indices, axis)};
        want.values.type = type;
        for (const Number x : want.values.elements)
          want.tolerance.push_back(std::abs(x) * 2 * FLT_EPSILON);
        const v1::Op op = GatherOp(input.matrix, Send(indices), axis);
        type == kF32 ? ExpectByDefault(op, want) : Expect(op, want);
      }
    }
  }
}

TEST_P(IndexingTest, ReplacesRowsOfAQuantizedMatrixAsIfItWereQuantizedAnew) {
  for (const auto& [recipe, type] : {std::pair(kPerLine, kE4m3),
                                     {kPerLine, kI8},
                                     {kBlock1d, kE5m2},
                                     {kMxfp8, kE4m3},
                                     {kMxfp4, kE2m1}}) {
    SCOPED_TRACE(v1::Recipe_Name(recipe) + " " + Name(type));
    v1::Quantization how;
    how.set_recipe(recipe);
    const Dense input = Draw(kF32, {10, 160});
    const Dense noise = Draw(kBf16, {4, 160});
    const Dense updates =
        Exact(kBf16, noise.shape, [&](At at) { return noise[at] * Real(8 << at.i); });
    const v1::Matrix table = Quantizing(input, how, type);
    const auto expect_table = [&](const Dense& values) {
      const Quantized want = Quantize(values, how, table.type());
      EXPECT_TRUE(Right(Mismatch(Read(server(), table), want.elements)));
      EXPECT_TRUE(Right(ScalesMismatch(server(), table.scales(), want, /*swizzled=*/false)));
    };
    Dense indices = {kI64, {4, 1}, {9, 2, 9, 10}};
    v1::Op op = ScatterOp(table, Send(indices), Send(updates), kRows);
    *OutputOf(op).mutable_buffer() = table.buffer();
    ExpectIndexFailure(op);
    expect_table(input);

    indices.elements.back() = 0;
    *op.mutable_scatter()->mutable_indices() = Send(indices);
    EXPECT_TRUE(ResultOf(server().Run(op)).has_scales());
    expect_table(Scatter(input, indices, updates, kRows));
  }
}

TEST_P(IndexingTest, RefusesToScatterWhereRowsShareScales) {
  for (const char* how :
       {"recipe: RECIPE_PER_TENSOR", "recipe: RECIPE_BLOCK_2D", "recipe: RECIPE_NVFP4",
        "recipe: RECIPE_MXFP8 layout: SCALE_LAYOUT_SWIZZLED",
        "recipe: RECIPE_PER_LINE orientation: ORIENTATION_COLUMNWISE"}) {
    const v1::Matrix table = Quantizing(Draw(kF32, {4, 32}), Parse<v1::Quantization>(how), kNoType);
    v1::Op op = ScatterOp(table, Send(Filled(kI32, {}, 1)), Send(Draw(kF32, {1, 32})), kRows);
    *OutputOf(op).mutable_buffer() = table.buffer();
    v1::ExecuteRequest request;
    *request.add_ops() = op;
    EXPECT_TRUE(Refused(server().Try(request), v1::ERROR_REASON_INVALID_FIELD, "ops[0].scatter"))
        << how;
  }
}

class ConcatenateTest : public OpTest {
 protected:
  v1::Op Op(const std::vector<Dense>& inputs, Axis axis) {
    v1::Op op = MakeOp(absl::StrCat("concatenate {axis: ", v1::Axis_Name(axis), "}"), {});
    for (const Dense& input : inputs) {
      *op.mutable_concatenate()->add_inputs() =
          Send(input, input.elements.empty() || inputs.size() > 9 ? Storage() : AnyStorage());
    }
    return op;
  }
};
GEMMD_SERVER_SUITE(ConcatenateTest);

TEST_P(ConcatenateTest, JoinsInTheNarrowestTypeThatHoldsAll) {
  std::vector<Types> cases = {{kF16, kBf16, kF32},
                              {kI8, kU8, kI16},
                              {kI32, kF32, kF64},
                              {kBool, kF16, kF16},
                              {kF64, kC64, kC128}};
  for (const Type type : kElementTypes) cases.push_back({type, type, type});
  for (const Types types : cases) {
    for (const Axis axis : kAxes) {
      const Shape shape = {Between(1, 20, rng_), Between(1, 40, rng_), Between(1, 3, rng_)};
      const std::vector<Dense> inputs = {
          Draw(types.a, shape), Draw(types.a, WithLength(shape, axis, 0)),
          Draw(types.b, WithLength(shape, axis, 1)), Draw(types.b, WithLength(shape, axis, 17))};
      ExpectByDefault(Op(inputs, axis), {Concatenate(inputs, axis, types.d)}, AnyStorage());
    }
  }
}

TEST_P(ConcatenateTest, ConvertsEachInputOnce) {
  for (const Type type : {kI8, kI64, kF16, kE4m3, kBool}) {
    const std::vector<Dense> inputs = {Draw(kI64, {3, 9}), Draw(kF64, {2, 9}),
                                       Draw(kI8, {2, 9}, Values::kSmallIntegers)};
    Expect(Op(inputs, kRows), {Concatenate(inputs, kRows, type)});
  }
}

TEST_P(ConcatenateTest, JoinsOneManyLongAndEmptyInputs) {
  for (const Axis axis : kAxes) {
    for (const auto& [count, shape] : {std::pair(1, Shape{3, 4}),
                                       {700, {1, 2, 2}},
                                       {2, {1, kManyIndices}},
                                       {2, {0, 0}},
                                       {2, {0, 3}},
                                       {2, {2, 3, 0}}}) {
      std::vector<Dense> inputs;
      while (std::ssize(inputs) < count) inputs.push_back(Draw(kI16, shape));
      ExpectByDefault(Op(inputs, axis), {Concatenate(inputs, axis, kI16)});
    }
  }
}

}  // namespace
}  // namespace gemmd::test
